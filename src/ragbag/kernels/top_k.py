"""Exact search for a table's best rows, straight from the stored format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ragbag.core.arrays import Floats, Ints, plain
from ragbag.core.ragged import Ragged
from ragbag.kernels import _native
from ragbag.kernels.table import PackedTable


class Search(NamedTuple):
    """Validated queries that share their options."""

    queries: Floats
    k: int
    cosine: bool = False
    exclude: Ragged | None = None
    padding_id: int | None = None


class Found(NamedTuple):
    """Flat, best first, with one length a query. A score past the range of float32 is infinite."""

    ids: Ints
    scores: Floats
    lengths: Ints


def search_table(table: PackedTable, searches: Sequence[Search], threads: int = 1) -> list[Found]:
    """Answers all searches together, so that they share the reading and unpacking of each row."""
    found, requests = [], []
    for queries, k, cosine, exclude, padding_id in searches:
        count = len(queries)
        room = count * min(k, table.rows)
        found.append(Found(np.empty(room, np.int64), np.empty(room, np.float32), np.empty(count, np.int64)))
        exclusions = None if exclude is None else (exclude.values, exclude.lengths)
        padding = -1 if padding_id is None else padding_id
        requests.append((plain(queries), k, cosine, exclusions, padding, *found[-1]))
    totals = _native.top_k(table.native, requests, threads)
    return [
        full if total == len(full.ids) else Found(full.ids[:total], full.scores[:total], full.lengths)
        for full, total in zip(found, totals, strict=True)
    ]
