"""Merges requests from all callers into batches, on a compute thread. It knows no transport.

It never waits when idle: a batch is whatever queued while the last one ran, up to a budget of estimated cost.
A request above the budget runs one slice a turn, and goes to the back of the queue after each.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from ragbag.core.errors import DeadlineExceeded, RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.results import Result
from ragbag.runtime.slicing import SlicedRun

log = logging.getLogger(__name__)

DEFAULT_BATCH_COST = 0.01


class Ticket:
    """One validated request, from the queue to its outcome. Times are those of `time.monotonic`."""

    __slots__ = (
        "batched_requests",
        "cancelled",
        "deadline",
        "engine",
        "job",
        "outcome",
        "queued_at",
        "sliced",
        "started_at",
    )

    def __init__(self, engine: Engine, job: Job, deadline: float = math.inf) -> None:
        self.engine = engine
        self.job = job
        self.deadline = deadline
        # Any thread may set this. A ticket that it stops is delivered with no outcome.
        self.cancelled = False
        self.queued_at = monotonic()
        self.started_at: float | None = None
        self.batched_requests = 1
        self.outcome: Result | RagbagError | None = None
        self.sliced: SlicedRun | None = None


class Batcher:
    """Hands every ticket to `deliver` exactly once, on a compute thread, with the others of its batch.

    A `max_batch_cost` of zero runs each request alone and whole. Several `threads` suit an engine that waits.
    """

    def __init__(
        self,
        deliver: Callable[[list[Any]], object],
        *,
        max_batch_cost: float = DEFAULT_BATCH_COST,
        max_delay: float = 0.0,
        threads: int = 1,
    ) -> None:
        self._deliver = deliver
        self._budget = max_batch_cost
        self._max_delay = max_delay
        self._inbox: SimpleQueue[Sequence[Ticket] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="ragbag-compute", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._inbox.put(tickets)

    def run_here(self, tickets: Sequence[Ticket], deliver: Callable[[list[Any]], object]) -> None:
        """Runs tickets on the caller's thread, for work that costs less than handing it over."""
        queue = deque(tickets)
        while queue:
            self._take_turn(queue, deliver)

    def close(self, timeout: float | None = None) -> None:
        """Answers what is queued, and stops."""
        for _ in self._threads:
            self._inbox.put(None)
        for thread in self._threads:
            thread.join(timeout)

    def _work(self) -> None:
        queue: deque[Ticket] = deque()
        is_open = True
        while queue or is_open:
            is_open = is_open and self._receive(queue)
            if queue:
                self._take_turn(queue, self._deliver)

    def _receive(self, queue: deque[Ticket]) -> bool:
        """Queues new tickets, waiting only if there are none or `max_delay` asks. False once closed."""
        inbox = self._inbox
        half_done = queue.pop() if queue and queue[-1].sliced else None
        try:
            while True:
                if not queue and not half_done:
                    tickets = inbox.get()
                elif self._max_delay and not half_done:
                    tickets = inbox.get(timeout=self._patience(queue))
                else:
                    tickets = inbox.get_nowait()
                if tickets is None:
                    return False
                queue.extend(tickets)
        except Empty:
            return True
        finally:
            if half_done:  # what came during its last slice goes before its next
                queue.append(half_done)

    def _patience(self, queue: deque[Ticket]) -> float:
        left = queue[0].queued_at + self._max_delay - monotonic()
        return left if left > 0 and sum(ticket.job.cost for ticket in queue) < self._budget else 0.0

    def _take_turn(self, queue: deque[Ticket], deliver: Callable[[list[Any]], object]) -> None:
        batch, dropped = self._next_batch(queue)
        if dropped:
            deliver(dropped)
        if not batch:
            return
        first = batch[0]
        outcomes: Sequence[Result | RagbagError | None]
        try:
            if 0 < self._budget < first.job.cost:
                first.sliced = first.sliced or SlicedRun(first.engine, first.job, self._budget)
                outcomes = [first.sliced.run_next()]
                if outcomes[0] is None:
                    queue.append(first)
                    return
            else:
                outcomes = first.engine.run([ticket.job for ticket in batch])
        except Exception as error:
            outcomes = [as_ragbag_error(error)] * len(batch)
        size = len(batch)
        for ticket, outcome in zip(batch, outcomes, strict=True):
            ticket.outcome = outcome
            ticket.batched_requests = size
        deliver(batch)

    def _next_batch(self, queue: deque[Ticket]) -> tuple[list[Ticket], list[Ticket]]:
        """The tickets to run now, and those found expired or cancelled on the way."""
        batch: list[Ticket] = []
        dropped: list[Ticket] = []
        now, cost = monotonic(), 0.0
        while queue:
            ticket = queue[0]
            if ticket.cancelled:
                dropped.append(ticket)
            elif ticket.deadline <= now:
                ticket.outcome = DeadlineExceeded(
                    "the deadline passed in the server's queue. Raise the timeout."
                )
                dropped.append(ticket)
            else:
                cost += ticket.job.cost
                if batch and (cost >= self._budget or ticket.engine is not batch[0].engine):
                    break
                ticket.started_at = ticket.started_at or now
                batch.append(ticket)
            queue.popleft()
        return batch, dropped


def as_ragbag_error(error: Exception) -> RagbagError:
    """The error that a caller is told. One that nobody foresaw is also logged."""
    if isinstance(error, RagbagError):
        return error.with_traceback(None)  # its frames would keep the request and the model alive
    log.error("a request failed unexpectedly", exc_info=error)
    return RagbagError(f"the server failed on this request ({type(error).__name__}). Its log has the cause.")
