"""A ModelInfer message as core requests, and their results as its response."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints, as_floats, as_ints
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, listed, not_found, quoted
from ragbag.core.ragged import Ragged
from ragbag.core.requests import EncodeRequest, Request, lookup_request
from ragbag.core.results import LookupResult, Result, State
from ragbag.server.open_inference.tensors import decode_inputs
from ragbag.wire.framing import field_head, raw
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.limits import Limits

VERSION = "1"

_FEATURE_PARTS = ("ids", "lengths", "weights")
_LSTM_PARTS = ("ids", "lengths", "vectors", "initial_h", "initial_c")
# Triton's clients send these to ask for raw outputs, which is all that we write.
_RAW_OUTPUTS, _RAW_OUTPUT = "binary_data_output", "binary_data"
_RAW_OUTPUT_FIELD = 6

_Parts = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Inference:
    """At most one lookup, and an encode for each LSTM."""

    requests: Sequence[Request]
    outputs: Sequence[str]
    timeout: float | None


class _Parameters:
    """Notes which parameters were read, so that none is ignored."""

    def __init__(self, given: Mapping[str, pb.InferParameter]) -> None:
        self._given = given
        self._unread = set(given) - {_RAW_OUTPUTS}

    def text(self, name: str, owner: str | None = None) -> str | None:
        """`<owner>.<name>` if it is set, else `<name>`."""
        if not self._given:
            return None
        keys = [name] if owner is None else [name, f"{owner}.{name}"]
        values: list[str] = [self._read(key, "string_param") for key in keys if key in self._given]
        return values[-1] if values else None

    def timeout(self) -> float | None:
        """Triton's limit on a request's time in the queue, which it gives in microseconds."""
        if "timeout" not in self._given:
            return None
        microseconds: int = self._read("timeout", "int64_param", "uint64_param")
        return microseconds / 1e6 or None

    def refuse_unread(self) -> None:
        if self._unread:
            raise InvalidRequest(
                f"the parameter {quoted(min(self._unread))} has no meaning in this request. Lookups take "
                "pooling, <feature>.pooling and out_of_range; LSTMs on ids take table or <lstm>.table."
            )

    def _read(self, key: str, *kinds: str) -> Any:
        self._unread.discard(key)
        kind = self._given[key].WhichOneof("parameter_choice")
        if kind is None or kind not in kinds:
            raise InvalidRequest(f"the parameter {quoted(key)} must be set as {kinds[0]}.")
        return getattr(self._given[key], kind)


def decode_inference(message: pb.ModelInferRequest, model: Description, limits: Limits) -> Inference:
    parameters, asked = _Parameters(message.parameters), _asked_outputs(message)
    bags: dict[str, Ragged] = {}
    requests: list[Request] = []
    offered: list[str] = []
    for owner, parts in _by_owner(decode_inputs(message, limits), model).items():
        if _is_lstm(owner, parts, model, parameters):
            stepwise = f"{owner}.output" in asked
            requests.append(_encode_request(owner, parts, parameters, stepwise))
            offered += [f"{owner}.{part}" for part in ("h", "c", "output")[: 2 + stepwise]]
        else:
            bags[owner] = _bags(owner, parts)
            offered.append(owner)
    if bags:
        pooling = {key: mode for key in bags if (mode := parameters.text("pooling", key)) is not None}
        out_of_range = parameters.text("out_of_range")
        requests.append(
            lookup_request(bags, pooling or None, "error" if out_of_range is None else out_of_range)
        )
    timeout = parameters.timeout()
    parameters.refuse_unread()
    if len(set(offered)) < len(offered):
        raise InvalidRequest(
            "a feature and an LSTM of this request have outputs of one name. Send them apart."
        )
    if missing := asked.keys() - offered:
        raise InvalidRequest(
            f"these inputs give no output {quoted(min(missing))}. They give: {listed(offered)}."
        )
    return Inference(requests, list(asked) or offered, timeout)


def encode_response(
    inference: Inference, results: Sequence[Result], model_name: str, request_id: str
) -> bytes:
    response = pb.ModelInferResponse(model_name=model_name, model_version=VERSION, id=request_id)
    response.parameters["revision"].string_param = results[0].revision
    arrays: dict[str, Floats] = {}
    for request, result in zip(inference.requests, results, strict=True):
        if isinstance(result, LookupResult):
            arrays.update(result)
        elif isinstance(result, State) and isinstance(request, EncodeRequest):
            response.parameters["reduce_range"].bool_param = result.reduce_range
            states = {"h": result.h, "c": result.c, "output": result.output}
            arrays.update(
                {f"{request.lstm}.{key}": value for key, value in states.items() if value is not None}
            )
    contents: list[bytes | memoryview] = []
    for name in inference.outputs:
        array = arrays[name]
        response.outputs.add(name=name, datatype="FP32", shape=array.shape)
        contents += field_head(_RAW_OUTPUT_FIELD, array.nbytes), raw(array)
    return b"".join((response.SerializeToString(), *contents))


def model_metadata(model: Description, name: str) -> pb.ModelMetadataResponse:
    response = pb.ModelMetadataResponse(name=name, versions=[VERSION], platform="ragbag")
    for tensors, key, datatype, shape in _tensors(model, response):
        tensors.add(name=key, datatype=datatype, shape=shape)
    return response


def _tensors(
    model: Description, response: pb.ModelMetadataResponse
) -> Iterator[tuple[Any, str, str, list[int]]]:
    inputs, outputs = response.inputs, response.outputs
    for name in {**model.features, **model.lstms}:
        yield inputs, f"{name}.ids", "INT64", [-1]
        yield inputs, f"{name}.lengths", "INT64", [-1]
        if feature := model.features.get(name):
            yield inputs, f"{name}.weights", "FP32", [-1]
            yield outputs, name, "FP32", [-1, model.tables[feature.table].dim]
        if lstm := model.lstms.get(name):
            yield inputs, f"{name}.vectors", "FP32", [-1, lstm.input_size]
            for part, size in (("h", lstm.output_size), ("c", lstm.hidden_size)):
                shape = [lstm.num_layers * lstm.directions, -1, size]
                if not lstm.bidirectional:
                    yield inputs, f"{name}.initial_{part}", "FP32", shape
                yield outputs, f"{name}.{part}", "FP32", shape
            yield outputs, f"{name}.output", "FP32", [-1, lstm.directions * lstm.output_size]


def _asked_outputs(message: pb.ModelInferRequest) -> dict[str, None]:
    asked: dict[str, None] = {}
    for output in message.outputs:
        if output.name in asked:
            raise InvalidRequest(f"output {quoted(output.name)} is asked for twice.")
        if len(asked) > 3 * len(message.inputs):
            raise InvalidRequest(f"{len(message.inputs)} inputs cannot give {len(message.outputs)} outputs.")
        if stray := set(output.parameters) - {_RAW_OUTPUT}:
            raise InvalidRequest(
                f"output {quoted(output.name)}: the parameter {quoted(min(stray))} is not supported. "
                "Leave it out."
            )
        asked[output.name] = None
    return asked


def _by_owner(inputs: _Parts, model: Description) -> dict[str, dict[str, NDArray[Any]]]:
    owners: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in inputs.items():
        owner, _, part = name.rpartition(".")
        if not owner or part not in _FEATURE_PARTS + _LSTM_PARTS:
            raise InvalidRequest(
                f"input {quoted(name)} must be named like <feature>.ids or <feature>.lengths."
            )
        if owner not in model.features and owner not in model.lstms:
            raise not_found("feature or LSTM", owner, [*model.features, *model.lstms])
        owners.setdefault(owner, {})[part] = array
    return owners


def _is_lstm(owner: str, parts: _Parts, model: Description, parameters: _Parameters) -> bool:
    if owner in model.lstms and owner in model.features:
        return "vectors" in parts or parameters.text("table", owner) is not None
    return owner in model.lstms


def _check_parts(owner: str, parts: _Parts, allowed: Sequence[str], needed: Sequence[str]) -> None:
    if stray := parts.keys() - allowed:
        raise InvalidRequest(f"{quoted(owner)} takes no {min(stray)}. It takes {', '.join(allowed)}.")
    for part in needed:
        if part not in parts:
            raise InvalidRequest(f"the request lacks the input {quoted(f'{owner}.{part}')}.")


def _bags(feature: str, parts: _Parts) -> Ragged:
    _check_parts(feature, parts, _FEATURE_PARTS, ("ids", "lengths"))
    weights = parts["weights"].reshape(-1) if "weights" in parts else None
    try:
        return Ragged(parts["ids"].reshape(-1), lengths=parts["lengths"].reshape(-1), weights=weights)
    except InvalidRequest as error:
        raise InvalidRequest(f"feature {quoted(feature)}: {error}") from None


def _encode_request(lstm: str, parts: _Parts, parameters: _Parameters, stepwise: bool) -> EncodeRequest:
    def ints(part: str) -> Ints:
        return as_ints(parts[part].reshape(-1), quoted(f"{lstm}.{part}"))

    def floats(part: str) -> Floats:
        return as_floats(parts[part], quoted(f"{lstm}.{part}"))

    continued = "initial_h" in parts or "initial_c" in parts
    _check_parts(
        lstm, parts, _LSTM_PARTS, ("lengths", "initial_h", "initial_c") if continued else ("lengths",)
    )
    if ("ids" in parts) == ("vectors" in parts):
        raise InvalidRequest(f"LSTM {quoted(lstm)} takes either ids or vectors. Send one of those inputs.")
    request = EncodeRequest(lstm, ints("lengths"), return_sequences=stepwise)
    if "ids" in parts:
        request.ids, request.table = ints("ids"), parameters.text("table", lstm)
        if request.table is None:
            raise InvalidRequest(f'LSTM {quoted(lstm)} got ids. Name their table in the parameter "table".')
    else:
        request.vectors = floats("vectors")
        if request.vectors.ndim != 2:
            raise InvalidRequest(f"vectors must have shape (steps, input), not {request.vectors.shape}.")
    if continued:
        request.initial = floats("initial_h"), floats("initial_c")
    return request
