"""Batching, deadlines, limits and streams over real gRPC. The kernel is held, so the queue is known."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.bags import model_of
from support.rig import Rig, call_of
from support.served import lookup_of, served_model
from support.server import PATIENCE, wait_until

import ragbag
from ragbag import DeadlineExceeded, InvalidRequest, NotFound, Overloaded, Unavailable
from ragbag.core.requests import lookup_request
from ragbag.server import counters
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.framing import field_head
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.methods import SERVICE
from ragbag.wire.requests import serialize_request

unary_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])


@pytest.fixture(params=["queue", "aio"])
def rig(request):
    with Rig(request.param) as stack:
        yield stack


@unary_and_streamed
def test_three_callers_behind_a_held_request_share_one_execution(rig, stream):
    engine = rig.start()
    asked = [rig.hold(), *(rig.ask(row, stream=stream) for row in (1, 2, 3))]
    rig.wait_for_queue(4)
    engine.release()
    assert [reply.result()["T"].tolist() for reply in asked] == [[[1, 10]], [[2, 20]], [[3, 30]], [[4, 40]]]
    assert engine.sizes == [1, 3]


def test_only_work_cheaper_than_the_hand_off_runs_on_the_event_loop(rig):

    engine, threads = rig.start(max_inline_cost=2.5e-6).release(), []
    run = engine.run
    engine.run = lambda jobs: threads.append(threading.current_thread().name) or run(jobs)
    client = rig.client()
    client.lookup({"T": [1]})
    for count in (2, 3):
        client._submit([lookup_of(1)] * count)[-1].result(PATIENCE)
    assert threads == ["ragbag-server", "ragbag-server", "ragbag-compute"]
    assert engine.sizes == [1, 2, 3]


@unary_and_streamed
def test_requests_that_expire_in_the_queue_never_run(rig, stream):
    engine = rig.start()
    client = rig.client(stream=stream, timeout=0.02)
    first = rig.hold()
    # On a busy machine some expire before they arrive, so this goes on until ten have queued.
    while rig.server.counts[counters.QUEUED] < 11:
        with pytest.raises(DeadlineExceeded):
            client.lookup({"T": [1]})
    time.sleep(0.2)
    engine.release()
    first.result()
    rig.wait_for_queue(0)
    assert engine.sizes == [1]
    assert rig.ended_as("DEADLINE_EXCEEDED") >= 10


@unary_and_streamed
def test_a_cancelled_request_never_runs(rig, stream):
    engine = rig.start()
    rig.hold()

    async def cancel_one():
        async with ragbag.AsyncClient(rig.server.address, stream=stream) as client:
            task = asyncio.create_task(client.lookup({"T": [1]}))
            await asyncio.to_thread(rig.wait_for_queue, 2)
            task.cancel()
            for _ in range(3):  # answered without the kernel, and after the cancellation
                with pytest.raises(NotFound):
                    await client.lookup({"missing": [1]})

    asyncio.run(cancel_one())
    engine.release()
    rig.wait_for_queue(0)
    assert (engine.sizes, rig.ended_as("CANCELLED")) == ([1], 1)


def test_closing_a_stream_cancels_its_requests(rig):
    engine = rig.start()
    rig.hold()
    client = rig.client()
    (pending,) = client._submit([lookup_of(1)])
    rig.wait_for_queue(2)
    client.close()
    assert "is closed" in str(pending.exception())
    wait_until(lambda: len(rig.server._endpoint.traffic.open) == 1, "the stream to end")
    engine.release()
    rig.wait_for_queue(0)
    assert engine.sizes == [1]


@unary_and_streamed
@pytest.mark.parametrize("limit", [{"max_queue": 3}, {"max_queue_size": 3 * 24}], ids=["count", "bytes"])
def test_a_full_queue_refuses_at_once_and_is_not_retried(rig, limit, stream, caplog):
    engine = rig.start(**limit)
    accepted = [rig.hold(), rig.ask(1), rig.ask(2)]
    rig.wait_for_queue(3)
    with pytest.raises(Overloaded, match="queue is full"):
        rig.ask(3, stream=stream).result()
    assert rig.ended_as("RESOURCE_EXHAUSTED") == caplog.text.count("refusing requests") == 1
    engine.release()
    assert [reply.result()["T"][0, 0] for reply in accepted] == [1, 2, 3]
    assert rig.ask(3, stream=stream).result()["T"][0, 0] == 4


def test_calls_that_pile_up_before_a_busy_event_loop_are_shed_as_overload(rig):
    engine = rig.start(max_queue=32, max_inline_cost=1)
    rig.hold()

    async def flood():
        async with ragbag.AsyncClient(rig.server.address) as client:
            calls = [asyncio.create_task(client.lookup({"T": [1]})) for _ in range(250)]
            await asyncio.to_thread(wait_until, lambda: sum(call.done() for call in calls) >= 60)
            engine.release()
            return await asyncio.gather(*calls, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(flood())} == {Overloaded, ragbag.LookupResult}


def test_a_request_larger_than_the_whole_queue_runs_when_that_is_empty(rig):
    rig.start(max_queue_size=1).release()
    assert rig.ask(1).result()["T"][0, 0] == 2


@unary_and_streamed
def test_a_request_past_a_limit_is_refused_before_it_runs(rig, stream):
    engine = rig.start(limits=Limits(max_ids=10, max_steps=5, max_reply_size=1024)).release()
    client = rig.client(stream=stream)
    for message, mistake in {
        "11 ids, but the limit is 10.*--max-ids": lambda: client.lookup({"T": [[1] * 11]}),
        "11 bags": lambda: client.lookup({"T": [[]] * 11}),
        "11 ids to exclude": lambda: client.top_k("item", np.ones(8), exclude=[[1] * 11]),
        "6 steps, but the limit is 5.*--max-steps": lambda: client.encode("rnn", [[1] * 6], table="item"),
        "6 steps": lambda: client.encode("rnn", np.ones((1, 6, 8))),
        "6 sequences": lambda: client.encode("rnn", [[]] * 6, table="item"),
        "1536 bytes, but the limit is 1024.*--max-reply-size": lambda: client.lookup({"wide": [1, 2, 3]}),
        "--max-reply-size": lambda: client.top_k("item", np.ones((3, 8)), k=40),
    }.items():
        with pytest.raises(InvalidRequest, match=message):
            mistake()
    assert not engine.executions
    assert client.lookup({"wide": [[1] * 5] * 2}).matrix.nbytes == 1024


def test_a_small_request_for_a_vast_reply_is_refused(rig):
    rig.start(model_of({"vast": np.zeros((1, 1 << 18), np.float32)}))
    with pytest.raises(InvalidRequest, match=f"the reply would take {10**6 << 20} bytes"):
        rig.client().lookup({"vast": np.zeros((10**6, 0), np.int32)})


@pytest.mark.parametrize("method", ["Lookup", "Encode", "TopK", "Describe"])
def test_malformed_bytes_are_an_invalid_argument(rig, method):
    rig.start()
    with pytest.raises(grpc.RpcError) as failure:
        rig.channel.unary_unary(f"/{SERVICE}/{method}")(b"\xff\xff\xff")
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert ("ragbag-reason", "INVALID_REQUEST") in failure.value.trailing_metadata()


def test_a_long_error_message_does_not_break_the_call(rig):
    rig.start(model_of({"名" * 190 + str(index): np.ones((1, 1), np.float32) for index in range(13)}))
    with pytest.raises(NotFound, match='there is no feature "other"'):
        rig.client().lookup({"other": [0]})


def test_on_a_stream_each_error_answers_only_its_own_call(rig):
    rig.start().release()
    good, bad = (serialize_request(lookup_of(row)).payload for row in (1, 9))
    empty = pb.StreamRequest(calls=[{"id": 4}]).SerializeToString()
    messages = call_of(1, good) + call_of(2, bad) + call_of(3, b"\xff") + empty, b"", call_of(2**64 - 1, good)
    answers = {answer.id: answer for message in rig.raw_stream(*messages) for answer in message.answers}
    assert {key: answer.error.code for key, answer in answers.items()} == {
        1: 0,
        2: 3,
        3: 3,
        4: 3,
        2**64 - 1: 0,
    }
    assert np.frombuffer(answers[1].lookup.values, np.float32).tolist() == [2, 20]
    assert answers[1].lookup.execution.isa == served_model().describe().isa
    assert answers[1].lookup.execution.reduce_range == served_model().reduce_range


def test_an_id_in_use_is_refused(rig):
    rig.start().release()
    call = call_of(7, serialize_request(lookup_of(1)).payload)
    answers = [answer for message in rig.raw_stream(call + call) for answer in message.answers]
    assert [answer.WhichOneof("response") for answer in answers] == ["error", "lookup"]


def test_an_unreadable_message_ends_a_stream_after_its_earlier_calls(rig):
    rig.start().release()
    responses = rig.raw_stream(call_of(1, serialize_request(lookup_of(1)).payload), field_head(1, 99))
    assert next(responses).answers[0].HasField("lookup")
    with pytest.raises(grpc.RpcError) as failure:
        next(responses)
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_an_oversized_message_ends_a_stream_with_an_error(rig):
    rig.start(limits=Limits(max_message_size=1024))
    messages = queue.SimpleQueue()
    responses = rig.channel.stream_stream(f"/{SERVICE}/Stream")(iter(messages.get, None), timeout=PATIENCE)
    # Read first, as clients do: gRPC may end the stream before the headers have left.
    assert ("ragbag-max-message-bytes", "1024") in responses.initial_metadata()
    messages.put(call_of(1, serialize_request(lookup_of(*[1] * 200)).payload))
    messages.put(None)
    with pytest.raises(grpc.RpcError) as failure:
        next(responses)
    assert failure.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_client_that_reads_no_answers_is_no_longer_read(rig):
    engine = rig.start().release()
    payload = serialize_request(lookup_request({"wide": [[]] * 2048}, None, "error")).payload

    def one_at_a_time():
        for call_id in range(200):  # 1 MiB of reply each
            yield call_of(call_id, payload)
            time.sleep(0.002)

    responses = rig.channel.stream_stream(f"/{SERVICE}/Stream")(one_at_a_time(), timeout=PATIENCE)
    engine.wait_until_held()
    time.sleep(1)
    assert sum(engine.sizes) < 100
    assert sum(len(pb.StreamResponse.FromString(message).answers) for message in responses) == 200


def test_health_turns_ready_only_once_there_is_a_model():
    with Server(Settings(port=0)) as server, grpc.insecure_channel(server.address) as channel:

        def statuses():
            check = health_pb2_grpc.HealthStub(channel).Check
            return {check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", SERVICE)}

        assert statuses() == {health_pb2.HealthCheckResponse.NOT_SERVING}
        with (
            ragbag.Client(server.address, retries=0) as client,
            pytest.raises(Unavailable, match="still loading"),
        ):
            client.lookup({"T": [1]})
        server.swap(served_model()._engine)
        assert statuses() == {health_pb2.HealthCheckResponse.SERVING}


@unary_and_streamed
def test_a_client_retries_until_the_server_is_ready(rig, stream):
    rig.server = rig.enter_context(Server(Settings(port=0, transport=rig.transport)))
    rig.threads = rig.enter_context(ThreadPoolExecutor(1))
    asked = rig.ask(1, stream=stream, retries=100)
    wait_until(lambda: rig.ended_as("UNAVAILABLE") >= 2, "two attempts")
    rig.server.swap(served_model()._engine)
    assert asked.result()["T"].tolist() == [[2, 20]]
