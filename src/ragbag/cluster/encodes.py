"""An encode runs on the shard that holds its whole table. Otherwise the router runs it, on fetched rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ragbag.cluster.jobs import RouterContext, local_ids, within
from ragbag.core.ragged import KeyedRagged
from ragbag.core.requests import EncodeRequest, LookupRequest, Request
from ragbag.core.results import State, state_bytes
from ragbag.core.validation import check_encode_shapes, check_encode_values


class EncodeJob:
    def __init__(self, request: EncodeRequest, context: RouterContext) -> None:
        model = context.model
        lstm = check_encode_shapes(request, model)
        check_encode_values(request, model)
        self.request = request
        self._revision = model.revision
        self._width = lstm.input_size
        self._pieces = (
            () if request.table is None else context.plan.pieces[model.features[request.table].table]
        )
        steps, batch = int(request.lengths.sum()), len(request.lengths)
        self.cost = context.costs.lstm(lstm, steps=steps, batch=batch).seconds
        self.reply_bytes = state_bytes(
            lstm, batch=batch, steps=steps, return_sequences=request.return_sequences
        )

    def scatter(self) -> dict[int, Request]:
        table, ids = self.request.table, self.request.ids
        if table is None or ids is None:
            return {}
        if len(self._pieces) == 1:
            return {self._pieces[0].shard: self.request}
        # A shard knows no padding id in a split table, so that row comes back as stored, as an LSTM reads it.
        return {
            piece.shard: LookupRequest(KeyedRagged([table], own, lengths=[len(own)]), "none")
            for piece in self._pieces
            if len(own := local_ids(ids, within(ids, piece), piece))
        }

    def gather(self, answers: Mapping[int, Any]) -> State | EncodeRequest:
        table, ids = self.request.table, self.request.ids
        if table is None or ids is None:
            return self.request
        if len(self._pieces) == 1:
            state: State = answers[self._pieces[0].shard]
            return replace(state, revision=self._revision)
        vectors = np.empty((len(ids), self._width), np.float32)
        for piece in self._pieces:
            if piece.shard in answers:
                vectors[within(ids, piece)] = answers[piece.shard][table]
        return replace(self.request, table=None, ids=None, vectors=vectors)
