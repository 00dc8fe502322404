"""Counts the ids that `out_of_range="skip"` left out."""

import numpy as np

from ragbag.core.description import Description
from ragbag.core.requests import LookupRequest


def count_skipped(request: LookupRequest, model: Description) -> int:
    bags = request.bags
    rows = [model.tables[model.features[key].table].rows for key in bags.keys]
    bounds = np.repeat(rows, bags.lengths.reshape(len(rows), -1).sum(axis=1))
    return int(np.count_nonzero((bags.values < 0) | (bags.values >= bounds)))
