"""Finds the header, the keys and the rows among the columns of a CSV file. It refuses rather than guess."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.formats.keys.headers import is_named, is_unnamed, names_keys, names_rows
from ragbag.formats.keys.listing import KeyListing, Place, through
from ragbag.formats.keys.spelling import all_match, are_integers, keys_from_text

# pandas writes 3.0 in a column that has gaps.
ROW = r"-?[0-9]{1,18}(?:\.0+)?"

_NUMBER = re.compile(r"[-+]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?")
_NAME_THEM = 'Put a header on the first line that names them "key" and "row".'


class _Column:
    def __init__(self, name: str | None, cells: list[str]) -> None:
        self.name, self.cells = name, cells

    @cached_property
    def numbers(self) -> Ints | None:
        if not all_match(ROW, self.cells):
            return None
        try:
            return np.array(list(map(int, self.cells)), np.int64)
        except ValueError:
            return np.array([int(cell.partition(".")[0]) for cell in self.cells], np.int64)

    @property
    def counts_lines(self) -> bool:
        return self.numbers is not None and np.array_equal(self.numbers, np.arange(len(self.cells)))

    def share_within(self, table_rows: int) -> float:
        numbers = self.numbers
        return -1.0 if numbers is None else float(((numbers >= 0) & (numbers < table_rows)).mean())


def from_columns(cells: list[list[str]], place: Place, table_rows: int) -> KeyListing:
    """`cells` has two or more columns, each with its cell of every line."""
    start = int(_has_header(cells))
    if len(cells[0]) == start:
        raise InvalidRequest("there is a header, but no key. Give at least one.")
    columns = [_Column(column[0] if start else None, column[start:]) for column in cells]
    place = through(place, np.arange(start, len(cells[0])))
    keys, rows = _by_name(columns) or _by_content(columns, place, table_rows)
    if rows.numbers is None:
        raise _not_a_row(rows, place)
    found, numbers = keys.cells, rows.numbers
    if "" in found:  # a row without a key, as pandas writes None
        present = np.flatnonzero(np.fromiter(map(bool, found), bool, len(found)))
        found, numbers, place = list(filter(None, found)), numbers[present], through(place, present)
    return KeyListing(keys_from_text(found, place), numbers, place)


def _has_header(cells: Sequence[list[str]]) -> bool:
    first = [column[0] for column in cells]
    if not any(map(_NUMBER.fullmatch, first)):
        return True
    # pandas numbers the columns that have no name. As data, such a line would repeat a key or a row.
    if first in (["", "0"], ["", "0", "1"]):
        return True
    if first == ["0", "1"]:
        return "0" in cells[0][1:] or "1" in cells[1][1:]
    if first[1:] == ["0"] and names_keys(first[0]):
        return "0" in cells[1][1:] or are_integers(cells[0][1:])
    return False


def _by_name(columns: Sequence[_Column]) -> tuple[_Column, _Column] | None:
    """The keys and the rows, where the header says which they are."""
    names = {column: column.name for column in columns if column.name is not None}
    called_key = [column for column, name in names.items() if is_named(name, "key")]
    rows = [column for column, name in names.items() if is_named(name, "row")]
    if not rows:
        rows = [column for column, name in names.items() if names_rows(name)]
        # "index" may be what reset_index left of a larger frame, beside another column of rows.
        if sum(c.numbers is not None and not is_unnamed(name) for c, name in names.items()) > 2 or (
            len(columns) > 2 and any(is_named(names[column], "index") for column in rows)
        ):
            rows = []
    others = [column for column, name in names.items() if column not in rows and not is_unnamed(name)]
    if not rows and len(called_key) == 1 and len(others) == 2:
        rows = [column for column in others if column not in called_key]
    if len(rows) != 1:
        return None
    hinted = [column for column in others if names_keys(names[column])]
    unnamed = [column for column in columns if column not in rows]
    for keys in (called_key, others, hinted, unnamed):
        if len(keys) == 1:
            return keys[0], rows[0]
    raise InvalidRequest(
        f"the keys could be any of the columns {listed([names[column] for column in others])}. "
        'Name their column "key".'
    )


def _by_content(columns: Sequence[_Column], place: Place, table_rows: int) -> tuple[_Column, _Column]:
    index = columns[0]
    if len(columns) == 3 and (index.counts_lines if index.name is None else is_unnamed(index.name)):
        columns = columns[1:]  # pandas' index
    if len(columns) != 2:
        raise InvalidRequest(
            f"there are {len(columns)} columns, and nothing says which are keys and rows. {_NAME_THEM}"
        )
    keys, rows = sorted(columns, key=lambda column: column.share_within(table_rows))
    if rows.numbers is None:
        nearest = max(columns, key=lambda c: sum(bool(re.fullmatch(ROW, cell)) for cell in c.cells[:1000]))
        raise _not_a_row(nearest, place)
    if keys.cells == rows.cells:
        return keys, rows
    if is_unnamed(columns[0].name or "") and columns[0].counts_lines and names_keys(columns[1].name or ""):
        return columns[1], columns[0]
    if rows.name is not None and is_unnamed(rows.name) and not rows.counts_lines:
        raise InvalidRequest(
            "the column without a name may hold rows, or only the index that pandas kept through a filter or "
            'a sort. Name the columns "key" and "row", or if each line is a row, save with index=False.'
        )
    if keys.share_within(table_rows) == 1:
        raise InvalidRequest(
            f"both columns hold numbers below the table's {table_rows} rows, so either could be the rows. "
            f"{_NAME_THEM}"
        )
    if rows.share_within(table_rows) < 1:
        if keys.numbers is None and names_keys(rows.name or "") and not names_keys(keys.name or ""):
            raise InvalidRequest(
                f"no column holds rows, as {quoted(rows.name)} has numbers outside the table's {table_rows} "
                'rows. Add a column named "row", or if the lines are in the order of the rows, keep only the '
                "column of keys."
            )
        return keys, rows  # which is then refused, with the line
    order = np.argsort(rows.numbers, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(rows.numbers[order]) == 0)):
        first, second = order[repeats[0] : repeats[0] + 2].tolist()
        if keys.cells[first] != keys.cells[second]:
            raise InvalidRequest(
                f"{place(first)} and {place(second)} both have {rows.cells[first]}, so that column may hold "
                f"counts or labels, and not rows. Keys may share a row once the columns are named. "
                f"{_NAME_THEM}"
            )
    # Small keys would pass for rows if a single true row were out of range.
    if keys.share_within(table_rows) > 0.5 and int(rows.numbers.max()) > len(rows.cells):
        raise InvalidRequest(
            f"both columns hold mostly numbers below the table's {table_rows} rows, so either could be the "
            f"rows. {_NAME_THEM}"
        )
    return keys, rows


def _not_a_row(column: _Column, place: Place) -> InvalidRequest:
    at = next(at for at, cell in enumerate(column.cells) if not re.fullmatch(ROW, cell))
    return InvalidRequest(
        f"{place(at)}: {quoted(column.cells[at])} is not a row number. Each line needs a key and its row, in "
        "plain digits. If the lines are in the order of the rows, keep only the column of keys, or if each "
        "whole line is one key, save the keys as a JSON list."
    )
