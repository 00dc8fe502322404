"""What other clients of the Open Inference Protocol send, and the extensions of Triton's that they use."""

import queue

import numpy as np
import pytest

pytest.importorskip("tritonclient.grpc")

import grpc
import tritonclient.grpc as triton
from support.bags import T
from support.served import served_model
from support.server import PATIENCE, wait_until
from support.shards import Watched
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc

import ragbag
from ragbag.server.open_inference import stream
from ragbag.server.server import Server
from ragbag.server.settings import Settings

IDS = np.int64([3, 1, 2]).tobytes()
LENGTHS = np.int64([2, 1]).tobytes()
RAW = b":\x18" + IDS + b":\x10" + LENGTHS

# Recorded from each client. All send the bags [3, 1] and [2] of "item".
RECORDED = {
    "perf_analyzer 2.60": (
        b'\n\x05model"(\n"triton_enable_empty_final_response\x12\x02\x08\x01'
        b"*\x14\n\x08item.ids\x12\x05INT64\x1a\x01\x03*\x18\n\x0citem.lengths\x12\x05INT64\x1a\x01\x02"
        b"2\x06\n\x04item2\n\n\x08item.ids2\x0e\n\x0citem.lengths2\r\n\x0bitem.scores" + RAW
    ),
    "kserve 0.21, arrays": (
        b'\n\x05model\x1a\x017"\x18\n\x12binary_data_output\x12\x02\x08\x01'
        b'*,\n\x08item.ids\x12\x05INT64\x1a\x01\x03"\x16\n\x10binary_data_size\x12\x02\x10\x18'
        b'*0\n\x0citem.lengths\x12\x05INT64\x1a\x01\x02"\x16\n\x10binary_data_size\x12\x02\x10\x10'
        b"2\x19\n\x04item\x12\x11\n\x0bbinary_data\x12\x02\x08\x01" + RAW
    ),
    "kserve 0.21, a list and an array": (
        b"\n\x05model*\x1b\n\x08item.ids\x12\x05INT64\x1a\x01\x03*\x05\x1a\x03\x03\x01\x02"
        b'*0\n\x0citem.lengths\x12\x05INT64\x1a\x01\x02"\x16\n\x10binary_data_size\x12\x02\x10\x10'
        b":\x10" + LENGTHS
    ),
}
POOLED = [[6, 60], [3, 30]]


@pytest.fixture(scope="module")
def model():
    return ragbag.load({"item.weight": T}, dtype="fp32")


@pytest.fixture
def engine(model):
    return Watched(model._engine)


@pytest.fixture
def server(engine):
    with Server(Settings(port=0), engine) as running:
        yield running
        engine.gate.set()


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.address) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def lookup_of(row, **fields):
    inputs = [{"name": f"item.{part}", "datatype": "INT64", "shape": [1]} for part in ("ids", "lengths")]
    raw = [np.int64([value]).tobytes() for value in (row, 1)]
    return service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=raw, **fields)


def outputs_of(response):
    result = triton.InferResult(response)
    return {output.name: result.as_numpy(output.name).tolist() for output in response.outputs}


@pytest.mark.parametrize("client", RECORDED)
def test_a_recorded_message_is_answered_alone_and_on_a_stream(server, client):
    service = "/inference.GRPCInferenceService"
    with grpc.insecure_channel(server.address) as channel:
        alone = channel.unary_unary(f"{service}/ModelInfer")(RECORDED[client])
        (streamed,) = channel.stream_stream(f"{service}/ModelStreamInfer")(iter([RECORDED[client]]))
    assert outputs_of(service_pb2.ModelInferResponse.FromString(alone)) == {"item": POOLED}
    response = service_pb2.ModelStreamInferResponse.FromString(streamed).infer_response
    assert outputs_of(response) == {"item": POOLED}


def test_the_parameters_that_tritons_cpp_client_adds_change_nothing(stub):
    parameters = {
        "triton_enable_empty_final_response": {"bool_param": False},
        "priority": {"uint64_param": 2},
        "timeout": {"int64_param": 60_000_000},
    }
    assert outputs_of(stub.ModelInfer(lookup_of(1, parameters=parameters))) == {"item": [[2, 20]]}


