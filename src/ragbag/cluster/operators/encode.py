"""An encode runs on the shard that holds its whole table. Otherwise the router runs it, on fetched rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ragbag.cluster.operators.base import LocalJob, RoutedJob, RouterContext, local_ids, within
from ragbag.cluster.operators.dispatch import run_all
from ragbag.core.errors import RagbagError
from ragbag.core.ragged import KeyedRagged
from ragbag.core.requests import EncodeRequest, LookupRequest, Request
from ragbag.core.results import Result, State
from ragbag.kernels.rnn import check_rnn_rows
from ragbag.runtime.operators.encode import check_encode, kept_steps, rnn_label
from ragbag.runtime.slicing import SlicedRun

# A long request's rows are fetched about this many bytes at a time.
FETCH_BYTES = 8 << 20
# A fetched row lies in its message, in the shard's answer, and in the layer's input.
_COPIES = 3


def routed_encode(request: EncodeRequest, context: RouterContext) -> RoutedJob:
    job = RoutedEncode(request, context)
    return job if job.fetched_bytes <= FETCH_BYTES else _FetchedInParts(job, context)


class RoutedEncode(RoutedJob):
    request: EncodeRequest

    def __init__(self, request: EncodeRequest, context: RouterContext) -> None:
        model = context.model
        super().__init__(check_encode(request, model, context.costs))
        self._rnns = context.rnns
        self._revision = model.revision
        self._width = model.rnn(request.lstm).input_size
        self._label = rnn_label(request, model)
        self._kept = kept_steps(request, model)
        self._pieces = (
            () if request.table is None else context.plan.pieces[model.features[request.table].table]
        )
        self.step_bytes = 4 * self._width if len(self._pieces) > 1 else 0
        self.fetched_bytes = self.step_bytes and self.step_bytes * int(self._kept.lengths.sum())
        self.held_bytes = _COPIES * self.fetched_bytes

    def scatter(self) -> dict[int, Request]:
        table, ids = self._kept.table, self._kept.ids
        if table is None or ids is None:
            return {}
        if len(self._pieces) == 1:
            return {self._pieces[0].shard: self._kept}
        # A shard knows no padding id in a split table, so that row comes back as stored, as a layer reads it.
        return {
            piece.shard: LookupRequest(KeyedRagged([table], own, lengths=[len(own)]), "none")
            for piece in self._pieces
            if len(own := local_ids(ids, within(ids, piece), piece))
        }

    def gather(self, answers: Mapping[int, Any]) -> State | LocalJob:
        table, ids = self._kept.table, self._kept.ids
        if table is None or ids is None:
            return self._here(self._kept)
        if len(self._pieces) == 1:
            state: State = answers[self._pieces[0].shard]
            return replace(state, revision=self._revision)
        vectors = np.empty((len(ids), self._width), np.float32)
        for piece in self._pieces:
            if piece.shard in answers:
                vectors[within(ids, piece)] = answers[piece.shard][table]
        check_rnn_rows(ids, vectors, self._label)
        return self._here(replace(self._kept, table=None, ids=None, vectors=vectors))

    def _here(self, request: EncodeRequest) -> LocalJob:
        return LocalJob(self._rnns, self._rnns.prepare(request))


class _Parts:
    """The engine of a long encode's parts. Like `RowFetcher`, it does not hold the router."""

    def __init__(self, context: RouterContext) -> None:
        self._context, self.description = context, context.model

    def prepare(self, request: Any) -> RoutedEncode:
        return RoutedEncode(request, self._context)

    def run(self, jobs: Sequence[RoutedEncode]) -> list[Result | RagbagError]:
        return run_all(self._context.links, jobs)


class _InParts(NamedTuple):
    parts: _Parts

    def run(self, jobs: Sequence[RoutedEncode]) -> list[Result | RagbagError]:
        (job,) = jobs
        sliced = SlicedRun(self.parts, job, job.cost * FETCH_BYTES / job.fetched_bytes)
        while (outcome := sliced.run_next()) is None:
            pass
        return [outcome]


class _FetchedInParts(RoutedJob):
    """Only a bidirectional layer needs all of a sequence's rows at once."""

    def __init__(self, whole: RoutedEncode, context: RouterContext) -> None:
        super().__init__(whole)
        self.local = LocalJob(_InParts(_Parts(context)), whole)
        bidirectional = context.model.rnn(whole.request.lstm).bidirectional
        longest = int(whole.request.lengths.max()) if bidirectional else 0
        self.held_bytes = _COPIES * max(FETCH_BYTES, longest * whole.step_bytes)
