"""The HTTP port of one worker: aiohttp, on a thread of its own."""

import asyncio
import logging
import socket
import threading
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from ragbag.server.endpoint import Endpoint
from ragbag.server.http.calls import Calls
from ragbag.server.http.exchange import Bridge
from ragbag.server.http.routes import Routes
from ragbag.server.scrapes import ask_for_metrics
from ragbag.wire.tls import ServerTls

_Value = TypeVar("_Value")

# Longer than balancers keep an idle connection, so that they are the ones to close it.
_IDLE_SECONDS = 620.0
_BACKLOG = 1024
_LAST_WRITES = 1.0


class _LibraryLog(logging.LoggerAdapter[logging.Logger]):
    """aiohttp logs a traceback for each malformed request, which is the caller's fault."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        self.logger.debug(msg, *args, **kwargs)


class HttpPort:
    """It takes over `listener`, a bound socket."""

    def __init__(self, listener: socket.socket, tls: ServerTls | None, endpoint: Endpoint) -> None:
        self.port: int = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ragbag-http", daemon=True)
        self._thread.start()
        self._wait_for(self._start(listener, tls, endpoint))

    def stop(self) -> None:
        """Refuses what is still unanswered, and closes the port."""
        self._wait_for(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._calls.close()

    async def _start(self, listener: socket.socket, tls: ServerTls | None, endpoint: Endpoint) -> None:
        catalog = endpoint.catalog
        self._calls = Calls(Bridge(endpoint.on_call, endpoint.traffic), catalog)
        self.routes = Routes(self._calls, catalog, partial(ask_for_metrics, catalog.settings.metrics_socket))
        self._server = web.Server(
            self.routes.answer,
            handler_cancellation=True,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=_IDLE_SECONDS,
            logger=_LibraryLog(logging.getLogger(__name__)),
        )
        self._listener = await self._loop.create_server(
            self._server, sock=listener, backlog=_BACKLOG, ssl=tls.context if tls else None
        )

    async def _close(self) -> None:
        self._listener.close()
        self._calls.end_all()
        await asyncio.sleep(0.01)  # for requests that have arrived but are not parsed yet
        self._calls.end_all()
        transports = [connection.transport for connection in self._server.connections]
        self._server.pre_shutdown()
        await self._server.shutdown(_LAST_WRITES / 2)
        # A connection that is closing may still hold the end of a reply.
        deadline = self._loop.time() + _LAST_WRITES
        for transport in filter(None, transports):
            while _is_sending(transport) and self._loop.time() < deadline:
                await asyncio.sleep(0.005)
            transport.abort()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, asyncio.sleep(0), return_exceptions=True)

    def _wait_for(self, coroutine: Coroutine[Any, Any, _Value]) -> _Value:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _is_sending(transport: asyncio.Transport) -> bool:
    try:
        return transport.get_write_buffer_size() > 0
    except AttributeError:  # how a TLS transport that has ended answers
        return False
