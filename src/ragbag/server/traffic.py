"""A worker's open calls, and the bytes that they hold outside the queues: being decoded, or being written."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

from ragbag.core.errors import Overloaded, RagbagError, Unavailable
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.transport.base import Rpc, Soon

log = logging.getLogger(__name__)

# A reader that takes no message for this long is dropped: soon if others need the room, and else at last.
_STALL_WHEN_FULL, _STALL = 1.0, 60.0
# Several, so that one message that is slow to decode does not hold up all other large ones.
_DECODERS = 4
_STALLED = Unavailable("the reply was not read in time, and is dropped. Read replies as they come.")


class Traffic:
    """Everything here runs on the transport's loop.

    With several models, each has a Traffic of its own, and the worker's keeps the calls of no one model.
    """

    def __init__(self, max_bytes: int, soon: Soon) -> None:
        self.soon = soon
        self.open: set[Handler] = set()
        self.nbytes = 0
        # When each write that is under way began, oldest first.
        self.writing: dict[Handler, float] = {}
        # What to do once the loop has handed over all that was ready, and cheap requests have run.
        self.deferred: dict[Handler, Callable[[], None]] = {}
        self.max_bytes = max_bytes
        self.shares: list[Traffic] = []
        self._decoders = ThreadPoolExecutor(_DECODERS, "ragbag-decode")

    @property
    def full(self) -> Overloaded:
        return Overloaded(
            f"the server holds {self.max_bytes} bytes of requests and replies already. "
            "Send fewer at a time, or raise --workers or --max-queue-size."
        )

    @property
    def total_bytes(self) -> int:
        return self.nbytes + sum(share.nbytes for share in self.shares)

    def divide(self, count: int) -> list["Traffic"]:
        """Gives each of `count` models equal room and decoders of its own, and keeps as much."""
        self.max_bytes //= count + 1
        self.shares = [Traffic(self.max_bytes, self.soon) for _ in range(count)]
        for share in self.shares:
            share.open = self.open
        return self.shares

    def make_room(self, nbytes: int, queued_bytes: int = 0) -> bool:
        """Whether `nbytes` fit, if need be in the place of stalled readers. A lone request always does."""
        while (held := self.nbytes + queued_bytes) and held + nbytes > self.max_bytes:
            if not self._drop_a_reader(_STALL_WHEN_FULL):
                return False
        return True

    def run_deferred(self) -> None:
        if self.deferred:
            actions, self.deferred = self.deferred.values(), {}
            for action in actions:
                action()
        for share in self.shares:
            share.run_deferred()

    def drop_stalled_readers(self) -> None:
        for traffic in (self, *self.shares):
            while traffic._drop_a_reader(_STALL):
                pass

    def aside(self, then: Callable[[Any], object], work: Callable[..., object], *arguments: Any) -> None:
        """Runs `work` on another thread. Back on the loop, `then` gets its value or its RagbagError."""
        self._decoders.submit(lambda: self.soon(then, outcome_of(work, *arguments)))

    def close(self) -> None:
        for traffic in (self, *self.shares):
            traffic._decoders.shutdown(wait=False, cancel_futures=True)

    def _drop_a_reader(self, seconds: float) -> bool:
        if not self.writing:
            return False
        handler, since = next(iter(self.writing.items()))
        if monotonic() - since < seconds:
            return False
        del self.writing[handler]
        log.debug("dropping a caller that has not read %d bytes", handler.held)
        handler.drop(_STALLED)
        return True


def outcome_of(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except Exception as error:
        return as_ragbag_error(error)


class Handler:
    """The server's end of one call. It is open, and its bytes count, until the transport closes it."""

    __slots__ = ("awaits_message", "held", "is_closed", "rpc", "traffic")

    is_unary = False

    def __init__(self, rpc: Rpc, traffic: Traffic) -> None:
        self.rpc, self.traffic = rpc, traffic
        self.held, self.is_closed, self.awaits_message = 0, False, False
        rpc.events = self
        traffic.open.add(self)

    def hold(self, nbytes: int) -> None:
        """Sets the bytes that this call holds."""
        if not self.is_closed:
            self.traffic.nbytes += nbytes - self.held
            self.held = nbytes

    def move_to(self, traffic: Traffic) -> None:
        """What this call holds, now and later, counts there instead."""
        if not self.is_closed:
            self.traffic.nbytes -= self.held
            traffic.nbytes += self.held
            if self in self.traffic.writing:
                traffic.writing[self] = self.traffic.writing.pop(self)
            self.traffic = traffic

    def read(self) -> None:
        """`on_message` must clear `awaits_message`, and do nothing if that is clear already."""
        self.awaits_message = True
        self.rpc.read()

    def write(self, data: bytes) -> None:
        if not self.is_closed:
            self.traffic.writing[self] = monotonic()
            self.rpc.write(data)

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        if not self.is_closed:
            self.awaits_message = False
            self.hold(len(data) if data else 0)
            self.traffic.writing[self] = monotonic()
            self.rpc.finish(data, error)

    def drop(self, error: RagbagError) -> None:
        self.awaits_message = False
        if self.rpc.drop(error):
            self.on_close()

    def on_message(self, data: bytes | None) -> None:
        pass

    def on_written(self) -> None:
        self.traffic.writing.pop(self, None)

    def on_drain(self) -> None:
        """The server is stopping. A call that would stay open for good must now end."""

    def on_close(self) -> None:
        if not self.is_closed:
            self.is_closed, traffic = True, self.traffic
            traffic.nbytes -= self.held
            traffic.open.remove(self)
            traffic.writing.pop(self, None)


class StreamingHandler(Handler):
    """Its bytes count for the model that it calls. Once it has called a second, they count for none."""

    def __init__(self, rpc: Rpc, traffic: Traffic) -> None:
        super().__init__(rpc, traffic)
        self.common, self.is_mixed = traffic, False

    def note_call_to(self, share: Traffic) -> None:
        if share is not self.traffic and not self.is_mixed:
            self.is_mixed = self.traffic is not self.common
            self.move_to(self.common if self.is_mixed else share)
