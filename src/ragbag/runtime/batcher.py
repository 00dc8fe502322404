"""Merges requests from all callers into batches, on a compute thread. It knows no transport.

It never waits when idle: a batch is whatever queued while the last one ran, up to a budget of estimated cost.
A request above the budget runs one slice a turn, and goes to the back of the queue after each. What cannot
be cut that small, or waits for other machines, runs aside.
"""

import math
import threading
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from ragbag.core.errors import DeadlineExceeded
from ragbag.kernels.cpu import use_pool
from ragbag.runtime.aside import Aside
from ragbag.runtime.callers import Abandoned, Company, working_for
from ragbag.runtime.slicing import elapsed_seconds, threads_of
from ragbag.runtime.tickets import Deliver, Ticket, as_ragbag_error

__all__ = ["DEFAULT_BATCH_COST", "Batcher", "Ticket", "as_ragbag_error"]

DEFAULT_BATCH_COST = 0.01


class Batcher:
    """Hands every ticket to `deliver` exactly once, on any thread, with those that ended with it.

    `max_batch_cost` is in seconds on the engine's threads. Zero runs each request alone and whole.
    """

    def __init__(
        self,
        deliver: Deliver,
        *,
        max_batch_cost: float = DEFAULT_BATCH_COST,
        max_delay: float = 0.0,
        threads: int = 1,
        pool: int = 0,
    ) -> None:
        self._deliver = deliver
        self._budget = max_batch_cost
        self._costly = max_batch_cost or math.inf
        self._max_delay = max_delay
        self._pool = pool
        self._aside = Aside(deliver, max_batch_cost, pool)
        self._inbox: SimpleQueue[Sequence[Ticket] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="ragbag-compute", daemon=True) for _ in range(threads)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, tickets: Sequence[Ticket]) -> None:
        self._inbox.put(tickets)

    def run_here(self, tickets: Sequence[Ticket], deliver: Deliver) -> None:
        """Runs tickets on the caller's thread, for work that costs less than handing it over."""
        queue = deque(tickets)
        while queue:
            self._take_turn(queue, deliver, None)

    def close(self, timeout: float | None = None) -> None:
        """Answers what is queued, and stops."""
        for _ in self._threads:
            self._inbox.put(None)
        for thread in self._threads:
            thread.join(timeout)

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _work(self) -> None:
        use_pool(self._pool)
        queue: deque[Ticket] = deque()
        is_open, running = True, Company()
        with working_for(running):
            while queue or is_open:
                is_open = is_open and self._receive(queue)
                if queue:
                    self._take_turn(queue, self._deliver, running)
                    running.members = ()
        self._aside.wait_until_idle()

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
        room = self._budget * threads_of(queue[0].engine)
        return left if left > 0 and sum(ticket.job.cost for ticket in queue) < room else 0.0

    def _take_turn(self, queue: deque[Ticket], deliver: Deliver, running: Company | None) -> None:
        """`running` is whom a compute thread works for. Without it, nothing leaves this thread."""
        batch, dropped, must_cut = self._next_batch(queue)
        if dropped:
            deliver(dropped)
        if not batch:
            return
        engine: Any = batch[0].engine
        if running is not None:
            running.members = batch
            if hasattr(engine, "run_each"):
                if must_cut:
                    return self._aside.take_waiting_slices(batch[0])
                return self._aside.take_waiting(engine, batch)
        if must_cut:
            return self._run_slice(batch[0], queue, deliver, may_leave=running is not None)
        size = len(batch)
        try:
            for ticket, outcome in zip(batch, engine.run([ticket.job for ticket in batch]), strict=True):
                ticket.outcome = outcome
                ticket.batched_requests = size
        except Exception as error:
            told = error if isinstance(error, Abandoned) else as_ragbag_error(error)
            for ticket in batch:
                ticket.fail(told)
                ticket.batched_requests = size
        deliver(batch)

    def _run_slice(self, ticket: Ticket, queue: deque[Ticket], deliver: Deliver, *, may_leave: bool) -> None:
        longest = self._aside.longest_slice if may_leave else math.inf
        if ticket.run_slice(self._budget, longest):
            deliver([ticket])
        elif ticket.sliced and ticket.sliced.next_seconds > longest:
            self._aside.take_long(ticket)
        else:
            queue.append(ticket)

    def _next_batch(self, queue: deque[Ticket]) -> tuple[list[Ticket], list[Ticket], bool]:
        """The tickets to run now, and those found expired or cancelled on the way.

        The last value tells whether the batch is one ticket that must be cut.
        """
        batch: list[Ticket] = []
        dropped: list[Ticket] = []
        now, total, budget, costly = monotonic(), 0.0, self._budget, self._costly
        engine, must_cut = None, False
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
                cost = ticket.job.cost
                total += cost if cost <= costly else self._cost_on_threads(ticket)
                if engine is None:
                    engine, must_cut = ticket.engine, total == math.inf
                elif ticket.engine is not engine or (
                    total >= budget and total >= budget * threads_of(engine)
                ):
                    break
                ticket.started_at = ticket.started_at or now
                batch.append(ticket)
            queue.popleft()
        return batch, dropped, must_cut

    def _cost_on_threads(self, ticket: Ticket) -> float:
        """Threads that a job leaves idle count too. It is infinite for a job that must be cut."""
        seconds = math.inf if ticket.sliced else elapsed_seconds(ticket.job, ticket.engine)
        return seconds * threads_of(ticket.engine) if seconds <= self._budget else math.inf
