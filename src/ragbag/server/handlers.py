"""The `ragbag.v1.Recommender` service.

Handlers take and return bytes: gRPC's own parsing would report a malformed message as UNKNOWN.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc

from ragbag.core.errors import RagbagError
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.service import Service
from ragbag.server.stream import Streams, encode_outcome
from ragbag.wire.decoding import DECODERS
from ragbag.wire.description import encode_description
from ragbag.wire.errors import as_status
from ragbag.wire.framing import parse
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import METHODS, SERVICE, Method


def recommender_handler(service: Service, streams: Streams) -> grpc.GenericRpcHandler:
    unary = {method.rpc: _unary(service, method) for method in METHODS} | {
        "Describe": partial(_describe, service)
    }
    handlers: dict[str, Any] = {rpc: grpc.unary_unary_rpc_method_handler(call) for rpc, call in unary.items()}
    handlers["Stream"] = grpc.stream_stream_rpc_method_handler(streams.serve)
    return grpc.method_handlers_generic_handler(SERVICE, handlers)


async def abort(context: Any, error: RagbagError) -> NoReturn:
    """Ends a call with the error's status, message and reason."""
    await context.abort(*as_status(error))
    raise AssertionError("abort() always raises")


def _fail(context: Any, error: RagbagError) -> bytes:
    """As `abort`, without its exception, whose traceback keeps the request until the next collection."""
    code, details, metadata = as_status(error)
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(metadata)
    return b""


def _unary(service: Service, method: Method) -> Callable[[bytes, Any], Awaitable[bytes]]:
    decode, limits, workers = DECODERS[method], service.limits, service.settings.workers

    async def handle(data: bytes, context: Any) -> bytes:
        refusal: RagbagError | None = service.overload()
        if refusal is None:
            try:
                request, model, revision = decode(data, limits)
                call = service.accept(request, context.time_remaining(), model, revision)
            except Exception as error:
                refusal = as_ragbag_error(error)
        if refusal is not None:
            service.count_refusal(method.field, refusal)
            return _fail(context, refusal)
        outcome = await service.run(call)
        if isinstance(outcome, RagbagError):
            return _fail(context, outcome)
        return b"".join(encode_outcome(call, outcome, workers))

    return handle


async def _describe(service: Service, data: bytes, context: Any) -> bytes:
    try:
        message = parse(pb.DescribeRequest, data)
        description = service.describe(message.model, message.revision)
    except RagbagError as error:
        return _fail(context, error)
    return encode_description(
        description, service.name, service.limits, service.settings.workers
    ).SerializeToString()
