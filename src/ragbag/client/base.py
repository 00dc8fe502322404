"""What the two clients share: their options, and how their channels are set up."""

import math
import os
from functools import partial
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

import grpc

from ragbag.client.attempts import Attempts
from ragbag.client.connection import Connection
from ragbag.client.pool import Pool
from ragbag.client.target import Address, ChannelOptions, Target
from ragbag.core.arrays import as_int
from ragbag.core.errors import InvalidRequest, Unavailable, quoted
from ragbag.core.requests import Request
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import DEFAULT_MESSAGE_SIZE, ENVELOPE_SIZE, LARGEST_MESSAGE_SIZE, past_limit
from ragbag.wire.requests import SerializedRequest, serialize_request
from ragbag.wire.tls import File, channel_credentials

_Stream = TypeVar("_Stream")

# A quiet connection is pinged after this long, and is dead if no answer comes in as long again.
KEEPALIVE_MS = 10_000

# The process in which a client first opened a channel. gRPC's threads do not survive a fork of it.
_grpc_process: int | None = None


class BaseClient(Generic[_Stream]):
    # The module whose channels it uses: `grpc` or `grpc.aio`.
    _grpc: Any
    _may_use_proxy: ClassVar[bool] = True

    def __init__(
        self,
        address: str,
        *,
        timeout: float | None = 30.0,
        model: str = "",
        revision: str | None = None,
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

        Calls go in turn to every address that the target has. `model` picks one of a server's models, and
        `revision` has calls answered by that revision of it or not at all.

        `timeout` is in seconds a call, retries included. `stream` sends all calls over long-lived streams,
        which costs both ends much less CPU. `connections` to each address is by default one, or several for
        each worker of a server that has more. A call that fails as `Unavailable` goes to another address, and
        is tried `retries` more times. `tls` trusts the public authorities, and `tls_ca` that file instead.
        `tls_cert` and `tls_key` identify the client.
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
        if revision is not None and not (isinstance(revision, str) and revision.isprintable()):
            raise InvalidRequest(f"revision is {quoted(revision)}, but must be the `revision` of a reply.")
        self._address = address
        self._timeout = math.inf if timeout is None or timeout > 1e9 else timeout
        self._model = model
        self._revision = revision or ""
        self._streaming = stream
        self._retries = _within("retries", retries, 0, 100)
        self._max_message_size = _within("max_message_size", max_message_size, 1, LARGEST_MESSAGE_SIZE)
        if connections is not None:
            connections = _within("connections", connections, 1, 1024)
        secure = tls or any(file is not None for file in (tls_ca, tls_cert, tls_key))
        credentials = channel_credentials(tls_ca, tls_cert, tls_key) if secure else None
        self._pool: Pool[_Stream] = Pool(
            address,
            Target(address, may_use_proxy=self._may_use_proxy),
            partial(_open_channel, self._grpc, credentials, self._channel_options()),
            connections,
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._address!r})"

    @property
    def _closed(self) -> bool:
        return self._pool.is_closed

    def _describe_request(self) -> pb.DescribeRequest:
        return pb.DescribeRequest(model=self._model, revision=self._revision)

    def _serialize(self, request: Request, revision: str = "") -> SerializedRequest:
        serialized = serialize_request(request, self._model, revision or self._revision)
        if len(serialized.payload) > self._max_message_size:
            size = len(serialized.payload)
            raise past_limit(f"the request takes {size} bytes", self._max_message_size, "max_message_size")
        return serialized

    def _attempts(self) -> Attempts[_Stream]:
        _stay_in_one_process()
        return Attempts(self._pool, self._retries, self._timeout)

    def _next_connection(self) -> Connection[_Stream]:
        """For a subclass that speaks to one server, and does its own retrying."""
        _stay_in_one_process()
        return self._pool.first_connection()

    def _take_pool(self) -> list[Connection[_Stream]]:
        """Marks the client closed, and gives up the connections that are this process's to close."""
        return [] if was_forked() else self._pool.close()

    def _channel_options(self) -> ChannelOptions:
        return [
            ("grpc.max_receive_message_length", self._max_message_size + ENVELOPE_SIZE),
            # Otherwise all channels share one connection, and so one worker.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Notices a host or a relay that vanished without closing its connections, even idle ones.
            ("grpc.keepalive_time_ms", KEEPALIVE_MS),
            ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
            ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.enable_retries", 0),
        ]


def _open_channel(
    module: Any, credentials: grpc.ChannelCredentials | None, options: ChannelOptions, address: Address
) -> Any:
    options = [*options, *address.options]
    if credentials is None:
        return module.insecure_channel(address.target, options)
    return module.secure_channel(address.target, credentials, options)


def _stay_in_one_process() -> None:
    global _grpc_process
    if was_forked():
        raise Unavailable(
            "this process was forked after a client had connected, and gRPC does not survive that. "
            'Make the first call after the fork, or start processes with the "spawn" method.'
        )
    _grpc_process = _grpc_process or os.getpid()


def was_forked() -> bool:
    return _grpc_process is not None and _grpc_process != os.getpid()


def seconds_left(deadline: float) -> float | None:
    return None if deadline == math.inf else max(deadline - monotonic(), 0.0)


def _within(option: str, value: int, lowest: int, highest: int) -> int:
    if not lowest <= as_int(value, option) <= highest:
        raise InvalidRequest(f"{option} is {value}, but must be from {lowest} to {highest}.")
    return int(value)
