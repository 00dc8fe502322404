"""A lookup and its result on the wire."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import text_bytes
from ragbag.core.ragged import KeyedRagged, split_features
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupLayout, LookupResult
from ragbag.wire.arrays import (
    decode_floats,
    decode_ints,
    decode_lengths,
    encode_floats,
    encode_ints,
    ints_in_place,
)
from ragbag.wire.framing import Parts, enum_value, field_head, raw
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES, Limits
from ragbag.wire.methods import Decoded, Method
from ragbag.wire.parsing import parse_known

# Each in the order of its enum's numbers.
POOLINGS = (None, "sum", "mean", "max", "none")
_SKIPS = (False, False, True)
_LONGEST_REMEMBERED = 16 << 10


def _serialize_request(request: LookupRequest, model: str, revision: str) -> Parts:
    bags = request.bags
    options = _serialize_options(
        model, revision, bags.keys, request.pooling, request.skip_out_of_range, request.unweighted
    )
    weights = () if bags.weights is None else encode_floats(3, bags.weights)
    return [*encode_ints(1, bags.values), *encode_ints(2, bags.lengths), *weights, options]


@lru_cache(maxsize=256)
def _serialize_options(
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
    message = parse_known(pb.LookupRequest, data)
    has_arrays = message.HasField("ids") or message.HasField("lengths") or message.HasField("weights")
    return None if has_arrays or message.unweighted else _decode_options(message)


def decode_any_lookup(data: bytes, limits: Limits) -> Decoded:
    message = parse_known(pb.LookupRequest, data, limits)
    keys, pooling, skip, unweighted, model, revision = _decode_options(message)
    bags = KeyedRagged(
        keys,
        decode_ints(message.ids, "ids", limits.check_ids),
        lengths=decode_lengths(message.lengths, "lengths", limits.check_ids),
        weights=decode_floats(message.weights, "weights") if message.HasField("weights") else None,
    )
    if unweighted:
        _check_filler(bags, unweighted)
    return LookupRequest(bags, pooling, skip, unweighted), model, revision


def _decode_options(message: pb.LookupRequest) -> _LookupOptions:
    count, modes = len(message.features), message.pooling
    if count > MAX_FEATURES:
        raise InvalidRequest(f"the request has {count} features, but the limit is {MAX_FEATURES}.")
    if len(modes) not in (0, 1, count):
        raise InvalidRequest(f"there are {len(modes)} pooling modes for {count} features.")
    if len(message.unweighted) > count:
        raise InvalidRequest(f"{len(message.unweighted)} of {count} features are marked as unweighted.")
    pooling = tuple(enum_value(POOLINGS, mode, "pooling") for mode in modes)
    return _LookupOptions(
        tuple(message.features),
        pooling[0] if len(pooling) == 1 else pooling or None,
        enum_value(_SKIPS, message.out_of_range, "out_of_range"),
        tuple(message.unweighted),
        message.model,
        message.revision,
    )


def _check_filler(bags: KeyedRagged, unweighted: tuple[str, ...]) -> None:
    marked = set(unweighted)
    for key, part in split_features(bags):
        if key in marked and part.weights is not None and np.any(part.weights != 1):
            raise InvalidRequest(f"feature {quoted(key)} is marked as unweighted, so its weights must be 1.")


def _check_limits(request: LookupRequest, limits: Limits) -> int:
    ids, bags = len(request.bags.values), len(request.bags.lengths)
    limits.check_ids(ids, "ids")
    limits.check_ids(bags, "bags")
    return 8 * (ids + bags) + text_bytes(request.bags.values)


def _serialize_result(result: LookupResult, head: bytes) -> Parts:
    flat = result._flat
    shape = _lookup_shape(result._layout, result._batch_size, tuple(result._unpooled_rows), flat.nbytes)
    return [head, shape, raw(flat)]


@lru_cache(maxsize=1024)
def _lookup_shape(
    layout: LookupLayout, batch_size: int, unpooled_rows: tuple[int, ...], nbytes: int
) -> bytes:
    shape = pb.LookupResponse(
        batch_size=batch_size,
        dims=layout.dims,
        unpooled=layout.unpooled_positions,
        unpooled_rows=unpooled_rows,
    )
    return shape.SerializeToString() + field_head(7, nbytes)


def _decode_result(message: pb.LookupResponse, keys: tuple[str, ...]) -> LookupResult:
    layout = _layout(keys, tuple(message.dims[:]), tuple(message.unpooled[:]))
    flat = np.frombuffer(message.values, np.float32).copy()
    rows = message.unpooled_rows[:]
    unpooled = sum(count * dim for count, dim in zip(rows, layout.unpooled.values(), strict=True))
    if len(flat) != message.batch_size * layout.width + unpooled:
        raise ValueError("its values do not fill its shape.")
    return LookupResult(layout, flat, message.batch_size, rows, message.revision)


@lru_cache(maxsize=256)
def _layout(keys: tuple[str, ...], dims: tuple[int, ...], unpooled: tuple[int, ...]) -> LookupLayout:
    return LookupLayout(keys, dims, [position not in unpooled for position in range(len(keys))])


LOOKUP = Method(
    rpc="Lookup",
    field="lookup",
    number=4,
    request_type=LookupRequest,
    result_type=LookupResult,
    response_type=pb.LookupResponse,
    serialize_request=_serialize_request,
    decode_request=decode_lookup,
    check_limits=_check_limits,
    serialize_result=_serialize_result,
    decode_result=_decode_result,
    result_keys=lambda request: request.bags.keys,
)
