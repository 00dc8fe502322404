"""What the two transports share, and how one is chosen."""

import logging
import socket
import sys
import time
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from support.processes import first_checkpoint, served_value
from support.rig import LOOKUP, Rig, payload_of
from support.served import served_model
from support.server import PATIENCE, ServerProcess, wait_until

import ragbag
from ragbag.server import counters
from ragbag.server.ports import hang_up
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.server.transport import choose_transport, completion_queue
from ragbag.wire.methods import SERVICE

SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING
# Loses the reply's message, as a changed private interface might.
BREAK_THE_QUEUE = """
from grpc._cython import cygrpc
from ragbag.server.transport import completion_queue
completion_queue._SendMessage = lambda data, flags: cygrpc.SendMessageOperation(b"", flags)
"""


@pytest.fixture(params=["queue", "aio"])
def rig(request):
    with Rig(request.param) as stack:
        yield stack


@pytest.fixture
def unproven():
    choose_transport.cache_clear()
    yield
    choose_transport.cache_clear()


def test_the_installed_grpcio_passes_the_proof(unproven, caplog):
    assert choose_transport("auto") == "queue"
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("cygrpc", None),
        ("_SendMessage", lambda data, flags: completion_queue.cygrpc.SendMessageOperation(b"", 0)),
    ],
)
def test_a_failed_proof_falls_back_with_one_warning_unless_the_queue_is_forced(
    unproven, monkeypatch, caplog, name, replacement
):
    monkeypatch.setattr(completion_queue, name, replacement)
    with pytest.raises(ragbag.InvalidRequest, match=r"does not work as expected.*--transport aio"):
        Server(Settings(port=0, transport="queue"))
    with Rig("auto") as rig:
        rig.start().release()
        assert rig.client().lookup({"T": [1]})["T"].tolist() == [[2, 20]]
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING
    assert "the slower grpc.aio is used" in warning.message


def test_workers_follow_their_supervisors_proof(tmp_path):
    program = [sys.executable, "-c", BREAK_THE_QUEUE + "from ragbag.cli.main import main; main()", "serve"]
    flags = "--workers", 2, "--transport", "auto"
    with (
        ServerProcess(first_checkpoint(tmp_path), *flags, command=program) as server,
        server.client() as client,
    ):
        assert served_value(client) == 1
        assert server.output.count("the slower grpc.aio is used") == 1


@pytest.mark.parametrize("max_queue", [1024, 4])
def test_cheap_unary_calls_that_arrive_together_run_as_a_batch_and_fit_any_queue(max_queue):
    with Rig("queue") as rig:
        engine = rig.start(max_inline_cost=1, max_queue=max_queue)
        first = rig.hold()
        calls = [rig.channel.unary_unary(LOOKUP).future(payload_of(1)) for _ in range(20)]
        time.sleep(0.5)  # nothing shows that calls have reached gRPC while the loop is held
        engine.release()
        first.result()
        assert len({call.result()[-8:] for call in calls}) == 1
    # A round is cut short if the machine holds it up.
    assert sum(engine.sizes) == 21
    assert max(engine.sizes) >= 4


def test_a_standard_retry_policy_outlasts_the_load(rig):
    rig.server = rig.enter_context(Server(Settings(port=0, transport=rig.transport)))
    policy = '{"maxAttempts": 5, "initialBackoff": "0.5s", "maxBackoff": "9s", "backoffMultiplier": 3,'
    policy += '"retryableStatusCodes": ["UNAVAILABLE"]}'
    config = f'{{"methodConfig": [{{"name": [{{}}], "retryPolicy": {policy}}}]}}'
    with grpc.insecure_channel(rig.server.address, [("grpc.service_config", config)]) as channel:
        call = channel.unary_unary(LOOKUP).future(payload_of(1), timeout=PATIENCE)
        wait_until(lambda: rig.ended_as("UNAVAILABLE"), "the first attempt")
        rig.server.swap(served_model()._engine)
        assert call.code() == grpc.StatusCode.OK


