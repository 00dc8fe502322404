"""Lookups in tables that another process holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ragbag.core.arrays import Floats, plain
from ragbag.core.description import POOLINGS
from ragbag.core.ragged import Ragged


class RemoteBags(NamedTuple):
    """The ids are in range, and none is padding."""

    table: str
    pooling: str
    bags: Ragged


# Returns a (bags, dim) array for each.
Fetch: TypeAlias = Callable[[Sequence[RemoteBags]], Sequence[Floats]]


def fetch_segments(fetch: Fetch, tables: Sequence[str], segments: Sequence[tuple[Any, ...]]) -> list[Floats]:
    """Answers a native step. Its many segments of one table and pooling travel as one."""
    alike: dict[tuple[int, int, int, bool], list[int]] = {}
    for position, (table, pooling, padding_id, _, _, weights) in enumerate(segments):
        alike.setdefault((table, pooling, padding_id, weights is not None), []).append(position)
    asked = []
    for (table, pooling, padding_id, is_weighted), positions in alike.items():
        ids, lengths = (
            np.frombuffer(b"".join(segments[p][field] for p in positions), np.int64) for field in (3, 4)
        )
        weights = (
            np.frombuffer(b"".join(segments[p][5] for p in positions), np.float32) if is_weighted else None
        )
        if not (kept := ids != padding_id).all():
            lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept], minlength=len(lengths))
            ids, weights = ids[kept], None if weights is None else weights[kept]
        asked.append(
            RemoteBags(tables[table], POOLINGS[pooling], Ragged(ids, lengths=lengths, weights=weights))
        )
    answers: dict[int, Floats] = {}
    for positions, rows in zip(alike.values(), fetch(asked) if asked else (), strict=True):
        ends = np.cumsum([len(segments[position][4]) // 8 for position in positions])
        answers.update(zip(positions, np.split(plain(rows), ends[:-1]), strict=True))
    return [answers[position] for position in range(len(segments))]
