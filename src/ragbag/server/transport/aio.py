"""The fallback, on grpcio's public `grpc.aio`. It costs several times as much a call, and hardly batches."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import grpc

from ragbag.core.errors import RagbagError
from ragbag.server.transport.base import THREAD_NAME, TICK_SECONDS, Listener, Metadata, Options, RpcEvents
from ragbag.wire.errors import as_status

_Value = TypeVar("_Value")


class _AioRpc:
    events: RpcEvents

    def __init__(self, context: Any, after_event: Callable[[], None]) -> None:
        self._context, self._after_event = context, after_event
        left = context.time_remaining()
        self.deadline = math.inf if left is None else time.monotonic() + left
        # What to send, in order: headers, messages, and last the outcome.
        self._sends: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        self._reader: asyncio.Task[None] | None = None
        self._is_writing = self._is_closed = False

    def read(self) -> None:
        if not self._is_closed:
            self._reader = asyncio.create_task(self._read())

    def watch(self) -> None:
        """gRPC cancels `serve` in any case."""

    def send_headers(self, headers: Metadata) -> None:
        self._sends.put_nowait(("headers", headers))

    def write(self, data: bytes) -> None:
        self._is_writing = True
        self._sends.put_nowait(("message", data))

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        self._is_writing |= data is not None
        self._sends.put_nowait(("last", data) if error is None else ("error", error))

    def drop(self, error: RagbagError) -> bool:
        """The public interface cannot cancel a call, and a status waits behind the messages before it."""
        self.finish(error=error)
        return not self._is_writing

    async def serve(self, is_unary: bool) -> bytes | None:
        """gRPC sends what a unary method returns along with the headers and the status."""
        context = self._context
        context.add_done_callback(self._close)
        try:
            while True:
                kind, value = await self._sends.get()
                if kind == "headers":
                    await context.send_initial_metadata(value)
                elif kind == "error":
                    await context.abort(*as_status(value))
                elif is_unary:
                    return value or b""
                elif value is not None:
                    await context.write(value)
                if kind == "last":
                    return None
                if kind == "message":
                    self._is_writing, value = False, None
                    self.events.on_written()
                    self._after_event()
        except grpc.aio.InternalError:
            return None  # a write failed, since the caller has gone
        finally:
            value = None

    def _close(self, _: Any) -> None:
        self._is_closed, events = True, self.events
        if self._reader:
            self._reader.cancel()
        del self.events, self._context, self._reader
        events.on_close()

    async def _read(self) -> None:
        data = None
        with suppress(grpc.aio.BaseError):  # the call has ended
            data = await self._context.read()
        self.events.on_message(data if isinstance(data, bytes) else None)
        self._after_event()


class AioTransport(grpc.GenericRpcHandler):
    def __init__(self, listener: Listener, options: Options) -> None:
        self._listener = listener
        self._is_idle_due = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=THREAD_NAME, daemon=True)
        self._thread.start()
        self._server = self._wait_for(self._create(options))

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        if credentials is None:
            port = self._server.add_insecure_port(address)
        else:
            port = self._server.add_secure_port(address, credentials)
        self._wait_for(self._server.start())
        self.soon(self._tick)
        return port

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._run, function, arguments)

    def stop(self) -> None:
        self._wait_for(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        """Every method reads as a stream does, so that it can refuse a message unread."""
        path = handler_call_details.method.encode()
        is_unary = self._listener.is_unary(path)
        handler = grpc.stream_unary_rpc_method_handler if is_unary else grpc.stream_stream_rpc_method_handler
        return handler(partial(self._serve, path, is_unary))

    async def _create(self, options: Options) -> grpc.aio.Server:
        return grpc.aio.server(handlers=[self], options=options)

    async def _close(self) -> None:
        await self._server.stop(None)
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=1.0)

    async def _serve(self, path: bytes, is_unary: bool, _: Any, context: Any) -> bytes | None:
        rpc = _AioRpc(context, self._after_event)
        self._listener.on_call(path, rpc)
        return await rpc.serve(is_unary)

    def _run(self, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        function(*arguments)
        self._after_event()

    def _after_event(self) -> None:
        if not self._is_idle_due:
            self._is_idle_due = True
            self._loop.call_soon(self._idle)

    def _idle(self) -> None:
        self._is_idle_due = False
        self._listener.on_idle()

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self._listener.on_tick()

    def _wait_for(self, coroutine: Coroutine[Any, Any, _Value]) -> _Value:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
