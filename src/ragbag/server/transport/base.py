"""What the handlers ask of a transport.

A transport has a loop: it makes one callback at a time, and only callbacks may use an `Rpc`. The loop is
not always the same thread.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import grpc

from ragbag.core.errors import RagbagError

Metadata: TypeAlias = tuple[tuple[str, str], ...]
Options: TypeAlias = Sequence[tuple[str, int]]
# Runs a function on the loop. Any thread may call it, and after a stop it does nothing.
Soon: TypeAlias = Callable[..., None]

THREAD_NAME = "ragbag-server"
TICK_SECONDS = 0.1


class RpcEvents(Protocol):
    def on_message(self, data: bytes | None) -> None:
        """Answers `read`. None means that no more will come."""

    def on_written(self) -> None:
        """Answers `write`."""

    def on_close(self) -> None:
        """Comes once and last: the reply is written, or the caller has gone."""


class Rpc(Protocol):
    """One call. One read and one write may be under way at a time. Once it is closed, methods do nothing."""

    events: RpcEvents
    # On the clock of `time.monotonic`, or infinite.
    deadline: float

    def read(self) -> None: ...

    def watch(self) -> None:
        """Asks for `on_close` as soon as the caller goes. Call it before waiting for anything but a read."""

    def send_headers(self, headers: Metadata) -> None:
        """Optional. Once headers are sent, standard retry policies no longer apply to the call."""

    def write(self, data: bytes) -> None: ...

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        """Ends the call, with a last message or an error. No write may be under way."""

    def drop(self, error: RagbagError) -> bool:
        """Ends the call whatever is under way. False if a write must first be read."""


class Listener(Protocol):
    def is_unary(self, path: bytes) -> bool:
        """Whether the method never calls `write` or `send_headers`, which a transport may profit by."""

    def on_call(self, path: bytes, rpc: Rpc) -> None:
        """Must set `rpc.events`, and then read or finish."""

    def on_idle(self) -> None:
        """Everything that was ready has been handed over, so what it queued can run as one batch."""

    def on_tick(self) -> None: ...


class Transport(Protocol):
    def __init__(self, listener: Listener, options: Options) -> None: ...

    def listen(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        """Returns the port. Raises RuntimeError if it cannot be bound."""

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """As `Soon`. The function may run on this thread, before this returns."""

    def stop(self) -> None:
        """Closes every call and the port. It is not for the loop to call."""
