"""Requests to bytes, and messages to requests."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import KeyedRagged, Ragged, split_features
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, TopKRequest
from ragbag.wire.arrays import decode_floats, decode_ints, encode_floats, encode_ints
from ragbag.wire.framing import Parts
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES, Limits
from ragbag.wire.methods import ENCODE, LOOKUP, METHOD_OF_REQUEST, TOP_K, Method

_Choice = TypeVar("_Choice")

# Each in the order of its enum's numbers.
POOLINGS = (None, "sum", "mean", "max", "none")
_SKIPS = (False, False, True)
_METRICS = ("dot", "dot", "cosine")


class Encoded(NamedTuple):
    """A request as it travels. It holds none of the caller's arrays, and can be sent any number of times."""

    method: Method
    payload: bytes
    # A lookup's features, which its response does not repeat.
    keys: tuple[str, ...]


def encode_request(request: Request, model: str = "", revision: str = "") -> Encoded:
    keys: tuple[str, ...] = ()
    try:
        if isinstance(request, LookupRequest):
            keys = request.bags.keys
            parts = _lookup_parts(request, model, revision)
        elif isinstance(request, EncodeRequest):
            parts = _encode_parts(request, model, revision)
        else:
            parts = _top_k_parts(request, model, revision)
    except UnicodeError as error:
        raise InvalidRequest(f"a name in the request is not valid Unicode ({error}).") from None
    return Encoded(METHOD_OF_REQUEST[type(request)], b"".join(parts), keys)


@lru_cache(maxsize=256)
def _lookup_head(
    model: str,
    revision: str,
    keys: tuple[str, ...],
    pooling: str | tuple[str | None, ...] | None,
    skip: bool,
    unweighted: tuple[str, ...],
) -> bytes:
    modes = pooling if isinstance(pooling, tuple) else (pooling,) if pooling else ()
    numbers: list[Any] = [POOLINGS.index(mode) for mode in modes]
    return pb.LookupRequest(
        model=model,
        revision=revision,
        features=keys,
        unweighted=unweighted,
        pooling=numbers,
        out_of_range=pb.OUT_OF_RANGE_SKIP if skip else pb.OUT_OF_RANGE_DEFAULT,
    ).SerializeToString()


def _lookup_parts(request: LookupRequest, model: str, revision: str) -> Parts:
    bags = request.bags
    head = _lookup_head(
        model, revision, bags.keys, request.pooling, request.skip_out_of_range, request.unweighted
    )
    parts = [head, *encode_ints(4, bags.values), *encode_ints(5, bags.lengths)]
    return parts if bags.weights is None else parts + encode_floats(6, bags.weights)


def _encode_parts(request: EncodeRequest, model: str, revision: str) -> Parts:
    head = pb.EncodeRequest(
        model=model,
        revision=revision,
        lstm=request.lstm,
        table=request.table,
        return_sequences=request.return_sequences,
    )
    parts = [head.SerializeToString(), *encode_ints(4, request.lengths)]
    if request.ids is not None:
        parts += encode_ints(6, request.ids)
    if request.vectors is not None:
        parts += encode_floats(7, request.vectors)
    if request.initial is not None:
        parts += encode_floats(8, request.initial[0]) + encode_floats(9, request.initial[1])
    return parts


def _top_k_parts(request: TopKRequest, model: str, revision: str) -> Parts:
    head = pb.TopKRequest(
        model=model,
        revision=revision,
        table=request.table,
        k=request.k if 0 < request.k < 2**63 else 0,  # refused by the server, in a local model's words
        metric=pb.METRIC_COSINE if request.metric == "cosine" else pb.METRIC_DOT,
    )
    parts = [head.SerializeToString(), *encode_floats(4, request.queries)]
    if request.exclude is not None:
        parts += encode_ints(7, request.exclude.values) + encode_ints(8, request.exclude.lengths)
    return parts


def refuse_unknown_fields(message: Message) -> None:
    """Such a field is probably a newer client's option, and ignoring it would change the answer."""
    unknown = UnknownFieldSet(message)
    if len(unknown):
        raise InvalidRequest(
            f"this server does not know field {unknown[0].field_number} of {message.DESCRIPTOR.name}. "
            "Leave it out, or upgrade the server."
        )


def decode_lookup(message: pb.LookupRequest, limits: Limits) -> LookupRequest:
    refuse_unknown_fields(message)
    features, modes, unweighted = message.features, message.pooling, message.unweighted
    if len(features) > MAX_FEATURES:
        raise InvalidRequest(f"the request has {len(features)} features, but the limit is {MAX_FEATURES}.")
    bags = KeyedRagged(
        features[:],
        decode_ints(message.ids, "ids", limits.check_ids),
        lengths=decode_ints(message.lengths, "lengths", limits.check_ids),
        weights=decode_floats(message.weights, "weights") if message.HasField("weights") else None,
    )
    request = LookupRequest(bags, None, _choice(_SKIPS, message.out_of_range, "out_of_range"))
    if len(modes) == 1:
        request.pooling = _choice(POOLINGS, modes[0], "pooling")
    elif len(modes) == len(features):
        request.pooling = tuple(_choice(POOLINGS, mode, "pooling") for mode in modes)
    elif modes:
        raise InvalidRequest(f"there are {len(modes)} pooling modes for {len(features)} features.")
    if unweighted:
        if len(unweighted) > len(features):
            raise InvalidRequest(f"{len(unweighted)} of {len(features)} features are marked as unweighted.")
        request.unweighted = tuple(unweighted)
        _check_filler(bags, request.unweighted)
    return request


def _check_filler(bags: KeyedRagged, unweighted: tuple[str, ...]) -> None:
    marked = set(unweighted)
    for key, part in split_features(bags):
        if key in marked and part.weights is not None and np.any(part.weights != 1):
            raise InvalidRequest(f"feature {quoted(key)} is marked as unweighted, so its weights must be 1.")


def decode_encode(message: pb.EncodeRequest, limits: Limits) -> EncodeRequest:
    refuse_unknown_fields(message)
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
    return request


def decode_top_k(message: pb.TopKRequest, limits: Limits) -> TopKRequest:
    refuse_unknown_fields(message)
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
    return TopKRequest(
        message.table, queries, message.k, _choice(_METRICS, message.metric, "metric"), exclude
    )


def _choice(choices: tuple[_Choice, ...], number: int, what: str) -> _Choice:
    if not 0 <= number < len(choices):
        raise InvalidRequest(
            f"this server does not know {what} number {number}. Use 0 to {len(choices) - 1}."
        )
    return choices[number]


MESSAGES: dict[Method, type[Any]] = {
    LOOKUP: pb.LookupRequest,
    ENCODE: pb.EncodeRequest,
    TOP_K: pb.TopKRequest,
}
DECODERS: dict[Method, Callable[[Any, Limits], Request]] = {
    LOOKUP: decode_lookup,
    ENCODE: decode_encode,
    TOP_K: decode_top_k,
}
