"""The OpenAPI description of the HTTP port."""

from typing import Any

from ragbag import __version__
from ragbag.server.http.open_inference import HEADER_SIZE
from ragbag.server.http.schemas import SCHEMAS, named

_SUMMARIES = {
    "score": "Runs the model's graph on a batch.",
    "lookup": "Pools a batch of bags for each feature.",
    "encode": "Runs an LSTM or a GRU over sequences.",
    "top_k": "Finds each query's best rows.",
}
_ERRORS = {
    400: "INVALID_REQUEST: the request is malformed, or past a limit.",
    404: "NOT_FOUND: there is no such model, feature, input or layer.",
    408: "UNAVAILABLE: the body did not arrive in time.",
    412: "REVISION_MISMATCH: the server holds another revision.",
    413: "INVALID_REQUEST: the body has too many bytes or values.",
    415: "INVALID_REQUEST: the Content-Encoding is not gzip or deflate.",
    429: "OVERLOADED: the queue is full. The request did not run.",
    500: "INTERNAL: the server's log has the cause.",
    503: "UNAVAILABLE: the server is loading or stopping. Try again, or try another.",
    504: "DEADLINE_EXCEEDED: no answer was ready in time.",
}


def openapi_description() -> dict[str, Any]:
    model, version = _parameter("model", "path", "The model's name."), _parameter("version", "path", "1")
    revision = _parameter("revision", "query", "Only this revision may answer.")
    timeout = _parameter("timeout", "query", "Seconds.", type="number", exclusiveMinimum=0)
    ids = _parameter("ids", "query", "text gives integer ids as strings.", enum=["plain", "text"])
    size = _parameter(HEADER_SIZE, "header", "The JSON's bytes, if raw tensors follow it.", type="integer")
    paths = {}
    for operator, summary in _SUMMARIES.items():
        kind, parameters = operator.title().replace("_", ""), [model, revision, timeout]
        paths[f"/v1/models/{{model}}/{operator}"] = _post(
            operator, summary, kind, parameters + [ids] * (operator == "top_k")
        )
    paths["/v1/models"] = _get("list_models", "Lists the models.", "Models")
    paths["/v1/models/{model}"] = _get("describe", "Describes a model.", "Model", [model, revision])
    for suffix, path, parameters in (
        ("", "/v2/models/{model}", [model]),
        ("_of_version", "/v2/models/{model}/versions/{version}", [model, version]),
    ):
        paths[f"{path}/infer"] = _post(f"infer{suffix}", "Runs a request.", "Infer", [*parameters, size])
        paths[path] = _get(f"model_metadata{suffix}", "Lists the tensors.", "ModelMetadata", parameters)
        paths[f"{path}/config"] = _get(f"config{suffix}", "The same for Triton.", "ModelConfig", parameters)
        paths[f"{path}/ready"] = _get(f"model_ready{suffix}", "Whether it is ready.", "Readiness", parameters)
    paths["/v2"] = _get("server_metadata", "Names the server.", "ServerMetadata")
    for live, ready, name in ("/v2/health/live", "/v2/health/ready", "server_"), ("/healthz", "/readyz", ""):
        paths[live] = _get(f"{name}live", "Answers as long as the server runs.", "Liveness")
        paths[ready] = _get(f"{name}ready", "Whether every model is ready.", "Readiness")
    paths["/openapi.json"] = _get("openapi", "This description.", "OpenApi")
    paths["/metrics"] = _get("metrics", "The Prometheus metrics of the whole server.", "")
    errors = {f"Error{status}": _response(meaning, "Error") for status, meaning in _ERRORS.items()}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "ragbag",
            "version": __version__,
            "description": "Recommender inference. The paths under /v2 are the Open Inference REST API.",
        },
        "paths": paths,
        "components": {"schemas": SCHEMAS, "responses": errors},
    }


def _parameter(name: str, place: str, meaning: str, **schema: Any) -> dict[str, Any]:
    head = {"name": name, "in": place, "description": meaning, "required": place == "path"}
    return head | {"schema": {"type": "string"} | schema}


def _content(schema: str) -> dict[str, Any]:
    if not schema:
        return {"text/plain": {"schema": {"type": "string"}}}
    raw: dict[str, Any] = {"application/octet-stream": {}} if schema.startswith("Infer") else {}
    return {"application/json": {"schema": named(schema)}} | raw


def _response(meaning: str, schema: str) -> dict[str, Any]:
    return {"description": meaning, "content": _content(schema)}


def _operation(name: str, summary: str, reply: str, parameters: Any, errors: Any) -> dict[str, Any]:
    responses = {"200": _response("The answer.", reply)}
    responses |= {str(status): {"$ref": f"#/components/responses/Error{status}"} for status in errors}
    if reply == "Readiness":
        responses["503"] = _response("The server is loading or stopping.", reply)
    return {"operationId": name, "summary": summary, "parameters": list(parameters), "responses": responses}


def _get(name: str, summary: str, reply: str, parameters: Any = ()) -> dict[str, Any]:
    errors = (400, 404, 412, 429, 503) if parameters else (429, 503)
    return {"get": _operation(name, summary, reply, parameters, errors)}


def _post(name: str, summary: str, kind: str, parameters: Any) -> dict[str, Any]:
    body = {"requestBody": {"required": True, "content": _content(f"{kind}Request")}}
    return {"post": _operation(name, summary, f"{kind}Reply", parameters, _ERRORS) | body}
