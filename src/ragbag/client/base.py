"""What the two clients share: their options, their pool of connections, and when to try again."""

import itertools
import math
import os
import random
import threading
from abc import ABC, abstractmethod
from time import monotonic
from typing import Any, Generic, TypeVar

import grpc

from ragbag.core.arrays import as_int
from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable, quoted
from ragbag.core.requests import Request
from ragbag.wire.errors import RevisionMismatch
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import DEFAULT_MESSAGE_SIZE, ENVELOPE_SIZE, LARGEST_MESSAGE_SIZE, past_limit
from ragbag.wire.methods import METHODS, SERVICE
from ragbag.wire.requests import Encoded, encode_request
from ragbag.wire.responses import RESPONSES
from ragbag.wire.tls import File, channel_credentials

_Stream = TypeVar("_Stream")

# The kernel deals connections to workers at random. This many each leaves one idle about 2% of the time.
_CONNECTIONS_A_WORKER = 4
_MAX_CONNECTIONS = 64
_FIRST_PAUSE = 0.05

# The process in which a client first opened a channel. gRPC's threads do not survive a fork of it.
_grpc_process: int | None = None


class Connection(Generic[_Stream]):
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.unary = {
            method: channel.unary_unary(
                f"/{SERVICE}/{method.rpc}", response_deserializer=RESPONSES[method].FromString
            )
            for method in METHODS
        }
        self.describe = channel.unary_unary(
            f"/{SERVICE}/Describe", pb.DescribeRequest.SerializeToString, pb.DescribeResponse.FromString
        )
        self.open_stream = channel.stream_stream(
            f"/{SERVICE}/Stream", response_deserializer=pb.StreamResponse.FromString
        )
        self.stream: _Stream | None = None


class BaseClient(ABC, Generic[_Stream]):
    def __init__(
        self,
        address: str,
        *,
        timeout: float | None = 30.0,
        model: str = "",
        stream: bool = False,
        connections: int | None = None,
        retries: int = 2,
        max_message_size: int = DEFAULT_MESSAGE_SIZE,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
    ) -> None:
        """Connects on first use to `address`, which is "host:port" or any other gRPC target.

        `timeout` is in seconds a call, retries included. `stream` sends all calls over long-lived streams,
        which costs both ends much less CPU. `connections` is by default one, or several for each worker of a
        server that has more. A call that fails as `Unavailable` is tried `retries` more times. `tls` trusts
        the public authorities, and `tls_ca` that file instead. `tls_cert` and `tls_key` identify the client.
        """
        if not isinstance(address, str) or not address.strip() or not address.isprintable():
            raise InvalidRequest(f'the address is {quoted(address)}, but must be like "localhost:8001".')
        if address.startswith(("http://", "https://", "grpc://")):
            raise InvalidRequest(
                f'the address is {quoted(address)}. Leave out the scheme, as in "localhost:8001".'
            )
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InvalidRequest(
                f"timeout is {quoted(timeout)}, but must be a positive number of seconds, or None."
            )
        if not isinstance(model, str) or not model.isprintable():
            raise InvalidRequest(f"model is {quoted(model)}, but must be the served model's name.")
        self._address = address
        self._timeout = math.inf if timeout is None or timeout > 1e9 else timeout
        self._model = model
        self._streaming = stream
        self._retries = _within("retries", retries, 0, 100)
        self._max_message_size = _within("max_message_size", max_message_size, 1, LARGEST_MESSAGE_SIZE)
        self._follows_workers = connections is None
        self._pool_size = 1 if connections is None else _within("connections", connections, 1, 1024)
        secure = tls or any(file is not None for file in (tls_ca, tls_cert, tls_key))
        self._credentials = channel_credentials(tls_ca, tls_cert, tls_key) if secure else None
        self._pool: list[Connection[_Stream]] = []
        self._turns = itertools.count()
        self._lock = threading.Lock()
        self._closed = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._address!r})"

    @abstractmethod
    def _open_channel(
        self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]
    ) -> Any: ...

    def _encode(self, request: Request, revision: str = "") -> Encoded:
        encoded = encode_request(request, self._model, revision)
        if len(encoded.payload) > self._max_message_size:
            size = len(encoded.payload)
            raise past_limit(f"the request takes {size} bytes", self._max_message_size, "max_message_size")
        return encoded

    def _next_connection(self) -> Connection[_Stream]:
        global _grpc_process
        if was_forked():
            raise Unavailable(
                "this process was forked after a client had connected, and gRPC does not survive that. "
                'Make the first call after the fork, or start processes with the "spawn" method.'
            )
        with self._lock:
            if self._closed:
                raise self._closed_error()
            if len(self._pool) < self._pool_size:
                _grpc_process = os.getpid()
                self._pool.append(Connection(self._open_channel(self._credentials, self._channel_options())))
                return self._pool[-1]
            return self._pool[next(self._turns) % len(self._pool)]

    def _spread_over(self, workers: int) -> None:
        if workers > 1 and self._follows_workers:
            self._pool_size = min(workers * _CONNECTIONS_A_WORKER, _MAX_CONNECTIONS)

    def _pause_before_retry(self, error: RagbagError, attempt: int, deadline: float) -> float:
        """Seconds to wait, or raises `error`.

        No call changes the server, so one that lost its connection can be repeated. An overloaded server is
        not asked again: that would add to its load.
        """
        if self._closed:
            raise self._closed_error() from None
        pause = min(_FIRST_PAUSE * 3.0**attempt, 1.0) * random.uniform(0.8, 1.2)
        lost = isinstance(error, Unavailable) and not isinstance(error, RevisionMismatch)
        if not lost or attempt >= self._retries or monotonic() + pause >= deadline:
            raise error from None
        return pause

    def _take_pool(self) -> list[Connection[_Stream]]:
        """Marks the client closed, and gives up the connections that are this process's to close."""
        if was_forked():
            return []
        with self._lock:
            self._closed = True
            pool, self._pool = self._pool, []
        return pool

    def _closed_error(self) -> RagbagError:
        return InvalidRequest(f"the client for {self._address} is closed. Make a new one.")

    def _channel_options(self) -> list[tuple[str, int]]:
        return [
            ("grpc.max_receive_message_length", self._max_message_size + ENVELOPE_SIZE),
            # Otherwise all channels share one connection, and so one worker.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Notices a host that vanished without closing its connections.
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.keepalive_timeout_ms", 10_000),
            ("grpc.enable_retries", 0),
        ]


def was_forked() -> bool:
    return _grpc_process is not None and _grpc_process != os.getpid()


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - monotonic(), 0.0)


def _within(option: str, value: int, lowest: int, highest: int) -> int:
    if not lowest <= as_int(value, option) <= highest:
        raise InvalidRequest(f"{option} is {value}, but must be from {lowest} to {highest}.")
    return int(value)
