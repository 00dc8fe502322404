"""Bounds the messages that are still arriving.

gRPC gathers and inflates a message before it tells its size, so only the heap shows how much is on its way.
"""

import ctypes
import logging
from collections.abc import Callable

from ragbag.core.errors import Overloaded, Unavailable
from ragbag.server.traffic import Traffic

log = logging.getLogger(__name__)

# gRPC keeps a copy of a reply, and a request is copied as it is decoded.
_COPIES = 2
_TOO_MUCH = "too many large messages are arriving at once. Send fewer at a time, or raise --max-queue-size."


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))


def _heap_meter() -> Callable[[], int] | None:
    """The bytes in small blocks, which gRPC's are and a model's arrays are not. It needs glibc 2.33."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return None
    mallinfo.restype = _HeapInfo
    return lambda: int(mallinfo().in_use)


class UploadGuard:
    def __init__(self, traffic: Traffic, max_bytes: int, max_message_size: int) -> None:
        self._traffic, self._max_bytes, self._max_message_size = traffic, max_bytes, max_message_size
        self._heap_in_use = _heap_meter()
        self._baseline: int | None = None
        # While this is set, new calls get it unread.
        self.refusal: Overloaded | None = None

    def look(self, queued_bytes: int) -> None:
        """Drops the calls that await a message, if those may hold more than the limit."""
        traffic, self.refusal = self._traffic, None
        if not self._heap_in_use or len(traffic.open) * self._max_message_size <= self._max_bytes:
            self._baseline = None
            return
        heap = self._heap_in_use()
        self._baseline = heap if self._baseline is None else min(self._baseline, heap)
        unexplained = heap - self._baseline - _COPIES * (traffic.total_bytes + queued_bytes)
        if unexplained <= self._max_bytes:
            return
        self._baseline = heap
        waiting = [handler for handler in traffic.open if handler.awaits_message]
        # An idle stream awaits a message too, so streams are spared if unary calls can be the cause.
        for suspects in ([handler for handler in waiting if handler.is_unary], waiting):
            if len(suspects) * self._max_message_size >= unexplained / 2:
                log.warning("dropping %d calls: %s", len(suspects), _TOO_MUCH)
                self.refusal = Overloaded(_TOO_MUCH)
                for handler in suspects:
                    handler.drop(self.refusal if handler.is_unary else Unavailable(_TOO_MUCH))
                return
