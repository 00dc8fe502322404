"""A ModelInfer message as core requests, and their results as its response."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ragbag.core.arrays import Floats, as_floats, as_ints
from ragbag.core.description import Description, RnnInfo
from ragbag.core.errors import InvalidRequest, RagbagError, listed, quoted
from ragbag.core.keys import flat_ids
from ragbag.core.ragged import Ragged
from ragbag.core.requests import (
    EncodeRequest,
    LookupRequest,
    OperatorTable,
    Request,
    ScoreRequest,
    TopKRequest,
    lookup_request,
    step_matrix,
)
from ragbag.core.requests.arguments import skips_out_of_range
from ragbag.core.results import Result, State
from ragbag.server.open_inference.metadata import VERSION, listed_outputs
from ragbag.server.open_inference.parameters import Parameters, asked_outputs
from ragbag.server.open_inference.scoring import decode_score
from ragbag.server.open_inference.search import (
    decode_search,
    output_names,
    search_outputs,
    searched_feature,
)
from ragbag.server.open_inference.tensors import DATATYPE_OF, decode_inputs, raw_contents
from ragbag.wire.errors import as_message
from ragbag.wire.framing import field_head
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.limits import Limits

_FEATURE_PARTS = ("ids", "lengths", "weights")
_RNN_PARTS = ("ids", "lengths", "vectors", "initial_h", "initial_c")
_RAW_OUTPUT_FIELD, _STREAMED_RESPONSE_FIELD = 6, 2
# Tells Triton's clients that no more responses follow for this request.
_FINAL = "triton_final_response"

_Parts = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Inference:
    """A score, a search, or else at most one lookup and an encode for each recurrent layer."""

    requests: Sequence[Request]
    outputs: Sequence[str]
    timeout: float | None


def decode_inference(message: pb.ModelInferRequest, model: Description, limits: Limits) -> Inference:
    parameters = Parameters(message.parameters)
    parts = len(model.features) + len(model.lstms) + len(model.grus)
    most = max(3 * len(message.inputs), 4 * parts + (len(model.graph.outputs) if model.graph else 0))
    asked, tensors = asked_outputs(message, most), decode_inputs(message, limits)
    requests: list[Request]
    if (searched := searched_feature(tensors, model, parameters)) is not None:
        requests, offered = [decode_search(searched, tensors, model, parameters)], output_names(searched)
    elif _is_score(tensors, model, parameters):
        graph = model.runnable_graph()
        requests = [decode_score(tensors, graph, parameters)]
        offered = list(graph.outputs)
    else:
        requests, offered = _lookup_and_encodes(tensors, model, parameters, asked)
    timeout = parameters.timeout()
    parameters.refuse_unread()
    if missing := asked.keys() - offered:
        if not _asks_for_everything(asked, model):
            raise InvalidRequest(
                f"these inputs give no output {quoted(min(missing))}. They give: {listed(offered)}."
            )
        asked.clear()
    return Inference(requests, list(asked) or offered, timeout)


def _asks_for_everything(asked: Collection[str], model: Description) -> bool:
    """perf_analyzer asks for every output in the metadata, though no request gives them all."""
    found = set()
    for name in listed_outputs(model):
        if name not in asked:
            return False
        found.add(name)
    return len(found) == len(asked)


def _is_score(tensors: _Parts, model: Description, parameters: Parameters) -> bool:
    """Names such as <feature>.ids mean the same whether or not the model has a graph."""
    if parameters.flag("score"):
        return True
    if model.graph is None:
        return False
    for name in tensors:
        owner, _, part = name.rpartition(".")
        if not owner or part not in _FEATURE_PARTS + _RNN_PARTS:
            return True
        if name in model.graph.inputs and owner not in model.features and owner not in model.rnns:
            return True
    return False


def _lookup_and_encodes(
    tensors: _Parts, model: Description, parameters: Parameters, asked: Container[str]
) -> tuple[list[Request], list[str]]:
    """The requests, and the names of their outputs."""
    bags: dict[str, Ragged] = {}
    requests: list[Request] = []
    offered: list[str] = []
    for owner, parts in _by_owner(tensors, model).items():
        if _is_rnn(owner, parts, model, parameters):
            stepwise = f"{owner}.output" in asked
            requests.append(_encode_request(owner, model.rnn(owner), parts, parameters, stepwise))
            offered += [f"{owner}.{part}" for part in (*model.rnn(owner).state_sizes, *["output"] * stepwise)]
        else:
            bags[owner] = _bags(owner, parts)
            offered.append(owner)
    if bags:
        pooling = {key: mode for key in bags if (mode := parameters.text("pooling", key)) is not None}
        requests.append(lookup_request(bags, pooling or None, _out_of_range(parameters)))
    if len(set(offered)) < len(offered):
        raise InvalidRequest(
            "a feature and a recurrent layer of this request have outputs of one name. Send them apart."
        )
    return requests, offered


def _out_of_range(parameters: Parameters) -> str:
    stated = parameters.text("out_of_range")
    return "error" if stated is None else stated


def _state_outputs(request: EncodeRequest, result: State, parameters: Any) -> Mapping[str, Floats]:
    parameters["reduce_range"].bool_param = result.reduce_range
    states = {"h": result.h, "c": result.c, "output": result.output}
    return {f"{request.lstm}.{key}": value for key, value in states.items() if value is not None}


# Each names the arrays of a request's result, and may set the response's parameters.
_OUTPUTS: OperatorTable[Callable[[Any, Any, Any], _Parts]] = OperatorTable(
    {
        LookupRequest: lambda request, result, parameters: result,
        EncodeRequest: _state_outputs,
        TopKRequest: search_outputs,
        ScoreRequest: lambda request, result, parameters: result,
    }
)


def serialize_response(
    inference: Inference,
    results: Sequence[Result],
    model_name: str,
    request_id: str,
    *,
    streamed: bool = False,
) -> bytes:
    """A ModelInferResponse, or if `streamed`, a ModelStreamInferResponse."""
    response = pb.ModelInferResponse(model_name=model_name, model_version=VERSION, id=request_id)
    response.parameters["revision"].string_param = results[0].revision
    if streamed:
        response.parameters[_FINAL].bool_param = True
    arrays: dict[str, NDArray[Any]] = {}
    for request, result in zip(inference.requests, results, strict=True):
        arrays.update(_OUTPUTS[type(request)](request, result, response.parameters))
    contents: list[bytes | memoryview] = []
    for name in inference.outputs:
        array = arrays[name]
        response.outputs.add(name=name, datatype=DATATYPE_OF[array.dtype.name], shape=array.shape)
        data = raw_contents(array)
        contents += field_head(_RAW_OUTPUT_FIELD, len(data)), data
    parts = [response.SerializeToString(), *contents]
    head = field_head(_STREAMED_RESPONSE_FIELD, sum(map(len, parts))) if streamed else b""
    return b"".join((head, *parts))


def serialize_stream_error(error: RagbagError, request_id: str) -> bytes:
    """It answers one request of a stream, which goes on."""
    response = pb.ModelStreamInferResponse(error_message=as_message(error).message)
    response.infer_response.id = request_id
    response.infer_response.parameters[_FINAL].bool_param = True
    return response.SerializeToString()


def _by_owner(inputs: _Parts, model: Description) -> dict[str, dict[str, NDArray[Any]]]:
    owners: dict[str, dict[str, NDArray[Any]]] = {}
    for name, array in inputs.items():
        owner, _, part = name.rpartition(".")
        if not owner or part not in _FEATURE_PARTS + _RNN_PARTS:
            raise InvalidRequest(
                f"input {quoted(name)} must be named like <feature>.ids or <feature>.lengths."
            )
        if owner not in model.features and owner not in model.rnns:
            raise model._feature_and_rnn_names.not_found("feature or recurrent layer", owner)
        owners.setdefault(owner, {})[part] = array
    return owners


def _is_rnn(owner: str, parts: _Parts, model: Description, parameters: Parameters) -> bool:
    if owner in model.rnns and owner in model.features:
        return "vectors" in parts or parameters.text("table", owner) is not None
    return owner in model.rnns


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


def _encode_request(
    rnn: str, info: RnnInfo, parts: _Parts, parameters: Parameters, stepwise: bool
) -> EncodeRequest:
    def floats(part: str) -> Floats:
        return as_floats(parts[part], quoted(f"{rnn}.{part}"))

    continued = "initial_h" in parts or "initial_c" in parts
    initial = [f"initial_{part}" for part in info.state_sizes]
    _check_parts(rnn, parts, ("ids", "lengths", "vectors", *initial), ("lengths", *initial * continued))
    label = f"{info.cell.upper()} {quoted(rnn)}"
    if ("ids" in parts) == ("vectors" in parts):
        raise InvalidRequest(f"{label} takes either ids or vectors. Send one of those inputs.")
    lengths = as_ints(parts["lengths"].reshape(-1), quoted(f"{rnn}.lengths"))
    request = EncodeRequest(rnn, lengths, return_sequences=stepwise)
    if "ids" in parts:
        request.ids = flat_ids(parts["ids"].reshape(-1), quoted(f"{rnn}.ids"))
        request.table = parameters.text("table", rnn)
        if request.table is None:
            raise InvalidRequest(f'{label} got ids. Name their table in the parameter "table".')
        request.skip_out_of_range = skips_out_of_range(_out_of_range(parameters))
    else:
        request.vectors = step_matrix(floats("vectors"))
    if continued:
        request.initial = floats("initial_h"), floats("initial_c") if "initial_c" in parts else None
    return request
