import time
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bags import T, model_of
from support.held import HeldEngine
from support.served import assert_same_result, lookup_of, requests, served_model
from support.server import wait_until

from ragbag import DeadlineExceeded, RagbagError
from ragbag.core.requests import encode_request, top_k_request
from ragbag.runtime.batcher import Batcher, Ticket


def work_in(request):
    """Counts one for each id, step or query."""
    if hasattr(request, "bags"):
        return float(len(request.bags.values))
    return float(len(request.queries) if hasattr(request, "queries") else request.lengths.sum())


class Driver:
    def __init__(self, **options):
        self.delivered = []
        self.batcher = Batcher(self.delivered.extend, **options)

    def submit(self, engine, request, **ticket_options):
        ticket = Ticket(engine, engine.prepare(request), **ticket_options)
        self.batcher.submit([ticket])
        return ticket


@contextmanager
def behind_a_held_request(engine, **options):
    """What the body submits is queued while a first request is in the kernel. All are answered after it."""
    driver = Driver(**options)
    driver.submit(engine, lookup_of(0))
    engine.wait_until_held()
    yield driver
    engine.release()
    driver.batcher.close()


@given(st.lists(requests, min_size=1, max_size=6))
def test_requests_of_every_kind_merge_and_keep_their_bits(batch):
    engine = HeldEngine(served_model())
    with behind_a_held_request(engine) as driver:
        tickets = [driver.submit(engine, request) for request in batch]
    assert engine.sizes == [1, len(batch)]
    for ticket, request in zip(tickets, batch, strict=True):
        assert ticket.batched_requests == len(batch)
        assert_same_result(ticket.outcome, served_model()._execute(request))


@pytest.mark.parametrize(("budget", "sizes"), [(2.5, [1, 2, 2, 1]), (0, [1] * 6), (100, [1, 5])])
def test_a_batch_stops_at_the_budget(budget, sizes):
    engine = HeldEngine(served_model(), work_in)
    with behind_a_held_request(engine, max_batch_cost=budget) as driver:
        for _ in range(5):
            driver.submit(engine, lookup_of(1))
    assert engine.sizes == sizes


def test_expired_and_cancelled_requests_never_run():
    engine = HeldEngine(served_model())
    with behind_a_held_request(engine) as driver:
        expired = driver.submit(engine, lookup_of(1), deadline=time.monotonic())
        cancelled, kept = driver.submit(engine, lookup_of(2)), driver.submit(engine, lookup_of(3))
        cancelled.cancelled = True
    assert engine.executions[1:] == [[kept.job.request]]
    assert isinstance(expired.outcome, DeadlineExceeded)
    assert cancelled.outcome is None
    assert len(driver.delivered) == 4


def test_a_batch_never_spans_two_revisions():
    old, new = HeldEngine(served_model()), HeldEngine(model_of({"T": 2 * T})).release()
    with behind_a_held_request(old) as driver:
        tickets = [driver.submit(engine, lookup_of(1)) for engine in (old, new, new)]
    assert (old.sizes, new.sizes) == ([1, 1], [2])
    assert [ticket.outcome["T"].tolist() for ticket in tickets] == [[[2, 20]], [[4, 40]], [[4, 40]]]


def test_max_delay_waits_for_company_until_the_budget_is_met():
    engine = HeldEngine(served_model(), work_in).release()
    driver = Driver(max_batch_cost=3.5, max_delay=3600)
    for _ in range(4):
        driver.submit(engine, lookup_of(1))
        time.sleep(0.01)
    wait_until(lambda: driver.delivered)
    driver.batcher.close()
    assert engine.sizes == [3, 1]


def test_a_lone_request_runs_when_max_delay_is_over():
    driver = Driver(max_delay=0.02)
    ticket = driver.submit(served_model()._engine, lookup_of(1))
    wait_until(lambda: driver.delivered)
    driver.batcher.close()
    assert ticket.started_at - ticket.queued_at >= 0.02


def test_an_engine_that_raises_fails_its_batch_and_not_the_batcher():
    broken, driver = HeldEngine(served_model()), Driver()
    broken.run = lambda jobs: 1 / 0
    failed, later = driver.submit(broken, lookup_of(1)), driver.submit(served_model()._engine, lookup_of(1))
    driver.batcher.close()
    assert type(failed.outcome) is RagbagError
    assert "ZeroDivisionError" in str(failed.outcome)
    assert later.outcome["T"].tolist() == [[2, 20]]


@pytest.mark.parametrize("budget", [0.5, 3, 10])
@given(request=requests)
def test_slices_give_the_same_bits_as_the_whole(request, budget):
    engine, driver = (
        HeldEngine(served_model(), lambda part: work_in(part) + 1).release(),
        Driver(max_batch_cost=budget),
    )
    ticket = driver.submit(engine, request)
    driver.batcher.close()
    assert_same_result(ticket.outcome, served_model()._execute(request))


OVERSIZED = {
    "bags": lookup_of(*[1] * 100),
    "sequences": encode_request("both", [[1]] * 100, "item", None, False),
    "steps": encode_request("rnn", [[1] * 100], "item", None, True),
    "queries": top_k_request("item", np.ones((100, 8)), 3, "dot", None),
}


@pytest.mark.parametrize("cut_between", OVERSIZED)
def test_a_small_request_waits_for_only_one_slice_of_an_oversized_one(cut_between):
    engine, driver = HeldEngine(served_model(), work_in), Driver(max_batch_cost=10)
    large = driver.submit(engine, OVERSIZED[cut_between])
    engine.wait_until_held()
    small = driver.submit(engine, lookup_of(3))
    engine.release()
    driver.batcher.close()
    assert engine.executions[1] == [small.job.request]
    assert max(work_in(request) for (request,) in engine.executions) <= 11
    assert driver.delivered == [small, large]


def test_a_cancelled_request_runs_no_further_slice():
    engine, driver = HeldEngine(served_model(), work_in), Driver(max_batch_cost=10)
    ticket = driver.submit(engine, OVERSIZED["bags"])
    engine.wait_until_held()
    ticket.cancelled = True
    engine.release()
    driver.batcher.close()
    assert (engine.sizes, ticket.outcome) == ([1], None)


def test_a_search_is_not_cut_where_each_slice_would_repeat_the_scan():
    engine = HeldEngine(served_model(), lambda request: 1000 + work_in(request)).release()
    driver = Driver(max_batch_cost=10)
    driver.submit(engine, OVERSIZED["queries"])
    driver.batcher.close()
    assert len(engine.executions) <= 2
