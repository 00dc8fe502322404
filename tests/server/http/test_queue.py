"""HTTP requests share the queue, the counters and the stop of gRPC's."""

import threading
from contextlib import ExitStack, closing

import pytest
from support.held import HeldEngine
from support.served import served_model
from support.server import wait_until
from support.web import answer_on, assert_error, begin_upload, call, connect, http_server, receive, send

from ragbag import Client, InvalidRequest
from ragbag.server import counters
from ragbag.server.server import Server
from ragbag.server.settings import Settings

LOOKUP = "/v1/models/model/lookup"


@pytest.fixture(params=["queue", "aio"])
def start(request):
    """Starts a server whose kernel is held on a first request."""
    with ExitStack() as stack:

        def start(**settings):
            engine = HeldEngine(served_model())
            server = stack.enter_context(http_server(engine, transport=request.param, **settings))
            stack.callback(engine.release)

            def post(row, query=""):
                connection = stack.enter_context(closing(connect(server.http_port)))
                return send(connection, LOOKUP + query, {"features": {"T": [row]}})

            first = post(0)
            engine.wait_until_held()
            return server, engine, post, first

        yield start


def wait_for_queue(server, length):
    wait_until(lambda: server.counts[counters.QUEUED] == length)


def counted(server, status):
    return server.counts[counters.REQUESTS["lookup"][status]]


def test_http_and_grpc_requests_run_in_one_batch_and_a_full_queue_refuses(start):
    server, engine, post, _ = start(max_queue=4)
    with Client(server.address) as client:
        grpc_call = threading.Thread(target=client.lookup, args=({"T": [0]},))
        grpc_call.start()
        waiting = [post(1), post(2)]
        wait_for_queue(server, 4)
        assert_error(receive(post(1)), 429, "OVERLOADED", "--max-queue")
        with begin_upload(server.http_port, LOOKUP, 1 << 20) as unread:
            assert_error(answer_on(unread), 429, "OVERLOADED")
        assert_error(call(server.http_port, LOOKUP, b"{"), 400, "INVALID_REQUEST")
        engine.release()
        grpc_call.join()
    assert [receive(each).json["outputs"]["T"] for each in waiting] == [[[2, 20]], [[3, 30]]]
    assert engine.sizes == [1, 3]
    # The HTTP thread hands its own refusals to the loop, which may count them after they are answered.
    statuses = "OK", "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"
    wait_until(lambda: [counted(server, status) for status in statuses] == [4, 2, 1])


def test_a_request_that_times_out_or_whose_caller_goes_never_runs(start):
    server, engine, post, _ = start()
    gone = post(1)
    wait_for_queue(server, 2)
    gone.close()
    assert_error(receive(post(2, "?timeout=0.2")), 504, "DEADLINE_EXCEEDED")
    wait_until(lambda: len(server._endpoint.traffic.open) == 1)
    engine.release()
    wait_for_queue(server, 0)
    assert engine.sizes == [1]
    wait_until(lambda: (counted(server, "CANCELLED"), counted(server, "DEADLINE_EXCEEDED")) == (1, 1))


def test_a_stop_answers_what_was_accepted_and_refuses_the_rest(start):
    server, engine, post, first = start()
    with begin_upload(server.http_port, LOOKUP, 1 << 20) as uploading:
        wait_until(lambda: len(server._endpoint.traffic.open) == 2)
        (stopping := threading.Thread(target=server.stop)).start()
        assert_error(answer_on(uploading), 503, "UNAVAILABLE", "shutting down")
    assert_error(receive(post(1)), 503, "UNAVAILABLE", "shutting down")
    assert [call(server.http_port, path).status for path in ("/readyz", "/healthz")] == [503, 200]
    engine.release()
    answer = receive(first)
    assert (answer.json["outputs"]["T"], answer.headers["Connection"]) == ([[1, 10]], "close")
    stopping.join()
    with pytest.raises(ConnectionRefusedError):
        call(server.http_port, "/healthz")


def test_a_request_that_outlasts_the_drain_gets_503(start):
    server, engine, _, first = start(drain_timeout=0.05)
    (stopping := threading.Thread(target=server.stop)).start()
    assert_error(receive(first), 503, "UNAVAILABLE")
    engine.release()
    stopping.join()


def test_before_the_model_is_loaded_the_server_is_live_and_not_ready():
    with http_server(None) as server:
        port = server.http_port
        paths = "/healthz", "/v2/health/live", "/readyz", "/v2/health/ready", "/v2/models/model/ready"
        assert [call(port, path, method="HEAD").status for path in paths] == [200, 200, 503, 503, 503]
        assert call(port, "/v1/models").json["models"] == [
            {"name": "model", "revision": None, "ready": False}
        ]
        assert_error(call(port, LOOKUP, {"features": {"T": [1]}}), 503, "UNAVAILABLE", "loading")
        with pytest.raises(InvalidRequest, match="--http-port"):
            Server(Settings(port=0, http_port=port))
        server.swap(served_model()._engine)
        assert [call(port, path).status for path in paths] == [200] * 5


def test_a_refusal_counts_for_the_model_that_the_path_names():
    engines = dict.fromkeys("ab", served_model()._engine)
    with http_server(engines, names=("a", "b")) as server:
        for name in "bbc":
            call(server.http_port, f"/v1/models/{name}/lookup", b"{")
        slots = [counters.REQUESTS["lookup"][status] for status in ("INVALID_ARGUMENT", "NOT_FOUND")]
        blocks = counters.blocks_of(server.counts)
        wait_until(lambda: [[block[slot] for slot in slots] for block in blocks] == [[0, 0], [2, 0], [0, 1]])
