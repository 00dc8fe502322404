"""The protocol's tensors, raw or typed, as arrays."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.core.keys import KeyArray, RawKeys
from ragbag.kernels.keys import split_strings
from ragbag.wire import framing
from ragbag.wire.arrays import listed_ints, listed_strings, listed_values
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES, Limits

# A name, a datatype and a shape, as ModelMetadata gives them.
Described: TypeAlias = tuple[str, str, list[int]]

# Each datatype's elements, and the field that holds them when they are not raw.
_DATATYPES = {
    "INT8": ("<i1", "int_contents"),
    "INT16": ("<i2", "int_contents"),
    "INT32": ("<i4", "int_contents"),
    "INT64": ("<i8", "int64_contents"),
    "UINT8": ("<u1", "uint_contents"),
    "UINT16": ("<u2", "uint_contents"),
    "UINT32": ("<u4", "uint_contents"),
    "UINT64": ("<u8", "uint64_contents"),
    "FP16": ("<f2", "raw_input_contents"),
    "FP32": ("<f4", "fp32_contents"),
    "FP64": ("<f8", "fp64_contents"),
    "BF16": ("<u2", "raw_input_contents"),
    "BOOL": ("<u1", "bool_contents"),
    "BYTES": ("O", "bytes_contents"),
}
DATATYPE_OF = {"float32": "FP32", "int64": "INT64", "bool": "BOOL", "uint64": "UINT64", "object": "BYTES"}
KEY_DATATYPES = {"int64": "INT64", "uint64": "UINT64", "string": "BYTES"}
# KServe's client marks each raw input with its size, which the shape and the bytes already give.
_RAW_SIZE = "binary_data_size"
_MAX_INPUTS = 3 * MAX_FEATURES
_MAX_DIMENSIONS = 8
# An empty tensor can claim any other size, and numpy cannot count them all.
_MAX_ELEMENTS = 2**48


def decode_inputs(message: pb.ModelInferRequest, limits: Limits) -> dict[str, Any]:
    """Each is an array, or for BYTES a `KeyArray`."""
    tensors = message.inputs
    if not 0 < len(tensors) <= _MAX_INPUTS:
        raise InvalidRequest(f"the request has {len(tensors)} inputs, but must have from 1 to {_MAX_INPUTS}.")
    raw = _raw_by_input(message)
    arrays: dict[str, Any] = {}
    totals = {"ids": 0, "lengths": 0}
    for position, tensor in enumerate(tensors):
        name = tensor.name
        try:
            if name in arrays:
                raise InvalidRequest("it appears twice in the request.")
            shape = _shape(tensor)
            # Counted before decoding, since widening narrow integers takes eight times their bytes.
            if (part := "ids" if tensor.datatype == "BYTES" else name.rpartition(".")[2]) in totals:
                totals[part] += math.prod(shape)
                if totals[part] > limits.max_steps:
                    limits.check_ids(totals[part], part)
                if totals[part] > limits.max_ids:
                    limits.check_steps(totals[part], part)
            values = _values(tensor, raw[position], shape)
            if isinstance(values, RawKeys):
                arrays[name] = KeyArray(values, shape)
            else:
                arrays[name] = _with_meaning(values, tensor.datatype).reshape(shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"input {quoted(name)}: {error}") from None
    return arrays


def id_datatype(model: Description, feature: str) -> str:
    keys = model.keys.get(model.features[feature].table)
    return KEY_DATATYPES[keys.kind if keys else "int64"]


def raw_contents(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype != object:
        return framing.raw(array)
    return b"".join([len(text).to_bytes(4, "little") + text for text in map(str.encode, array.flat)])


def _raw_by_input(message: pb.ModelInferRequest) -> Sequence[bytes | None]:
    """KServe's client sends arrays raw and lists typed, even in one request."""
    tensors, raw = message.inputs, message.raw_input_contents
    if len(raw) in (0, len(tensors)):
        return raw or [None] * len(tensors)
    marked = [_RAW_SIZE in tensor.parameters for tensor in tensors]
    if sum(marked) != len(raw):
        raise InvalidRequest(
            f"there are {len(raw)} raw_input_contents for {len(tensors)} inputs. "
            "Send all inputs raw, or none."
        )
    contents = iter(raw)
    return [next(contents) if is_raw else None for is_raw in marked]


def _shape(tensor: pb.ModelInferRequest.InferInputTensor) -> tuple[int, ...]:
    if len(tensor.shape) > _MAX_DIMENSIONS:
        raise InvalidRequest(f"it has {len(tensor.shape)} dimensions, but the limit is {_MAX_DIMENSIONS}.")
    shape = tuple(tensor.shape)
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= _MAX_ELEMENTS:
        raise InvalidRequest(f"{list(shape)} is not a possible shape. Give the actual sizes.")
    return shape


def _with_meaning(values: NDArray[Any], datatype: str) -> NDArray[Any]:
    """Two datatypes are read as integers: numpy has no bfloat16, and its bools must be 0 or 1."""
    if datatype == "BF16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values != 0 if datatype == "BOOL" else values


def _values(
    tensor: pb.ModelInferRequest.InferInputTensor, raw: bytes | None, shape: tuple[int, ...]
) -> NDArray[Any] | RawKeys:
    if tensor.parameters and (stray := sorted(set(tensor.parameters) - {_RAW_SIZE})):
        raise InvalidRequest(f"the parameter {quoted(stray[0])} is not supported. Leave it out.")
    datatype = tensor.datatype
    element, field = _DATATYPES.get(datatype) or _DATATYPES[one_of("its datatype", datatype, _DATATYPES)]
    dtype, count, filled = np.dtype(element), math.prod(shape), tensor.contents.ListFields()
    if raw is not None:
        if filled:
            raise InvalidRequest("it has both contents and raw_input_contents. Send one.")
        if datatype == "BYTES":
            return _raw_strings(raw, count)
        if len(raw) != count * dtype.itemsize:
            raise InvalidRequest(
                f"{datatype} of shape {list(shape)} takes {count * dtype.itemsize} bytes, "
                f"but it has {len(raw)}."
            )
        return np.frombuffer(raw, dtype)
    if stray := [descriptor.name for descriptor, _ in filled if descriptor.name != field]:
        raise InvalidRequest(f"{datatype} values belong in {field}, not in {stray[0]}.")
    values = filled[0][1] if filled else ()
    if len(values) != count:
        raise InvalidRequest(f"shape {list(shape)} holds {count} values, but it has {len(values)}.")
    if datatype == "BYTES":
        return listed_strings(values)
    if datatype in ("FP32", "FP64", "BOOL"):
        return listed_values(tensor.contents, field, dtype)
    # The narrow integers travel as 32-bit ones, and must not wrap.
    return listed_ints(values, dtype if dtype.itemsize >= 4 else np.int64)


def _raw_strings(raw: bytes, count: int) -> RawKeys:
    if (strings := split_strings(raw, count)) is None:
        raise InvalidRequest(
            f"its {len(raw)} bytes are not {count} strings. Put each after its size, a little-endian uint32."
        )
    return strings
