"""The `inference.GRPCInferenceService` service."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import grpc

from ragbag import __version__
from ragbag.core.description import Description
from ragbag.core.errors import NotFound, RagbagError, quoted
from ragbag.core.results import Result
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.handlers import abort
from ragbag.server.open_inference.inference import (
    VERSION,
    Inference,
    decode_inference,
    encode_response,
    model_metadata,
)
from ragbag.server.service import Service
from ragbag.wire.framing import parse
from ragbag.wire.generated import open_inference_pb2 as pb
from ragbag.wire.requests import refuse_unknown_fields

SERVICE = "inference.GRPCInferenceService"


def open_inference_handler(service: Service) -> grpc.GenericRpcHandler:
    adapter = _Adapter(service)
    simple: dict[str, Callable[[Any], Any]] = {
        "ServerLive": lambda _: pb.ServerLiveResponse(live=True),
        "ServerReady": lambda _: pb.ServerReadyResponse(ready=service.ready),
        "ServerMetadata": lambda _: pb.ServerMetadataResponse(name="ragbag", version=__version__),
        "ModelReady": adapter.model_ready,
        "ModelMetadata": adapter.model_metadata,
    }
    calls = {rpc: _simple(getattr(pb, f"{rpc}Request"), answer) for rpc, answer in simple.items()}
    calls["ModelInfer"] = adapter.infer
    handlers: dict[str, Any] = {rpc: grpc.unary_unary_rpc_method_handler(call) for rpc, call in calls.items()}
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


def _simple(kind: Any, answer: Callable[[Any], Any]) -> Callable[[bytes, Any], Awaitable[bytes]]:
    async def handle(data: bytes, context: Any) -> bytes:
        try:
            return bytes(answer(parse(kind, data)).SerializeToString())
        except RagbagError as error:
            await abort(context, error)

    return handle


class _Adapter:
    def __init__(self, service: Service) -> None:
        self._service = service

    def model_ready(self, message: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        try:
            self._describe(message.name, message.version)
        except RagbagError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    def model_metadata(self, message: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        return model_metadata(self._describe(message.name, message.version), self._service.name)

    async def infer(self, data: bytes, context: Any) -> bytes:
        service = self._service
        refusal: RagbagError | None = service.overload()
        if refusal is None:
            try:
                inference, request_id = self._decode(data)
            except Exception as error:
                refusal = as_ragbag_error(error)
        if refusal is not None:
            service.count_refusal("unknown", refusal)
            await abort(context, refusal)
        limits = [limit for limit in (inference.timeout, context.time_remaining()) if limit is not None]
        try:
            results = await self._answer(inference, min(limits, default=None))
        except Exception as error:
            await abort(context, as_ragbag_error(error))
        return encode_response(inference, results, service.name, request_id)

    def _decode(self, data: bytes) -> tuple[Inference, str]:
        message = parse(pb.ModelInferRequest, data)
        refuse_unknown_fields(message)
        model = self._describe(message.model_name, message.model_version)
        return decode_inference(message, model, self._service.limits), message.id

    async def _answer(self, inference: Inference, timeout: float | None) -> Sequence[Result]:
        answers = [self._service.answer(request, timeout=timeout) for request in inference.requests]
        if len(answers) == 1:
            return [await answers[0]]
        # The tasks take their first steps back to back, so one revision accepts them all.
        tasks = [asyncio.create_task(answer) for answer in answers]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _describe(self, name: str, version: str) -> Description:
        model = self._service.describe(name)
        if version not in ("", VERSION):
            raise NotFound(
                f'there is no version {quoted(version)}. The model being served is always "{VERSION}".'
            )
        return model
