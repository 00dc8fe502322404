"""Parses bytes from anyone.

A field of two bytes can take a hundred once it is parsed, and a Python call to read, so fields are counted
first. The scanner in `csrc/wire/` knows the messages only from their descriptors.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.hurry import TakesLong, is_hurried
from ragbag.kernels import _native
from ragbag.wire.limits import MAX_REPEATS, Limits

_Message = TypeVar("_Message", bound=Message)

# The enums of csrc/wire/scan.h.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_NUMBERS, _KEYS, _FIRST_FIELD_TALLY = 0, 1, 3
_PLAIN, _NUMBER_LIST, _COMPACT_LIST, _NAME, _UNOPENED = range(5)
_MALFORMED, _TOO_MANY, _UNMERGED = 1, 2, 4

_WIRE_TYPES = {
    getattr(FieldDescriptor, f"TYPE_{name}"): wire_type
    for wire_type, names in {
        _VARINT: "BOOL ENUM INT32 INT64 SINT32 SINT64 UINT32 UINT64",
        _FIXED64: "DOUBLE FIXED64 SFIXED64",
        _SIZED: "BYTES MESSAGE STRING",
        _FIXED32: "FLOAT FIXED32 SFIXED32",
    }.items()
    for name in names.split()
}
# Strings that are a request's ids, and so may be as many.
_KEY_FIELDS = ("ragbag.v1.Integers.strings", "inference.InferTensorContents.bytes_contents")
_DEFAULT_LIMITS = Limits()
# The numbers, string keys and repeats of one field that take a few milliseconds to read.
_MOST_IN_A_HURRY = 1 << 16, 1 << 13, 1 << 9


def parse(kind: type[_Message], data: bytes, limits: Limits = _DEFAULT_LIMITS) -> _Message:
    """Ignores unknown fields, as the standard services expect."""
    _count(kind, data, limits, False, None)
    return _parse_counted(kind, data)


def parse_known(kind: type[_Message], data: bytes, limits: Limits = _DEFAULT_LIMITS) -> _Message:
    """Refuses an unknown field at any depth."""
    _count(kind, data, limits, True, None)
    return _parse_counted(kind, data)


def parse_unopened(kind: type[_Message], data: bytes) -> tuple[_Message, bool]:
    """As `parse`, and whether a oneof of bytes came more than once, of which protobuf keeps only the last."""
    unmerged = _count(kind, data, _DEFAULT_LIMITS, False, None)
    return _parse_counted(kind, data), unmerged


def shared_by_pieces(limits: Limits, size: int) -> Limits:
    """The limits for a message whose pieces are parsed one by one. Pass each piece to `count_piece`."""
    if limits.counted is not None or size <= 2 * MAX_REPEATS:  # too few bytes to pass a limit
        return limits
    return replace(limits, counted=_native.FieldCounts())


def count_piece(kind: type[Message], data: bytes, limits: Limits) -> None:
    """All pieces must be of types from one .proto file. One that is refused counts for nothing."""
    if limits.counted is not None:
        _count(kind, data, limits, True, limits.counted)


def refuse_unknown_fields(message: Message) -> None:
    """Looks only at the message's own fields."""
    unknown = UnknownFieldSet(message)
    if len(unknown):
        raise _unknown_field(unknown[0].field_number, message.DESCRIPTOR.name)


def _parse_counted(kind: type[_Message], data: bytes) -> _Message:
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise _malformed(kind) from None


def _count(kind: Any, data: bytes, limits: Limits, refuse_unknown: bool, counted: Any) -> bool:
    native, position = _place_in_schema(kind)
    hurried = is_hurried()
    most = _MOST_IN_A_HURRY if hurried else (limits.max_numbers, limits.max_keys, MAX_REPEATS)
    finding = _native.scan_fields(native, position, data, *most, refuse_unknown, counted)
    if finding is None:
        return False
    fault, which, message, name = finding
    if fault == _UNMERGED:
        return True
    schema = _schema(kind.DESCRIPTOR.file)
    if fault == _MALFORMED:
        raise _malformed(kind)
    if fault == _TOO_MANY:
        raise TakesLong if hurried else _too_many(which, schema, limits)
    owner = f" {quoted(name[:1024].decode(errors='replace'))}" if name else ""
    raise _unknown_field(which, schema.messages[message].name + owner)


def _malformed(kind: type[Message]) -> InvalidRequest:
    return InvalidRequest(f"the message is not a valid {kind.DESCRIPTOR.full_name}.")


def _unknown_field(number: int, place: str) -> InvalidRequest:
    """Such a field is probably a newer client's option, and ignoring it would change the answer."""
    return InvalidRequest(
        f"this server does not know field {number} of {place}. Leave it out, or upgrade the server."
    )


def _too_many(tally: int, schema: "_Schema", limits: Limits) -> InvalidRequest:
    if tally == _NUMBERS:
        fact = f"{limits.max_numbers} numbers. Split it, send them as raw bytes, or raise --max-ids."
    elif tally == _KEYS:
        fact = f"{limits.max_keys} string keys. Split it, or raise --max-ids."
    elif tally < _FIRST_FIELD_TALLY:
        fact = f"{MAX_REPEATS} unknown fields. Leave them out."
    else:
        field = schema.fields[tally - _FIRST_FIELD_TALLY]
        fact = f"{MAX_REPEATS} of the field {field.containing_type.name}.{field.name}. Split it."
    return InvalidRequest(f"the message holds more than {fact}")


class _Schema(NamedTuple):
    native: Any
    # Descriptors, in the scanner's order.
    messages: list[Any]
    fields: list[Any]


@cache
def _place_in_schema(kind: Any) -> tuple[Any, int]:
    schema = _schema(kind.DESCRIPTOR.file)
    return schema.native, schema.messages.index(kind.DESCRIPTOR)


@cache
def _schema(file: Any) -> _Schema:
    messages = list(file.message_types_by_name.values())
    fields: list[Any] = []
    tables = []
    for message in messages:  # which grows by the types that these hold
        table = []
        for field in message.fields:
            if field.message_type and field.message_type not in messages:
                messages.append(field.message_type)
            inner = messages.index(field.message_type) if field.message_type else -1
            tally = _KEYS if field.full_name in _KEY_FIELDS else _FIRST_FIELD_TALLY + len(fields)
            table.append((field.number, _WIRE_TYPES[field.type], _role(field), tally, inner))
            fields.append(field)
        tables.append(table)
    return _Schema(_native.wire_schema(tables), messages, fields)


def _role(field: Any) -> int:
    wire_type = _WIRE_TYPES[field.type]
    if field.type == field.TYPE_BYTES and field.containing_oneof:
        return _UNOPENED
    if wire_type == _SIZED:
        return _NAME if field.name == "name" else _PLAIN
    # protobuf 6 has `is_repeated` in the place of `label`.
    if not (field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED):
        return _PLAIN
    return _NUMBER_LIST if wire_type == _VARINT and field.type != field.TYPE_BOOL else _COMPACT_LIST
