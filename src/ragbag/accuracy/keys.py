"""A check works in rows, and a table with keys speaks only in keys. This stands between the two."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.protocol import Recommender
from ragbag.formats.checkpoint import Checkpoint
from ragbag.kernels.keys import KeyMap
from ragbag.runtime.model import Model


class KeyedTable:
    """A request reaches the rows that have a key, and the row for unknown keys. Only those are compared."""

    def __init__(self, keys: KeyMap) -> None:
        self.keys = keys
        mask = keys.keyed_mask
        self.has_key = np.ones(keys.table_rows, np.bool_) if mask is None else mask.to_bools()
        self.is_reached = self.has_key.copy()
        if keys.unknown_id is not None:
            self.is_reached[keys.unknown_id] = True

    @cached_property
    def reached(self) -> Ints:
        return np.flatnonzero(self.is_reached)

    def keys_for(self, rows: Ints) -> NDArray[Any]:
        """Keys that read these rows, all of which must be reached."""
        named = self.has_key[rows]
        found = self.keys.keys_of(rows[named])
        keys = np.full(len(rows), self._unknown_key, found.dtype)
        keys[named] = found
        return keys

    @cached_property
    def _unknown_key(self) -> int | str:
        number = next(number for number in count(2**62) if self.keys.rows_of([number])[0] < 0)
        return str(number) if self.keys.kind == "string" else number


def keys_of_model(model: Recommender, held: Description, source: Checkpoint) -> dict[str, KeyMap]:
    """A server does not tell its keys, so those of the source stand for them."""
    if isinstance(model, Model):
        return dict(model._parts.keys)
    own = source.keys
    if missing := [name for name in held.keys if name in source.tables and name not in own]:
        raise InvalidRequest(
            f"the server takes keys for {listed(missing)}, and a check needs them to ask for rows. Give the "
            "server's keys with keys= (--keys), or check its bundle."
        )
    return {
        name: own[name].with_unknown_id(info.unknown_id)
        for name, info in held.keys.items()
        if name in own and own[name].table_rows == held.tables[name].rows
    }


def key_mismatches(source: Checkpoint, held: Description, maps: Mapping[str, KeyMap]) -> Iterator[str]:
    """A model may have keys that its source lacks, as they are often added on converting."""
    for name, keys in source.keys.items():
        if name not in held.tables:
            continue
        table, info = f"table {quoted(name)}", held.keys.get(name)
        if info is None:
            yield f"{table} has no keys in the model, but {keys.count:,} in the source. Convert it with them."
        elif info.count != keys.count:
            yield f"{table} has {info.count:,} keys in the model, but {keys.count:,} in the source."
        elif name in maps and not keys.same_keys(maps[name]):
            yield f"{table} has other keys in the model than in the source, or has them in other rows."
        elif keys.unknown_id not in (None, info.unknown_id):
            yield (
                f"{table} has unknown_id {info.unknown_id} in the model, but {keys.unknown_id} in the "
                "source. If that is meant, pass it as unknown_id= (--unknown-id)."
            )


def on_unreached_rows(keyed: Mapping[str, KeyedTable]) -> Iterator[str]:
    for name, table in keyed.items():
        if left_out := len(table.is_reached) - len(table.reached):
            yield (
                f"Rows that no key reads were left out: {left_out:,} of the {len(table.is_reached):,} rows "
                f"of table {quoted(name)}."
            )
