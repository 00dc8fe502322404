"""Opens a stream's message without opening the requests in it."""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from ragbag.core.errors import InvalidRequest
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_CALLS_A_MESSAGE, Limits
from ragbag.wire.methods import Decoded
from ragbag.wire.operators import METHOD_OF_FIELD
from ragbag.wire.parsing import count_piece, parse, parse_unopened, refuse_unknown_fields

_REQUEST_TYPES = {field: getattr(pb, f"{method.rpc}Request") for field, method in METHOD_OF_FIELD.items()}
_FIELD_OF_TAG = {(method.number, 2): field for field, method in METHOD_OF_FIELD.items()}
_MALFORMED = b"\0"


def decode_stream_message(data: bytes) -> Any:
    """A StreamRequest whose calls hold their requests as bytes, so that a malformed one fails alone."""
    message, unmerged = parse_unopened(_UnopenedStreamRequest, data)
    refuse_unknown_fields(message)
    items = len(message.calls) + len(message.cancel)
    if items > MAX_CALLS_A_MESSAGE:
        raise InvalidRequest(f"a message holds {items} calls, but the limit is {MAX_CALLS_A_MESSAGE}.")
    if unmerged:
        sent = (
            field.data for field in _fields(data) if field.field_number == pb.StreamRequest.CALLS_FIELD_NUMBER
        )
        for call, call_data in zip(message.calls, sent, strict=True):
            _merge_request(call, call_data)
    return message


def decode_call(call: Any, field: str, limits: Limits) -> Decoded:
    """`limits` comes from `shared_by_pieces`, so that a message holds no more in many calls than in one."""
    data = getattr(call, field)
    if limits.counted is not None:
        count_piece(_REQUEST_TYPES[field], data, limits)
    return METHOD_OF_FIELD[field].decode_request(data, limits)


def _merge_request(call: Any, data: bytes) -> None:
    """As protobuf has it, a request merges with one of its kind before it, and replaces any other."""
    kind, pieces = "", list[bytes]()
    for field in _fields(data):
        if name := _FIELD_OF_TAG.get((field.field_number, field.wire_type)):
            if name != kind:
                kind, pieces = name, []
            pieces.append(field.data)
    if len(pieces) > 1:
        try:
            for piece in pieces:  # one that is cut short must not run on into the next
                parse(Empty, piece)
        except InvalidRequest:
            pieces = [_MALFORMED]
        setattr(call, kind, b"".join(pieces))


def _fields(data: bytes) -> Any:
    """The fields of a message that has been counted, in the order in which they were sent."""
    return UnknownFieldSet(Empty.FromString(data))


def _unopened_stream_request() -> Any:
    file = descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    (call,) = (message for message in file.message_type if message.name == pb.Call.DESCRIPTOR.name)
    for field in call.field:
        if field.HasField("oneof_index"):
            field.type = field.TYPE_BYTES
            field.ClearField("type_name")
    descriptors = DescriptorPool().AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(
        descriptors.message_types_by_name[pb.StreamRequest.DESCRIPTOR.name]
    )


_UnopenedStreamRequest = _unopened_stream_request()
