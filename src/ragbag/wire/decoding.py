"""Bytes from anyone, as requests. Whatever is wrong with them is an InvalidRequest."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import KeyedRagged, Ragged, split_features
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, TopKRequest
from ragbag.wire.arrays import decode_floats, decode_ints, ints_in_place
from ragbag.wire.framing import parse
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_CALLS_A_MESSAGE, MAX_FEATURES, Limits
from ragbag.wire.methods import ENCODE, LOOKUP, TOP_K, Method
from ragbag.wire.requests import POOLINGS, refuse_unknown_fields

_Choice = TypeVar("_Choice")
_Message = TypeVar("_Message", bound=Message)

# A request, with the model and the revision that it names.
Decoded: TypeAlias = tuple[Request, str, str]

# Each in the order of its enum's numbers.
_SKIPS = (False, False, True)
_METRICS = ("dot", "dot", "cosine")
_LONGEST_REMEMBERED = 16 << 10


class _LookupOptions(NamedTuple):
    keys: tuple[str, ...]
    pooling: str | tuple[str | None, ...] | None
    skip: bool
    unweighted: tuple[str, ...]
    model: str
    revision: str


def decode_lookup(data: bytes, limits: Limits) -> Decoded:
    """Most lookups are raw ids and lengths, and then the same bytes as last time. Those need no parsing."""
    ids, end = ints_in_place(data, 1, 0)
    lengths, end = ints_in_place(data, 2, end)
    if ids is not None and lengths is not None and len(data) - end <= _LONGEST_REMEMBERED:
        options = _remembered_options(data[end:])
        if options is not None:
            keys, pooling, skip, _, model, revision = options
            return LookupRequest(KeyedRagged(keys, ids, lengths=lengths), pooling, skip), model, revision
    return decode_any_lookup(data, limits)


@lru_cache(maxsize=256)
def _remembered_options(data: bytes) -> _LookupOptions | None:
    message = _parse_known(pb.LookupRequest, data)
    has_arrays = message.HasField("ids") or message.HasField("lengths") or message.HasField("weights")
    return None if has_arrays or message.unweighted else _lookup_options(message)


def decode_any_lookup(data: bytes, limits: Limits) -> Decoded:
    message = _parse_known(pb.LookupRequest, data)
    keys, pooling, skip, unweighted, model, revision = _lookup_options(message)
    bags = KeyedRagged(
        keys,
        decode_ints(message.ids, "ids", limits.check_ids),
        lengths=decode_ints(message.lengths, "lengths", limits.check_ids),
        weights=decode_floats(message.weights, "weights") if message.HasField("weights") else None,
    )
    if unweighted:
        _check_filler(bags, unweighted)
    return LookupRequest(bags, pooling, skip, unweighted), model, revision


def _lookup_options(message: pb.LookupRequest) -> _LookupOptions:
    count, modes = len(message.features), message.pooling
    if count > MAX_FEATURES:
        raise InvalidRequest(f"the request has {count} features, but the limit is {MAX_FEATURES}.")
    if len(modes) not in (0, 1, count):
        raise InvalidRequest(f"there are {len(modes)} pooling modes for {count} features.")
    if len(message.unweighted) > count:
        raise InvalidRequest(f"{len(message.unweighted)} of {count} features are marked as unweighted.")
    pooling = tuple(_choice(POOLINGS, mode, "pooling") for mode in modes)
    return _LookupOptions(
        tuple(message.features),
        pooling[0] if len(pooling) == 1 else pooling or None,
        _choice(_SKIPS, message.out_of_range, "out_of_range"),
        tuple(message.unweighted),
        message.model,
        message.revision,
    )


def _check_filler(bags: KeyedRagged, unweighted: tuple[str, ...]) -> None:
    marked = set(unweighted)
    for key, part in split_features(bags):
        if key in marked and part.weights is not None and np.any(part.weights != 1):
            raise InvalidRequest(f"feature {quoted(key)} is marked as unweighted, so its weights must be 1.")


def decode_encode(data: bytes, limits: Limits) -> Decoded:
    message = _parse_known(pb.EncodeRequest, data)
    request = EncodeRequest(message.lstm, decode_ints(message.lengths, "lengths", limits.check_steps))
    request.return_sequences = message.return_sequences
    if message.HasField("table"):
        request.table = message.table
    if message.HasField("table") or message.HasField("ids"):
        request.ids = decode_ints(message.ids, "steps", limits.check_steps)
    if message.HasField("vectors"):
        request.vectors = decode_floats(message.vectors, "vectors")
        if request.vectors.ndim != 2:
            raise InvalidRequest(f"vectors must have shape (steps, input), not {request.vectors.shape}.")
    if message.HasField("initial_h") != message.HasField("initial_c"):
        raise InvalidRequest("initial_h and initial_c go together. Set both, or neither.")
    if message.HasField("initial_h"):
        request.initial = (
            decode_floats(message.initial_h, "values of initial_h"),
            decode_floats(message.initial_c, "values of initial_c"),
        )
    return request, message.model, message.revision


def decode_top_k(data: bytes, limits: Limits) -> Decoded:
    message = _parse_known(pb.TopKRequest, data)
    queries = decode_floats(message.queries, "queries")
    if queries.ndim == 1:
        queries = queries.reshape(min(len(queries), 1), len(queries))
    if queries.ndim != 2:
        raise InvalidRequest(f"queries must have shape (queries, dim) or (dim,), not {queries.shape}.")
    exclude = None
    if message.HasField("exclude_ids") or message.HasField("exclude_lengths"):
        exclude = Ragged(
            decode_ints(message.exclude_ids, "ids to exclude", limits.check_ids),
            lengths=decode_ints(message.exclude_lengths, "lengths of exclude", limits.check_ids),
        )
    metric = _choice(_METRICS, message.metric, "metric")
    return TopKRequest(message.table, queries, message.k, metric, exclude), message.model, message.revision


def _choice(choices: tuple[_Choice, ...], number: int, what: str) -> _Choice:
    if not 0 <= number < len(choices):
        raise InvalidRequest(
            f"this server does not know {what} number {number}. Use 0 to {len(choices) - 1}."
        )
    return choices[number]


def decode_stream_message(data: bytes) -> Any:
    """A StreamRequest whose calls hold their requests as bytes, so that a malformed one fails alone."""
    message = _parse_known(_UnopenedStreamRequest, data)
    items = len(message.calls) + len(message.cancel)
    if items > MAX_CALLS_A_MESSAGE:
        raise InvalidRequest(f"a message holds {items} calls, but the limit is {MAX_CALLS_A_MESSAGE}.")
    return message


def _parse_known(kind: type[_Message], data: bytes) -> _Message:
    message = parse(kind, data)
    refuse_unknown_fields(message)
    return message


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

DECODERS: dict[Method, Callable[[bytes, Limits], Decoded]] = {
    LOOKUP: decode_lookup,
    ENCODE: decode_encode,
    TOP_K: decode_top_k,
}
