"""A simulated queue: requests are estimated at 1 ms, and the server answers `capacity` of them a second."""

from collections import deque

import numpy as np
import pytest

from ragbag.server.waiting import Backlog

COST, MAX_WAIT, STEP = 1e-3, 0.25, 0.01


def simulate(arrivals_at, capacity=1000, seconds=8):
    """The waits in the second half, and the number refused."""
    backlog, queue, waits, refused = Backlog(MAX_WAIT), deque(), [], 0
    for step in range(round(seconds / STEP)):
        now = 100 + step * STEP
        for _ in range(arrivals_at(step, len(queue))):
            if backlog.must_shed(now):
                refused += 1
            else:
                queue.append((now, backlog.cost))
                backlog.cost += COST
        batch = [queue.popleft() for _ in range(min(round(capacity * STEP), len(queue)))]
        backlog.cost -= COST * len(batch)
        if batch:
            backlog.learn(batch[-1][1], now - batch[-1][0])
        if step * STEP > seconds / 2:
            waits += [now - arrived for arrived, _ in batch]
    return waits, refused


@pytest.mark.parametrize("load", [1.2, 1.5, 3])
@pytest.mark.parametrize("capacity", [500, 1000, 8000])
def test_overload_waits_about_the_bound_however_wrong_the_estimates(load, capacity):
    waits, _ = simulate(lambda step, queued: round(load * capacity * STEP), capacity)
    assert 0.8 * MAX_WAIT < np.median(waits) < 1.2 * MAX_WAIT
    assert len(waits) >= 0.99 * 4 * capacity


def test_a_burst_and_a_fixed_number_of_callers_are_never_refused():
    assert simulate(lambda step, queued: 1000 * (step % 200 == 0))[1] == 0
    waits, refused = simulate(lambda step, queued: 600 - queued)
    assert (refused, np.median(waits)) == (0, pytest.approx(0.6, abs=0.02))
