"""A request on its way through the batcher, and the ways in which it can end."""

import logging
import math
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeAlias

from ragbag.core.errors import DeadlineExceeded, RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.results import Result
from ragbag.runtime.callers import Abandoned, has_gone
from ragbag.runtime.slicing import SlicedRun

log = logging.getLogger(__name__)

Deliver: TypeAlias = Callable[[list[Any]], object]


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

    def fail(self, error: Exception) -> None:
        if not isinstance(error, Abandoned):
            self.outcome = as_ragbag_error(error)
        elif not self.cancelled:
            self.outcome = DeadlineExceeded("the deadline passed while the request ran. Raise the timeout.")

    def run_slice(self, budget: float, longest: float = math.inf) -> bool:
        """Runs the next slice, unless that would take more seconds than `longest`. True once it has ended."""
        try:
            if has_gone(self):
                raise Abandoned
            self.sliced = self.sliced or SlicedRun(self.engine, self.job, budget)
            if self.sliced.next_seconds <= longest:
                self.outcome = self.sliced.run_next()
            if self.outcome is None:
                return False
        except Exception as error:
            self.fail(error)
        return True


def as_ragbag_error(error: Exception) -> RagbagError:
    """The error that a caller is told. One that nobody foresaw is also logged."""
    if isinstance(error, RagbagError):
        return error.with_traceback(None)  # its frames would keep the request and the model alive
    log.error("a request failed unexpectedly", exc_info=error)
    return RagbagError(f"the server failed on this request ({type(error).__name__}). Its log has the cause.")
