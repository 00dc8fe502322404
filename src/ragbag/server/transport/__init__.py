"""Two ways to carry gRPC, behind the one interface of `base`."""

import logging
from functools import cache

import grpc

from ragbag.core.errors import InvalidRequest, one_of
from ragbag.server.transport.aio import AioTransport
from ragbag.server.transport.base import Transport
from ragbag.server.transport.proof import prove

log = logging.getLogger(__name__)

TRANSPORTS = ("auto", "queue", "aio")


@cache
def choose_transport(wanted: str) -> str:
    """Settles "auto", by trying the completion queue."""
    if one_of("--transport", wanted, TRANSPORTS) == "aio":
        return wanted
    try:
        prove(_queue_transport())
    except Exception as error:
        cause = error.code().name if isinstance(error, grpc.Call) else f"{type(error).__name__}: {error}"
        fault = f"the completion queue of grpcio {grpc.__version__} does not work as expected ({cause})"
        if wanted == "queue":
            raise InvalidRequest(f"{fault}. Upgrade ragbag, or pass --transport aio.") from None
        log.warning("%s, so the slower grpc.aio is used. Upgrade ragbag, or install another grpcio.", fault)
        return "aio"
    return "queue"


def transport_class(wanted: str) -> type[Transport]:
    return AioTransport if choose_transport(wanted) == "aio" else _queue_transport()


def _queue_transport() -> type[Transport]:
    """The import is part of what may fail."""
    from ragbag.server.transport.completion_queue import QueueTransport

    return QueueTransport
