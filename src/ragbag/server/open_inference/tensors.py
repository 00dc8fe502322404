"""The protocol's input tensors, raw or typed, as arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.limits import MAX_FEATURES, Limits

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
}
_MAX_INPUTS = 3 * MAX_FEATURES
_MAX_DIMENSIONS = 8
# An empty tensor can claim any other size, and numpy cannot count them all.
_MAX_ELEMENTS = 2**48


def decode_inputs(message: pb.ModelInferRequest, limits: Limits) -> dict[str, NDArray[Any]]:
    tensors, raw = message.inputs, message.raw_input_contents
    if not 0 < len(tensors) <= _MAX_INPUTS:
        raise InvalidRequest(f"the request has {len(tensors)} inputs, but must have from 1 to {_MAX_INPUTS}.")
    if raw and len(raw) != len(tensors):
        raise InvalidRequest(
            f"there are {len(raw)} raw_input_contents for {len(tensors)} inputs. "
            "Send all inputs raw, or none."
        )
    arrays: dict[str, NDArray[Any]] = {}
    totals = {"ids": 0, "lengths": 0}
    for position, tensor in enumerate(tensors):
        name = tensor.name
        try:
            if name in arrays:
                raise InvalidRequest("it appears twice in the request.")
            shape = _shape(tensor)
            # Counted before decoding, since widening narrow integers takes eight times their bytes.
            if (part := name.rpartition(".")[2]) in totals:
                totals[part] += math.prod(shape)
                if totals[part] > limits.max_steps:
                    limits.check_ids(totals[part], part)
                if totals[part] > limits.max_ids:
                    limits.check_steps(totals[part], part)
            arrays[name] = _values(tensor, raw[position] if raw else None, shape).reshape(shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"input {quoted(name)}: {error}") from None
    return arrays


def _shape(tensor: pb.ModelInferRequest.InferInputTensor) -> tuple[int, ...]:
    if len(tensor.shape) > _MAX_DIMENSIONS:
        raise InvalidRequest(f"it has {len(tensor.shape)} dimensions, but none needs more than 3.")
    shape = tuple(tensor.shape)
    if min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= _MAX_ELEMENTS:
        raise InvalidRequest(f"{list(shape)} is not a possible shape. Give the actual sizes.")
    return shape


def _values(
    tensor: pb.ModelInferRequest.InferInputTensor, raw: bytes | None, shape: tuple[int, ...]
) -> NDArray[Any]:
    if tensor.parameters:
        raise InvalidRequest(
            f"the parameter {quoted(min(tensor.parameters))} is not supported. Leave it out."
        )
    datatype = tensor.datatype
    element, field = _DATATYPES.get(datatype) or _DATATYPES[one_of("its datatype", datatype, _DATATYPES)]
    dtype, count, filled = np.dtype(element), math.prod(shape), tensor.contents.ListFields()
    if raw is not None:
        if filled:
            raise InvalidRequest("it has both contents and raw_input_contents. Send one.")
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
    # The narrow integers travel as 32-bit ones, and must not wrap.
    return np.array(values, dtype if dtype.itemsize >= 4 else np.int64)
