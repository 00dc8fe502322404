"""Requests as bytes. `decoding` is the way back."""

from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ragbag.core.errors import InvalidRequest
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, TopKRequest
from ragbag.wire.arrays import encode_floats, encode_ints
from ragbag.wire.framing import Parts
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import METHOD_OF_REQUEST, Method

# In the order of the enum's numbers.
POOLINGS = (None, "sum", "mean", "max", "none")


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
def _lookup_options(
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
    options = _lookup_options(
        model, revision, bags.keys, request.pooling, request.skip_out_of_range, request.unweighted
    )
    weights = () if bags.weights is None else encode_floats(3, bags.weights)
    return [*encode_ints(1, bags.values), *encode_ints(2, bags.lengths), *weights, options]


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
