"""Keys that a file holds as text, with no type: they are integers only if that changes none of them."""

import re
from collections.abc import Sequence

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.formats.keys.listing import Keys, Place, as_64_bits

_INTEGER = r"(?:-?[1-9][0-9]{0,19}|0)"
# As pandas, numpy.savetxt and spreadsheets write a whole number that they held as a float.
_FLOAT = r"-?[0-9]+(?:[.,]0+|(?:[.,][0-9]+)?[eE]\+[0-9]+)"
_GROUPED = r"-?[1-9][0-9]{0,2}(?:[.,\u00a0\u202f'][0-9]{3})+"


def all_match(pattern: str, cells: Sequence[str]) -> bool:
    """One pass of the regular expression engine, which is far quicker than a call for each cell."""
    joined = "\n".join(cells) + "\n"
    return bool(re.fullmatch(f"(?:(?:{pattern})\n)++", joined)) and joined.count("\n") == len(cells)


def are_integers(cells: Sequence[str]) -> bool:
    return all_match(_INTEGER, cells)


def keys_from_text(cells: list[str], place: Place) -> Keys:
    if are_integers(cells):
        numbers = as_64_bits(list(map(int, cells)))
        return cells if numbers is None else numbers
    if all_match(f"{_INTEGER}|{_FLOAT}|{_GROUPED}", cells):
        at = next(at for at, cell in enumerate(cells) if not re.fullmatch(_INTEGER, cell))
        raise InvalidRequest(
            f"{place(at)}: key {quoted(cells[at])} is a number that was saved as a float or for display, "
            "which may have lost digits. Save the keys as plain integers. If they are text, save them as a "
            "JSON list of strings."
        )
    return cells
