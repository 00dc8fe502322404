"""Everything on one gRPC port: ragbag's service, Open Inference, health and reflection."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import grpc

from ragbag.core.errors import Overloaded, RagbagError, quoted
from ragbag.core.protocol import Engine
from ragbag.server import health, open_inference, reflection
from ragbag.server.catalog import Catalog
from ragbag.server.handlers import recommender_methods
from ragbag.server.ports import cannot_listen, hang_up
from ragbag.server.settings import Settings, address_of
from ragbag.server.stream import StreamHandler
from ragbag.server.traffic import Handler, Traffic
from ragbag.server.transport import transport_class
from ragbag.server.transport.base import Rpc
from ragbag.server.unary import UnaryHandler, simple_method
from ragbag.server.uploads import UploadGuard
from ragbag.wire.methods import SERVICE

log = logging.getLogger(__name__)

_Value = TypeVar("_Value")

# An open call takes about 20 kB in gRPC, even if nothing is ever sent on it.
_MIN_OPEN_CALLS = 16_384
_LAST_WRITES = 5.0


class _Unimplemented(RagbagError):
    status = reason = "UNIMPLEMENTED"


class Endpoint:
    """`is_unary` and the `on_` methods are the transport's to call. The others are for any other thread."""

    def __init__(self, settings: Settings, counts: Any, *, shares_port: bool) -> None:
        self._settings = settings
        self._transport = transport_class(settings.transport)(self, _options(settings, shares_port))
        self.traffic = Traffic(settings.max_queue_size, self._transport.soon)
        self.catalog = Catalog(settings, counts, self.traffic)
        self._health = health.Health(self.catalog, [SERVICE, open_inference.SERVICE])
        self._handlers = self._handlers_by_path()
        self._uploads = UploadGuard(self.traffic, settings.max_queue_size, settings.limits.max_message_size)
        self._max_open = max(_MIN_OPEN_CALLS, 2 * settings.max_queue)
        self._address: tuple[str, int] | None = None

    def listen(self, host: str, port: int, credentials: grpc.ServerCredentials | None) -> int:
        try:
            port = self._transport.listen(address_of(host, port), credentials)
        except RuntimeError as error:
            raise cannot_listen(host, port, error, "--port") from None
        self._address = host, port
        return port

    def swap(self, engine: Engine, model: str = "") -> None:
        self._on_the_loop(self._swap, engine, model)

    def drain(self) -> None:
        """Turns not ready, goes on for the stop delay, and answers what it has accepted."""
        services, was_ready = self.catalog.services.values(), self.catalog.ready
        self.catalog.is_stopping = True
        self._transport.soon(self._health.tell_watchers)
        if was_ready:
            time.sleep(self._settings.stop_delay)
        for service in services:
            service.draining = True
        deadline = time.monotonic() + self._settings.drain_timeout
        self._wait_until(lambda: not any(service.queued for service in services), deadline)
        if unanswered := sum(service.queued for service in services):
            log.warning("the drain timed out, and unanswered requests are dropped: %d", unanswered)
        # What is left is writing the answers. Calls that come from now on are only refused.
        answering = set(self._on_the_loop(self.traffic.open.copy, deadline=deadline) or ())
        deadline = min(deadline, time.monotonic() + _LAST_WRITES)
        self._wait_until(lambda: all(handler.is_closed for handler in answering), deadline)

    def stop(self) -> None:
        """Closes the port, and whatever calls `drain` has left."""
        services = self.catalog.services.values()
        if self._address:
            hang_up(*self._address)
        self._transport.stop()
        self.traffic.close()
        for service in services:
            service.close()

    def is_unary(self, path: bytes) -> bool:
        return getattr(self._handlers.get(path), "func", None) is UnaryHandler

    def on_call(self, path: bytes, rpc: Rpc) -> None:
        start, traffic = self._handlers.get(path), self.traffic
        if start is None:
            name = quoted(path.decode(errors="replace"))
            Handler(rpc, traffic).finish(error=_Unimplemented(f"this server has no method {name}."))
        elif len(traffic.open) >= self._max_open:
            refusal = Overloaded(f"the server has {self._max_open} open calls. Close some, or add workers.")
            Handler(rpc, traffic).finish(error=refusal)
        elif self._uploads.refusal:
            Handler(rpc, traffic).finish(error=self._uploads.refusal)
        else:
            start(rpc)

    def on_idle(self) -> None:
        for service in self.catalog.services.values():
            service.flush()
        self.traffic.run_deferred()

    def on_tick(self) -> None:
        self.traffic.drop_stalled_readers()
        self._uploads.look(sum(service.queued_bytes for service in self.catalog.services.values()))

    def _handlers_by_path(self) -> dict[bytes, Callable[[Rpc], Handler]]:
        catalog, traffic = self.catalog, self.traffic
        unary = {
            SERVICE: recommender_methods(catalog),
            open_inference.SERVICE: open_inference.open_inference_methods(catalog),
            health.SERVICE: {"Check": simple_method(self._health.check)},
        }
        handlers: dict[str, Callable[[Rpc], Handler]] = {
            f"/{service}/{name}": partial(UnaryHandler, method, catalog, traffic)
            for service, methods in unary.items()
            for name, method in methods.items()
        }
        handlers[f"/{SERVICE}/Stream"] = partial(StreamHandler, catalog, traffic)
        handlers[f"/{open_inference.SERVICE}/ModelStreamInfer"] = open_inference.stream_handler(
            catalog, traffic
        )
        handlers[f"/{health.SERVICE}/Watch"] = partial(health.HealthWatcher, self._health, traffic)
        reflect = partial(reflection.ReflectionHandler, reflection.reflection_servicer(list(unary)), traffic)
        handlers |= {f"/{service}/ServerReflectionInfo": reflect for service in reflection.SERVICES}
        return {path.encode(): start for path, start in handlers.items()}

    def _swap(self, engine: Engine, model: str) -> None:
        self.catalog.find(model).swap(engine)
        self._health.tell_watchers()

    def _wait_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        def end_open_calls() -> bool:
            for handler in list(self.traffic.open):
                handler.on_drain()
            return is_done()

        while not self._on_the_loop(end_open_calls, deadline=deadline) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _on_the_loop(
        self, function: Callable[..., _Value], *arguments: Any, deadline: float | None = None
    ) -> _Value | None:
        """None if a kernel holds the loop until the deadline."""
        done: Future[_Value] = Future()

        def run() -> None:
            try:
                done.set_result(function(*arguments))
            except Exception as error:
                done.set_exception(error)

        self._transport.soon(run)
        try:
            return done.result(None if deadline is None else max(deadline - time.monotonic(), 0.1))
        except TimeoutError:
            return None


def _options(settings: Settings, shares_port: bool) -> list[tuple[str, int]]:
    backlog = max(settings.max_queue, 32)  # a tiny queue must still let health checks through
    return [
        ("grpc.so_reuseport", int(shares_port)),
        ("grpc.max_receive_message_length", settings.limits.max_message_size),
        # When the loop is saturated, calls wait in gRPC's core, where the queue's limit cannot see them.
        # grpcio honours these from 1.82, which sets its floor.
        ("grpc.server.max_pending_requests", backlog),
        ("grpc.server.max_pending_requests_hard_limit", backlog),
        # Lets clients probe a connection, as ours do, without being sent away for it.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ]
