"""An HTTP request as an `Rpc`, and the hand-over between its thread and the transport's loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from ragbag.core.errors import Overloaded, RagbagError
from ragbag.server.http.errors import SLOW_UPLOAD, SlowUpload
from ragbag.server.traffic import Handler, Traffic, outcome_of
from ragbag.server.transport.base import Metadata, Rpc


class Bridge:
    """Make it on the HTTP thread."""

    def __init__(self, on_call: Callable[[bytes, Rpc], None], traffic: Traffic) -> None:
        self.on_call, self.traffic = on_call, traffic
        self.loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._errands: list[tuple[Any, ...]] = []

    def to_transport(self, function: Callable[..., object], *arguments: Any) -> None:
        """What one turn of the HTTP loop brings crosses together, so that it can run as one batch."""
        if not self._errands:
            self.loop.call_soon(self._cross)
        self._errands.append((function, *arguments))

    def to_http(self, function: Callable[..., object], *arguments: Any) -> None:
        if threading.get_ident() == self._thread:
            function(*arguments)
        else:
            with suppress(RuntimeError):  # the port is closed
                self.loop.call_soon_threadsafe(function, *arguments)

    def _cross(self) -> None:
        errands, self._errands = self._errands, []
        self.traffic.soon(_run_all, errands)


def _run_all(errands: list[tuple[Any, ...]]) -> None:
    for errand in errands:
        outcome_of(*errand)


class Exchange:
    """The methods of `Rpc`, and those named `_on_loop_…`, run on the transport's loop."""

    events: Any  # a Handler

    def __init__(self, bridge: Bridge, path: bytes, deadline: float, abort: Callable[[], None]) -> None:
        self.deadline = deadline
        # The reply's message, or the error.
        self.outcome: asyncio.Future[bytes | RagbagError] = bridge.loop.create_future()
        self._bridge, self._path, self._abort = bridge, path, abort
        self._is_open = self._is_reading = False
        # Once a handler has the message, or has refused it, the metrics are its business.
        self.was_counted = False

    def open(self) -> None:
        self._is_open = True
        self._bridge.to_transport(self._bridge.on_call, self._path, self)

    def report_upload(self, nbytes: int) -> None:
        """The bytes count against the queue's size, and the caller may be dropped if it stalls."""
        self._bridge.to_transport(self._on_loop_hold, nbytes)

    def report_progress(self, *, waits_for_caller: bool) -> None:
        self._bridge.to_transport(self._on_loop_progress, waits_for_caller)

    def send(self, message: bytes) -> None:
        if not self._is_open:
            self.open()
        self.was_counted = True
        self._bridge.to_transport(self._on_loop_deliver, message)

    def end(self, outcome: bytes | RagbagError) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def close(self) -> None:
        if self._is_open:
            self._bridge.to_transport(self._on_loop_close)

    def read(self) -> None:
        self._is_reading = True

    def watch(self) -> None:
        """aiohttp cancels the request's task in any case."""

    def send_headers(self, headers: Metadata) -> None:
        raise NotImplementedError("only unary calls travel over HTTP")

    def write(self, data: bytes) -> None:
        raise NotImplementedError("only unary calls travel over HTTP")

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        self._is_reading, self.was_counted = False, True
        self._bridge.to_http(self.end, error or data or b"")

    def drop(self, error: RagbagError) -> bool:
        if self._is_reading:
            self._on_loop_refuse(error if isinstance(error, Overloaded) else SlowUpload(SLOW_UPLOAD))
        else:
            self._bridge.to_http(self._abort)
        return True

    def _on_loop_deliver(self, message: bytes) -> None:
        if self._is_reading:
            self._is_reading = False
            self.events.hold(0)
            self.events.on_message(message)

    def _on_loop_hold(self, nbytes: int) -> None:
        if self._is_reading:
            handler: Handler = self.events
            handler.hold(0)
            handler.on_written()
            if handler.traffic.make_room(nbytes):
                handler.hold(nbytes)
                self._on_loop_progress(True)
            else:
                self._on_loop_refuse(handler.traffic.full)

    def _on_loop_refuse(self, error: RagbagError) -> None:
        self._is_reading = False
        self._bridge.to_http(self.end, error)

    def _on_loop_progress(self, waits_for_caller: bool) -> None:
        handler: Handler = self.events
        handler.on_written()
        if waits_for_caller and not handler.is_closed:
            handler.traffic.writing[handler] = monotonic()

    def _on_loop_close(self) -> None:
        self._is_reading, handler = False, self.events
        del self.events
        handler.on_close()
