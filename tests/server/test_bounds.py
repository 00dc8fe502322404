"""No caller holds the loop, or more than its share of memory or of the queue."""

import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from support.raw_caller import RawCaller
from support.rig import LOOKUP, Rig, call_of, payload_of
from support.server import PATIENCE, wait_until

from ragbag import DeadlineExceeded, InvalidRequest, Overloaded
from ragbag.core.requests import lookup_request
from ragbag.server import counters, traffic, uploads
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.methods import SERVICE
from ragbag.wire.requests import serialize_request

MIB = 1 << 20
FOUR_MIB_OF_BAGS = {"wide": np.zeros((8192, 0), np.int32)}
STREAM = f"/{SERVICE}/Stream"


@pytest.fixture(params=["queue", "aio"])
def rig(request):
    with Rig(request.param) as stack:
        yield stack


def held_bytes(rig):
    return rig.server._endpoint.traffic.nbytes


@pytest.mark.parametrize("path", [LOOKUP, STREAM], ids=["unary", "stream"])
def test_a_reply_counts_until_it_is_read_or_its_caller_leaves(rig, monkeypatch, path):
    monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", PATIENCE)
    rig.start(max_queue_size=10 * MIB).release()
    payload = serialize_request(lookup_request(FOUR_MIB_OF_BAGS, None, "error")).payload
    message = payload if path == LOOKUP else call_of(1, payload)
    callers = [RawCaller(rig, path).send(message, is_last=True) for _ in range(6)]
    wait_until(lambda: rig.ended_as("OK") + rig.ended_as("RESOURCE_EXHAUSTED") == 6)
    assert rig.ended_as("OK") == 2
    client = rig.client()
    with pytest.raises(Overloaded, match="queue is full"):
        client.lookup(FOUR_MIB_OF_BAGS)
    assert client.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
    for caller in callers:
        caller.close()
    wait_until(lambda: not held_bytes(rig))
    assert client.lookup(FOUR_MIB_OF_BAGS).matrix.nbytes == 4 * MIB


