"""Protobuf fields written by hand, in ways that no library would write them."""

from ragbag.wire.framing import varint

UNKNOWN_FIELD = varint(99 << 3) + b"\1"


def sized(number, content=b""):
    return varint(number << 3 | 2) + varint(len(content)) + content


def inside(path, content):
    """`content` as the fields of the message that these field descriptors lead to."""
    for field in reversed(path):
        content = sized(field.number, content)
    return content


def is_repeated(field):
    return field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED


def messages_within(descriptor, path=()):
    """The message and each that it can hold, with the fields that lead there."""
    yield path, descriptor
    for field in descriptor.fields:
        if field.message_type and field not in path:
            yield from messages_within(field.message_type, (*path, field))


def wire_type(field):
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES, field.TYPE_MESSAGE):
        return 2
    if field.type in (field.TYPE_DOUBLE, field.TYPE_FIXED64, field.TYPE_SFIXED64):
        return 1
    return 5 if field.type == field.TYPE_FLOAT else 0


def shortest(field):
    """One occurrence of the field, in as few bytes as it can take."""
    kind = wire_type(field)
    return varint(field.number << 3 | kind) + bytes({0: 1, 1: 8, 2: 1, 5: 4}[kind])


def call_of(call_id, number, request):
    return sized(1, b"\x08" + varint(call_id) + sized(number, request))
