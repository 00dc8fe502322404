"""A server that code starts, swaps and stops. It runs on a thread of its own, and touches no signal."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from ragbag.core.protocol import Engine
from ragbag.server import counters
from ragbag.server.endpoint import Endpoint
from ragbag.server.ports import free_host
from ragbag.server.settings import Settings, address_of

_Value = TypeVar("_Value")


class Server:
    """Listens from the moment it is made, and turns ready once it has an engine.

    A worker passes the `counts` that its supervisor reads, and the address that the supervisor `reserved`.
    """

    def __init__(
        self,
        settings: Settings,
        engine: Engine | None = None,
        *,
        counts: Any = None,
        reserved: tuple[str, int] | None = None,
    ) -> None:
        self.counts = counters.counters_in(bytearray(counters.NBYTES)) if counts is None else counts
        settings.credentials()  # refuses bad files before anything starts
        with ExitStack() as stack:
            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, name="ragbag-server", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._endpoint = self._call(self._start(settings, engine, reserved))
            stack.callback(lambda: self._call(self._endpoint.drain()))
            self.address = address_of(settings.host, self.port)
            self._cleanup = stack.pop_all()

    def swap(self, engine: Engine) -> None:
        """New requests go to `engine`. Queued ones finish on the engine that accepted them."""
        self._call(self._endpoint.swap(engine))

    def stop(self) -> None:
        """Turns not ready, answers what is queued, and frees the port."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _start(
        self, settings: Settings, engine: Engine | None, reserved: tuple[str, int] | None
    ) -> Endpoint:
        endpoint = Endpoint(settings, self.counts, shares_port=reserved is not None)
        try:
            if engine is not None:
                await endpoint.swap(engine)
            self.port = await endpoint.listen(*(reserved or (free_host(settings), settings.port)))
        except BaseException:
            endpoint.service.close()
            raise
        return endpoint

    def _call(self, coroutine: Coroutine[Any, Any, _Value]) -> _Value:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
