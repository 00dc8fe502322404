"""Arrays in messages. Decoded ones are read-only views of the message's bytes where that is possible."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.errors import InvalidRequest
from ragbag.wire.framing import Parts, field_head, nested, raw, read_varint
from ragbag.wire.generated import ragbag_pb2 as pb

_INT32, _INT64, _FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
_RAW_TAGS: dict[int, np.dtype[Any]] = {2 << 3 | 2: _INT32, 3 << 3 | 2: _INT64}
# Below this many integers, the bytes saved do not repay the test.
_WORTH_NARROWING = 1024


def encode_ints(number: int, array: Ints) -> Parts:
    """An Integers message, as field `number`."""
    if (
        array.itemsize == 8
        and len(array) >= _WORTH_NARROWING
        and -(2**31) <= array.min() <= array.max() < 2**31
    ):
        array = array.astype(_INT32)
    return nested(number, [field_head(2 if array.itemsize == 4 else 3, array.nbytes), raw(array)])


def encode_floats(number: int, array: Floats) -> Parts:
    """A Floats message, as field `number`."""
    shape = pb.Floats(shape=array.shape).SerializeToString()
    return nested(number, [shape, field_head(2, array.nbytes), raw(array)])


def decode_ints(message: pb.Integers, what: str, check_count: Callable[[int, str], None]) -> Ints:
    fields = message.ListFields()
    if not fields:
        return np.empty(0, _INT64)
    if len(fields) > 1:
        raise InvalidRequest(f"the {what} come in two forms. Set one of values, raw_int32 and raw_int64.")
    field, content = fields[0]
    if field.number == 1:
        check_count(len(content), what)
        return np.array(content, _INT64)
    return from_bytes(content, _INT32 if field.number == 2 else _INT64, what)


def ints_in_place(data: bytes, number: int, position: int) -> tuple[Ints | None, int]:
    """If field `number` is at `position` and holds only raw integers: a view of them, and where it ends."""
    try:
        if data[position] == number << 3 | 2:
            size, inner = read_varint(data, position + 1)
            dtype = _RAW_TAGS[data[inner]]
            nbytes, start = read_varint(data, inner + 1)
            if start + nbytes == inner + size <= len(data) and not nbytes % dtype.itemsize:
                return np.frombuffer(data, dtype, nbytes // dtype.itemsize, start), start + nbytes
    except LookupError:
        pass
    return None, position


def decode_floats(message: pb.Floats, what: str) -> Floats:
    data, values = message.raw, message.values
    if data and values:
        raise InvalidRequest(f"the {what} come in two forms. Set either values or raw.")
    flat = np.array(values, _FLOAT32) if values else from_bytes(data, _FLOAT32, what)
    if len(message.shape) > 32:
        raise InvalidRequest(f"the {what} have {len(message.shape)} dimensions, but none needs more than 3.")
    shape = tuple(message.shape)
    if not shape:
        return flat
    # An empty array can claim any other size, so sizes that numpy cannot count are refused too.
    if math.prod(shape) != len(flat) or math.prod(size or 1 for size in shape) >= 2**48:
        raise InvalidRequest(f"the {what} have shape {shape}, but hold {len(flat)} values.")
    return flat.reshape(shape)


def from_bytes(data: bytes, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    if len(data) % dtype.itemsize:
        raise InvalidRequest(f"the {what} take {len(data)} bytes, which is not a whole number of {dtype}s.")
    return np.frombuffer(data, dtype)
