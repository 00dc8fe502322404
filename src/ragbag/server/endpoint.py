"""One gRPC server on the running event loop: ragbag's service, health and reflection."""

import asyncio
from typing import Any

import grpc
from google.protobuf.runtime_version import VersionError

from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine
from ragbag.server import open_inference
from ragbag.server.handlers import recommender_handler
from ragbag.server.ports import cannot_listen
from ragbag.server.service import Service
from ragbag.server.settings import Settings, address_of
from ragbag.server.stream import Streams
from ragbag.wire.generated import POOL
from ragbag.wire.methods import SERVICE

try:
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection, reflection_pb2
except VersionError:
    raise RagbagError(
        "gRPC's health and reflection packages need a newer protobuf than is installed, as happens when "
        "tritonclient downgrades it. Install that package again together with them, as in: "
        "pip install 'tritonclient[grpc]' grpcio-health-checking grpcio-reflection"
    ) from None

_LAST_WRITES = 5.0


class Endpoint:
    def __init__(self, settings: Settings, counts: Any, *, shares_port: bool) -> None:
        self._settings = settings
        self._server = grpc.aio.server(options=_options(settings, shares_port))
        self.service = Service(settings, counts)
        self._streams = Streams(self.service)
        self._health = health.aio.HealthServicer()
        self._services = [SERVICE, open_inference.SERVICE]
        self._server.add_generic_rpc_handlers(
            [
                recommender_handler(self.service, self._streams),
                open_inference.open_inference_handler(self.service),
            ]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        for standard in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(standard.DESCRIPTOR.serialized_pb)
        listed = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(listed, self._server, pool=POOL)

    async def listen(self, host: str, port: int) -> int:
        await self._report_health()
        credentials = self._settings.credentials()
        try:
            if credentials is None:
                port = self._server.add_insecure_port(address_of(host, port))
            else:
                port = self._server.add_secure_port(address_of(host, port), credentials)
        except RuntimeError as error:
            raise cannot_listen(host, port, error, "--port") from None
        await self._server.start()
        return port

    async def swap(self, engine: Engine) -> None:
        self.service.swap(engine)
        await self._report_health()

    async def drain(self) -> None:
        """Turns not ready at once, answers the requests that it has accepted, and stops."""
        timeout = self._settings.drain_timeout
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        self.service.draining = True
        await self._health.enter_graceful_shutdown()
        self._streams.drain()
        while self.service.queued and loop.time() < deadline:
            await asyncio.sleep(0.01)
        # What is left is writing the answers. A health watch never ends, so it gets no more than this either.
        await self._server.stop(max(min(deadline - loop.time(), _LAST_WRITES), 0))
        self.service.close()

    async def _report_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, states.SERVING if self.service.ready else states.NOT_SERVING)


def _options(settings: Settings, shares_port: bool) -> list[tuple[str, int]]:
    backlog = max(settings.max_queue, 32)  # a tiny queue must still let health checks through
    return [
        ("grpc.so_reuseport", shares_port),
        ("grpc.max_receive_message_length", settings.limits.max_message_size),
        # When the loop is saturated, calls wait in gRPC's core, where the queue's limit cannot see them.
        # grpcio honours these from 1.82, which sets its floor.
        ("grpc.server.max_pending_requests", backlog),
        ("grpc.server.max_pending_requests_hard_limit", backlog),
        # Lets clients probe a connection, as ours do, without being sent away for it.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]
