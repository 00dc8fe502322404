"""Answers core requests under the server's limits, batching and metrics. It knows no transport.

Everything here runs on the event loop's thread.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import NotFound, Overloaded, RagbagError, Unavailable, quoted
from ragbag.core.protocol import Engine
from ragbag.core.requests import LookupRequest, Request
from ragbag.core.results import Result
from ragbag.runtime.batcher import Batcher, Ticket
from ragbag.server import counters
from ragbag.server.settings import Settings
from ragbag.server.skipped import SkipCounter
from ragbag.wire.errors import RevisionMismatch
from ragbag.wire.limits import past_limit
from ragbag.wire.methods import METHOD_OF_REQUEST

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 60.0


class Call(Ticket):
    """An accepted request. `on_done` is called with it once, on the loop, however it ends."""

    __slots__ = ("id", "method", "nbytes", "on_done")

    id: int
    method: str
    nbytes: int
    on_done: Callable[["Call"], object]


class Service:
    def __init__(self, settings: Settings, counts: Any) -> None:
        self.settings = settings
        self.name = settings.name
        self.limits = settings.limits
        self.draining = False
        self._counts = counts
        self._next_warning = 0.0
        self._skips = SkipCounter()
        self._engine: Engine | None = None
        self.queued = self._queued_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._batcher = Batcher(
            lambda calls: self._loop.call_soon_threadsafe(self._finish, calls),
            max_batch_cost=settings.max_batch_cost,
            max_delay=settings.max_delay,
            threads=settings.batch_threads,
        )
        self._max_inline_cost = 0.0 if settings.max_delay else settings.max_inline_cost
        self._full = Overloaded(
            f"the queue is full ({settings.max_queue} requests, or {settings.max_queue_size} bytes). "
            "Send fewer at a time, or raise --workers, --max-queue or --max-queue-size."
        )

    @property
    def ready(self) -> bool:
        return self._engine is not None and not self.draining

    def swap(self, engine: Engine) -> None:
        """New requests go to `engine`. Queued ones finish on the engine that accepted them."""
        self._engine = engine

    def describe(self, model: str = "", revision: str = "") -> Description:
        return self._engine_for(model, revision).description

    async def answer(
        self, request: Request, *, timeout: float | None = None, model: str = "", revision: str = ""
    ) -> Result:
        """The request's result, or a RagbagError. If the awaiting task is cancelled, so is the request."""
        try:
            call = self.accept(request, timeout, model, revision)
        except RagbagError as error:
            self.count_refusal(METHOD_OF_REQUEST[type(request)].field, error)
            raise
        outcome = await self.run(call)
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome

    def overload(self) -> Overloaded | None:
        """The refusal, if the queue is full. A transport asks before it spends time on decoding."""
        return self._full if self.queued >= self.settings.max_queue else None

    def accept(
        self, request: Request, timeout: float | None, model: str, revision: str, max_reply: int = 0
    ) -> Call:
        """Validates a request and takes a place in the queue. The call must then go to `run` or `submit`."""
        engine = self._engine_for(model, revision)
        nbytes = self.limits.check(request)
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
        nbytes += reply
        if self.overload() or (self.queued and self._queued_bytes + nbytes > self.settings.max_queue_size):
            raise Overloaded(*self._full.args)
        call = Call(engine, job, math.inf if timeout is None else monotonic() + timeout)
        call.method, call.nbytes = METHOD_OF_REQUEST[type(request)].field, nbytes
        self.queued += 1
        self._queued_bytes += nbytes
        self._counts[counters.QUEUED] = self.queued
        return call

    async def run(self, call: Call) -> Result | RagbagError:
        if self._is_quick(1, call.job.cost):
            call.on_done = _ignore
            self._batcher.run_here((call,), self._finish)
        else:
            done = self._loop.create_future()
            call.on_done = partial(_resolve, done)
            self._batcher.submit((call,))
            try:
                await done
            except asyncio.CancelledError:
                call.cancelled = True
                raise
        assert call.outcome is not None
        return call.outcome

    def submit(self, calls: list[Call]) -> None:
        """Queues calls together. Each needs its `on_done`, which may be called before this returns."""
        if self._is_quick(len(calls), sum([call.job.cost for call in calls])):
            self._batcher.run_here(calls, self._finish)
        else:
            self._batcher.submit(calls)

    def count_refusal(self, method: str, error: RagbagError) -> None:
        """Counts a request that was never accepted. `method` is one of `counters.METHOD_LABELS`."""
        self._counts[counters.REQUESTS[method][error.status]] += 1
        log.debug("refused a %s request: %s", method, error)
        if isinstance(error, Overloaded) and monotonic() >= self._next_warning:
            self._next_warning = monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("refusing requests: %s", error)

    def close(self) -> None:
        self._batcher.close(timeout=1.0)
        self._engine = None

    def _is_quick(self, count: int, cost: float) -> bool:
        return cost < self._max_inline_cost and self.queued == count

    def _engine_for(self, model: str, revision: str) -> Engine:
        engine = self._engine
        if engine is None or self.draining:
            state = "shutting down" if self.draining else "still loading its model"
            raise Unavailable(f"the server is {state}. Try again shortly.")
        if model and model != self.name:
            raise NotFound(f"there is no model {quoted(model)}. This server has {quoted(self.name)}.")
        if revision and revision != engine.description.revision:
            raise RevisionMismatch(
                f"the request is pinned to revision {quoted(revision)}, but the server has "
                f"{quoted(engine.description.revision)}."
            )
        return engine

    def _finish(self, calls: list[Call]) -> None:
        counts, now = self._counts, monotonic()
        if calls[0].started_at is not None:
            counters.BATCH_SIZE.observe(counts, calls[0].batched_requests)
        self.queued -= len(calls)
        counts[counters.QUEUED] = self.queued
        for call in calls:
            self._queued_bytes -= call.nbytes
            outcome = call.outcome
            if outcome is None:
                # gRPC cancels a handler when its deadline passes, and its clock is a little coarser.
                status = "DEADLINE_EXCEEDED" if call.deadline < now + 0.002 else "CANCELLED"
            elif isinstance(outcome, RagbagError):
                status = outcome.status
            else:
                status = "OK"
                counters.LATENCY[call.method].observe(counts, now - call.queued_at)
                request = call.job.request
                if type(request) is LookupRequest and request.skip_out_of_range:
                    counts[counters.SKIPPED_IDS] += self._skips.count(request.bags, call.engine.description)
            counts[counters.REQUESTS[call.method][status]] += 1
            counters.QUEUE_TIME.observe(counts, (call.started_at or now) - call.queued_at)
            call.on_done(call)


def _ignore(_: Call) -> None:
    pass


def _resolve(done: "asyncio.Future[None]", _: Call) -> None:
    if not done.cancelled():
        done.set_result(None)
