"""A score and its result on the wire."""

import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import KeyArray, text_bytes
from ragbag.core.requests import ScoreInput, ScoreRequest
from ragbag.core.requests.score import shaped_ids
from ragbag.core.results import Scores
from ragbag.wire.arrays import listed_ints, listed_values
from ragbag.wire.framing import Parts, enum_value, field_head, raw, read_varint
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES, Limits
from ragbag.wire.methods import Decoded, Method
from ragbag.wire.packed_inputs import (
    MAX_RANK,
    SKIPS,
    TYPE_NUMBERS,
    Layout,
    check_rank,
    check_shape,
    decode_keys,
    make_bags,
    pack_inputs,
)
from ragbag.wire.parsing import parse_known

_LONGEST_REMEMBERED = 64 << 10
_VALUE_TYPES = {"floats": np.float32, "ints": np.int64, "bools": np.bool_}
# For each ElementType of an output, its dtype and the field of Output that holds it.
_OUTPUT_TYPES = {TYPE_NUMBERS[np.dtype(kind)]: (kind, 4 + i) for i, kind in enumerate(_VALUE_TYPES.values())}


def decode_score(data: bytes, limits: Limits) -> Decoded:
    """Most requests are packed values and sizes, then the same bytes as last time, which need no parsing."""
    values, end = _bytes_field(data, 1, 0)
    sizes, end = _bytes_field(data, 2, end)
    if end and len(data) - end <= _LONGEST_REMEMBERED and not len(sizes) % 8:
        layout = _remembered_layout(data[end:])
        if layout is not None:
            return layout.unpack(values, sizes, limits), layout.model, layout.revision
    return decode_any_score(data, limits)


def _bytes_field(data: bytes, number: int, position: int) -> tuple[bytes, int]:
    """If field `number` is at `position`: a copy of it, which is aligned for any type, and where it ends."""
    try:
        if data[position] == number << 3 | 2:
            size, start = read_varint(data, position + 1)
            if start + size <= len(data):
                return data[start : start + size], start + size
    except IndexError:
        pass
    return b"", position


@lru_cache(maxsize=64)
def _remembered_layout(data: bytes) -> Layout | None:
    message = _checked(parse_known(pb.ScoreRequest, data))
    # Parsing cannot tell an empty packed_values, which would replace the earlier one, from none.
    is_plain = message.SerializeToString() == data and not (message.packed_values or message.packed_sizes)
    return Layout(message) if is_plain and _has_packed_input(message) else None


def decode_any_score(data: bytes, limits: Limits) -> Decoded:
    message = _checked(parse_known(pb.ScoreRequest, data, limits))
    values, sizes = message.packed_values, message.packed_sizes
    if values or sizes or _has_packed_input(message):
        request = Layout(message).unpack(values, struct.pack(f"<{len(sizes)}Q", *sizes), limits)
    else:
        entries = (*message.inputs, *message.shared)
        limits.check_ids(sum(len(entry.ints) for entry in entries), "ids")
        limits.check_ids(sum(len(entry.lengths) for entry in entries), "bags")
        request = ScoreRequest(
            {entry.name: _decode_input(entry, limits) for entry in message.inputs},
            {entry.name: _decode_input(entry, limits) for entry in message.shared},
            enum_value(SKIPS, message.out_of_range, "out_of_range"),
        )
    return request, message.model, message.revision


def _checked(message: pb.ScoreRequest) -> pb.ScoreRequest:
    _check_count(len(message.inputs) + len(message.shared), "inputs", MAX_FEATURES)
    _check_count(len(message.packed_sizes), "packed_sizes", MAX_RANK * MAX_FEATURES)
    keys = 0
    for entries in (message.inputs, message.shared):
        names = set()
        for entry in entries:
            if entry.name in names:
                raise InvalidRequest(f"input {quoted(entry.name)} appears twice in the request. Keep one.")
            names.add(entry.name)
            keys += len(entry.keys)
    _check_count(keys, "keys", MAX_FEATURES)
    return message


def _check_count(count: int, what: str, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"the request has {count} {what}, but the limit is {limit}.")


