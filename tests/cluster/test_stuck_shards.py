"""Only the requests that need a shard wait for it, or fail with it, and no longer than their callers do."""

import math
import time
from contextlib import ExitStack

import numpy as np
import pytest

pytest.importorskip("grpc")

from support.long_calls import DIM, ROWS, history, long_model
from support.served import assert_same_result
from support.server import wait_until
from support.shards import Shards

import ragbag
from ragbag import DeadlineExceeded, Unavailable
from ragbag.cluster.operators import encode
from ragbag.core.requests import encode_request, lookup_request, score_request, top_k_request
from ragbag.runtime.batcher import Batcher, Ticket

# Rows of the split table on the first shard, and on the last.
NEAR, FAR = 1, ROWS - 1


def requests_for(row):
    return [
        lookup_request({"item": [[row]]}, None, "error"),
        encode_request("both", [[row, row]], "item", None, False),
        top_k_request("item", np.ones(DIM), 1, "dot", None, [row]),
        score_request({"history": [[row, row]]}, None),
    ]


class Rig(ExitStack):
    """A batcher in front of a router. `far` is the engine of the shard that holds FAR."""

    def __init__(self, path):
        super().__init__()
        self.shards = self.enter_context(Shards(path, 2))
        self._model = ragbag.load(path)
        self.router, self.delivered = self.shards.router, []
        near, far = self.router.specs[0].plan.pieces["item"]
        assert near.stop > NEAR
        self.far_shard, self.far = far.shard, self.shards.engines[far.shard, 0]
        self.batcher = Batcher(self.delivered.extend, max_batch_cost=10)
        self.callback(self.batcher.close)
        self.callback(self.far.gate.set)

    def submit(self, requests, deadline=math.inf):
        tickets = [Ticket(self.router, self.router.prepare(request), deadline) for request in requests]
        self.batcher.submit(tickets)
        return tickets

    def wait_for(self, tickets):
        wait_until(lambda: set(tickets) <= set(self.delivered))

    def assert_answered(self, tickets):
        self.wait_for(tickets)
        for ticket in tickets:
            assert_same_result(ticket.outcome, self._model._execute(ticket.job.request))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("stuck") / "model.ragbag"
    long_model().save(path)
    return path


@pytest.fixture
def rig(path):
    with Rig(path) as rig:
        yield rig
    assert len(set(rig.delivered)) == len(rig.delivered)


@pytest.fixture
def on_shards(monkeypatch):
    """The tickets that shards' servers take."""
    tickets, submit = [], Batcher.submit

    def record(self, given):
        tickets.extend(ticket for ticket in given if "shard" in ticket.engine.description.revision)
        submit(self, given)

    monkeypatch.setattr(Batcher, "submit", record)
    return tickets


def test_a_stuck_shard_holds_up_neither_later_requests_nor_those_in_the_same_batch(rig):
    rig.far.gate.clear()
    stuck = [rig.submit([request])[0] for request in requests_for(FAR) * 3]
    mixed = rig.submit(requests_for(FAR) + requests_for(NEAR))
    rig.assert_answered(mixed[4:] + rig.submit(requests_for(NEAR)))
    assert not set(stuck + mixed[:4]) & set(rig.delivered)
    rig.far.gate.set()
    rig.assert_answered(stuck + mixed[:4])


def test_a_dead_shard_fails_only_the_requests_of_a_batch_that_need_it(rig):
    rig.shards.servers[rig.far_shard, 0].stop()
    mixed = rig.submit(requests_for(FAR) + requests_for(NEAR) * 2)
    rig.assert_answered(mixed[4:])
    rig.wait_for(mixed)
    assert {type(ticket.outcome) for ticket in mixed[:4]} == {Unavailable}


def test_each_deadline_reaches_the_shard(rig, on_shards):
    now = time.monotonic()
    deadlines = [now + 1000 * (i + 1) for i in range(4)]
    tickets = [
        Ticket(rig.router, rig.router.prepare(r), d)
        for r, d in zip(requests_for(FAR), deadlines, strict=True)
    ]
    rig.batcher.submit(tickets)
    rig.assert_answered(tickets)
    assert sorted(ticket.deadline for ticket in on_shards) == pytest.approx(deadlines, abs=100)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_caller_who_goes_frees_the_router_and_the_shard(rig, on_shards, ending):
    rig.far.gate.clear()
    tickets = rig.submit(requests_for(FAR))
    wait_until(lambda: len(on_shards) == len(tickets))
    for ticket in tickets:
        ticket.cancelled, ticket.deadline = (True, math.inf) if ending == "cancelled" else (False, 0)
    rig.wait_for(tickets)
    assert {type(ticket.outcome) for ticket in tickets} == {
        DeadlineExceeded if ending == "expired" else type(None)
    }
    wait_until(lambda: all(ticket.cancelled for ticket in on_shards))


def test_a_long_encode_fetches_its_rows_in_parts_and_counts_what_it_holds(rig, monkeypatch):
    steps, step_bytes = 6000, 4 * DIM
    monkeypatch.setattr(encode, "FETCH_BYTES", 1000 * step_bytes)
    forward, both = rig.submit(
        [encode_request(name, history(steps), "item", None, True) for name in ("lstm", "both")]
    )
    rig.assert_answered([forward, both])
    assert (forward.job.held_bytes, both.job.held_bytes) == (3 * 1000 * step_bytes, 3 * steps * step_bytes)
    for engine in rig.shards.engines.values():
        engine.batches.clear()
    rig.router.encode("gru", history(steps), table="item")
    fetched = [len(r.bags.values) for engine in rig.shards.engines.values() for (r,) in engine.batches]
    assert sum(fetched) == steps
    assert max(fetched) <= 1001


def test_rows_that_shards_send_count_for_every_operator(rig):
    row = 4 * DIM
    held = {
        # A row from each piece, for each bag.
        2 * 5 * row: lookup_request({"item": [[NEAR, FAR]] * 5}, None, "error"),
        3 * 70 * row: encode_request("lstm", history(70), "item", None, False),
        2 * 90 * row: score_request({"history": history(90)}, None),
        0: lookup_request({"wide": [[1]]}, None, "error"),
    }
    assert [rig.router.prepare(request).held_bytes for request in held.values()] == list(held)
    search = rig.router.prepare(top_k_request("item", np.ones(DIM), 9, "dot", None))
    assert search.held_bytes == 2 * search.reply_bytes
