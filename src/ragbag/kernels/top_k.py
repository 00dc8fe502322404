"""Exact search for a table's best rows, straight from the stored format."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ragbag.core.arrays import Floats, Ints, plain
from ragbag.core.masks import RowMask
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
    # Ids that are no row are left out, here as in `exclude`.
    allow: Ints | RowMask | None = None


class Found(NamedTuple):
    """Flat, best first, with one length a query. A score past the range of float32 is infinite."""

    ids: Ints
    scores: Floats
    lengths: Ints


def searched_rows(rows: int, allow: Ints | RowMask | None) -> int:
    """At most so many rows can be returned."""
    if allow is None:
        return rows
    return min(rows, allow.count if isinstance(allow, RowMask) else len(allow))


def search_table(
    table: PackedTable, searches: Sequence[Search], threads: int = 1, biases: PackedTable | None = None
) -> list[Found]:
    """Answers all searches together, so that they share the reading and unpacking of each row."""
    found, requests = [], []
    for queries, k, cosine, exclude, padding_id, allow in searches:
        count, most = len(queries), min(k, searched_rows(table.rows, allow))
        room = count * most
        found.append(Found(np.empty(room, np.int64), np.empty(room, np.float32), np.empty(count, np.int64)))
        exclusions = None if exclude is None else (exclude.values, exclude.lengths)
        padding = -1 if padding_id is None else padding_id
        allowed = (None, (allow.bits, allow.count)) if isinstance(allow, RowMask) else (allow, None)
        requests.append((plain(queries), most, cosine, exclusions, padding, *allowed, *found[-1]))
    totals = _native.top_k(table.native, biases and biases.native, requests, threads)
    return [
        full if total == len(full.ids) else Found(full.ids[:total], full.scores[:total], full.lengths)
        for full, total in zip(found, totals, strict=True)
    ]