def _has_packed_input(message: pb.ScoreRequest) -> bool:
    return any(entry.HasField("packed") for entry in (*message.inputs, *message.shared))


def _decode_input(entry: pb.Input, limits: Limits) -> ScoreInput:
    name = entry.name
    fields: dict[str, Any] = {field.name: content for field, content in entry.ListFields()}
    filled = [field for field in (*_VALUE_TYPES, "ids") if field in fields]
    if len(filled) > 1:
        raise InvalidRequest(f"input {quoted(name)} has both {filled[0]} and {filled[1]}. Set one.")
    field = filled[0] if filled else "ints"
    if field == "ids":
        values = decode_keys(name, entry.ids, limits.check_ids)
    elif field == "ints":
        values = listed_ints(entry.ints, np.int64)
    else:
        values = listed_values(entry, field, np.dtype(_VALUE_TYPES[field]))
    if fields.keys() & {"lengths", "weights", "keys"}:
        if "shape" in fields or field not in ("ints", "ids"):
            raise InvalidRequest(f"input {quoted(name)} is bags, which take ints and lengths, and no shape.")
        weights = listed_values(entry, "weights", np.dtype(np.float32)) if "weights" in fields else None
        return make_bags(name, tuple(entry.keys), values, listed_ints(entry.lengths, np.int64), weights)
    check_rank(name, len(entry.shape))
    shape = tuple(entry.shape)
    check_shape(name, shape, len(values))
    return shaped_ids(values, shape)


def _check_limits(request: ScoreRequest, limits: Limits) -> int:
    """Every integer counts as an id."""
    ids = bags = others = text = 0
    for value in (*request.inputs.values(), *request.shared.values()):
        if not isinstance(value, np.ndarray):
            ids += len(value.values)
            text += text_bytes(value.values)
            if not isinstance(value, KeyArray):
                bags += len(value.lengths)
                others += 0 if value.weights is None else len(value.weights)
        elif value.dtype.kind in "iu":
            ids += value.size
        else:
            others += value.size
    limits.check_ids(ids, "ids")
    limits.check_ids(bags, "bags")
    return 8 * (ids + bags) + 4 * others + text


def _serialize_result(result: Scores, head: bytes) -> Parts:
    """A packed field of fixed-width numbers is their little-endian bytes, so each array goes in as it is."""
    parts: Parts = [head]
    for name, array in result._outputs.items():
        parts += _output_head(name, array.shape, array.dtype, array.nbytes), raw(array)
    return parts


@lru_cache(maxsize=1024)
def _output_head(name: str, shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> bytes:
    number = TYPE_NUMBERS[dtype]
    head = pb.ScoreResponse.Output(name=name, shape=shape, type=number).SerializeToString()
    head += field_head(_OUTPUT_TYPES[number][1], nbytes)
    return field_head(3, len(head) + nbytes) + head


def _decode_result(message: pb.ScoreResponse, _: tuple[str, ...]) -> Scores:
    outputs = {}
    for output in message.outputs:
        name = output.name
        outputs[name] = _take_values(output)
    return Scores(outputs, message.revision)


def _take_values(output: pb.ScoreResponse.Output) -> NDArray[Any]:
    """Serializing the values alone gives their bytes far sooner than reading them one by one."""
    if output.type not in _OUTPUT_TYPES:
        raise ValueError(f"output {quoted(output.name)} has a type that this client does not know.")
    dtype, shape = _OUTPUT_TYPES[output.type][0], output.shape[:]
    for field in ("name", "shape", "type"):
        output.ClearField(field)
    output.DiscardUnknownFields()
    data = output.SerializeToString()
    return np.frombuffer(data, dtype, offset=read_varint(data, 1)[1] if data else 0).reshape(shape).copy()


SCORE = Method(
    rpc="Score",
    field="score",
    number=7,
    request_type=ScoreRequest,
    result_type=Scores,
    response_type=pb.ScoreResponse,
    serialize_request=pack_inputs,
    decode_request=decode_score,
    check_limits=_check_limits,
    serialize_result=_serialize_result,
    decode_result=_decode_result,
)
