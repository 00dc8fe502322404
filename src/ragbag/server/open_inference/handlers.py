"""The `inference.GRPCInferenceService` service."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from ragbag import __version__
from ragbag.core.description import Description
from ragbag.core.errors import NotFound, RagbagError, quoted
from ragbag.server.catalog import Catalog
from ragbag.server.open_inference.inference import decode_inference, serialize_response
from ragbag.server.open_inference.metadata import VERSION, model_config, model_metadata
from ragbag.server.open_inference.stream import InferStreamHandler
from ragbag.server.service import Call, Service
from ragbag.server.traffic import Handler, Traffic
from ragbag.server.transport.base import Rpc
from ragbag.server.unary import UnaryMethod, Work, simple_method
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.parsing import parse, parse_known

SERVICE = "inference.GRPCInferenceService"
_MODEL_FIELD = pb.ModelInferRequest.MODEL_NAME_FIELD_NUMBER


def open_inference_methods(catalog: Catalog) -> dict[str, UnaryMethod]:
    simple: dict[str, Callable[[Any], Any]] = {
        "ServerLive": lambda _: pb.ServerLiveResponse(live=True),
        "ServerReady": lambda _: pb.ServerReadyResponse(ready=catalog.ready),
        "ServerMetadata": lambda _: pb.ServerMetadataResponse(name="ragbag", version=__version__),
        "ModelReady": partial(_model_ready, catalog),
        "ModelMetadata": partial(_described, model_metadata, catalog),
        "ModelConfig": partial(_described, model_config, catalog),
    }
    methods = {rpc: _simple(getattr(pb, f"{rpc}Request"), answer) for rpc, answer in simple.items()}
    return methods | {"ModelInfer": UnaryMethod(partial(_infer, catalog), "unknown", _MODEL_FIELD)}


def stream_handler(catalog: Catalog, traffic: Traffic) -> Callable[[Rpc], Handler]:
    """For ModelStreamInfer."""
    method = UnaryMethod(partial(_infer, catalog, streamed=True), "unknown", _MODEL_FIELD)
    return partial(InferStreamHandler, method, catalog, traffic)


def _simple(kind: Any, answer: Callable[[Any], Any]) -> UnaryMethod:
    return simple_method(lambda data: bytes(answer(parse(kind, data)).SerializeToString()))


def _model_ready(catalog: Catalog, message: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
    try:
        ready = _find(catalog, message.name, message.version).is_loaded and not catalog.is_stopping
    except RagbagError:
        ready = False
    return pb.ModelReadyResponse(ready=ready)


def _described(describe: Callable[[Description, str], Any], catalog: Catalog, message: Any) -> Any:
    service = _find(catalog, message.name, message.version)
    return describe(service.describe(), service.name)


def _infer(catalog: Catalog, data: bytes, deadline: float, *, streamed: bool = False) -> Work:
    message = parse_known(pb.ModelInferRequest, data, catalog.limits)
    service, request_id = _find(catalog, message.model_name, message.model_version), message.id
    with catalog.checking(service):
        engine = service.engine()  # one revision answers all of its requests
        inference = decode_inference(message, engine.description, catalog.limits)
        if inference.timeout is not None:
            deadline = min(deadline, monotonic() + inference.timeout)
        checked = [service.check(request, engine, deadline) for request in inference.requests]

    def reply(calls: Sequence[Call]) -> bytes:
        results: list[Any] = [call.outcome for call in calls]
        return serialize_response(inference, results, service.name, request_id, streamed=streamed)

    return checked, reply


def _find(catalog: Catalog, name: str, version: str) -> Service:
    service = catalog.find(name)
    if version not in ("", VERSION):
        raise NotFound(
            f'there is no version {quoted(version)}. The model being served is always "{VERSION}".'
        )
    return service
