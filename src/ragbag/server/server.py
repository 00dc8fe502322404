"""A server that code starts, swaps and stops. It runs on threads of its own, and touches no signal."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

from ragbag.core.protocol import Engine
from ragbag.kernels.rates import calibrate
from ragbag.server import counters
from ragbag.server.endpoint import Endpoint
from ragbag.server.ports import free_host, http_socket
from ragbag.server.settings import Settings, address_of
from ragbag.wire.tls import Identity, ServerTls


class Server:
    """Listens from the moment it is made, and turns ready once each model has an engine.

    `engine` is that of the only model, or a mapping from any of `settings.names`.
    A worker passes the `counts` that its supervisor reads, the address that it `reserved`, and the
    `identity` that it last found valid.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine | Mapping[str, Engine] | None = None,
        *,
        counts: Any = None,
        reserved: tuple[str, int] | None = None,
        identity: Identity | None = None,
    ) -> None:
        if counts is None:
            counts = counters.counters_in(bytearray(counters.nbytes_for(settings.model_names)))
        self.counts = counts
        identity = identity or settings.identity()  # refuses bad files before anything starts
        self._tls = ServerTls(identity) if identity else None
        calibrate()
        with ExitStack() as stack:
            self._endpoint = Endpoint(settings, self.counts, shares_port=reserved is not None)
            stack.callback(self._endpoint.stop)
            if engine is not None:
                for model, each in (engine if isinstance(engine, Mapping) else {"": engine}).items():
                    self._endpoint.swap(each, model)
            host, port = reserved or (free_host(settings), settings.port)
            self.port = self._endpoint.listen(host, port, self._tls.credentials if self._tls else None)
            if settings.http_port is not None:
                from ragbag.server.http.port import HttpPort  # aiohttp is slow to import

                listener = stack.enter_context(http_socket(settings))
                self._http = HttpPort(listener, self._tls, self._endpoint)
                self.http_port = self._http.port
                stack.callback(self._http.stop)
            stack.callback(self._endpoint.drain)
            self.address = address_of(settings.host, self.port)
            self._cleanup = stack.pop_all()

    def swap(self, engine: Engine, model: str = "") -> None:
        """New requests go to `engine`. Queued ones finish on the engine that accepted them."""
        self._endpoint.swap(engine, model)

    def renew(self, identity: Identity) -> None:
        """New connections get this certificate and these authorities. Open ones go on."""
        if self._tls:
            self._tls.renew(identity)

    def stop(self) -> None:
        """Turns not ready, answers what is queued, and frees the ports."""
        self._cleanup.close()

    @property
    def is_computing(self) -> bool:
        """After `stop`, whether a kernel still runs. Python may abort if it exits then: use `os._exit`."""
        return any(service.is_computing for service in self._endpoint.catalog.services.values())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
