"""A caller that does not read its reply."""

import socket
import struct

from support.server import PATIENCE

DATA, HEADERS, RESET, SETTINGS, GO_AWAY, WINDOW_UPDATE = 0, 1, 3, 4, 7, 8


def frame(kind, flags, stream, payload):
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


class RawCaller:
    """Speaks just enough HTTP/2 to begin a call. It grants no room for a reply."""

    def __init__(self, rig, path):
        self.socket = socket.create_connection(("127.0.0.1", rig.server.port), PATIENCE)
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test"}
        fields |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(key):c}{key}{len(value):c}{value}" for key, value in fields.items()).encode()
        self.socket.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(SETTINGS, 0, 0, b"") + frame(HEADERS, 4, 1, block)
        )
        self._windows, self._first_window = {0: 65535, 1: 65535}, 65535
        self._incoming = self.socket.makefile("rb")
        rig.callback(self.close)

    def send(self, message, *, missing=0, is_last=False):
        """The message claims to have `missing` more bytes."""
        data = memoryview(struct.pack(">BI", 0, len(message) + missing) + message)
        while data:
            while (room := min(*self._windows.values(), 16384)) <= 0:
                self._read_frame()
            piece, data = bytes(data[:room]), data[room:]
            self.socket.sendall(frame(DATA, is_last and not data, 1, piece))
            self._windows = {stream: window - len(piece) for stream, window in self._windows.items()}
        return self

    def _read_frame(self):
        head = self._incoming.read(9)
        if not head or head[3] in (RESET, GO_AWAY):
            raise ConnectionResetError
        kind, flags, stream = struct.unpack(">BBI", head[3:])
        payload = self._incoming.read(int.from_bytes(head[:3]))
        if kind == WINDOW_UPDATE:
            self._windows[stream] += int.from_bytes(payload)
        elif kind == SETTINGS and not flags:
            window = dict(struct.iter_unpack(">HI", payload)).get(4, self._first_window)
            self._windows[1] += window - self._first_window
            self._first_window = window
            self.socket.sendall(frame(SETTINGS, 1, 0, b""))

    def close(self):
        self._incoming.close()
        self.socket.close()
