"""A top_k over a table's pieces. A score depends only on its row and its query, so the merge is exact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from ragbag.cluster.links import ShardLink
from ragbag.cluster.operators.base import (
    RoutedGraph,
    RoutedJob,
    RouterContext,
    ShardContext,
    bag_of_each_id,
    local_ids,
    within,
)
from ragbag.cluster.operators.dispatch import ask_shards
from ragbag.cluster.planner import Piece
from ragbag.core.errors import RagbagError
from ragbag.core.masks import RowMask
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, TopKRequest
from ragbag.core.requests.top_k import Allowed
from ragbag.core.results import TopK
from ragbag.kernels.top_k import searched_rows
from ragbag.runtime.operators.graph_queries import GraphSearchJob
from ragbag.runtime.operators.search_checks import check_top_k, overflow_in, query_vectors, refusing_overflow

# An id travels in 32 bits, and a mask in one a row.
_BITS_AN_ID = 32


def routed_top_k(request: TopKRequest, context: RouterContext) -> RoutedJob:
    if not isinstance(request.queries, ScoreRequest):
        return RoutedTopK(request, context)
    job = cast(GraphSearchJob, context.search.prepare(request))
    return RoutedGraph(context.search, job, job.score)


class RoutedTopK(RoutedJob):
    request: TopKRequest

    def __init__(self, request: TopKRequest, context: ShardContext) -> None:
        model = context.model
        super().__init__(check_top_k(request, model, context.costs))
        feature = model.features[request.table]
        table = model.tables[feature.table]
        self._revision = model.revision
        self._padding_id = feature.padding_id
        self._pieces = context.plan.pieces[feature.table]
        self._bias = None if request.bias is None else model.features[request.bias].table
        self._count = len(query_vectors(request))
        self._k = min(request.k, table.rows)
        # The pieces are scanned at the same time.
        self.cost *= max(piece.rows for piece in self._pieces) / table.rows
        if len(self._pieces) > 1:
            self.held_bytes = len(self._pieces) * self.reply_bytes

    def scatter(self) -> dict[int, TopKRequest]:
        """A piece in which no row is allowed is not asked."""
        requests = {}
        for piece in self._pieces:
            request = replace(self.request, allow=self._allowed(piece), bias=self._bias)
            if len(self._pieces) > 1:
                request.exclude = self._excluded(piece)
            if searched_rows(piece.rows, request.allow):
                requests[piece.shard] = request
        return requests

    def gather(self, answers: Mapping[int, TopK]) -> TopK:
        return refusing_overflow(self.merged(answers), self.request)

    def merged(self, answers: Mapping[int, TopK]) -> TopK:
        pieces = [piece for piece in self._pieces if piece.shard in answers]
        found = [answers[piece.shard] for piece in pieces]
        if not found:
            lengths = np.zeros(self._count, np.int64)
            return TopK(np.empty(0, np.int64), np.empty(0, np.float32), lengths, self._revision)
        ids = np.concatenate([part.ids + piece.start for part, piece in zip(found, pieces, strict=True)])
        if len(found) == 1:
            return replace(found[0], ids=ids, revision=self._revision)
        scores = np.concatenate([part.scores for part in found])
        queries = np.concatenate([bag_of_each_id(part.lengths) for part in found])
        totals = np.sum([part.lengths for part in found], axis=0)
        rank = np.arange(len(ids)) - np.repeat(np.cumsum(totals) - totals, totals)
        best = np.lexsort((ids, -scores, queries))[rank < self._k]
        return TopK(ids[best], scores[best], np.minimum(totals, self._k), self._revision)

    def _allowed(self, piece: Piece) -> Allowed | None:
        """In the form that takes fewer bytes, if they were ids."""
        allow = self.request.allow
        if allow is None:
            return None
        if isinstance(allow, RowMask):
            return allow if allow.rows == piece.rows else allow.section(piece.start, piece.stop)
        ids = local_ids(allow, within(allow, piece), piece)
        return ids if len(ids) * _BITS_AN_ID < piece.rows else RowMask.from_ids(ids, piece.rows)

    def _excluded(self, piece: Piece) -> Ragged | None:
        """The request's exclusions within the piece, and the padding row, which the shard does not know."""
        exclude, count = self.request.exclude, self._count
        ids, lengths = np.empty(0, np.int64), np.zeros(count, np.int64)
        if exclude is not None:
            chosen = within(exclude.values, piece)
            ids = local_ids(exclude.values, chosen, piece).astype(np.int64, copy=False)
            lengths = np.bincount(bag_of_each_id(exclude.lengths)[chosen], minlength=count)
        if self._padding_id is not None and piece.start <= self._padding_id < piece.stop:
            ids, lengths = np.insert(ids, np.cumsum(lengths), self._padding_id - piece.start), lengths + 1
        return Ragged(ids, lengths=lengths) if len(ids) else None


class ShardSearch:
    """The top_k operator that follows the router's graph. Like `RowFetcher`, it does not hold the router."""

    def __init__(self, context: ShardContext, links: Sequence[ShardLink]) -> None:
        self._context, self._links = context, links

    def prepare(self, request: TopKRequest) -> RoutedTopK:
        return RoutedTopK(request, self._context)

    def run(self, jobs: Sequence[RoutedTopK]) -> list[TopK | RagbagError]:
        outcomes: list[TopK | RagbagError] = []
        for job, answers in zip(jobs, ask_shards(jobs, self._links), strict=True):
            if isinstance(answers, RagbagError):
                outcomes.append(answers)
            else:
                found = job.merged(answers)
                outcomes.append(overflow_in(found, job.request) or found)
        return outcomes

    def execute(self, request: TopKRequest) -> TopK:
        (outcome,) = self.run([self.prepare(request)])
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome
