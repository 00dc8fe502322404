"""Turns ids into rows with one model's maps, and words the refusals."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NoReturn

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import Ids, RawKeys, shown_key
from ragbag.core.ragged import KeyedRagged, check_lengths
from ragbag.core.validation import not_a_row
from ragbag.kernels.keys import KeyMap, KeyPlan

_READ_A_ROW = (
    'Load the model with unknown_id= (--unknown-id), or pass out_of_range="skip" to ignore such keys.'
)
_LEAVE_IT_OUT = 'Remove it, or pass out_of_range="skip" to ignore such keys.'
# Plans for more features than this are not kept, so that callers cannot grow the cache.
_MAX_CACHED_FEATURES = 1024


class KeyMapper:
    def __init__(self, model: Description, maps: Mapping[str, KeyMap], threads: int) -> None:
        self.model, self.maps = model, maps

        # It holds no `self`: a cycle would keep a replaced model's memory until the collector ran.
        def plan(names: Sequence[str | None], are_features: bool, skip: bool, stand_in: bool) -> KeyPlan:
            tables = [model.feature(str(name)).table for name in names] if are_features else names
            found = [None if table is None else maps.get(table) for table in tables]
            return KeyPlan([reading(keys, skip, stand_in) for keys in found], threads)

        self._new_plan, self._plan = plan, lru_cache(maxsize=256)(plan)
        self.same_keys = cache(KeyMap.same_keys)

    def keys_of(self, feature: str) -> KeyMap | None:
        return self.maps.get(self.model.feature(feature).table)

    def rows(self, ids: Ids, table: str, *, skip: bool, what: str, stand_in: bool = True) -> tuple[Ints, int]:
        """The rows of one table's flat ids, and the number of unknown keys. One that is skipped becomes -1.

        Without `stand_in`, a key that would read `unknown_id` becomes -1 too.
        """
        if table not in self.maps and type(ids) is not RawKeys:
            return ids, 0
        rows, unknown = self._plan((table,), False, skip, stand_in).find(ids, None)
        if unknown < 0:
            self._refuse(ids, -2 - unknown, table, what, _READ_A_ROW if stand_in else _LEAVE_IT_OUT)
        return rows, unknown

    def bags(
        self, bags: KeyedRagged, tables: Sequence[str | None] | None = None, *, skip: bool
    ) -> tuple[KeyedRagged, int]:
        """Maps all features in one call. `tables` has each one's table or None; by default, its own."""
        plan = self._plan if len(bags.keys) <= _MAX_CACHED_FEATURES else self._new_plan
        names = bags.keys if tables is None else tuple(tables)
        rows, unknown = plan(names, tables is None, skip, True).find(bags.values, bags.lengths)
        if unknown < 0:
            check_lengths(bags.lengths, len(bags.values))
            ends = np.cumsum(bags.lengths.reshape(len(names), -1).sum(axis=1))
            index = int(np.searchsorted(ends, -2 - unknown, side="right"))
            start, name = int(ends[index - 1]) if index else 0, bags.keys[index]
            table = self.model.feature(name).table if tables is None else tables[index]
            self._refuse(bags.values[start:], -2 - unknown - start, table, f"feature {quoted(name)}")
        return bags._with_values(rows), unknown

    def _refuse(
        self, ids: Ids, position: int, table: str | None, what: str, remedy: str = _READ_A_ROW
    ) -> NoReturn:
        if not 0 <= position < len(ids):
            raise InvalidRequest("the request's arrays changed while it was running.")
        key = ids[position]
        if table not in self.maps:
            raise not_a_row(key, position, what)
        through = "" if what == f"feature {quoted(table)}" else f" ({what})"
        raise InvalidRequest(
            f"table {quoted(table)}{through}: key {shown_key(key)} at position {position} is unknown, and so "
            f"out of range. {remedy}"
        )


def reading(keys: KeyMap | None, skip: bool, stand_in: bool = True) -> tuple[KeyMap | None, int, bool]:
    """One feature of a `KeyPlan`: its map, the row of an unknown key, and whether such a key is refused."""
    if keys is None or keys.unknown_id is None:
        return keys, -1, not skip
    return keys, keys.unknown_id if stand_in else -1, False
