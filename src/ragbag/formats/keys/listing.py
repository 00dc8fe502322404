"""Keys as their source lists them, and the checks that make them one table's map."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import shown_key
from ragbag.kernels.keys import DuplicateKey, KeyMap

# An int64 or uint64 array, or strings.
Keys: TypeAlias = NDArray[Any] | list[str]
# Says where the item at an index is in its source, as in "line 7".
Place: TypeAlias = Callable[[int], str]


@dataclass(frozen=True, eq=False)
class KeyListing:
    keys: Keys
    # None if each key's position is its row.
    rows: Ints | None
    place: Place
    # For a list, the rows that it covers, with or without a key. None where rows are stated.
    length: int | None = None
    # A list's first line, if it was taken for a header.
    header: str | None = None
    # How this form of list marks a row that has no key.
    gap: str = "None"

    def build(self, table_rows: int, unknown_id: int | None) -> KeyMap:
        if not len(self.keys):
            raise InvalidRequest("there is no key. Give at least one, or leave the table without keys.")
        if self.length is not None:
            self._check_length(self.length, table_rows, unknown_id)
        elif self.rows is not None and (outside := (self.rows < 0) | (self.rows >= table_rows)).any():
            at = int(outside.argmax())
            is_inverted = np.array_equal(self.keys, np.arange(len(self.keys)))
            remedy = (
                "The keys count from 0, so they may be the rows: map each key to its row, not the reverse."
                if is_inverted
                else "Rows count from 0. Give the keys that this table was trained with, each with its row."
            )
            raise InvalidRequest(
                f"{self.place(at)}: key {self._shown(at)} has row {self.rows[at]}, which is out of range "
                f"(rows: {table_rows}). {remedy}"
            )
        keys, rows, order = self.keys, self.rows, np.arange(len(self.keys))
        # In the order of the rows, the same keys give the same bytes, and so one revision, from any form.
        if rows is not None and (rows[1:] < rows[:-1]).any():
            order = np.argsort(rows, kind="stable")
            keys = [keys[at] for at in order.tolist()] if isinstance(keys, list) else keys[order]
            rows = rows[order]
        try:
            return KeyMap.build(keys, rows, table_rows=table_rows, unknown_id=unknown_id)
        except DuplicateKey as duplicate:
            first, second = sorted(order[[duplicate.first, duplicate.second]].tolist())
            raise InvalidRequest(
                f"key {self._shown(first)} appears twice, at {self.place(first)} and {self.place(second)}. "
                "A key has one row, so keep one."
            ) from None

    def _shown(self, index: int) -> str:
        return shown_key(self.keys[index])

    def _check_length(self, length: int, table_rows: int, unknown_id: int | None) -> None:
        """A list that is one short may lack its first row or its last, and a guess could shift every key."""
        is_last_unknown = unknown_id == length == table_rows - 1 and self.header is None
        if length == table_rows or is_last_unknown:
            return
        fault = f"the list has {length} entries, but the table has {table_rows} rows."
        if self.header is not None:
            fault += (
                f" {quoted(self.header)} was read as a header: if it is a key, save the keys as a JSON list."
            )
        if length > table_rows:
            remedy = (
                f"If {self._shown(0)} at {self.place(0)} is a header, delete it."
                if self.header is None and length == table_rows + 1
                else f"It starts with {self._shown(0)} at {self.place(0)}. Give only the keys that this "
                "table was trained with."
            )
        else:
            remedy = (
                f"Say which rows have no key, such as padding, by {self.gap} in their places; or give each "
                "key's row, in a mapping, a JSON object or a CSV file."
            )
            if length == table_rows - 1 and self.header is None:
                remedy += f" If the last row is for unknown keys, pass unknown_id={length} (--unknown-id)."
        raise InvalidRequest(f"{fault} {remedy}")


def through(place: Place, indices: Ints) -> Place:
    """The places of a selection of the items."""
    return lambda at: place(int(indices[at]))


def as_64_bits(numbers: list[int]) -> NDArray[Any] | None:
    """None if they fit neither int64 nor uint64."""
    for dtype in (np.int64, np.uint64):
        try:
            return np.array(numbers, dtype)
        except OverflowError:
            continue
    return None


def as_rows(numbers: list[int], place: Place) -> Ints:
    try:
        return np.array(numbers, np.int64)
    except OverflowError:
        at = next(at for at, number in enumerate(numbers) if not -(2**63) <= number < 2**63)
        raise InvalidRequest(
            f"{place(at)}: the row is out of range for any table. Were the keys and the rows swapped?"
        ) from None
