"""Answers one model's requests under the server's limits, batching and metrics. It knows no transport.

Everything here runs on the transport's loop, unless it says otherwise.
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import DeadlineExceeded, Overloaded, RagbagError, Unavailable, quoted
from ragbag.core.protocol import Engine
from ragbag.core.requests import Request
from ragbag.runtime.batcher import Batcher, Ticket
from ragbag.runtime.keys import MappedJob
from ragbag.server import counters
from ragbag.server.settings import Settings
from ragbag.server.skipped import SkipCounter
from ragbag.server.traffic import Traffic
from ragbag.server.waiting import Backlog
from ragbag.wire.errors import RevisionMismatch
from ragbag.wire.limits import past_limit
from ragbag.wire.operators import METHOD_OF_REQUEST

log = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down. Try again shortly."
_SECONDS_BETWEEN_WARNINGS = 60.0


class Call(Ticket):
    """A valid request. Once it is admitted, `on_done` is called with it once, however it ends."""

    __slots__ = ("cost_ahead", "id", "method", "nbytes", "on_done", "service", "turn_cost")

    id: int
    service: "Service"
    method: str
    nbytes: int
    # What it makes a later request wait, and what it found in the queue.
    turn_cost: float
    cost_ahead: float
    on_done: Callable[["Call"], object]


class Service:
    def __init__(self, name: str, settings: Settings, counts: Any, traffic: Traffic) -> None:
        self.name = name
        self.settings = settings
        self.limits = settings.limits
        self.draining = False
        self.queued = self.queued_bytes = 0
        self._counts = counts
        self.traffic = traffic
        self._next_warning = 0.0
        self._skips = SkipCounter()
        self._engine: Engine | None = None
        self._backlog = Backlog(settings.max_wait)
        # Admitted, and not yet handed to the batcher.
        self._arrivals: list[Call] = []
        self._arrivals_cost = self._max_inline_cost = 0.0
        # A costlier request is sliced, and lets others run in between.
        self._longest_turn = settings.max_batch_cost or math.inf
        self._batcher = Batcher(
            partial(traffic.soon, self._finish),
            max_batch_cost=settings.max_batch_cost,
            max_delay=settings.max_delay,
            threads=settings.batch_threads,
            # Else a busy model would keep the kernels' threads, and leave each of the others a single one.
            pool=settings.model_names.index(name),
        )
        self._subject = f"model {quoted(name)}: " if settings.names else ""
        self._full = Overloaded(
            f"{self._subject}the queue is full ({settings.max_queue} requests, or "
            f"{settings.max_queue_size} bytes). Send fewer at a time, or raise --workers, --max-queue or "
            "--max-queue-size."
        )
        self._too_slow = Overloaded(
            f"{self._subject}requests come faster than they are answered, and the queue takes over "
            f"{settings.max_wait:g} s. Send fewer, or raise --workers or --max-wait."
        )

    @property
    def is_loaded(self) -> bool:
        return self._engine is not None

    def swap(self, engine: Engine) -> None:
        """New requests go to `engine`. Queued ones finish on the engine that accepted them."""
        self._engine = engine
        may_wait = self.settings.max_delay or engine.description.placement == "disk"
        self._max_inline_cost = 0.0 if may_wait else self.settings.max_inline_cost

    def engine(self, revision: str = "") -> Engine:
        """Any thread may ask."""
        engine = self._engine
        if self.draining:
            raise Unavailable(SHUTTING_DOWN)
        if engine is None:
            raise Unavailable(f"{self._subject}the server is still loading its model. Try again shortly.")
        if revision and revision != engine.description.revision:
            raise RevisionMismatch(
                f"the request is pinned to revision {quoted(revision)}, but the server has "
                f"{quoted(engine.description.revision)}."
            )
        return engine

    def describe(self, revision: str = "") -> Description:
        return self.engine(revision).description

    def check(self, request: Request, engine: Engine, deadline: float, max_reply: int = 0) -> Call:
        """Validates a request, on any thread. It takes no place in the queue yet."""
        method = METHOD_OF_REQUEST[type(request)]
        nbytes = method.check_limits(request, self.limits)
        job = engine.prepare(request)
        reply = job.reply_bytes
        if reply > self.limits.max_reply_size:
            raise past_limit(
                f"the reply would take {reply} bytes", self.limits.max_reply_size, "--max-reply-size"
            )
        if 0 < max_reply < reply:
            raise past_limit(
                f"the reply would take {reply} bytes", max_reply, "the client's max_message_size"
            )
        if steps := getattr(job, "recurrent_steps", 0):
            self.limits.check_steps(steps, "steps in one row")
        fetched, room = getattr(job, "held_bytes", 0), self.settings.max_queue_size
        if fetched > room:
            raise past_limit(
                f"the request's fetched rows would take {fetched} bytes", room, "--max-queue-size"
            )
        call = Call(engine, job, deadline)
        call.service, call.method, call.nbytes = self, method.field, nbytes + reply + fetched
        return call

    def overload(self) -> Overloaded | None:
        """The refusal, if no request would be admitted. Handlers ask before they spend time on one."""
        if not self.queued or self.draining:
            return None
        if self.queued >= self.settings.max_queue:
            return self._full
        return self._too_slow if self._backlog.must_shed(monotonic()) else None

    def admit(self, call: Call, on_done: Callable[[Call], object]) -> RagbagError | None:
        """Queues the call, or returns why not. It runs once the loop has nothing more to hand over."""
        backlog = self._backlog
        if self.draining:
            return Unavailable(SHUTTING_DOWN)
        if self.queued:
            if refusal := self.overload():
                return refusal
            if call.queued_at + backlog.wait > call.deadline:
                return DeadlineExceeded(
                    f"the queue takes about {backlog.wait:.3g} s, so the deadline would pass in it. "
                    "Raise the timeout, or send fewer."
                )
        if not self.traffic.make_room(call.nbytes, self.queued_bytes):
            return self._full
        cost = call.job.cost
        call.on_done, call.cost_ahead, call.turn_cost = on_done, backlog.cost, min(cost, self._longest_turn)
        backlog.cost += call.turn_cost
        self.queued += 1
        self.queued_bytes += call.nbytes
        self._arrivals.append(call)
        self._arrivals_cost += cost
        return None

    def flush(self) -> None:
        """Starts what has been admitted. `on_done` may be called before this returns."""
        calls, cost = self._arrivals, self._arrivals_cost
        if not calls:
            return
        self._arrivals, self._arrivals_cost = [], 0.0
        self._counts[counters.QUEUED] = self.queued
        if cost < self._max_inline_cost and self.queued == len(calls):
            self._batcher.run_here(calls, self._finish)
        else:
            self._batcher.submit(calls)

    def flush_if_enough(self) -> None:
        """Work that fills the queue, or goes to the compute thread in any case, should not wait for more."""
        if self._arrivals_cost >= self._max_inline_cost > 0 or self.queued >= self.settings.max_queue:
            self.flush()

    def count_refusal(self, method: str, error: RagbagError) -> None:
        """Counts a request that was never admitted. `method` is one of `counters.METHOD_LABELS`."""
        self._counts[counters.REQUESTS[method][error.status]] += 1
        log.debug("refused a %s request: %s", method, error)
        if isinstance(error, Overloaded) and monotonic() >= self._next_warning:
            self._next_warning = monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("refusing requests: %s", error)

    def close(self) -> None:
        """For after the loop has stopped."""
        self._batcher.close(timeout=1.0)
        self._engine = None

    @property
    def is_computing(self) -> bool:
        """After `close`, whether a kernel has outlasted it. Any thread may ask."""
        return self._batcher.is_running

    def _finish(self, calls: list[Call]) -> None:
        counts, now, backlog, last = self._counts, monotonic(), self._backlog, calls[-1]
        if last.started_at is not None:
            counters.BATCH_SIZE.observe(counts, last.batched_requests)
            backlog.learn(last.cost_ahead, max(last.started_at - last.queued_at - self.settings.max_delay, 0))
        self.queued -= len(calls)
        counts[counters.QUEUED] = self.queued
        for call in calls:
            self.queued_bytes -= call.nbytes
            backlog.cost -= call.turn_cost
            outcome = call.outcome
            if outcome is None:
                # gRPC cancels a call when its deadline passes, and its clock is a little coarser.
                status = "DEADLINE_EXCEEDED" if call.deadline < now + 0.002 else "CANCELLED"
            elif isinstance(outcome, RagbagError):
                status = outcome.status
            else:
                status = "OK"
                counters.LATENCY[call.method].observe(counts, now - call.queued_at)
                job = call.job
                if type(job) is MappedJob:
                    counts[counters.UNKNOWN_KEYS] += job.unknown_keys
                    job = job.job
                if job.request.skip_out_of_range:
                    counts[counters.SKIPPED_IDS] += self._skips.count(job, call.engine.description)
            counts[counters.REQUESTS[call.method][status]] += 1
            counters.QUEUE_TIME.observe(counts, (call.started_at or now) - call.queued_at)
            call.on_done(call)
        if not self.queued:
            backlog.cost = 0.0  # and not what rounding has left
