"""The Open Inference Protocol, through Triton's own client and Triton's own message classes."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("tritonclient.grpc")

import grpc
import tritonclient.grpc as triton
from support.lstms import gru_arrays, lstm_arrays, named, uniform
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ragbag
from ragbag.core.errors import RagbagError
from ragbag.server.open_inference.inference import decode_inference
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import open_inference_pb2
from ragbag.wire.limits import Limits
from ragbag.wire.parsing import parse

ITEM = {"item.ids": [3, 1, 4, 5], "item.lengths": [3, 0, 1]}
BAGS = [[3, 1, 4], [], [5]]
HISTORY = {"rnn.ids": [3, 1, 4, 5], "rnn.lengths": [3, 0, 1]}


@pytest.fixture(scope="module")
def model():
    arrays = {"item.weight": uniform(1, (50, 8)), "user.emb.weight": uniform(2, (10, 3))}
    arrays |= {f"rnn.{key}": array for key, array in lstm_arrays(8, 6, layers=2, projection=5).items()}
    return ragbag.load(arrays, features={"seen": ragbag.Feature("item", pooling="mean", padding_id=1)})


@pytest.fixture(scope="module")
def server(model):
    with Server(
        Settings(name="films", port=0, limits=Limits(max_ids=1000, max_steps=100)), model._engine
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture(scope="module")
def send(server):
    """Sends a message, or any bytes, to ModelInfer."""
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        yield lambda message: triton.InferResult(
            service_pb2.ModelInferResponse.FromString(
                call(message if isinstance(message, bytes) else message.SerializeToString())
            )
        )


def infer(client, inputs, outputs=(), model="films", **options):
    arrays = {name: np.asarray(values) for name, values in inputs.items()}
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    return client.infer(
        model, tensors, outputs=[triton.InferRequestedOutput(name) for name in outputs], **options
    )


def typed(*inputs, **fields):
    """Each input is a name, a datatype, a shape and its contents."""
    keys = ("name", "datatype", "shape", "contents")
    tensors = [dict(zip(keys, tensor, strict=False)) for tensor in inputs]
    return service_pb2.ModelInferRequest(model_name="films", inputs=tensors, **fields)


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)


def test_messages_have_the_names_numbers_and_types_of_tritons():
    def fields(message):
        own = {
            (
                message.full_name,
                f.name,
                f.number,
                f.type,
                f.is_repeated,
                f.message_type and f.message_type.full_name,
            )
            for f in message.fields
        }
        return own.union(*map(fields, message.nested_types))

    ours = open_inference_pb2.DESCRIPTOR
    assert len(ours.message_types_by_name) == 20
    for name, message in ours.message_types_by_name.items():
        tritons = fields(service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(message.full_name))
        is_abridged = name in ("ModelConfig", "ModelInput", "ModelOutput")
        assert fields(message) < tritons if is_abridged else fields(message) == tritons
    assert open_inference_pb2.DataType.items() == model_config_pb2.DataType.items()


@pytest.mark.parametrize("order", [1, -1])
def test_both_packages_import_in_one_process(order):
    modules = ["tritonclient.grpc", "ragbag.server.endpoint"][::order]
    subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", f"import {', '.join(modules)}"], check=True
    )


def test_a_server_is_live_before_it_is_ready(model):
    with (
        Server(Settings(name="films", port=0)) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        assert client.is_server_live()
        assert not client.is_server_ready()
        assert not client.is_model_ready("films")
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*still loading"):
            infer(client, ITEM)
        server.swap(model._engine)
        assert client.is_server_ready()
        assert client.is_model_ready("films")
        assert client.is_model_ready("films", "1")
        assert not client.is_model_ready("films", "2")
        assert not client.is_model_ready("books")


def test_metadata_lists_every_input_and_output(client):
    assert client.get_server_metadata(as_json=True) == {"name": "ragbag", "version": ragbag.__version__}
    metadata = client.get_model_metadata("films")
    assert (metadata.name, list(metadata.versions)) == ("films", ["1"])
    inputs = {tensor.name: (tensor.datatype, list(tensor.shape)) for tensor in metadata.inputs}
    assert len(inputs) == 3 * 9 + 5
    assert inputs["user.emb.ids"] == ("INT64", [-1])
    assert inputs["seen.weights"] == ("FP32", [-1])
    assert inputs["rnn.initial_h"] == ("FP32", [2, -1, 5])
    assert {tensor.name: list(tensor.shape) for tensor in metadata.outputs} == {
        "item": [-1, 8],
        "user.emb": [-1, 3],
        "seen": [-1, 8],
        "rnn.h": [2, -1, 5],
        "rnn.c": [2, -1, 6],
        "rnn.output": [-1, 5],
        **{
            f"{name}.{part}": [-1]
            for name in ("item", "user.emb", "seen")
            for part in ("ids", "scores", "lengths")
        },
    }


def test_a_lookup_has_the_bits_of_the_model(client, model):
    weights = np.float32([0.5, 2, -1, 3])
    inputs = {**ITEM, "user.emb.ids": [7, 9, 2], "user.emb.lengths": [1, 1, 1]}
    inputs |= {"seen.weights": weights, "seen.lengths": [3, 0, 1], "seen.ids": [3, 1, 4, 5]}
    result = infer(client, inputs, request_id="r7", model_version="1", timeout=60_000_000)
    seen = ragbag.Ragged([3, 1, 4, 5], lengths=[3, 0, 1], weights=weights)
    for name, wanted in model.lookup({"item": BAGS, "user.emb": [7, 9, 2], "seen": seen}).items():
        same(result.as_numpy(name), wanted)
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("r7", "films", "1")
    assert response.parameters["revision"].string_param == model.revision


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
@pytest.mark.parametrize("shape", [(-1,), (1, -1), (-1, 1)])
def test_ids_may_have_any_integer_type_and_shape(client, model, dtype, shape):
    result = infer(client, {name: np.array(values, dtype).reshape(shape) for name, values in ITEM.items()})
    same(result.as_numpy("item"), model.lookup({"item": BAGS})["item"])


def test_typed_contents_give_raw_outputs(send, model):
    result = send(
        typed(
            ("item.ids", "INT64", [2], {"int64_contents": [3, 1]}),
            ("item.lengths", "UINT8", [2], {"uint_contents": [2, 0]}),
            ("item.weights", "FP64", [2], {"fp64_contents": [0.5, 2]}),
        )
    )
    assert len(result.get_response().raw_output_contents) == 1
    bags = ragbag.Ragged([3, 1], lengths=[2, 0], weights=[0.5, 2])
    same(result.as_numpy("item"), model.lookup({"item": bags})["item"])


@pytest.mark.parametrize("batch", [0, 2])
def test_empty_bags_and_empty_batches(client, batch):
    result = infer(client, {"item.ids": np.empty(0, np.int64), "item.lengths": np.zeros(batch, np.int64)})
    same(result.as_numpy("item"), np.zeros((batch, 8), np.float32))


def test_parameters_set_pooling_and_skipping(client, model):
    inputs = {**ITEM, "seen.ids": [2, 99, 6], "seen.lengths": [2, 1, 0]}
    result = infer(
        client, inputs, parameters={"pooling": "max", "item.pooling": "none", "out_of_range": "skip"}
    )
    wanted = model.lookup(
        {"item": BAGS, "seen": [[2, 99], [6], []]},
        pooling={"item": "none", "seen": "max"},
        out_of_range="skip",
    )
    same(result.as_numpy("item"), wanted["item"])
    same(result.as_numpy("seen"), wanted["seen"])


def test_a_lookup_and_an_lstm_share_a_request_and_outputs_come_as_asked(client, model):
    asked = ["rnn.output", "item", "rnn.h"]
    result = infer(client, ITEM | HISTORY, asked, parameters={"table": "item"})
    state = model.encode("rnn", BAGS, table="item", return_sequences=True)
    assert [output.name for output in result.get_response().outputs] == asked
    assert result.get_response().parameters["reduce_range"].bool_param == model.reduce_range
    same(result.as_numpy("rnn.output"), state.output)
    same(result.as_numpy("rnn.h"), state.h)
    same(result.as_numpy("item"), model.lookup({"item": BAGS})["item"])


def test_an_lstm_continues_over_vectors_from_an_earlier_state(client, model):
    first = infer(client, HISTORY, parameters={"rnn.table": "item"})
    h, c, vectors = first.as_numpy("rnn.h"), first.as_numpy("rnn.c"), uniform(3, (3, 8))
    result = infer(
        client, {"rnn.vectors": vectors, "rnn.lengths": [1, 1, 1], "rnn.initial_h": h, "rnn.initial_c": c}
    )
    wanted = model.encode("rnn", vectors[:, None], initial=model.encode("rnn", BAGS, table="item"))
    same(result.as_numpy("rnn.h"), wanted.h)
    same(result.as_numpy("rnn.c"), wanted.c)


def test_a_gru_has_no_c_and_continues_from_h_without_the_steps_that_it_skips():
    model = ragbag.load({"item.weight": uniform(1, (50, 8))} | named("gru", gru_arrays(8, 4)))
    h = model.encode("gru", BAGS, table="item").h
    inputs = {"gru.ids": [3, 1, 4, 50, 5], "gru.lengths": [3, 1, 1], "gru.initial_h": h}
    with (
        Server(Settings(name="films", port=0), model._engine) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        described = client.get_model_metadata("films")
        result = infer(client, inputs, parameters={"table": "item", "out_of_range": "skip"})
        with pytest.raises(InferenceServerException, match='"gru" takes no initial_c'):
            infer(client, inputs | {"gru.initial_c": h}, parameters={"table": "item"})
    assert {t.name for t in (*described.inputs, *described.outputs) if t.name.startswith("gru.")} == {
        f"gru.{part}" for part in ("ids", "lengths", "vectors", "initial_h", "h", "output")
    }
    assert [output.name for output in result.get_response().outputs] == ["gru.h"]
    same(result.as_numpy("gru.h"), model.encode("gru", BAGS, table="item", initial=h).h)


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (ITEM, {"model": "books"}, 'NOT_FOUND.*no model "books"'),
        (ITEM, {"model_version": "2"}, 'NOT_FOUND.*no version "2"'),
        ({"itme.ids": [1]}, {}, 'NOT_FOUND.*Did you mean "item"'),
        ({"item": [1]}, {}, "INVALID_ARGUMENT.*named like <feature>.ids"),
        ({}, {}, "0 inputs"),
        ({"item.ids": [1]}, {}, 'lacks the input "item.lengths"'),
        (ITEM | {"item.vectors": [1.0]}, {}, '"item" takes no vectors'),
        (ITEM | {"item.ids": [3, 1, 4, 50]}, {}, "INVALID_ARGUMENT.*id 50 at position 3"),
        (ITEM | {"item.ids": [3.0, 1, 4, 5]}, {}, 'feature "item": ids must be integers'),
        (ITEM | {"item.ids": [True] * 4}, {}, "ids must be integers, not bool"),
        (ITEM | {"item.ids": np.full(4, 2**63, np.uint64)}, {}, "signed 64-bit"),
        (ITEM | {"item.lengths": [3]}, {}, "add up to 3, but there are 4"),
        (ITEM | {"item.weights": [1, 1, 1, np.nan]}, {}, "not a finite"),
        (ITEM | {"seen.ids": [1], "seen.lengths": [1]}, {}, "one bag for each item"),
        ({"item.ids": [0] * 1001, "item.lengths": [1001]}, {}, "1001 ids.*--max-ids"),
        (ITEM, {"parameters": {"pooling": "avg"}}, "must be one of sum, mean"),
        (ITEM, {"parameters": {"pooling": 2}}, "must be set as string_param"),
        (ITEM, {"parameters": {"seen.pooling": "max"}}, '"seen.pooling" has no meaning'),
        (ITEM, {"parameters": {"table": "item"}}, '"table" has no meaning'),
        (ITEM, {"sequence_id": 5}, '"sequence_end" has no meaning'),
        (ITEM, {"outputs": ["seen"]}, 'no output "seen"'),
        (ITEM, {"outputs": ["item", "item"]}, "asked for twice"),
        (HISTORY, {}, 'parameter "table"'),
        (HISTORY | {"rnn.vectors": [[0.0]]}, {}, "either ids or vectors"),
        (HISTORY | {"rnn.initial_h": [0.0]}, {}, 'lacks the input "rnn.initial_c"'),
        ({"rnn.vectors": [0.0] * 8, "rnn.lengths": [1]}, {}, r"shape \(steps, input\)"),
        (ITEM | HISTORY | {"rnn.ids": [3, 1, 4, -1]}, {"parameters": {"table": "item"}}, "id -1"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, inputs, options, message):
    with pytest.raises(InferenceServerException, match=message):
        infer(client, inputs, **options)


LENGTHS = ("item.lengths", "INT32", [1], {"int_contents": [1]})
IDS = ("item.ids", "INT32", [1], {"int_contents": [1]})


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\xff\xff\xff", "not a valid inference.ModelInferRequest"),
        (typed(IDS, IDS), "appears twice"),
        (typed(("item.ids", "INT8", [1], {"int_contents": [257]}), LENGTHS), "id 257"),
        (typed(("item.ids", "INT64", [1], {"int_contents": [1]}), LENGTHS), "belong in int64_contents"),
        (typed(("item.ids", "INT32", [2], {"int_contents": [1]}), LENGTHS), "holds 2 values, but it has 1"),
        (typed(("item.ids", "INT32", [-1], {"int_contents": [1]}), LENGTHS), "not a possible shape"),
        (typed(("item.ids", "INT32", [0, 2**62]), LENGTHS), "not a possible shape"),
        (typed(IDS, LENGTHS, raw_input_contents=[b"1234"]), "all inputs raw, or none"),
        (typed(IDS, LENGTHS, raw_input_contents=[b"1234"] * 2), "both contents and raw"),
        (typed(IDS[:3], raw_input_contents=[b"123"]), "takes 4 bytes, but it has 3"),
        (
            typed(
                IDS, LENGTHS, outputs=[{"name": "item", "parameters": {"classification": {"int64_param": 3}}}]
            ),
            '"classification" is not supported',
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_an_invalid_argument(send, message, cause):
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        send(message)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


@given(changes=st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_message_is_refused_or_answered(model, changes):
    history = [(name.replace("item", "rnn"), *rest) for name, *rest in (IDS, LENGTHS)]
    data = bytearray(
        typed(IDS, LENGTHS, *history, parameters={"table": {"string_param": "item"}}).SerializeToString()
    )
    for position, byte in changes:
        data[position % len(data)] = byte
    try:
        message = parse(open_inference_pb2.ModelInferRequest, bytes(data))
        requests = decode_inference(message, model.describe(), Limits()).requests
        jobs = [model._engine.prepare(request) for request in requests]
    except RagbagError:
        return
    assert {result.revision for result in model._engine.run(jobs)} == {model.revision}