@pytest.mark.parametrize("path", [LOOKUP, STREAM], ids=["unary", "stream"])
def test_a_stalled_reader_makes_way_for_others_and_is_dropped_at_last(monkeypatch, path):
    monkeypatch.setattr(traffic, "_STALL_WHEN_FULL", 0)
    with Rig("queue") as rig:
        rig.start(max_queue_size=10 * MIB).release()
        payload = serialize_request(lookup_request(FOUR_MIB_OF_BAGS, None, "error")).payload
        for _ in range(2):
            RawCaller(rig, path).send(payload if path == LOOKUP else call_of(1, payload), is_last=True)
        wait_until(lambda: rig.ended_as("OK") == 2)
        assert rig.client().lookup(FOUR_MIB_OF_BAGS).matrix.nbytes == 4 * MIB
        wait_until(lambda: held_bytes(rig) // MIB == 4, "one stalled reader to be left")
        monkeypatch.setattr(traffic, "_STALL", 0)
        wait_until(lambda: not rig.server._endpoint.traffic.open, "the other to be dropped")


@pytest.mark.skipif(not uploads._heap_meter(), reason="needs glibc 2.33")
@pytest.mark.parametrize("path", [LOOKUP, STREAM], ids=["unary", "stream"])
def test_messages_that_never_end_are_dropped_once_they_hold_too_much(rig, path, caplog):
    rig.start(max_queue_size=16 * MIB, limits=Limits(max_message_size=8 * MIB)).release()
    idle = rig.client(stream=True, retries=0)
    idle.lookup({"T": [1]})
    callers = [RawCaller(rig, path) for _ in range(8)]
    wait_until(lambda: rig.server._endpoint._uploads._baseline and len(rig.server._endpoint.traffic.open) > 8)
    for caller in callers:
        with suppress(ConnectionError):
            caller.send(bytes(7 * MIB), missing=1)
    wait_until(lambda: len(rig.server._endpoint.traffic.open) <= 1, "the uploads to be dropped")
    assert f"dropping {8 if path == LOOKUP else 9} calls: too many large messages" in caplog.text
    wait_until(lambda: not rig.server._endpoint._uploads.refusal)
    assert rig.client().lookup({"T": [1]})["T"].tolist() == [[2, 20]]


def checking_threads(engine):
    threads, prepare = [], engine.prepare
    engine.prepare = lambda request: threads.append(threading.current_thread().name[:13]) or prepare(request)
    return threads


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
def test_a_message_that_is_large_or_has_many_fields_is_checked_off_the_loop(rig, stream):
    threads = checking_threads(rig.start().release())
    listed = pb.LookupRequest(features=["T"], ids={"values": [1] * 70_000}, lengths={"values": [70_000]})
    large = serialize_request(lookup_request({"T": np.ones((1, 600_000), np.int32)}, None, "error")).payload
    for payload, total in ((payload_of(1), 2), (listed.SerializeToString(), 140_000), (large, 1_200_000)):
        if stream:
            reply = next(rig.raw_stream(call_of(1, payload))).answers[0].lookup
        else:
            reply = pb.LookupResponse.FromString(rig.channel.unary_unary(LOOKUP)(payload))
        assert np.frombuffer(reply.values, np.float32)[0] == total
    assert threads == ["ragbag-server", "ragbag-decode", "ragbag-decode"]


def test_others_are_answered_while_a_message_of_many_calls_is_checked(rig):
    engine, may_go_on = rig.start().release(), threading.Event()
    prepare = engine.prepare
    engine.prepare = lambda request: (len(request.bags.values) == 1 or may_go_on.wait()) and prepare(request)
    rig.callback(may_go_on.set)
    responses = rig.raw_stream(b"".join(call_of(number, payload_of(1, 2)) for number in range(900)))
    wait_until(lambda: held_bytes(rig))
    assert rig.client().lookup({"T": [1]})["T"].tolist() == [[2, 20]]
    may_go_on.set()
    answers = [answer for message in responses for answer in message.answers]
    assert sorted(answer.id for answer in answers if answer.HasField("lookup")) == list(range(900))


def queue_up(rig, count):
    queued = rig.server.counts[counters.QUEUED]
    calls = [rig.channel.unary_unary(LOOKUP).future(payload_of(1)) for _ in range(count)]
    wait_until(lambda: rig.server.counts[counters.QUEUED] - queued + sum(c.done() for c in calls) == count)
    return calls


@pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])
def test_a_deadline_that_would_pass_in_the_queue_is_refused_at_once(rig, stream):
    engine = rig.start(max_batch_cost=100, max_wait=0)
    engine._cost_of = lambda request: 40
    waiting = queue_up(rig, 2)
    with pytest.raises(DeadlineExceeded, match="queue takes about 80 s"):
        rig.client(stream=stream, timeout=PATIENCE).lookup({"T": [1]})
    engine.release()
    assert [call.code() for call in waiting] == [grpc.StatusCode.OK] * 2


def test_a_burst_may_pass_the_longest_wait_but_a_queue_that_keeps_growing_is_cut(rig):
    engine = rig.start(max_batch_cost=100, max_wait=2)
    engine._cost_of = lambda request: 1
    burst = rig.client(timeout=None)._submit([lookup_request({"T": [1]}, None, "error")] * 8)
    rig.wait_for_queue(8)
    time.sleep(0.6)
    later = queue_up(rig, 6)
    refused = [call for call in later if call.done()]
    assert len(refused) >= 4
    assert all(call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED for call in refused)
    assert "--max-wait" in refused[0].details()
    engine.release()
    assert all(call.result(PATIENCE) for call in burst)
    rig.wait_for_queue(0)
    assert rig.client().lookup({"T": [1]})["T"].tolist() == [[2, 20]]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"held_bytes": 2 * MIB}, f"fetched rows would take {2 * MIB} bytes.*--max-queue-size"),
        ({"recurrent_steps": 6}, "6 steps in one row, but the limit is 5.*--max-steps"),
    ],
)
def test_what_a_job_holds_or_repeats_inside_counts_against_the_limits(rig, extra, message):
    engine = rig.start(max_queue_size=MIB, limits=Limits(max_steps=5))
    prepare = engine.prepare
    engine.prepare = lambda request: SimpleNamespace(**vars(prepare(request)), **extra)
    with pytest.raises(InvalidRequest, match=message):
        rig.client().lookup({"T": [1]})
