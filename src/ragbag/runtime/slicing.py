"""Runs a costly request as several small ones, with the same bits as if it ran whole."""

from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.results import Result
from ragbag.runtime.keys import MappedJob
from ragbag.runtime.operators import OPERATORS
from ragbag.runtime.operators.base import SliceBudget


def threads_of(engine: Engine) -> int:
    threads: int = getattr(engine, "threads", 1)
    return threads


def elapsed_seconds(job: Job, engine: Engine) -> float:
    """An estimate for the job alone, on as many of the engine's threads as it can keep busy."""
    if (threads := threads_of(engine)) == 1:
        return job.cost
    return job.cost / min(threads, OPERATORS[type(job.request)].parallelism(job.request, engine.description))


class SlicedRun:
    """`budget` is the seconds that a slice should take. `next_seconds` is the estimate for the next one."""

    def __init__(self, engine: Engine, job: Job, budget: float) -> None:
        self._mapped = job if type(job) is MappedJob else None
        self._engine = engine = self._mapped.rows if self._mapped else engine
        self._slices = OPERATORS[type(job.request)].slices(
            job.request, engine, job.cost, SliceBudget(budget, threads_of(engine))
        )
        first = next(self._slices)
        is_whole = first is job.request
        self._queue((self._mapped.job if self._mapped else job) if is_whole else engine.prepare(first))

    def run_next(self) -> Result | RagbagError | None:
        """Runs one slice. After the last, or one that fails, returns the request's outcome."""
        outcome = self._next_outcome()
        return self._mapped.finish(outcome) if self._mapped and outcome is not None else outcome

    def _next_outcome(self) -> Result | RagbagError | None:
        (outcome,) = self._engine.run([self._next])
        if isinstance(outcome, RagbagError):
            return outcome
        try:
            self._queue(self._engine.prepare(self._slices.send(outcome)))
        except StopIteration as finished:
            whole: Result = finished.value
            return whole
        except RagbagError as error:
            return error.with_traceback(None)
        return None

    def _queue(self, job: Job) -> None:
        self._next, self.next_seconds = job, elapsed_seconds(job, self._engine)
