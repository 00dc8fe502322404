"""Keys that carry their types: Python's sequences and mappings, arrays, and pandas objects."""

import math
from collections.abc import Collection, KeysView, Mapping, Set
from typing import Any

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.formats.keys.listing import KeyListing, Keys, Place, as_64_bits, as_rows, through


def read_key_values(source: Any, gap: str = "None") -> KeyListing:
    if isinstance(source, Mapping):
        return from_pairs(list(source), list(source.values()), _entry)
    if hasattr(source, "columns"):
        raise InvalidRequest(
            "a data frame does not say which column is which. Pass dict(zip(frame[KEY], frame[ROW]))."
        )
    if hasattr(source, "iloc"):
        return _from_series(source)
    is_unordered = isinstance(source, Set) and not isinstance(source, KeysView)
    is_array = hasattr(source, "tolist") and hasattr(source, "shape")
    if (
        is_unordered
        or isinstance(source, bytes | bytearray)
        or not (is_array or isinstance(source, Collection))
    ):
        raise InvalidRequest(
            f"keys cannot be a {type(source).__name__}. Give a list or an array in the order of the rows, "
            "such as a LabelEncoder's classes_, a mapping of keys to rows, or a file's path."
        )
    if is_array and len(source.shape) != 1:
        if tuple(source.shape[1:]) != (1,):
            raise InvalidRequest(
                f"the array has shape {tuple(source.shape)}, but must have one key a row. To state rows, "
                "give a mapping, a JSON object or a CSV file."
            )
        source = source.reshape(-1)
    if type(source) is np.ndarray and source.dtype.kind in "iu":
        wide = np.uint64 if len(source) and source.max() >= 2**63 else np.int64
        return KeyListing(np.ascontiguousarray(source, wide), None, _position, len(source), gap=gap)
    return from_list(source.tolist() if is_array else list(source), _position, gap)


def from_list(items: list[Any], place: Place, gap: str) -> KeyListing:
    length, rows = len(items), None
    if (present := _present(items)) is not None:
        items, rows, place = [items[at] for at in present.tolist()], present, through(place, present)
    return KeyListing(_typed(items, place), rows, place, length, gap=gap)


def from_pairs(keys: list[Any], rows: list[Any], place: Place) -> KeyListing:
    numbers = typed_rows(keys, rows, place)
    if (present := _present(keys)) is not None:
        keys, numbers, place = (
            [keys[at] for at in present.tolist()],
            numbers[present],
            through(place, present),
        )
    return KeyListing(_typed(keys, place), numbers, place)


def typed_rows(keys: list[Any], rows: list[Any], place: Place) -> Ints:
    if set(map(type, rows)) <= {int}:
        return as_rows(rows, place)
    for at, row in enumerate(rows):
        if not (_is_integer(row) or (isinstance(row, float | np.floating) and row.is_integer())):
            shown = f"the text {quoted(row)}" if isinstance(row, str) else quoted(row)
            raise InvalidRequest(
                f"{place(at)}: the row of key {quoted(keys[at])} is {shown}, but must be an integer. "
                "Map each key to its row, and not rows to keys."
            )
    return as_rows(list(map(int, rows)), place)


def _from_series(series: Any) -> KeyListing:
    """An index of numbers may hold keys, or rows, or only what a filter left of the positions."""
    labels, values = series.index.tolist(), series.tolist()
    if labels == list(range(len(labels))):
        return from_list(values, _position, "None")
    if any(isinstance(label, str) for label in labels):
        return from_pairs(labels, values, _entry)
    raise InvalidRequest(
        "the Series has an index of its own, which may hold keys, rows or neither. Pass series.to_dict() if "
        "it maps keys to rows, or series.tolist() if its values are the keys in the order of the rows."
    )


def _position(index: int) -> str:
    return f"position {index}"


def _entry(index: int) -> str:
    return f"entry {index + 1}"


def _present(items: list[Any]) -> Ints | None:
    """The indices of the items that are not missing, or None if none is."""
    if set(map(type, items)) <= {int, str}:
        return None
    missing = [
        item is None or (isinstance(item, float) and math.isnan(item)) or type(item).__name__ == "NAType"
        for item in items
    ]
    return np.flatnonzero(np.logical_not(missing)) if any(missing) else None


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _typed(items: list[Any], place: Place) -> Keys:
    """Integers among strings, as in ["<pad>", 1, 2], become their decimal strings."""
    if not (kinds := set(map(type, items))) <= {int, str}:
        items = [_plain(item, at, place) for at, item in enumerate(items)]
        kinds = set(map(type, items))
    if str in kinds:
        return checked_text(list(map(str, items)) if int in kinds else items, place)
    if (numbers := as_64_bits(items)) is None:
        at = max(range(len(items)), key=lambda at: abs(items[at]))
        raise InvalidRequest(
            f"{place(at)}: with this key, the keys fit neither int64 nor uint64. Give them as strings."
        )
    return numbers


def checked_text(keys: list[str], place: Place) -> list[str]:
    for at, key in enumerate(() if all(map(str.isascii, keys)) else keys):
        try:
            key.encode()
        except UnicodeEncodeError:
            raise InvalidRequest(
                f"{place(at)}: key {quoted(key)} is not valid Unicode. Decode it from its own encoding."
            ) from None
    return keys


def _plain(item: Any, at: int, place: Place) -> int | str:
    if isinstance(item, str):
        return str.__str__(item)  # a plain str, even of an enum
    if isinstance(item, bytes):
        return item.decode(errors="surrogateescape")  # `checked_text` refuses what is not UTF-8
    if _is_integer(item):
        return int(item)
    if isinstance(item, float | np.floating):
        raise InvalidRequest(
            f"{place(at)}: key {item} is a float, which may have lost digits. Give the keys as integers or "
            "strings, and read them as such from where they came."
        )
    kind = "mapping" if hasattr(item, "pairs") else type(item).__name__  # as JSON's objects are read
    raise InvalidRequest(
        f"{place(at)}: {quoted(item)} is a {kind}, but a key must be an integer or a string. "
        "Give a flat list of keys, or a mapping of keys to rows."
    )
