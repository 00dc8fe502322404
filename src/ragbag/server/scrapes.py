"""The ways to the metrics: their own port, and a socket through which a worker's HTTP port asks for them."""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler, generate_latest
from prometheus_client.registry import Collector

from ragbag.core.errors import NotFound, Unavailable
from ragbag.server.ports import cannot_listen
from ragbag.server.settings import address_of

_PATIENCE = 10.0
_NOT_FOUND = b'{"error":"this port has /metrics, /healthz and /readyz.","reason":"NOT_FOUND"}'


class _Handler(MetricsHandler):
    server: "_Server"
    timeout = _PATIENCE

    def do_GET(self) -> None:
        path = self.path.partition("?")[0].removesuffix("/")
        if path in ("/metrics", "") and self.command == "GET":
            self.registry = self.server.registry
            super().do_GET()
        elif path in ("/metrics", ""):
            self._reply(200, b"")
        elif path == "/healthz":
            self._reply(200, b'{"live":true}')
        elif path != "/readyz":
            self._reply(404, _NOT_FOUND)
        elif self.server.is_ready():
            self._reply(200, b'{"ready":true}')
        else:
            self._reply(503, b'{"ready":false}')

    do_HEAD = do_GET

    def _reply(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class _Server(ThreadingHTTPServer):
    def __init__(self, host: str, port: int, metrics: Collector, is_ready: Callable[[], bool]) -> None:
        self.registry, self.is_ready = _registry(metrics), is_ready
        self.address_family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        super().__init__(address, _Handler)  # type: ignore[arg-type]

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would also ask DNS for this host's name

    def finish_request(self, *arguments: Any) -> None:
        with suppress(ConnectionError):  # a probe that hangs up early
            super().finish_request(*arguments)


@contextmanager
def metrics_port(host: str, port: int, metrics: Collector, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Answers scrapes and probes over plain HTTP, and yields the address."""
    try:
        server = _Server(host, port, metrics, is_ready)
    except (OSError, UnicodeError) as error:
        raise cannot_listen(host, port, error, "--metrics-port") from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="ragbag-metrics", daemon=True).start()
        try:
            yield address_of(host, server.server_address[1])
        finally:
            server.shutdown()


class MetricsSocket:
    """Only the supervisor knows the whole server's metrics. A worker sends it a socket to write them to."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair(type=socket.SOCK_DGRAM)
        self._theirs.setblocking(False)
        # For `ask_for_metrics`, in this process or in one that inherits it.
        self.descriptor = self._theirs.fileno()
        self._is_closed = False

    def answer_with(self, metrics: Collector) -> None:
        registry = _registry(metrics)
        threading.Thread(target=self._answer, args=(registry,), name="ragbag-scrapes", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with self._theirs, suppress(OSError):
            self._theirs.send(b".")  # wakes the thread

    def _answer(self, registry: CollectorRegistry) -> None:
        with self._ours:
            while not self._is_closed:
                for descriptor in socket.recv_fds(self._ours, 1, 1)[1]:
                    with socket.socket(fileno=descriptor) as asker, suppress(OSError):
                        asker.settimeout(_PATIENCE)
                        asker.sendall(generate_latest(registry) + b"\0")


async def ask_for_metrics(descriptor: int | None) -> bytes:
    if descriptor is None:
        raise NotFound("this server was started without metrics.")
    page = b""
    with suppress(OSError):  # which a timeout is too
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_DGRAM) as supervisor:
                socket.send_fds(supervisor, [b"?"], [theirs.fileno()])
            ours.setblocking(False)
            async with asyncio.timeout(_PATIENCE):
                while piece := await asyncio.get_running_loop().sock_recv(ours, 1 << 16):
                    page += piece
    if not page.endswith(b"\0"):
        raise Unavailable("the supervisor gave no metrics in time. Try again shortly.")
    return page[:-1]


def _registry(metrics: Collector) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(metrics)
    return registry
