"""Writes protobuf fields by hand, so that a large array is copied once and not three times.

Serialized messages merge when joined, so a head that protobuf wrote may be followed by these fields.
"""

from contextlib import suppress
from typing import Any, TypeVar

from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest

_Choice = TypeVar("_Choice")

# Pieces of one message, to be joined. Each is flat bytes, so len() is its size.
Parts = list[bytes | memoryview]

_PEEKED_FIELDS = 256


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


def peek_string(data: bytes, number: int) -> str:
    """A short string among a message's first fields, or "". It is a hint: nothing is validated."""
    position = 0
    with suppress(IndexError):
        for _ in range(_PEEKED_FIELDS):
            tag, position = read_varint(data, position)
            value, position = read_varint(data, position)
            if tag == number << 3 | 2:
                return data[position : position + min(value, 1024)].decode(errors="replace")
            if tag & 7 not in (0, 2):  # no request has a field of fixed width at its top
                break
            position += value if tag & 7 else 0
    return ""


def number_field(number: int, value: int) -> bytes:
    return bytes((number << 3,)) + varint(value)


def field_head(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a string, a packed array or a message. `number` is below 16."""
    return bytes((number << 3 | 2,)) + varint(size)


def nested(number: int, parts: Parts) -> Parts:
    return [field_head(number, sum(map(len, parts))), *parts]


def raw(array: NDArray[Any]) -> bytes | memoryview:
    return array.data.cast("B") if array.size and array.flags.c_contiguous else array.tobytes()


def enum_value(choices: tuple[_Choice, ...], number: int, what: str) -> _Choice:
    if not 0 <= number < len(choices):
        raise InvalidRequest(
            f"this server does not know {what} number {number}. Use 0 to {len(choices) - 1}."
        )
    return choices[number]
