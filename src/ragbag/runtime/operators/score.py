"""The score operator: a model's graph, from its inputs to its outputs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreInput, ScoreRequest
from ragbag.core.results import Scores
from ragbag.graph.arguments import Argument, conform
from ragbag.graph.executor import Executor, Fetch, PreparedCall
from ragbag.graph.skipping import padding_ids
from ragbag.graph.stored import graph_in
from ragbag.runtime.operators.base import (
    CheckedJob,
    OperatorContext,
    SliceBudget,
    Slices,
    offsets_of,
    share_of,
    spans,
)

# Each slice reads all the weights and does the shared work again, which fewer rows would not repay.
_MIN_SLICE_ROWS = 16


@dataclass(slots=True, eq=False)
class NativeScoreJob(CheckedJob):
    call: PreparedCall

    @property
    def skipped_ids(self) -> int:
        return self.call.skipped_ids

    @property
    def recurrent_steps(self) -> int:
        """Those of the longest recurrence in one row."""
        return self.call.plan.recurrent_steps


class NativeScore:
    """With `fetch`, the tables are held elsewhere."""

    def __init__(self, context: OperatorContext, fetch: Fetch | None = None) -> None:
        self._model, self._threads = context.description, context.threads
        graph, tables = (
            graph_in(context.parts.components),
            self._model.tables if fetch else context.parts.tables,
        )
        self._executor = None
        if graph and self._model.can_score:
            self._executor = Executor(
                graph,
                tables,
                reduce_range=self._model.reduce_range,
                fetch=fetch,
                padding=padding_ids(self._model),
            )

    def prepare(self, request: ScoreRequest) -> NativeScoreJob:
        call = (self._executor or self._refuse()).prepare(request)
        return NativeScoreJob(request, call.seconds, call.reply_bytes, call)

    def run(self, jobs: Sequence[NativeScoreJob]) -> list[Scores | RagbagError]:
        try:
            outcomes = (self._executor or self._refuse()).run([job.call for job in jobs], self._threads)
        except RagbagError as error:  # from a fetch
            return [error.with_traceback(None)] * len(jobs)
        return [
            each if isinstance(each, RagbagError) else Scores(each, self._model.revision) for each in outcomes
        ]

    def execute(self, request: ScoreRequest) -> Scores:
        return Scores(
            (self._executor or self._refuse()).execute(request, self._threads), self._model.revision
        )

    def _refuse(self) -> Executor:
        self._model.runnable_graph()
        raise RagbagError("this process does not hold the model's graph.")


def parallelism(request: ScoreRequest, model: Description) -> float:
    graph = model.runnable_graph()
    if graph.runs_alone:
        return 1
    inputs, _ = conform(request, graph.inputs, by_rows=True)
    return max(len(next(iter(inputs.values()))), 1)


def slices(request: ScoreRequest, engine: Engine, cost: float, budget: SliceBudget) -> Slices:
    """Cuts between rows, if they are independent."""
    graph = engine.description.runnable_graph()
    if graph.runs_alone:
        return (yield request)  # type: ignore[no-any-return]
    inputs, shared = conform(request, graph.inputs, by_rows=True)
    rows = len(next(iter(inputs.values())))
    offsets = {name: offsets_of(value.lengths) for name, value in inputs.items() if isinstance(value, Ragged)}
    # Half of the work is taken to follow the rows, and half their ids.
    ids = sum(offsets.values(), np.zeros(rows + 1, np.int64))
    work = ids + np.arange(rows + 1) * (ids[-1] // max(rows, 1))
    pieces = budget.pieces(cost)
    pieces = min(pieces, rows // budget.threads, max(rows // _MIN_SLICE_ROWS, pieces // _MIN_SLICE_ROWS))
    if pieces < 2:
        return (yield request)  # type: ignore[no-any-return]
    parts = []
    for start, stop in spans(work, share_of(work, pieces)):
        piece = {name: _rows_of(value, offsets.get(name), start, stop) for name, value in inputs.items()}
        parts.append((yield ScoreRequest(piece, dict(shared), request.skip_out_of_range)))
    return Scores(
        {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, parts[0].revision
    )


def _rows_of(value: Argument, offsets: Ints | None, start: int, stop: int) -> ScoreInput:
    if not isinstance(value, Ragged):
        return value[start:stop]
    assert offsets is not None
    ids = slice(offsets[start], offsets[stop])
    weights = None if value.weights is None else value.weights[ids]
    return Ragged(value.values[ids], lengths=value.lengths[start:stop], weights=weights)
