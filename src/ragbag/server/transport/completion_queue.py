"""gRPC's completion queue, driven directly and drained in batches.

This is the only module that uses grpcio's private interface. `proof` tries it before a server relies on it.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from ragbag.core.errors import RagbagError
from ragbag.server.transport.base import THREAD_NAME, TICK_SECONDS, Listener, Metadata, Options, RpcEvents
from ragbag.wire.errors import as_status

log = logging.getLogger(__name__)

# Calls that gRPC may hand over without waiting for the loop.
_OPEN_ACCEPTS = 128
# What has arrived waits no longer than this for further arrivals.
_LONGEST_ROUND = 0.004
# gRPC gives a call without a deadline one that is ages away.
_NO_DEADLINE = 1e11
_LONGEST_STOP = 10.0
_OK = grpc.StatusCode.OK.value[0]

_TIMEOUT = cygrpc.CompletionType.queue_timeout
_SendHeaders, _SendMessage, _SendStatus, _ReceiveMessage, _ReceiveClose = (
    cygrpc.SendInitialMetadataOperation,
    cygrpc.SendMessageOperation,
    cygrpc.SendStatusFromServerOperation,
    cygrpc.ReceiveMessageOperation,
    cygrpc.ReceiveCloseOnServerOperation,
)


class _QueueRpc:
    """The tag of each batch of operations is the method that takes its event."""

    __slots__ = ("_call", "_has_headers", "_is_watched", "deadline", "events")

    events: RpcEvents

    def __init__(self, call: Any, deadline: float) -> None:
        self._call = call
        self._has_headers = self._is_watched = False
        self.deadline = math.inf if deadline > _NO_DEADLINE else deadline - time.time() + time.monotonic()

    def read(self) -> None:
        self._start((_ReceiveMessage(0),), self._on_message)

    def watch(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            self._start((_ReceiveClose(0),), self._on_close)

    def send_headers(self, headers: Metadata) -> None:
        self._has_headers = True
        self._start((_SendHeaders(headers, 0),), _ignore)

    def write(self, data: bytes) -> None:
        if not self._has_headers:
            self.send_headers(())
        self._start((_SendMessage(data, 0),), self._on_written)

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        # Empty headers and a status in one batch leave as trailers only, which retry policies need.
        operations = [] if self._has_headers else [_SendHeaders(None, 0)]
        if error is not None:
            code, details, trailers = as_status(error)
            operations.append(_SendStatus(trailers, code.value[0], details, 0))
        else:
            if data is not None:
                operations.append(_SendMessage(data, 0))
            operations.append(_SendStatus(None, _OK, b"", 0))
        if not self._is_watched:
            self._is_watched = True
            operations.append(_ReceiveClose(0))
        self._start(operations, self._on_close)

    def drop(self, error: RagbagError) -> bool:
        if self._call is not None:
            code, details, _ = as_status(error)
            self._call.cancel(code.value[0], details)
            self.watch()
        return True

    def _start(self, operations: Any, on_event: Callable[[Any], None]) -> None:
        if self._call is not None and (fault := self._call.start_server_batch(operations, on_event)):
            raise RuntimeError(f"gRPC refused an operation with error {fault}")

    def _on_message(self, event: Any) -> None:
        if self._call is not None:
            self.events.on_message(event.batch_operations[0].message())

    def _on_written(self, event: Any) -> None:
        if self._call is not None and event.success:
            self.events.on_written()

    def _on_close(self, _: Any) -> None:
        if self._call is not None:
            # The server cannot shut down while a call is referred to.
            self._call, events = None, self.events
            del self.events
            events.on_close()


class QueueTransport:
    """The loop is whichever thread holds the lock.

    The polling thread gives it up while it waits. So a thread that has finished a batch sends the replies
    itself, which saves waking the other.
    """

    def __init__(self, listener: Listener, options: Options) -> None:
        self._listener = listener
        self._queue = cygrpc.CompletionQueue()
        self._server = cygrpc.Server(tuple(options), False)
        self._server.register_completion_queue(self._queue)
        self._lock = threading.Lock()
        self._errands: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._thread = threading.Thread(target=self._poll, name=THREAD_NAME, daemon=True)
        self._is_accepting = self._has_stopped = False
        self._cancel_at = math.inf

    def listen(self, address: str, credentials: Any) -> int:
        port: int = self._server.add_http2_port(address.encode(), credentials and credentials._credentials)
        if not port:
            raise RuntimeError("gRPC cannot bind it")
        self._server.start()
        self._is_accepting = True
        self._thread.start()
        for _ in range(_OPEN_ACCEPTS):
            self._server.request_call(self._queue, self._queue, self._on_call)
        return port

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        self._errands.append((function, arguments))
        self._run_errands_if_free()

    def stop(self) -> None:
        if self._thread.is_alive():
            self.soon(self._shut_down)
            self._thread.join(_LONGEST_STOP)
        if not self._thread.is_alive():
            self._server.destroy()

    def _poll(self) -> None:
        poll, next_tick = self._queue.poll, 0.0
        while not self._has_stopped:
            # A list, so that the round holds the only reference to the event, and to its message.
            first = [poll(time.time() + TICK_SECONDS)]
            with self._lock:
                self._run_round(first)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK_SECONDS
                    _guarded(self._listener.on_tick)
                if time.monotonic() >= self._cancel_at:
                    self._cancel_at = math.inf
                    self._server.cancel_all_calls()
            self._run_errands_if_free()
        self._queue.shutdown()
        while poll().completion_type != cygrpc.CompletionType.queue_shutdown:
            pass

    def _run_round(self, first: list[Any]) -> None:
        poll, errands, event = self._queue.poll, self._errands, first.pop()
        now = time.monotonic
        end = now() + _LONGEST_ROUND
        while event.completion_type != _TIMEOUT:
            try:
                event.tag(event)
            except Exception:
                _abandon(event.tag)
            if errands:
                self._run_errands()
            if now() > end:
                break
            event = poll(0)
        _guarded(self._listener.on_idle)

    def _run_errands_if_free(self) -> None:
        # Whoever releases the lock looks again, so no errand is left behind.
        while self._errands and self._lock.acquire(blocking=False):
            try:
                self._run_errands()
                _guarded(self._listener.on_idle)
            finally:
                self._lock.release()

    def _run_errands(self) -> None:
        for _ in range(len(self._errands)):
            function, arguments = self._errands.popleft()
            if not self._has_stopped:
                _guarded(function, *arguments)

    def _on_call(self, event: Any) -> None:
        if self._is_accepting:
            self._server.request_call(self._queue, self._queue, self._on_call)
            if event.success:
                details = event.call_details
                self._listener.on_call(details.method, _QueueRpc(event.call, details.deadline))

    def _shut_down(self) -> None:
        self._is_accepting = False
        self._server.shutdown(self._queue, self._on_shut_down)
        # Connections get a moment to close by themselves, since a client logs one that is cut.
        self._cancel_at = time.monotonic() + TICK_SECONDS

    def _on_shut_down(self, _: Any) -> None:
        self._has_stopped = True


def _ignore(_: Any) -> None:
    pass


def _guarded(function: Callable[..., object], *arguments: Any) -> None:
    try:
        function(*arguments)
    except Exception:
        log.exception("the server's loop met an unexpected error")


def _abandon(tag: Any) -> None:
    log.exception("a call failed unexpectedly")
    if isinstance(rpc := getattr(tag, "__self__", None), _QueueRpc):
        _guarded(rpc.drop, RagbagError("the server failed on this call. Its log has the cause."))
