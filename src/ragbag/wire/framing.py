"""Writes protobuf fields by hand, so that a large array is copied once and not three times.

Serialized messages merge when joined, so a head that protobuf wrote may be followed by these fields.
"""

from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest

_Message = TypeVar("_Message", bound=Message)

# Pieces of one message, to be joined. Each is flat bytes, so len() is its size.
Parts = list[bytes | memoryview]


def varint(value: int) -> bytes:
    if value < 128:
        return bytes((value,))
    if value < 16384:
        return bytes((value & 127 | 128, value >> 7))
    digits = []
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes((*digits, value))


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """A size, and the position after it. Raises IndexError if it is cut short or too long to be one."""
    value = 0
    for shift in (0, 7, 14, 21, 28):
        digit = data[position]
        position += 1
        value |= (digit & 127) << shift
        if digit < 128:
            return value, position
    raise IndexError(position)


def number_field(number: int, value: int) -> bytes:
    return bytes((number << 3,)) + varint(value)


def field_head(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a string, a packed array or a message. `number` is below 16."""
    return bytes((number << 3 | 2,)) + varint(size)


def nested(number: int, parts: Parts) -> Parts:
    return [field_head(number, sum(map(len, parts))), *parts]


def raw(array: NDArray[Any]) -> bytes | memoryview:
    return array.data.cast("B") if array.size and array.flags.c_contiguous else array.tobytes()


def parse(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.full_name}.") from None
