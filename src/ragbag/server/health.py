"""gRPC's health service. A model's name asks about that model, and gRPC's service names about them all."""

from ragbag.core.errors import NotFound, RagbagError, Unavailable, quoted
from ragbag.server.catalog import Catalog
from ragbag.server.service import SHUTTING_DOWN
from ragbag.server.standard_messages import health_pb2
from ragbag.server.traffic import Handler, Traffic
from ragbag.server.transport.base import Rpc
from ragbag.wire.parsing import parse

SERVICE = "grpc.health.v1.Health"

_Response = health_pb2.HealthCheckResponse


class Health:
    def __init__(self, catalog: Catalog, services: list[str]) -> None:
        self._catalog = catalog
        self._names = {"", *services}
        self.watchers: set[HealthWatcher] = set()

    def status(self, name: str) -> int:
        catalog = self._catalog
        if name in self._names:
            is_serving = catalog.ready
        elif name in catalog.services:
            is_serving = catalog.services[name].is_loaded and not catalog.is_stopping
        else:
            return int(_Response.SERVICE_UNKNOWN)
        return int(_Response.SERVING if is_serving else _Response.NOT_SERVING)

    def check(self, data: bytes) -> bytes:
        name = parse(health_pb2.HealthCheckRequest, data).service
        if (status := self.status(name)) == _Response.SERVICE_UNKNOWN:
            raise NotFound(f"there is no service {quoted(name)}.")
        return bytes(_Response(status=status).SerializeToString())

    def tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher.update()


class HealthWatcher(Handler):
    def __init__(self, health: Health, traffic: Traffic, rpc: Rpc) -> None:
        super().__init__(rpc, traffic)
        self._health = health
        self._name: str | None = None
        self._told: int | None = None
        self._is_writing = self._is_ending = False
        rpc.watch()
        self.read()

    def on_message(self, data: bytes | None) -> None:
        if not self.awaits_message:
            return
        self.awaits_message = False
        try:
            # No service has a longer name, and the watcher keeps it.
            self._name = parse(health_pb2.HealthCheckRequest, data or b"").service[:1024]
        except RagbagError as error:
            self.finish(error=error)
            return
        self._health.watchers.add(self)
        self.update()

    def update(self) -> None:
        if self._name is None or self._is_writing:
            return
        if (status := self._health.status(self._name)) != self._told:
            self._told, self._is_writing = status, True
            self.write(_Response(status=status).SerializeToString())
        elif self._is_ending:
            self._name = None
            self.finish(error=Unavailable(SHUTTING_DOWN))

    def on_written(self) -> None:
        super().on_written()
        self._is_writing = False
        self.update()

    def on_drain(self) -> None:
        self._is_ending = True
        self.update()

    def on_close(self) -> None:
        super().on_close()
        self._health.watchers.discard(self)
