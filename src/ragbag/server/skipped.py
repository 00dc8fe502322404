"""Counts the ids that `out_of_range="skip"` left out."""

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.ragged import KeyedRagged

_MAX_REMEMBERED = 256


class SkipCounter:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, tuple[str, ...]], Ints] = {}

    def count(self, bags: KeyedRagged, model: Description) -> int:
        rows = self._rows.get((model.revision, bags.keys))
        if rows is None:
            if len(self._rows) >= _MAX_REMEMBERED:
                self._rows.clear()
            rows = np.array([model.tables[model.features[key].table].rows for key in bags.keys])
            self._rows[model.revision, bags.keys] = rows
        bounds = rows.repeat(bags.lengths.reshape(len(rows), -1).sum(axis=1))
        return int(np.count_nonzero((bags.values < 0) | (bags.values >= bounds)))
