"""Tries a transport with a real client, on everything that the handlers ask of it."""

import os
import sys
import threading
import time
from typing import Any

import grpc

from ragbag.core.errors import NotFound
from ragbag.server.transport.base import Rpc, Transport
from ragbag.wire.methods import REASON_KEY

# Only a transport that is broken takes this long, or a machine too busy to serve.
_PATIENCE = 10.0
_HEADER, _STREAM = ("proof", "1"), b"/proof/stream"


class _Echo:
    """The last part of the path says how to answer."""

    def __init__(self, path: bytes, rpc: Rpc, listener: "_Listener") -> None:
        self._path, self._rpc, self._listener = path, rpc, listener
        rpc.events = self
        if path == _STREAM:
            rpc.watch()
            rpc.send_headers((_HEADER,))
        rpc.read()

    def on_message(self, data: bytes | None) -> None:
        if self._path == _STREAM:
            self._rpc.write(data or b"")
        elif self._path == b"/proof/drop":
            self._rpc.drop(NotFound("dropped"))
        elif self._path == b"/proof/fail" or not 0 < self._rpc.deadline - time.monotonic() < 2 * _PATIENCE:
            self._rpc.finish(error=NotFound("failed"))
        else:
            self._rpc.finish(data)

    def on_written(self) -> None:
        self._listener.written.set()

    def on_close(self) -> None:
        self._listener.closed.release()


class _Listener:
    def __init__(self) -> None:
        self.written, self.closed = threading.Event(), threading.Semaphore(0)

    def is_unary(self, path: bytes) -> bool:
        return path != _STREAM

    def on_call(self, path: bytes, rpc: Rpc) -> None:
        _Echo(path, rpc, self)

    def on_idle(self) -> None:
        pass

    def on_tick(self) -> None:
        pass


def prove(kind: type[Transport]) -> None:
    """Raises if the transport does not work with the installed grpcio."""
    listener = _Listener()
    transport = kind(listener, ())
    try:
        if sys.platform == "linux":  # needs neither a port nor a writable folder
            transport.listen(address := f"unix-abstract:ragbag-{os.urandom(16).hex()}", None)
        else:
            address = f"127.0.0.1:{transport.listen('127.0.0.1:0', None)}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            _make_calls(channel, listener)
    finally:
        transport.stop()


def _make_calls(channel: Any, listener: _Listener) -> None:
    _expect("a unary call", channel.unary_unary("/proof/echo")(b"ping", timeout=_PATIENCE) == b"ping")
    failed, dropped = (
        channel.unary_unary(path).future(b"", timeout=_PATIENCE) for path in ("/proof/fail", "/proof/drop")
    )
    _expect("an error", (failed.code(), failed.details()) == (grpc.StatusCode.NOT_FOUND, "failed"))
    _expect("a trailer", (REASON_KEY, NotFound.reason) in failed.trailing_metadata())
    _expect("dropping a call", dropped.code() == grpc.StatusCode.NOT_FOUND)
    stream = channel.stream_stream(_STREAM.decode())(iter([b"pong"]), timeout=2 * _PATIENCE)
    _expect("headers", _HEADER in stream.initial_metadata())
    _expect("a stream", next(stream) == b"pong" and listener.written.wait(_PATIENCE))
    stream.cancel()
    _expect("the end of each call", all(listener.closed.acquire(timeout=_PATIENCE) for _ in range(4)))


def _expect(what: str, holds: bool) -> None:
    if not holds:
        raise RuntimeError(f"{what} went wrong")
