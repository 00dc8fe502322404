"""Writes JSON that holds arrays, a piece at a time, so that a large reply holds up no other thread."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from ragbag.core.arrays import plain

JSON: Mapping[str, str] = MappingProxyType({"Content-Type": "application/json"})
_VALUES_A_PIECE = 8192
# Most parsers read a number as a double. The shortest decimal of this one float32 then rounds to its
# neighbour, so it gets one more digit.
_MISREAD, _SAFE = b"7.038531e-26", b"7.0385307e-26"


class Reply(NamedTuple):
    pieces: Iterator[bytes | memoryview]
    headers: Mapping[str, str] = JSON


class AsText(NamedTuple):
    """Flat ids, to be written as strings."""

    ids: NDArray[Any]


def json_pieces(value: Any) -> Iterator[bytes]:
    """Arrays become nested lists, in which a float has the fewest digits that give its bits back."""
    if type(value) is np.ndarray:
        yield from _array_pieces(value, _array_text)
    elif type(value) is AsText:
        yield from _array_pieces(value.ids, lambda ids: orjson.dumps(list(map(str, ids.tolist()))))
    elif type(value) is dict and value:
        for position, (name, item) in enumerate(value.items()):
            yield (b"," if position else b"{") + orjson.dumps(name) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif type(value) is list and value and type(value[0]) is dict:
        for position, item in enumerate(value):
            yield b"," if position else b"["
            yield from json_pieces(item)
        yield b"]"
    else:
        yield orjson.dumps(value)


def _array_pieces(array: NDArray[Any], text_of: Callable[[NDArray[Any]], bytes]) -> Iterator[bytes]:
    weight = _weight(array.shape)
    if weight <= _VALUES_A_PIECE:
        yield text_of(array)
        return
    rows = _VALUES_A_PIECE * len(array) // weight
    for start in range(0, len(array), rows or 1):
        yield b"," if start else b"["
        if rows:
            yield text_of(array[start : start + rows])[1:-1]
        else:
            yield from _array_pieces(array[start], text_of)
    yield b"]"


def _weight(shape: tuple[int, ...]) -> int:
    """The values in an array, where an empty list counts as one."""
    weight = 1
    for size in shape:
        if not size:
            break
        weight *= size
    return weight


def _array_text(array: NDArray[Any]) -> bytes:
    if not array.ndim:
        return _array_text(array.reshape(1))[1:-1]
    if array.dtype == object or not array.size:
        return orjson.dumps(array.tolist())
    text = orjson.dumps(plain(array), option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype.kind != "f":
        return text
    if b"n" in text:  # null, for what JSON lacks. `ragbag score` spells those in the same way.
        text = text.replace(b"null", b'"%a"') % tuple(array[~np.isfinite(array)].tolist())
    return text.replace(_MISREAD, _SAFE)
