"""The Open Inference REST API, with Triton's binary tensors, as the messages of its gRPC API."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from ragbag.accuracy.json_values import KEYS, read_numbers
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.kernels.keys import split_strings
from ragbag.server.http.reading import Body, fields_of, typed
from ragbag.server.http.writing import Reply, json_pieces
from ragbag.server.open_inference.tensors import raw_contents
from ragbag.wire.framing import Parts, field_head
from ragbag.wire.generated import open_inference_pb2 as pb

HEADER_SIZE = "Inference-Header-Content-Length"
_RAW_SIZE = "binary_data_size"
_RAW_INPUT_FIELD = 7
_PIECE_BYTES = 1 << 18
# Those that JSON can hold.
_DTYPES = {
    **{f"{kind}{bits}": f"{kind.lower()}{bits}" for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BYTES": "object",
}
_JSON_TYPES: dict[str, set[type]] = {"f": {int, float}, "b": {bool}, "O": {str, int}}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


class Context(NamedTuple):
    name: str
    version: str


class _RawOutputs(NamedTuple):
    by_default: bool
    stated: dict[str, bool]


def to_message(body: Body, context: Context) -> tuple[bytes, _RawOutputs]:
    optional = "id", "parameters", "outputs", "model_name", "model_version"
    fields = fields_of(body.parse(), "a request to infer", ["inputs"], optional)
    try:
        message = pb.ModelInferRequest(
            model_name=context.name,
            model_version=context.version,
            id=typed(fields.get("id", ""), '"id"', str),
        )
        parameters = _copy_parameters(fields, message)
        raw = _RawOutputs(typed(parameters.get("binary_data_output", False), "binary_data_output", bool), {})
        for given in typed(fields.get("outputs", []), '"outputs"', list):
            output = fields_of(given, "an output", ["name"], ["parameters"])
            name = typed(output["name"], "an output's name", str)
            if "binary_data" in (parameters := _copy_parameters(output, message.outputs.add(name=name))):
                raw.stated[name] = typed(parameters["binary_data"], "binary_data", bool)
        contents = _add_inputs(typed(fields["inputs"], '"inputs"', list), body, message)
    except UnicodeError as error:
        raise InvalidRequest(f"a string in the request is not valid Unicode ({error.args[-1]}).") from None
    return b"".join([message.SerializeToString(), *contents]), raw


def to_reply(data: bytes, context: Context, raw: _RawOutputs) -> Reply:
    response = pb.ModelInferResponse.FromString(data)
    outputs, tail = [], []
    for tensor, content in zip(response.outputs, response.raw_output_contents, strict=True):
        outputs.append(output := _tensor(tensor))
        if raw.stated.get(tensor.name, raw.by_default):
            output["parameters"] = {_RAW_SIZE: len(content)}
            tail.append(memoryview(content))
        else:
            output["data"] = _flat_values(content, tensor.datatype, math.prod(tensor.shape))
    reply = {
        "model_name": response.model_name,
        "model_version": response.model_version,
        **({"id": response.id} if response.id else {}),
        "parameters": {name: value.ListFields()[0][1] for name, value in response.parameters.items()},
        "outputs": outputs,
    }
    if not tail:
        return Reply(json_pieces(reply))
    # Written twice, since any outputs that stay JSON may be too large to hold.
    size = sum(map(len, json_pieces(reply)))
    headers = {"Content-Type": "application/octet-stream", HEADER_SIZE: str(size)}
    return Reply(chain(json_pieces(reply), *map(_cut, tail)), headers)


def server_metadata(data: bytes) -> bytes:
    server = pb.ServerMetadataResponse.FromString(data)
    return orjson.dumps(
        {"name": server.name, "version": server.version, "extensions": ["binary_tensor_data"]}
    )


def model_metadata(data: bytes) -> bytes:
    model = pb.ModelMetadataResponse.FromString(data)
    head = {"name": model.name, "versions": list(model.versions), "platform": model.platform}
    tensors = {"inputs": list(map(_tensor, model.inputs)), "outputs": list(map(_tensor, model.outputs))}
    return orjson.dumps(head | tensors)


def model_config(data: bytes) -> bytes:
    config = pb.ModelConfigResponse.FromString(data).config

    def entry(tensor: Any) -> dict[str, Any]:
        kind = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number[tensor.data_type]
        return {"name": tensor.name, "data_type": kind.name, "dims": list(tensor.dims)}

    return orjson.dumps(
        {
            "name": config.name,
            "platform": config.platform,
            "max_batch_size": config.max_batch_size,
            "input": [entry(tensor) | {"optional": tensor.optional} for tensor in config.input],
            "output": list(map(entry, config.output)),
        }
    )


def _tensor(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}


def _copy_parameters(fields: dict[str, Any], message: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = typed(fields.get("parameters", {}), '"parameters"', dict)
    for name, value in parameters.items():
        if type(value) not in _PARAMETER_FIELDS or (type(value) is int and not _fits_int64(value)):
            raise InvalidRequest(
                f"the parameter {quoted(name)} must be a string, a number within 64 bits, true or false."
            )
        name.encode()  # protobuf's own refusal of a lone surrogate would not say what is wrong
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    return parameters


def _add_inputs(inputs: list[Any], body: Body, message: pb.ModelInferRequest) -> Parts:
    """Returns the fields that hold their values, which are all sent raw."""
    rest, contents = memoryview(body.data)[body.text_size :], Parts()
    for given in inputs:
        fields = fields_of(given, "an input", ["name", "shape", "datatype"], ["data", "parameters"])
        name = typed(fields["name"], "an input's name", str)
        what = f"input {quoted(name)}"
        shape, datatype = fields["shape"], typed(fields["datatype"], f"{what}: its datatype", str)
        if type(shape) is not list or len(shape) > 32 or not all(map(_fits_int64, shape)):
            raise InvalidRequest(f"{what}: its shape must be a short list of integers.")
        tensor = message.inputs.add(name=name, datatype=datatype, shape=shape)
        size = _copy_parameters(fields, tensor).get(_RAW_SIZE)
        if (size is None) == ("data" not in fields):
            raise InvalidRequest(f'{what} must have either "data" or the parameter {_RAW_SIZE}.')
        content: bytes | memoryview
        if size is None:
            content = raw_contents(_array(fields["data"], what, datatype, shape))
        elif 0 <= typed(size, f"{what}: {_RAW_SIZE}", int) <= len(rest):
            content, rest = rest[:size], rest[size:]
        else:
            raise InvalidRequest(
                f"{what}: {_RAW_SIZE} is {size}, but {len(rest)} bytes are left. Check {HEADER_SIZE}."
            )
        contents += field_head(_RAW_INPUT_FIELD, len(content)), content
    if rest:
        raise InvalidRequest(f"the last {len(rest)} bytes belong to no input. Check each {_RAW_SIZE}.")
    return contents


def _array(data: Any, what: str, datatype: str, shape: list[int]) -> NDArray[Any]:
    """`data` is row-major, and flat or nested."""
    dtype = np.dtype(_DTYPES[one_of(f"{what}: with JSON data, its datatype", datatype, _DTYPES)])
    values = data if type(data) is list else [data]
    while values and set(map(type, values)) == {list} and len(set(map(len, values))) == 1:
        values = list(chain.from_iterable(values))
    values = read_numbers(values, what, {"f": "float32", "b": "bool", "O": KEYS}.get(dtype.kind, "int64"))
    if not set(map(type, values)) <= _JSON_TYPES.get(dtype.kind, {int}):
        raise InvalidRequest(f"{what}: its data must be {datatype} values, flat or in lists of equal length.")
    if len(values) != math.prod(shape):
        raise InvalidRequest(
            f"{what}: shape {shape} holds {math.prod(shape)} values, but it has {len(values)}."
        )
    try:
        with np.errstate(over="ignore"):
            return np.array(list(map(str, values)) if datatype == "BYTES" else values, dtype)
    except OverflowError:
        raise InvalidRequest(
            f"{what}: a value is out of range for {datatype}. Use a wider datatype."
        ) from None


def _flat_values(content: bytes, datatype: str, count: int) -> NDArray[Any]:
    if datatype == "BYTES":
        return np.asarray(split_strings(content, count), object)
    return np.frombuffer(content, _DTYPES[datatype])


def _fits_int64(value: Any) -> bool:
    return type(value) is int and -(2**63) <= value < 2**63


def _cut(content: memoryview) -> Iterator[memoryview]:
    return (content[start : start + _PIECE_BYTES] for start in range(0, len(content), _PIECE_BYTES))
