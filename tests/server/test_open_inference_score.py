"""A graph through the Open Inference Protocol, with Triton's own client."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("tritonclient.grpc")
pytest.importorskip("torch")

import tritonclient.grpc as triton
from support.scored import mixed_model, mixed_request, ranker_model
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ragbag.core.description import BATCH, GraphInfo, TensorInfo
from ragbag.core.requests import LookupRequest, ScoreRequest
from ragbag.server.open_inference.inference import decode_inference
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.limits import Limits

REQUEST = mixed_request()
TAGS = REQUEST["tags"]
TENSORS = REQUEST | {"tags": TAGS.values, "tags.lengths": TAGS.lengths, "tags.weights": TAGS.weights}
BAG = {"item.ids": [3, 1], "item.lengths": [2]}


@pytest.fixture(scope="module")
def client():
    with (
        Server(Settings(port=0, limits=Limits(max_ids=100)), mixed_model()._engine) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        yield client


def infer(client, inputs, outputs=(), **parameters):
    arrays = {name: np.asarray(values) for name, values in inputs.items() if values is not None}
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    asked = list(map(triton.InferRequestedOutput, outputs))
    result = client.infer("model", tensors, outputs=asked, parameters=parameters)
    assert result.get_response().parameters["revision"].string_param
    return {output.name: result.as_numpy(output.name) for output in result.get_response().outputs}


def bits(arrays):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()]


def decode(model, inputs, raw=(), **parameters):
    flags = {name: {"bool_param": value} for name, value in parameters.items()}
    message = pb.ModelInferRequest(inputs=inputs, raw_input_contents=raw, parameters=flags)
    return decode_inference(message, model, Limits()).requests


def test_the_graph_s_own_names_give_the_local_bits_in_float_integer_and_bool(client):
    got = infer(client, TENSORS)
    assert bits(got) == bits(mixed_model().score(REQUEST))
    assert [array.dtype for array in got.values()] == [np.float32, np.int64, np.bool_]
    assert bits(infer(client, TENSORS, ["good", "logits"])) == bits({k: got[k] for k in ("good", "logits")})


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "u1", "u2", "u4", "u8", "f2", "f8"])
def test_any_datatype_that_holds_the_values_gives_the_same_bits(client, dtype):
    names = ["price"] if "f" in dtype else ["price", "item", "seen", "tags", "tags.lengths"]
    changed = TENSORS | {name: TENSORS[name].astype(dtype) for name in names}
    assert bits(infer(client, changed)) == bits(mixed_model().score(REQUEST))


def test_bfloat16_and_typed_bools_are_read():
    model = mixed_model().describe()
    (raw,) = decode(model, [{"name": "price", "datatype": "BF16", "shape": [2]}], [b"\xc0\x3f\x00\xc0"])
    assert raw.inputs["price"].tolist() == [1.5, -2]
    flags = {"name": "fresh", "datatype": "BOOL", "shape": [2], "contents": {"bool_contents": [True, False]}}
    assert bits(decode(model, [flags])[0].inputs) == bits({"fresh": np.array([True, False])})


@pytest.mark.parametrize("lead", [(), (1,)])
def test_a_shared_input_comes_without_its_batch_axis_or_as_one_row(client, lead):
    shared = {"seen": np.array([3, 0, 5]), "price": np.float32(2), "fresh": np.True_}
    bag = {"tags": [4, 5], "tags.lengths": [2], "tags.weights": np.float32([0.5, 2])}
    tensors = {name: np.reshape(value, lead + value.shape) for name, value in shared.items()}
    flags = {f"{name}.shared": True for name in (*shared, "tags")}
    shared["tags"] = type(TAGS)([4, 5], lengths=[2], weights=[0.5, 2])
    wanted = mixed_model().score({"item": [7, 8, 9]}, shared=shared)
    assert bits(infer(client, {"item": [7, 8, 9]} | tensors | bag, **flags)) == bits(wanted)


def test_a_table_named_like_an_input_is_still_looked_up(client):
    bags = {"tags.ids": [3, 1], "tags.lengths": [2]}
    wanted = mixed_model().lookup({"item": [[3, 1]], "tags": [[3, 1]]}, pooling="mean")
    assert bits(infer(client, BAG | bags, pooling="mean")) == bits(wanted)
    with pytest.raises(InferenceServerException, match='no feature or recurrent layer "itme"'):
        infer(client, {"itme.ids": [1], "itme.lengths": [1]})


def test_a_graph_whose_inputs_are_all_named_like_a_lookup_s_scores_only_when_asked():
    ones = {"datatype": "INT64", "shape": [1], "contents": {"int64_contents": [1]}}

    def kinds(names, **parameters):
        graph = GraphInfo(dict.fromkeys(names, TensorInfo("int64", (BATCH,))), {}, {})
        model = replace(mixed_model().describe(), graph=graph)
        return [type(request) for request in decode(model, [ones | {"name": n} for n in names], **parameters)]

    assert kinds(BAG) == [LookupRequest]
    assert kinds(BAG, score=True) == kinds(["x.ids", "x.lengths"]) == [ScoreRequest]


def test_the_metadata_lists_the_graph_first_and_each_name_once(client):
    metadata = client.get_model_metadata("model")
    inputs, outputs = (
        [(tensor.name, tensor.datatype, list(tensor.shape)) for tensor in tensors]
        for tensors in (metadata.inputs, metadata.outputs)
    )
    assert inputs[:7] == [
        ("item", "INT64", [-1]),
        ("seen", "INT64", [-1, -1]),
        ("tags", "INT64", [-1]),
        ("tags.lengths", "INT64", [-1]),
        ("tags.weights", "FP32", [-1]),
        ("price", "FP32", [-1]),
        ("fresh", "BOOL", [-1]),
    ]
    assert outputs[:3] == [("logits", "FP32", [-1, 3]), ("choice", "INT64", [-1]), ("good", "BOOL", [-1])]
    assert ("tags.ids", "INT64", [-1]) in inputs
    assert len({name for name, *_ in inputs}) == len(inputs)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"price": None}, {}, '"price"'),
        ({"prize": [1.0]}, {}, '"prize"'),
        ({"item": [1, 2, 3, 40]}, {}, "40 .*out of range"),
        ({"seen": np.zeros((4, 30), np.int8)}, {}, "--max-ids"),
        ({"tags.lengths": [1, 1, 1, 1]}, {}, '"tags": the lengths add up to 4'),
        ({"tags.lengths": None}, {}, 'lacks "tags.lengths"'),
        ({"tags": None}, {}, '"tags.lengths" without them'),
        ({"tags": None, "tags.lengths": None, "tags.weights": None, "tags.ids": [1]}, {}, "under that name"),
        ({}, {"outputs": ["item"]}, 'no output "item". They give: "logits"'),
        ({}, {"pooling": "mean"}, '"pooling" has no meaning'),
        ({}, {"user.shared": True}, '"user.shared" has no meaning'),
        ({}, {"item.shared": "yes"}, "must be set as bool_param"),
        ({}, {"item.shared": True}, '"item"'),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(client, change, options, message):
    with pytest.raises(InferenceServerException, match=message):
        infer(client, TENSORS | change, **options)


def test_a_graph_that_cannot_run_names_its_operators_and_leaves_the_tables():
    with (
        Server(Settings(port=0), ranker_model("unsupported")._engine) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        assert infer(client, BAG)["item"].shape == (1, 8)
        with pytest.raises(InferenceServerException, match="fft_fft"):
            infer(client, {"user": [1], "item": [1]})
