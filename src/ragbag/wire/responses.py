"""Results to bytes, and messages to results."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ragbag.core.errors import RagbagError
from ragbag.core.results import LookupLayout, LookupResult, Result, State, TopK
from ragbag.wire.arrays import decode_floats, encode_floats
from ragbag.wire.framing import Parts, field_head, raw
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import ENCODE, LOOKUP, TOP_K, Method
from ragbag.wire.requests import Encoded

RESPONSES: dict[Method, type[Any]] = {
    LOOKUP: pb.LookupResponse,
    ENCODE: pb.EncodeResponse,
    TOP_K: pb.TopKResponse,
}


class Reply(NamedTuple):
    result: Result
    # The requests that ran together, this one included.
    batched_requests: int
    workers: int


@lru_cache(maxsize=1024)
def response_head(revision: str, isa: str, reduce_range: bool, batched_requests: int, workers: int) -> bytes:
    """The two fields with which every response starts."""
    execution = pb.Execution(
        isa=isa, reduce_range=reduce_range, batched_requests=batched_requests, workers=workers
    )
    return pb.LookupResponse(revision=revision, execution=execution).SerializeToString()


def encode_result(result: Result, head: bytes) -> Parts:
    if isinstance(result, LookupResult):
        flat = result._flat
        shape = _lookup_shape(result._layout, result._batch_size, tuple(result._unpooled_rows), flat.nbytes)
        return [head, shape, raw(flat)]
    parts: Parts = [head]
    if isinstance(result, State):
        for number, array in ((3, result.h), (4, result.c), (5, result.output)):
            if array is not None:
                parts += encode_floats(number, array)
        return parts
    ids, lengths = result.ids.astype(np.int64, copy=False), result.lengths.astype(np.int64, copy=False)
    for number, packed in ((3, raw(ids)), (4, raw(lengths)), (5, raw(result.scores))):
        parts += field_head(number, len(packed)), packed
    return parts


@lru_cache(maxsize=1024)
def _lookup_shape(
    layout: LookupLayout, batch_size: int, unpooled_rows: tuple[int, ...], nbytes: int
) -> bytes:
    unpooled = [position for position, pooled in enumerate(layout.pooled) if not pooled]
    shape = pb.LookupResponse(
        batch_size=batch_size, dims=layout.dims, unpooled=unpooled, unpooled_rows=unpooled_rows
    )
    return shape.SerializeToString() + field_head(7, nbytes)


def decode_reply(message: Any, request: Encoded) -> Reply:
    """Results are copied out of the message, so that they are writable like a local model's."""
    execution = message.execution
    result: Result
    try:
        if request.method is LOOKUP:
            result = _lookup_result(message, request.keys)
        elif request.method is ENCODE:
            h, c = decode_floats(message.h, "h").copy(), decode_floats(message.c, "c").copy()
            output = decode_floats(message.output, "output").copy() if message.HasField("output") else None
            result = State(h, c, output, message.revision, execution.reduce_range)
        else:
            ids, lengths = np.array(message.ids, np.int64), np.array(message.lengths, np.int64)
            result = TopK(ids, np.frombuffer(message.scores, np.float32).copy(), lengths, message.revision)
    except ValueError as error:
        raise RagbagError(f"the server's reply is malformed: {error}") from None
    return Reply(result, execution.batched_requests, execution.workers)


def _lookup_result(message: pb.LookupResponse, keys: tuple[str, ...]) -> LookupResult:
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
