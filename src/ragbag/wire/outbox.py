"""Answers that wait to be written to a stream. Those that are ready together share a message."""

from collections import deque

from ragbag.wire.framing import Parts, varint
from ragbag.wire.limits import ENVELOPE_SIZE


def frame_item(item_id: int, number: int, size: int, options: bytes = b"") -> bytes:
    """What precedes a request or response of `size` bytes in a stream's message.

    A Call and an Answer are both field 1 of their message, and hold their id in field 1.
    """
    inner = b"\x08%b%b%c%b" % (varint(item_id), options, number << 3 | 2, varint(size))
    return b"\x0a%b%b" % (varint(len(inner) + size), inner)


class Outbox:
    def __init__(self) -> None:
        self._items: deque[tuple[int, bytes, Parts]] = deque()
        self.nbytes = 0

    def __bool__(self) -> bool:
        return bool(self._items)

    def add(self, item_id: int, number: int, parts: Parts) -> None:
        size = sum(map(len, parts))
        frame = frame_item(item_id, number, size)
        size += len(frame)
        self._items.append((size, frame, parts))
        self.nbytes += size

    def take(self) -> bytes:
        """The next message: one item of any size, or several within ENVELOPE_SIZE."""
        items, message, total = self._items, Parts(), 0
        while items and (not total or total + items[0][0] <= ENVELOPE_SIZE):
            size, frame, parts = items.popleft()
            message.append(frame)
            message += parts
            total += size
        self.nbytes -= total
        return b"".join(message)
