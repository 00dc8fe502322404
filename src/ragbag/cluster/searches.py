"""A top_k over a table's pieces. A score depends only on its row and its query, so the merge is exact."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ragbag.cluster.jobs import RouterContext, bag_of_each_id, local_ids, within
from ragbag.cluster.planner import Piece
from ragbag.core.ragged import Ragged
from ragbag.core.requests import TopKRequest
from ragbag.core.results import TopK, top_k_bytes
from ragbag.core.validation import check_top_k


class TopKJob:
    def __init__(self, request: TopKRequest, context: RouterContext) -> None:
        feature = check_top_k(request, context.model)
        table, queries = context.model.tables[feature.table], len(request.queries)
        self.request = request
        self._revision = context.model.revision
        self._padding_id = feature.padding_id
        self._pieces = context.plan.pieces[feature.table]
        self._k = min(request.k, table.rows)
        # The pieces are scanned at the same time.
        largest = max(piece.rows for piece in self._pieces) / table.rows
        self.cost = context.costs.scan(table, queries=queries, k=request.k).seconds * largest
        self.reply_bytes = top_k_bytes(queries, self._k)

    def scatter(self) -> dict[int, TopKRequest]:
        if len(self._pieces) == 1:
            return {self._pieces[0].shard: self.request}
        return {piece.shard: replace(self.request, exclude=self._excluded(piece)) for piece in self._pieces}

    def gather(self, answers: Mapping[int, TopK]) -> TopK:
        found = [answers[piece.shard] for piece in self._pieces]
        if len(found) == 1:
            return replace(found[0], revision=self._revision)
        ids = np.concatenate(
            [part.ids + piece.start for part, piece in zip(found, self._pieces, strict=True)]
        )
        scores = np.concatenate([part.scores for part in found])
        queries = np.concatenate([bag_of_each_id(part.lengths) for part in found])
        totals = np.sum([part.lengths for part in found], axis=0)
        rank = np.arange(len(ids)) - np.repeat(np.cumsum(totals) - totals, totals)
        best = np.lexsort((ids, -scores, queries))[rank < self._k]
        return TopK(ids[best], scores[best], np.minimum(totals, self._k), self._revision)

    def first_row(self, shard: int) -> int:
        return next(piece.start for piece in self._pieces if piece.shard == shard)

    def _excluded(self, piece: Piece) -> Ragged | None:
        """The request's exclusions within the piece, and the padding row, which the shard does not know."""
        exclude, count = self.request.exclude, len(self.request.queries)
        ids, lengths = np.empty(0, np.int64), np.zeros(count, np.int64)
        if exclude is not None:
            chosen = within(exclude.values, piece)
            ids = local_ids(exclude.values, chosen, piece).astype(np.int64, copy=False)
            lengths = np.bincount(bag_of_each_id(exclude.lengths)[chosen], minlength=count)
        if self._padding_id is not None and piece.start <= self._padding_id < piece.stop:
            ids, lengths = np.insert(ids, np.cumsum(lengths), self._padding_id - piece.start), lengths + 1
        return Ragged(ids, lengths=lengths) if len(ids) else None
