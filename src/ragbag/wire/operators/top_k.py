"""A top_k and its result on the wire."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats
from ragbag.core.errors import InvalidRequest
from ragbag.core.masks import RowMask
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, TopKRequest, query_matrix
from ragbag.core.requests.top_k import Allowed
from ragbag.core.results import TopK
from ragbag.wire.arrays import decode_floats, decode_ints, decode_lengths, encode_floats, encode_ints
from ragbag.wire.framing import Parts, enum_value, field_head, nested, number_field, raw
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.methods import Decoded, Method
from ragbag.wire.operators.score import SCORE
from ragbag.wire.parsing import parse_known

# In the order of the enum's numbers.
_METRICS = ("dot", "dot", "cosine")
_SKIPS = (False, False, True)
# For each key_kind of a response, the field that holds its ids, and their type.
_ID_FIELDS = {"": ("ids", "i8"), "uint64": ("unsigned_ids", "u8"), "string": ("string_ids", "O")}


def _serialize_request(request: TopKRequest, model: str, revision: str) -> Parts:
    head = pb.TopKRequest(
        model=model,
        revision=revision,
        table=request.table,
        k=request.k if 0 < request.k < 2**63 else 0,  # refused by the server, in a local model's words
        metric=pb.METRIC_COSINE if request.metric == "cosine" else pb.METRIC_DOT,
        bias=request.bias,
        out_of_range=pb.OUT_OF_RANGE_SKIP if request.skip_out_of_range else pb.OUT_OF_RANGE_DEFAULT,
    )
    parts: Parts = [head.SerializeToString()]
    if isinstance(request.queries, ScoreRequest):
        parts += nested(13, SCORE.serialize_request(request.queries, "", ""))
    else:
        parts += encode_floats(4, request.queries)
    if request.exclude is not None:
        parts += encode_ints(7, request.exclude.values) + encode_ints(8, request.exclude.lengths)
    if isinstance(allow := request.allow, RowMask):
        parts += nested(10, [number_field(1, allow.rows), *nested(2, [raw(allow.bits)])])
    elif allow is not None:
        parts += encode_ints(9, allow)
    return parts


def _decode_request(data: bytes, limits: Limits) -> Decoded:
    message = parse_known(pb.TopKRequest, data, limits)
    skip = enum_value(_SKIPS, message.out_of_range, "out_of_range")
    exclude = None
    if message.HasField("exclude_ids") or message.HasField("exclude_lengths"):
        exclude = Ragged(
            decode_ints(message.exclude_ids, "ids to exclude", limits.check_ids),
            lengths=decode_lengths(message.exclude_lengths, "lengths of exclude", limits.check_ids),
        )
    request = TopKRequest(
        message.table,
        _decode_queries(message, skip, limits),
        message.k,
        enum_value(_METRICS, message.metric, "metric"),
        exclude,
        _decode_allow(message, limits),
        message.bias if message.HasField("bias") else None,
        skip,
    )
    return request, message.model, message.revision


def _decode_queries(message: pb.TopKRequest, skip: bool, limits: Limits) -> Floats | ScoreRequest:
    if not message.HasField("graph_inputs"):
        return query_matrix(decode_floats(message.queries, "queries"))
    if message.HasField("queries"):
        raise InvalidRequest("the request has both queries and graph_inputs. Set one.")
    inputs, model, revision = SCORE.decode_request(message.graph_inputs.SerializeToString(), limits)
    if model or revision:
        raise InvalidRequest("graph_inputs names a model or a revision. Set those in the TopKRequest.")
    assert isinstance(inputs, ScoreRequest)
    inputs.skip_out_of_range |= skip
    return inputs


def _decode_allow(message: pb.TopKRequest, limits: Limits) -> Allowed | None:
    has_ids = message.HasField("allow_ids")
    if not message.HasField("allow_mask"):
        return decode_ints(message.allow_ids, "ids to allow", limits.check_ids) if has_ids else None
    if has_ids:
        raise InvalidRequest("the request has both allow_ids and allow_mask. Set one.")
    return RowMask(np.frombuffer(message.allow_mask.bits, np.uint8), message.allow_mask.rows)


def _check_limits(request: TopKRequest, limits: Limits) -> int:
    """A mask counts as the ids that would take its bytes."""
    queries, allow = request.queries, request.allow
    excluded = 0 if request.exclude is None else len(request.exclude.values)
    limits.check_ids(excluded, "ids to exclude")
    allowed = 0
    if isinstance(allow, RowMask):
        allowed = (allow.rows + 63) // 64
        limits.check_ids(allowed, "64-bit words in its mask")
    elif allow is not None:
        allowed = len(allow)
        limits.check_ids(allowed, "ids to allow")
    held = SCORE.check_limits(queries, limits) if isinstance(queries, ScoreRequest) else queries.nbytes
    return held + 8 * (excluded + allowed)


def _serialize_result(result: TopK, head: bytes) -> Parts:
    parts: Parts = [head]
    ids = result.ids
    arrays: dict[int, NDArray[Any]] = {4: result.lengths.astype(np.int64, copy=False), 5: result.scores}
    if ids.dtype == object:
        parts.append(pb.TopKResponse(key_kind="string", string_ids=ids.tolist()).SerializeToString())
    elif ids.dtype == np.uint64:
        parts.append(pb.TopKResponse(key_kind="uint64").SerializeToString())
        arrays[7] = ids
    else:
        arrays[3] = ids.astype(np.int64, copy=False)
    for number, array in arrays.items():
        parts += field_head(number, array.nbytes), raw(array)
    return parts


def _decode_result(message: pb.TopKResponse, _: tuple[str, ...]) -> TopK:
    if message.key_kind not in _ID_FIELDS:
        raise ValueError("its ids are of a kind that this client does not know.")
    field, dtype = _ID_FIELDS[message.key_kind]
    ids, lengths = np.array(getattr(message, field)[:], dtype), np.array(message.lengths, np.int64)
    return TopK(ids, np.frombuffer(message.scores, np.float32).copy(), lengths, message.revision)


TOP_K = Method(
    rpc="TopK",
    field="top_k",
    number=6,
    request_type=TopKRequest,
    result_type=TopK,
    response_type=pb.TopKResponse,
    serialize_request=_serialize_request,
    decode_request=_decode_request,
    check_limits=_check_limits,
    serialize_result=_serialize_result,
    decode_result=_decode_result,
)
