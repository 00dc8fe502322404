"""What cannot be cut to the budget runs beside the queue, and stops when its caller has gone."""

import time
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.held import HeldEngine
from support.long_calls import LONG_CALLS, checking_always, history, long_bag, long_model
from support.served import assert_same_result, lookup_of, requests, served_model
from support.server import wait_until

from ragbag import DeadlineExceeded
from ragbag.core.requests import encode_request, lookup_request, score_request, top_k_request
from ragbag.runtime.batcher import Batcher, Ticket

UNCUT = [name for name in LONG_CALLS if name not in ("lstm", "gru")]


@contextmanager
def batching(*held, **options):
    """Yields a function that submits a request, and the list of tickets that have been delivered."""
    delivered = []
    batcher = Batcher(delivered.extend, **options)

    def submit(engine, request):
        ticket = Ticket(engine, engine.prepare(request))
        batcher.submit([ticket])
        return ticket

    try:
        with checking_always():
            yield submit, delivered
    finally:
        for engine in held:
            engine.release()
        batcher.close()
    assert len(set(delivered)) == len(delivered)


@pytest.mark.parametrize("ending", ["answered", "cancelled", "expired"])
@pytest.mark.parametrize("name", UNCUT)
def test_others_are_served_beside_a_long_piece_which_stops_if_its_caller_goes(name, ending):
    graph, request = LONG_CALLS[name]
    slow = HeldEngine(long_model(graph), lambda _: 20.0)
    with batching(slow) as (submit, delivered):
        long = submit(slow, request)
        slow.wait_until_held()
        small = submit(served_model()._engine, lookup_of(1))
        assert wait_until(lambda: delivered) == [small]
        long.cancelled = ending == "cancelled"
        if ending == "expired":
            long.deadline = time.monotonic()
        slow.release()
        wait_until(lambda: long in delivered)
    if ending == "answered":
        assert_same_result(long.outcome, long_model(graph)._execute(request))
    else:
        assert type(long.outcome) is (DeadlineExceeded if ending == "expired" else type(None))


def test_a_long_piece_waits_only_for_those_of_its_own_size():
    slow, medium = HeldEngine(long_model(), lambda _: 5.0), HeldEngine(long_model(), lambda _: 0.05).release()
    with batching(slow) as (submit, delivered):
        first, second, third = (submit(engine, long_bag(3)) for engine in (slow, slow, medium))
        slow.wait_until_held()
        assert wait_until(lambda: delivered) == [third]
        assert slow.sizes == [1]
    assert delivered == [third, first, second]


def test_a_caller_who_gives_up_behind_a_long_piece_is_dropped_before_it_ends():
    slow = HeldEngine(long_model(), lambda _: 5.0)
    with batching(slow) as (submit, delivered):
        first, second = submit(slow, long_bag()), submit(slow, long_bag())
        small = submit(served_model()._engine, lookup_of(1))
        wait_until(lambda: delivered)
        second.cancelled = True
        slow.release()
        wait_until(lambda: first in delivered)
    assert (delivered, second.outcome) == ([small, second, first], None)


@pytest.mark.parametrize("stays", [False, True])
def test_a_batch_that_was_thought_cheap_stops_only_when_all_of_its_callers_have_gone(stays):
    gate, engine = HeldEngine(served_model()), HeldEngine(long_model())
    with batching(gate, engine) as (submit, delivered):
        submit(gate, lookup_of(1))
        gate.wait_until_held()
        first, second = submit(engine, long_bag()), submit(engine, long_bag())
        gate.release()
        engine.wait_until_held()
        first.cancelled, second.cancelled = True, not stays
        engine.release()
        wait_until(lambda: second in delivered)
    assert engine.sizes == [2]
    assert (second.outcome is not None) == stays


def work_in(request):
    """Counts one for each id, step, query or row."""
    if hasattr(request, "bags"):
        return float(len(request.bags.values))
    if hasattr(request, "inputs"):
        return float(len(request.inputs["history"]))
    return float(len(request.queries) if hasattr(request, "queries") else request.lengths.sum())


def on_threads(model, threads, cost_of=work_in):
    engine = HeldEngine(model, cost_of)
    engine.threads = threads
    return engine


SHORT, LONG = np.ones((3200, 1), np.int64), np.ones((32, 100), np.int64)


@pytest.mark.parametrize(
    ("request_", "slices"),
    [
        (lookup_request({"item": SHORT}, None, "error"), 10),
        (encode_request("both", SHORT, "item", None, False), 10),
        (top_k_request("item", np.ones((3200, 8)), 1, "dot", None), 10),
        (score_request({"history": SHORT}, None), 10),
        # Each slice takes some steps of all these, so that no thread is idle.
        (encode_request("lstm", LONG, "item", None, True), 10),
        # Threads cannot share one sequence.
        (encode_request("lstm", history(100), "item", None, True), 10),
        (lookup_request({"item": SHORT[:300]}, None, "error"), 1),
    ],
)
def test_slices_are_sized_for_the_threads(request_, slices):
    engine = on_threads(long_model(), 32).release()
    with batching(max_batch_cost=10) as (submit, _):
        ticket = submit(engine, request_)
    assert slices - 1 <= len(engine.executions) <= slices + (slices > 1)
    assert_same_result(ticket.outcome, long_model()._execute(request_))


def test_a_batch_is_sized_for_the_threads_that_its_jobs_can_use():
    engine = on_threads(served_model(), 8)
    with batching(engine, max_batch_cost=10) as (submit, _):
        submit(engine, lookup_of(0))
        engine.wait_until_held()
        for _ in range(6):
            submit(engine, lookup_of(*[1] * 25))
        for _ in range(2):
            submit(engine, lookup_request({"T": [[1] * 8] * 3}, None, "error"))
    assert engine.sizes == [1, 3, 3, 1, 1]


@given(requests, st.sampled_from([0.5, 2]), st.integers(2, 3))
def test_slices_for_several_threads_give_the_same_bits_as_the_whole(request, budget, threads):
    engine = on_threads(served_model(), threads, lambda part: work_in(part) + 1).release()
    with batching(max_batch_cost=budget) as (submit, _):
        ticket = submit(engine, request)
    assert_same_result(ticket.outcome, served_model()._execute(request))


def test_a_score_tells_the_steps_of_its_longest_recurrence():
    request = score_request({"history": np.ones((3, 70), np.int64)}, None)
    steps = [long_model(graph)._engine.prepare(request).recurrent_steps for graph in ("recurrence", "dense")]
    assert steps == [70, 0]