def test_only_a_request_for_exactly_the_listed_outputs_may_name_some_that_it_cannot_give():
    with (
        Server(Settings(port=0), served_model()._engine) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        listed = [
            {"name": each.name} for each in stub.ModelMetadata(service_pb2.ModelMetadataRequest()).outputs
        ]
        assert outputs_of(stub.ModelInfer(lookup_of(1, outputs=listed))).keys() == {"item"}
        for outputs in listed[:-1], [*listed, {"name": "other"}]:
            with pytest.raises(grpc.RpcError, match="these inputs give no output"):
                stub.ModelInfer(lookup_of(1, outputs=outputs))


def test_the_configuration_repeats_the_metadata_with_every_input_optional():
    keyed = ragbag.load({"item.weight": T, "user.weight": T}, keys={"item": list("abcd")})
    with (
        Server(Settings(port=0), keyed._engine) as server,
        triton.InferenceServerClient(server.address) as client,
    ):
        config, metadata = client.get_model_config("model").config, client.get_model_metadata("model")
        with pytest.raises(triton.InferenceServerException, match="NOT_FOUND"):
            client.get_model_config("model", "2")
        # perf_analyzer asks for statistics only if they are listed here.
        assert not client.get_server_metadata().extensions
    assert (config.name, config.max_batch_size) == ("model", 0)
    assert all(each.optional for each in config.input)
    for configured, listed in (config.input, metadata.inputs), (config.output, metadata.outputs):
        assert [(t.name, model_config_pb2.DataType.Name(t.data_type), t.dims) for t in configured] == [
            (t.name, "TYPE_" + t.datatype.replace("BYTES", "STRING"), t.shape) for t in listed
        ]
    assert config.input[0].data_type == model_config_pb2.TYPE_STRING


def test_tritons_client_streams(server):
    tensors = [
        triton.InferInput(name, [len(values)], "INT64").set_data_from_numpy(np.int64(values))
        for name, values in {"item.ids": [3, 1, 2], "item.lengths": [2, 1]}.items()
    ]
    outcomes = queue.Queue()
    with triton.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: outcomes.put(error or result))
        client.async_stream_infer("other", tensors)
        client.async_stream_infer("model", tensors, request_id="a", enable_empty_final_response=True)
        error, result = outcomes.get(timeout=PATIENCE), outcomes.get(timeout=PATIENCE)
    assert 'there is no model "other"' in error.message()
    assert result.as_numpy("item").tolist() == POOLED
    assert result.get_response().parameters["triton_final_response"].bool_param


def test_responses_keep_their_order_and_an_error_answers_its_request_alone(stub, server):
    rows = [0, 9, 2, 1] * 150
    ids = [f"{position}é" * (position % 50) for position in range(len(rows))]
    requests = (lookup_of(row, id=name, model_name="model") for row, name in zip(rows, ids, strict=True))
    for row, name, response in zip(rows, ids, stub.ModelStreamInfer(requests), strict=True):
        assert response.infer_response.id == name
        assert ("id 9" in response.error_message) == (row == 9)
        assert outputs_of(response.infer_response) == ({} if row == 9 else {"item": [T[row].tolist()]})
    wait_until(lambda: not server._endpoint.traffic.open and not server._endpoint.traffic.nbytes)


def test_a_stream_is_read_only_so_far_ahead_and_its_cancelled_requests_never_run(
    stub, server, engine, monkeypatch
):
    monkeypatch.setattr(stream, "_MAX_REQUESTS", 5)
    service, traffic = server._endpoint.catalog.find(""), server._endpoint.traffic
    engine.gate.clear()
    blocker = stub.ModelInfer.future(lookup_of(0))
    wait_until(lambda: engine.batches)
    call = stub.ModelStreamInfer(lookup_of(1) for _ in range(50))
    wait_until(lambda: service.queued >= 1 + 5)
    stub.ServerLive(service_pb2.ServerLiveRequest())
    assert service.queued == 1 + 5
    call.cancel()
    wait_until(lambda: len(traffic.open) == 1)
    engine.gate.set()
    assert outputs_of(blocker.result(PATIENCE)) == {"item": [[1, 10]]}
    wait_until(lambda: not service.queued and not traffic.nbytes)
    assert len(engine.batches) == 1


def test_a_stop_ends_an_open_stream_as_unavailable(stub, server):
    requests = queue.Queue()
    call = stub.ModelStreamInfer(iter(requests.get, None))
    requests.put(lookup_of(1))
    assert outputs_of(next(call).infer_response) == {"item": [[2, 20]]}
    server.stop()
    requests.put(None)
    assert (call.code(), "shutting down" in call.details()) == (grpc.StatusCode.UNAVAILABLE, True)
