"""An engine that speaks keys, around one that knows only rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.keys import RawKeys
from ragbag.core.protocol import Engine, Job
from ragbag.core.requests import (
    EncodeRequest,
    LookupRequest,
    OperatorTable,
    Request,
    ScoreRequest,
    TopKRequest,
)
from ragbag.core.results import Result
from ragbag.kernels.keys import KeyMap
from ragbag.runtime.keys import bags, score, search
from ragbag.runtime.keys.mapper import KeyMapper


class _Step(NamedTuple):
    # Whether a model without keys must look at this request too.
    has_raw_keys: Callable[[Any], bool]
    # The request in rows, and the number of its unknown keys.
    map: Callable[[Any, KeyMapper], tuple[Request, int]]


_STEPS = OperatorTable(
    {
        LookupRequest: _Step(lambda request: type(request.bags.values) is RawKeys, bags.map_lookup),
        EncodeRequest: _Step(lambda request: type(request.ids) is RawKeys, bags.map_encode),
        TopKRequest: _Step(search.has_raw_keys, search.map_top_k),
        ScoreRequest: _Step(lambda request: False, score.map_score),
    }
)


@dataclass(slots=True, eq=False)
class MappedJob:
    """A job whose request is in rows. Its slices go to `rows`, so that none is mapped again."""

    request: Request
    cost: float
    reply_bytes: int
    job: Job
    rows: Engine
    unknown_keys: int
    # The keys in which a search answers.
    answer_keys: KeyMap | None

    @property
    def held_bytes(self) -> int:
        return getattr(self.job, "held_bytes", 0)

    @property
    def recurrent_steps(self) -> int:
        return getattr(self.job, "recurrent_steps", 0)

    def finish(self, outcome: Result | RagbagError) -> Result | RagbagError:
        """What the caller gets for the outcome in rows."""
        return outcome if self.answer_keys is None else search.in_keys(outcome, self.answer_keys)


class _RowEngine(NamedTuple):
    description: Description
    threads: int
    prepare: Callable[[Request], Job]
    run: Callable[[Sequence[Any]], list[Result | RagbagError]]


class KeyedEngine(ABC):
    """A subclass validates and runs requests in rows, and never sees a key."""

    def __init__(self, description: Description, maps: Mapping[str, KeyMap], threads: int) -> None:
        self.description = description
        self.threads = threads
        self._mapper = KeyMapper(description, maps, threads)
        self._has_keys = bool(maps)

    @abstractmethod
    def _prepare_rows(self, request: Request) -> Job: ...

    @abstractmethod
    def _run_rows(self, jobs: Sequence[Any]) -> list[Result | RagbagError]: ...

    def _execute_rows(self, request: Request) -> Result:
        return _result_of(*self._run_rows([self._prepare_rows(request)]))

    def prepare(self, request: Request) -> Job:
        step = _STEPS[type(request)]
        if not self._has_keys:
            return self._prepare_rows(
                step.map(request, self._mapper)[0] if step.has_raw_keys(request) else request
            )
        request, unknown = step.map(request, self._mapper)
        job, keys = self._prepare_rows(request), self._answer_keys(request)
        reply_bytes = job.reply_bytes if keys is None else search.reply_bytes(job.reply_bytes, keys)
        rows: Any = _RowEngine(self.description, self.threads, self._prepare_rows, self._run_rows)
        return MappedJob(job.request, job.cost, reply_bytes, job, rows, unknown, keys)

    def run(self, jobs: Sequence[Any]) -> list[Result | RagbagError]:
        if not self._has_keys:
            return self._run_rows(jobs)
        outcomes = self._run_rows([mapped.job for mapped in jobs])
        return [mapped.finish(outcome) for mapped, outcome in zip(jobs, outcomes, strict=True)]

    def execute(self, request: Request) -> Result:
        step = _STEPS[type(request)]
        if self._has_keys or step.has_raw_keys(request):
            if type(request) is TopKRequest:
                return _result_of(*self.run([self.prepare(request)]))
            request = step.map(request, self._mapper)[0]
        return self._execute_rows(request)

    def _answer_keys(self, request: Request) -> KeyMap | None:
        return self._mapper.keys_of(request.table) if type(request) is TopKRequest else None


def _result_of(outcome: Result | RagbagError) -> Result:
    if isinstance(outcome, RagbagError):
        raise outcome
    return outcome
