"""Counts the ids that `out_of_range="skip"` left out."""

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.protocol import Job
from ragbag.core.ragged import KeyedRagged
from ragbag.core.requests import EncodeRequest, LookupRequest

_MAX_REMEMBERED = 256


class SkipCounter:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, tuple[str, ...]], Ints] = {}

    def count(self, job: Job, model: Description) -> int:
        """An id in a search's filter names no item, so nothing of the answer is lost without it."""
        request = job.request
        if type(request) is LookupRequest:
            return self._in_bags(request.bags, model)
        if type(request) is EncodeRequest and request.table is not None and request.ids is not None:
            return _outside(request.ids, model.tables[model.features[request.table].table].rows)
        return getattr(job, "skipped_ids", 0)

    def _in_bags(self, bags: KeyedRagged, model: Description) -> int:
        rows = self._rows.get((model.revision, bags.keys))
        if rows is None:
            if len(self._rows) >= _MAX_REMEMBERED:
                self._rows.clear()
            rows = np.array([model.tables[model.features[key].table].rows for key in bags.keys])
            self._rows[model.revision, bags.keys] = rows
        bounds = rows.repeat(bags.lengths.reshape(len(rows), -1).sum(axis=1))
        return _outside(bags.values, bounds)


def _outside(ids: Ints, rows: Ints | int) -> int:
    return int(np.count_nonzero((ids < 0) | (ids >= rows)))