def test_a_stop_gives_each_unary_call_an_answer_or_unavailable(rig):
    for _ in range(3):
        with Rig(rig.transport) as each:
            each.start().release()
            call = each.channel.unary_unary(LOOKUP)

            def codes(call=call):
                seen = Counter()
                while True:
                    answer = call.future(payload_of(1), timeout=PATIENCE)
                    seen[answer.code()] += 1
                    if answer.exception() and "shutting down" not in answer.details():
                        return seen

            callers = [each.threads.submit(codes) for _ in range(16)]
            wait_until(lambda each=each: each.ended_as("OK") > 50)
            each.server.stop()
            seen = sum((caller.result() for caller in callers), Counter())
            assert set(seen) == {grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE}
            assert seen[grpc.StatusCode.OK] == each.ended_as("OK")


def test_a_client_that_was_hung_up_on_cannot_reconnect_before_grpc_shuts_down(rig, capfd):
    rig.start().release()
    host, port = rig.server._endpoint._address
    with socket.create_connection((host, port), PATIENCE) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert connection.recv(1)
        hang_up(host, port)
        while connection.recv(4096):
            pass
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((host, port), PATIENCE)
    rig.server.stop()
    assert "accept" not in capfd.readouterr().err


def test_during_the_stop_delay_calls_are_answered_while_health_says_no(rig):
    rig.start(stop_delay=1.5).release()
    watch = health_pb2_grpc.HealthStub(rig.channel).Watch(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    assert next(watch).status == SERVING
    stopping = rig.threads.submit(rig.server.stop)
    assert next(watch).status == NOT_SERVING
    assert rig.client(retries=0).lookup({"T": [1]})["T"].tolist() == [[2, 20]]
    stopping.result()
    assert watch.code() == grpc.StatusCode.UNAVAILABLE


def test_a_health_watcher_is_told_after_another_has_left(rig):
    server = rig.enter_context(Server(Settings(port=0, transport=rig.transport)))
    health = health_pb2_grpc.HealthStub(rig.enter_context(grpc.insecure_channel(server.address)))
    gone, staying, unknown = (
        health.Watch(health_pb2.HealthCheckRequest(service=name), timeout=PATIENCE)
        for name in ("", "", "other")
    )
    assert next(gone).status == next(staying).status == NOT_SERVING
    assert next(unknown).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN
    gone.cancel()
    wait_until(lambda: len(server._endpoint.traffic.open) == 2)
    server.swap(served_model()._engine)
    assert next(staying).status == SERVING


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_every_service_that_it_lists(rig, version):
    rig.start()
    ask = rig.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    (listing,) = ask(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))
    names = [service.name for service in listing.list_services_response.service]
    assert {SERVICE, "grpc.health.v1.Health", f"grpc.reflection.{version}.ServerReflection"} <= set(names)
    answers = ask(reflection_pb2.ServerReflectionRequest(file_containing_symbol=name) for name in names)
    assert [answer.WhichOneof("message_response") for answer in answers] == ["file_descriptor_response"] * 5


def test_an_unknown_method_and_a_call_without_a_message_are_refused(rig):
    rig.start()
    assert rig.channel.unary_unary("/no/Such").future(b"").code() == grpc.StatusCode.UNIMPLEMENTED
    empty = rig.channel.stream_unary(LOOKUP).future(iter([]))
    assert (empty.code(), empty.details()) == (grpc.StatusCode.INVALID_ARGUMENT, "the call holds no message.")
    wait_until(lambda: not rig.server._endpoint.traffic.open, "every call to be closed")
    assert rig.server.counts[counters.QUEUED] == rig.server._endpoint.traffic.nbytes == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_cannot_be_made_fails_alone(rig, monkeypatch, stream):
    rig.start().release()
    client = rig.client(stream=stream)
    monkeypatch.setattr("ragbag.server.stream.serialize_result", lambda *_: 1 / 0)
    with pytest.raises(ragbag.RagbagError, match="ZeroDivisionError"):
        client.lookup({"T": [1]})
    monkeypatch.undo()
    assert client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
