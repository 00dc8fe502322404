"""One key a line, in the order of the rows."""

import re

import numpy as np

from ragbag.core.errors import InvalidRequest
from ragbag.formats.keys.headers import is_named, names_keys
from ragbag.formats.keys.listing import KeyListing, Place, through
from ragbag.formats.keys.spelling import are_integers, keys_from_text

_WORD = re.compile(r"(# )?[^\W\d][^\d]*")
_DIGIT = re.compile(r"[0-9]")
# Among fewer codes than this, the one key without a digit may be first by chance.
_LEAST_CODES = 16
# Words that stand for a special row of a vocabulary, and head no column.
_SPECIAL = re.compile(r"_*(pad(ding)?|unk(nown)?|oov|mask|none|null|nan|n/?a|other)_*", re.IGNORECASE)


def from_lines(cells: list[str], place: Place, table_rows: int) -> KeyListing:
    """An empty line is a row without a key, unless the list fits the table without such lines."""
    present = np.flatnonzero(np.fromiter(map(bool, cells), bool, len(cells)))
    keys, header, start = list(filter(None, cells)), None, 0
    if keys and _is_header(keys[0], keys[1:]):
        header, keys, start, present = keys[0], keys[1:], int(present[0]) + 1, present[1:]
    if header is not None and is_named(header, "row"):
        raise InvalidRequest("its only column holds rows. Add the column of keys.")
    # Empty lines at the end never count: editors add them, and one would hide a missing first row.
    length = int(present[-1]) + 1 - start if keys else 0
    rows = None if len(keys) in (length, table_rows) else present - start
    place = through(place, present)
    return KeyListing(
        keys_from_text(keys, place),
        rows,
        place,
        len(keys) if rows is None else length,
        header,
        gap="an empty line (except at the end)",
    )


def _is_header(first: str, rest: list[str]) -> bool:
    """Never judged by the list's length, or a header would fill in for a missing row."""
    if not _WORD.fullmatch(first) or _SPECIAL.fullmatch(first):
        return False
    if names_keys(first):
        return not any(map(names_keys, rest[:20]))  # else the keys themselves are such words
    return are_integers(rest) or (len(rest) >= _LEAST_CODES and all(map(_DIGIT.search, rest)))
