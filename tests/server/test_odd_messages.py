"""Messages that would cost far more than their size, sent to a real server."""

import re
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2
from support.fields import UNKNOWN_FIELD, call_of, sized
from support.served import served_model
from support.server import PATIENCE, ServerProcess

from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_REPEATS
from ragbag.wire.methods import REASON_KEY

RAGBAG, INFERENCE = "/ragbag.v1.Recommender/", "/inference.GRPCInferenceService/"
LOOKUP = pb.LookupRequest(features=["T"], ids={"values": [1]}, lengths={"values": [1]}).SerializeToString()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("odd") / "model.ragbag"
    served_model().save(path)
    with ServerProcess(path) as process:
        yield process


@pytest.fixture(scope="module")
def send(server):
    """Sends one message to any method, and returns the responses."""
    with grpc.insecure_channel(server.address) as channel:
        yield lambda path, data, **options: list(
            channel.stream_stream(path)(iter([data]), timeout=PATIENCE, **options)
        )


def answers(send, *calls):
    messages = map(pb.StreamResponse.FromString, send(RAGBAG + "Stream", b"".join(calls)))
    return {answer.id: answer for message in messages for answer in message.answers}


@pytest.mark.parametrize(
    ("path", "number", "cause"),
    [
        (RAGBAG + "Lookup", 4, "LookupRequest.features"),
        (RAGBAG + "Encode", 4, "EncodeRequest.lengths"),
        (RAGBAG + "TopK", 13, "TopKRequest.graph_inputs"),
        (RAGBAG + "Score", 3, "ScoreRequest.inputs"),
        (RAGBAG + "Describe", 1, "DescribeRequest.model"),
        (RAGBAG + "Stream", 1, "StreamRequest.calls"),
        (INFERENCE + "ModelInfer", 4, "ModelInferRequest.parameters"),
        *(
            (path, 15, "unknown fields")
            for path in (
                *(INFERENCE + rpc for rpc in ("ServerLive", "ServerReady", "ServerMetadata")),
                *(INFERENCE + rpc for rpc in ("ModelReady", "ModelMetadata")),
                "/grpc.health.v1.Health/Check",
                "/grpc.health.v1.Health/Watch",
                "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            )
        ),
    ],
)
def test_every_method_refuses_a_flood_of_fields(server, send, path, number, cause):
    with pytest.raises(grpc.RpcError, match=f"more than {MAX_REPEATS} .*{cause}") as caught:
        send(path, sized(number) * (MAX_REPEATS + 1))
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert (REASON_KEY, "INVALID_REQUEST") in caught.value.trailing_metadata()
    assert "Traceback" not in server.output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_gzipped_flood_takes_only_the_memory_of_its_bytes(server, send):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10

    before, flood = peak(), sized(3) * (63 << 19)
    with pytest.raises(grpc.RpcError, match=r"ScoreRequest\.inputs"):
        send(RAGBAG + "Score", flood, compression=grpc.Compression.Gzip)
    assert peak() - before < 10 * len(flood)


def test_the_calls_of_a_message_share_its_limits_and_fail_alone(send):
    wordy = sized(8) * (MAX_REPEATS * 3 // 4) + LOOKUP
    got = answers(send, call_of(1, 4, wordy), call_of(2, 4, wordy), call_of(3, 4, LOOKUP))
    assert "of the field LookupRequest.model" in got[2].error.message
    assert got[1].lookup.values == got[3].lookup.values != b""


@pytest.mark.parametrize(("number", "owner"), [(1, "Integers"), (3, "Floats")])
def test_an_unknown_field_in_an_array_is_refused(send, number, owner):
    request, cause = LOOKUP + sized(number, UNKNOWN_FIELD), f"does not know field 99 of {owner}"
    with pytest.raises(grpc.RpcError, match=cause):
        send(RAGBAG + "Lookup", request)
    got = answers(send, call_of(1, 4, request), call_of(2, 4, LOOKUP))
    assert cause in got[1].error.message
    assert got[2].HasField("lookup")


def test_a_lookup_that_a_call_gives_twice_is_merged(send):
    more = pb.LookupRequest(ids={"values": [2, 3]}, lengths={"values": [2]}).SerializeToString()
    (answer,) = answers(send, sized(1, sized(4, LOOKUP) + sized(4, more))).values()
    assert np.frombuffer(answer.lookup.values, np.float32).tolist() == [2, 20, 7, 70]


def test_health_ignores_a_few_unknown_fields(send):
    (reply,) = send("/grpc.health.v1.Health/Check", sized(15))
    assert health_pb2.HealthCheckResponse.FromString(reply).status == health_pb2.HealthCheckResponse.SERVING
