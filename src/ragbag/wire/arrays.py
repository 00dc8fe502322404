"""Arrays in messages. Decoded ones are read-only views of the message's bytes where that is possible."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import DTypeLike, NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.errors import InvalidRequest
from ragbag.core.keys import UNSIGNED, Ids, RawKeys, bytes_as_keys, join_ids, strings_as_keys
from ragbag.wire.framing import Parts, field_head, nested, raw, read_varint
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES

_INT32, _INT64, _FLOAT32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
_RAW_TAGS: dict[int, np.dtype[Any]] = {2 << 3 | 2: _INT32, 3 << 3 | 2: _INT64}
# Below this many integers, the bytes saved do not repay the test.
_WORTH_NARROWING = 1024
# Below this many values, reading them one by one is as quick.
_WORTH_SERIALIZING = 256
# Long lists are read this many at a time, which lets other threads run and keeps few objects alive.
_PIECE = 1 << 14


def encode_ints(number: int, array: Ids) -> Parts:
    """An Integers message, as field `number`."""
    if type(array) is RawKeys:
        parts: Parts = []
        for field, held in enumerate((array.forms, array.numbers, array.text), 1):
            if held is not None and len(held):
                parts += field_head(field, held.nbytes), raw(held)
        return nested(number, nested(7, parts))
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


def decode_ints(message: pb.Integers, what: str, check_count: Callable[[int, str], None]) -> Ids:
    """It may give `RawKeys`. For lengths and the like, use `decode_lengths`."""
    fields = message.ListFields()
    if not fields:
        return np.empty(0, _INT64)
    if len(fields) > 1:
        raise InvalidRequest(f"the {what} come in two forms. Set only one field of Integers.")
    field, content = fields[0]
    form = field.name
    if form in ("raw_int32", "raw_int64"):
        return from_bytes(content, _INT32 if form == "raw_int32" else _INT64, what)
    if form == "packed":
        return _decode_packed(content, what, check_count)
    if form == "parts":
        return _decode_parts(content, what, check_count)
    check_count(len(content), what)
    if form == "strings":
        return listed_strings(content, what)
    if form == "unsigned_values":
        return RawKeys(None, listed_ints(content, np.uint64).view(_INT64))
    return listed_ints(content, _INT64)


def decode_lengths(message: pb.Integers, what: str, check_count: Callable[[int, str], None]) -> Ints:
    lengths = decode_ints(message, what, check_count)
    if type(lengths) is RawKeys:
        raise InvalidRequest(f"the {what} must be signed integers. Set values, raw_int32 or raw_int64.")
    return lengths


def _decode_parts(parts: Any, what: str, check_count: Callable[[int, str], None]) -> Ids:
    if len(parts) > MAX_FEATURES:
        raise InvalidRequest(f"the {what} come in {len(parts)} parts, but the limit is {MAX_FEATURES}.")
    decoded, count = [], 0
    for part in parts:
        if part.parts:
            raise InvalidRequest(f"a part of the {what} has parts of its own. Put them all in one list.")
        decoded.append(decode_ints(part, what, check_count))
        count += len(decoded[-1])
        check_count(count, what)
    return join_ids(decoded)


def _decode_packed(message: pb.Integers.Packed, what: str, check_count: Callable[[int, str], None]) -> Ids:
    forms = from_bytes(message.forms, _INT32, f"forms of the {what}")
    numbers, text = from_bytes(message.numbers, _INT64, what), np.frombuffer(message.text, np.uint8)
    if not len(forms) and not len(text):
        return RawKeys(None, numbers)
    check_count(len(forms), what)
    sizes = forms[forms >= 0] if len(numbers) else forms
    if (
        len(sizes) + len(numbers) != len(forms)
        or forms.min(initial=0) < (UNSIGNED if len(numbers) else 0)
        or sizes.sum() != len(text)
    ):
        raise InvalidRequest(
            f"the forms of the {what} do not describe {len(numbers)} numbers and {len(text)} bytes of text. "
            "Give each key -1, -2 or its size in bytes."
        )
    return RawKeys(forms, numbers, text)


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
    flat = listed_values(message, "values", _FLOAT32) if values else from_bytes(data, _FLOAT32, what)
    if len(message.shape) > 32:
        raise InvalidRequest(f"the {what} have {len(message.shape)} dimensions, but none needs more than 3.")
    shape = tuple(message.shape)
    if not shape:
        return flat
    # An empty array can claim any other size, so sizes that numpy cannot count are refused too.
    if math.prod(shape) != len(flat) or math.prod(size or 1 for size in shape) >= 2**48:
        raise InvalidRequest(f"the {what} have shape {shape}, but hold {len(flat)} values.")
    return flat.reshape(shape)


def listed_values(message: Message, name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A repeated field of floats or bools, which may fill a message, without a Python object for each.

    The message's earlier fields must all be strings or lists, and `dtype` as wide as the field's values.
    """
    values = getattr(message, name)
    if len(values) < _WORTH_SERIALIZING:
        return np.array(values[:], dtype)
    data, end = message.SerializeToString(), 0
    wanted = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    while True:
        tag = data[end]
        size, start = read_varint(data, end + 1)
        end = start + size
        if tag == wanted:
            return np.frombuffer(data, dtype, len(values), start).copy()  # the copy is aligned


def listed_ints(values: Any, dtype: DTypeLike) -> NDArray[Any]:
    """A repeated field of integers."""
    array = np.empty(len(values), dtype)
    for start in range(0, len(values), _PIECE):
        array[start : start + _PIECE] = values[start : start + _PIECE]
    return array


def listed_strings(values: Any, what: str | None = None) -> Ids:
    """A repeated field of strings, or without `what`, of bytes."""
    pieces = (values[start : start + _PIECE] for start in range(0, max(len(values), 1), _PIECE))
    return join_ids([strings_as_keys(piece, what) if what else bytes_as_keys(piece) for piece in pieces])


def from_bytes(data: bytes, dtype: np.dtype[Any], what: str) -> NDArray[Any]:
    if len(data) % dtype.itemsize:
        raise InvalidRequest(f"the {what} take {len(data)} bytes, which is not a whole number of {dtype}s.")
    return np.frombuffer(data, dtype)
