"""Messages between the supervisor and a worker.

A descriptor travels with its message, and passing it opens nothing else. So a process that is out of
descriptors loses at most that one, and the two ends stay in step.
"""

import pickle
import select
import socket
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._end = end

    def fileno(self) -> int:
        return self._end.fileno()

    def close(self) -> None:
        self._end.close()

    def send(self, message: object, descriptor: int | None = None) -> None:
        payload = pickle.dumps(message)
        data = len(payload).to_bytes(_LENGTH_BYTES, "little") + payload
        sent = 0 if descriptor is None else socket.send_fds(self._end, [data[:1]], [descriptor])
        self._end.sendall(data[sent:])

    def has_news(self, timeout: float = 0.0) -> bool:
        """Whether a message has come, or the other end has closed."""
        poller = select.poll()
        poller.register(self._end, select.POLLIN)
        return bool(poller.poll(1000 * timeout))

    def receive(self) -> tuple[Any, int | None]:
        """A message, and its descriptor if there was room for it. EOFError once the other end closes."""
        first, descriptors, _, _ = socket.recv_fds(self._end, 1, 1)
        length = int.from_bytes(first + self._read(_LENGTH_BYTES - len(first)), "little")
        return pickle.loads(self._read(length)), descriptors[0] if descriptors else None

    def _read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (piece := self._end.recv(size - len(data))):
                raise EOFError
            data += piece
        return bytes(data)
