"""Runs beside the batcher's queue whatever would hold it up.

A piece that cannot be cut to the budget goes to a lane, by the power of ten of its time. A lane runs one
piece at once, so a piece waits only for those of its own size, and few hold working memory together. A batch
that waits for other machines gets a thread of its own.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

from ragbag.core.errors import RagbagError
from ragbag.core.results import Result
from ragbag.kernels.cpu import use_pool
from ragbag.runtime import spare_threads
from ragbag.runtime.callers import Abandoned, Caller, has_gone, working_for
from ragbag.runtime.tickets import Deliver, Ticket, as_ragbag_error

# Outcomes by their jobs' positions. None is that of a job whose caller has gone.
Answer: TypeAlias = Callable[[Mapping[int, Result | RagbagError | None]], object]

_LANES = 4
# The queue waits this long for other machines, because what arrives meanwhile makes the next batch.
_WAIT_FOR_ANSWERS = 0.005


class WaitingEngine(Protocol):
    """An engine that waits for other machines, so that some jobs of a batch may end long before the rest."""

    def run_each(self, jobs: Sequence[Any], callers: Mapping[int, Caller], answer: Answer) -> None:
        """Answers each job once, from any thread, as soon as it can. It then leaves `callers`."""


class Aside:
    """Delivers each ticket that it is given."""

    def __init__(self, deliver: Deliver, budget: float, pool: int) -> None:
        self._deliver, self._budget, self._pool = deliver, budget, pool
        # A slice may pass the budget by one bag, sequence or row.
        self.longest_slice = 2 * budget
        # Its lock also guards the lanes. A lane exists while a thread serves it.
        self._changed = threading.Condition()
        self._lanes: dict[int, deque[Ticket]] = {}
        self._tasks = 0

    def take_long(self, ticket: Ticket) -> None:
        """Takes a ticket whose next slice is too long for the queue."""
        number = self._lane_of(ticket)
        with self._changed:
            is_served = number in self._lanes
            self._lanes.setdefault(number, deque()).append(ticket)
        if not is_served:
            self._start(partial(self._serve_lane, number))

    def take_waiting(self, engine: WaitingEngine, batch: list[Ticket]) -> None:
        for ticket in batch:
            ticket.batched_requests = len(batch)
        jobs, done = [ticket.job for ticket in batch], threading.Lock()
        done.acquire()
        self._start(partial(self._run_waiting, engine, jobs, dict(enumerate(batch)), done.release))
        done.acquire(timeout=_WAIT_FOR_ANSWERS)

    def take_waiting_slices(self, ticket: Ticket) -> None:
        self._start(partial(self._run_slices, ticket))

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._tasks)

    def _start(self, task: spare_threads.Task) -> None:
        with self._changed:
            self._tasks += 1
        spare_threads.start(partial(self._run_task, task))

    def _run_task(self, task: spare_threads.Task) -> None:
        use_pool(self._pool)
        try:
            task()
        finally:
            with self._changed:
                self._tasks -= 1
                self._changed.notify_all()

    def _lane_of(self, ticket: Ticket) -> int:
        assert ticket.sliced
        return int(min(math.log10(max(ticket.sliced.next_seconds / self.longest_slice, 1)), _LANES - 1))

    def _serve_lane(self, number: int) -> None:
        while ticket := self._next_in(number):
            with working_for(ticket, meanwhile=partial(self._drop_gone, number)):
                has_ended = ticket.run_slice(self._budget)
            if has_ended:
                self._deliver([ticket])
            else:
                self.take_long(ticket)

    def _next_in(self, number: int) -> Ticket | None:
        with self._changed:
            if lane := self._lanes[number]:
                return lane.popleft()
            del self._lanes[number]
        return None

    def _drop_gone(self, number: int) -> None:
        """Those who gave up would otherwise keep their places in the queue until the long piece ends."""
        with self._changed:
            gone = [ticket for ticket in self._lanes[number] if has_gone(ticket)]
            for ticket in gone:
                self._lanes[number].remove(ticket)
        for ticket in gone:
            ticket.fail(Abandoned())
            self._deliver([ticket])

    def _run_slices(self, ticket: Ticket) -> None:
        with working_for(ticket):
            while not ticket.run_slice(self._budget):
                pass
        self._deliver([ticket])

    def _run_waiting(
        self,
        engine: WaitingEngine,
        jobs: Sequence[Any],
        unanswered: dict[int, Ticket],
        done: Callable[[], None],
    ) -> None:
        def answer(outcomes: Mapping[int, Result | Exception | None]) -> None:
            tickets = [unanswered.pop(position) for position in outcomes]
            for ticket, outcome in zip(tickets, outcomes.values(), strict=True):
                if outcome is None or isinstance(outcome, Exception):
                    ticket.fail(outcome or Abandoned())
                else:
                    ticket.outcome = outcome
            if tickets:
                self._deliver(tickets)

        try:
            engine.run_each(jobs, unanswered, answer)
        except Exception as error:
            answer(dict.fromkeys(unanswered, as_ragbag_error(error)))
        finally:
            done()
