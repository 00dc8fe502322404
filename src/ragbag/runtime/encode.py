"""The encode operator. Jobs on one LSTM share a native call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.core.requests import EncodeRequest
from ragbag.core.results import State
from ragbag.core.validation import check_encode_shapes, check_encode_values
from ragbag.kernels.cost import threads_for
from ragbag.kernels.lstm import Encoded, PackedLstm, Sequences
from ragbag.runtime.operator import OperatorContext

_REMEMBERED_COSTS = 1024


@dataclass(slots=True, eq=False)
class EncodeJob:
    request: EncodeRequest
    sequences: Sequences
    cost: float
    reply_bytes: int


class EncodeOperator:
    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._description = description = context.description
        self._lstms = {
            name: PackedLstm(weights, reduce_range=description.reduce_range)
            for name, weights in context.parts.lstms.items()
        }
        # An estimate takes as long as several steps of a small LSTM.
        self._estimate = lru_cache(_REMEMBERED_COSTS)(partial(_estimate_seconds, context))

    def prepare(self, request: EncodeRequest) -> EncodeJob:
        sequences = self._sequences(request)
        lstm = self._lstms[request.lstm]
        if not lstm.accepts(sequences):
            raise self._refusal(request, sequences)
        return EncodeJob(request, sequences, self._seconds(request, sequences), lstm.result_bytes(sequences))

    def run(self, jobs: Sequence[EncodeJob]) -> list[State | RagbagError]:
        by_lstm: defaultdict[str, list[EncodeJob]] = defaultdict(list)
        for job in jobs:
            by_lstm[job.request.lstm].append(job)
        results = {}
        for name, sharers in by_lstm.items():
            threads = threads_for(sum(job.cost for job in sharers), self._context.threads)
            results[name] = iter(self._lstms[name].run([job.sequences for job in sharers], threads))
        return [self._answer(job, next(results[job.request.lstm])) for job in jobs]

    def execute(self, request: EncodeRequest) -> State:
        sequences = self._sequences(request)
        lstm, threads = self._lstms[request.lstm], self._context.threads
        if threads > 1:
            threads = threads_for(self._seconds(request, sequences), threads)
        (result,) = lstm.run((sequences,), threads)
        if result is None:
            raise self._refusal(request, sequences)
        return self._state(result)

    def _sequences(self, request: EncodeRequest) -> Sequences:
        check_encode_shapes(request, self._description)
        steps: Any = request.vectors
        table = None
        if request.table is not None:
            steps = request.ids
            table = self._context.parts.tables[self._description.features[request.table].table]
        return Sequences(request.lengths, steps, table, request.initial, request.return_sequences)

    def _seconds(self, request: EncodeRequest, sequences: Sequences) -> float:
        return self._estimate(request.lstm, len(sequences.steps), len(sequences.lengths))

    def _answer(self, job: EncodeJob, result: Encoded | None) -> State | RagbagError:
        return self._refusal(job.request, job.sequences) if result is None else self._state(result)

    def _state(self, result: Encoded) -> State:
        return State(*result, self._description.revision, self._description.reduce_range)

    def _refusal(self, request: EncodeRequest, sequences: Sequences) -> InvalidRequest:
        try:
            check_encode_values(request, self._description)
        except InvalidRequest as error:
            return error
        return self._lstms[request.lstm].refusal(sequences, f"LSTM {quoted(request.lstm)}")


def _estimate_seconds(context: OperatorContext, name: str, steps: int, batch: int) -> float:
    return context.costs.lstm(context.description.lstms[name], steps=steps, batch=batch).seconds
