"""What may stand between a client and a server: a TCP relay, and an HTTP proxy."""

import select
import socket
import threading
from contextlib import suppress


class Relay:
    """Forwards connections from a loopback port to `port`."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._stopped = threading.Event()
        self.accepted, self.ended = 0, 0
        self._silenced = 0
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def fall_silent(self):
        """Drops the bytes of the connections that are open, without closing them. New ones work."""
        self._silenced = self.accepted

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stopped.set()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _admits(self, client):
        return True

    def _accept(self):
        while not self._stopped.is_set():
            if select.select([self._listener], [], [], 0.02)[0]:
                client = self._listener.accept()[0]
                self.accepted += 1
                self._threads.append(threading.Thread(target=self._forward, args=(client, self.accepted)))
                self._threads[-1].start()

    def _forward(self, client, number):
        with client, suppress(OSError):
            if not self._admits(client):
                return
            with socket.create_connection(("127.0.0.1", self._port)) as server:
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._copy(client, server, number)
        self.ended += 1

    def _copy(self, client, server, number):
        while not self._stopped.is_set():
            for source in select.select([client, server], [], [], 0.02)[0]:
                if not (data := source.recv(1 << 16)):
                    return
                if number > self._silenced:
                    (server if source is client else client).sendall(data)


class Proxy(Relay):
    """Records each CONNECT, and whatever host it names, tunnels to `port` on loopback or refuses."""

    def __init__(self, port=None):
        self.asked = []
        super().__init__(port)
        self.url = f"http://{self.address}"

    def _admits(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (data := client.recv(1)):
                return False
            head += data
        self.asked.append(head.split()[1].decode())
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n" if self._port else b"HTTP/1.1 403 Forbidden\r\n\r\n")
        return bool(self._port)
