"""The source's graph runs on rows, and a model with keys scores keys. This turns each into the other."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ragbag.accuracy.keys import KeyedTable
from ragbag.accuracy.records import naming
from ragbag.accuracy.request_file import never_skipping
from ragbag.accuracy.trials import Placed, Trials
from ragbag.core.arrays import Ints
from ragbag.core.description import Description, KeyColumns
from ragbag.core.keys import flat_ids
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest
from ragbag.core.requests.score import ScoreInput, shaped_ids
from ragbag.graph.keyed_inputs import with_keyed_inputs
from ragbag.kernels.keys import KeyMap
from ragbag.runtime.keys.mapper import KeyMapper
from ragbag.runtime.keys.score import map_score


class KeyedGraph:
    """Without keys, it changes no request."""

    def __init__(self, trials: Trials, maps: Mapping[str, KeyMap]) -> None:
        self.tables = {name: KeyedTable(keys) for name, keys in maps.items()}
        info = with_keyed_inputs(trials.info, trials.graph, maps) if maps else trials.info
        model = replace(Description({}, {}, {}, frozenset(), "", "", False), graph=info)
        self.info, self._mapper = model.runnable_graph(), KeyMapper(model, maps, 1)

    def in_rows(self, requests: Placed) -> Placed:
        if not self.info.key_columns:
            return requests
        mapped = {}
        for place, request in requests.items():
            with naming(place), never_skipping():
                mapped[place] = map_score(request, self._mapper)[0]
        return mapped

    def in_keys(self, made_up: ScoreRequest) -> ScoreRequest:
        """A row that no key reads gives way to another, so the result's rows may differ from these."""
        inputs = dict(made_up.inputs)
        for name, columns in self.info.key_columns.items():
            inputs[name] = self._keys(inputs[name], columns)
        return ScoreRequest(inputs, made_up.shared)

    def _keys(self, value: ScoreInput, columns: KeyColumns) -> ScoreInput:
        rows = np.asarray(value.values if isinstance(value, Ragged) else value)
        tables = np.array(columns.tables, object).reshape(columns.shape if len(columns.tables) > 1 else ())
        keys = rows.astype(object)
        for name in filter(None, dict.fromkeys(columns.tables)):
            chosen = np.broadcast_to(tables == name, rows.shape)
            keys[chosen] = self.tables[name].keys_for(_reached(self.tables[name], rows[chosen])).tolist()
        ids = flat_ids(keys.ravel().tolist(), "keys")
        if isinstance(value, Ragged):
            return Ragged(ids, lengths=value.lengths, weights=value.weights)
        return shaped_ids(ids, rows.shape)


def _reached(table: KeyedTable, rows: Ints) -> Ints:
    return np.where(table.is_reached[rows], rows, table.reached[rows % len(table.reached)])
