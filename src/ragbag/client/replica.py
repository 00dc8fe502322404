"""A client's connections to one address."""

import random
from collections.abc import Callable
from typing import Generic, TypeVar

from ragbag.client.connection import FAILED, READY, Connection
from ragbag.client.target import Address

_Stream = TypeVar("_Stream")

# The kernel deals each connection to a worker once, among those that listen at that moment. So connections
# are replaced now and then: soon after a server comes up, when its other workers follow, and later seldom.
SHORTEST_LIFETIME, _LONGEST_LIFETIME = 2.0, 60.0


class Replica(Generic[_Stream]):
    """For one thread at a time."""

    def __init__(
        self,
        address: Address,
        connect: Callable[[float], Connection[_Stream]],
        retire: Callable[[Connection[_Stream]], None],
    ) -> None:
        self.address = address
        self.connections: list[Connection[_Stream]] = []
        self.workers = 1
        # Until then it gets only the calls that no other replica can take.
        self.avoided_until = 0.0
        # Whether the last attempt to connect failed.
        self.is_down = False
        self._connect, self._retire = connect, retire
        self._up_since = 0.0
        self._turn = 0

    def ready_connection(self, wanted: int, now: float) -> Connection[_Stream] | None:
        """The next in turn that is connected. Only an address that has one gets all `wanted`."""
        connections = self.connections
        if not connections:
            self._open(now)
        failed = 0
        for _ in connections:
            self._turn = (self._turn + 1) % len(connections)
            connection = connections[self._turn]
            state = connection.state()
            if state is READY:
                if self.is_down:
                    self.is_down, self._up_since = False, now
                self.workers = connection.workers or self.workers
                if len(connections) != wanted or now >= connection.expires_at:
                    self._tend(connection, wanted, now)
                return connection
            failed += state is FAILED
        if failed == len(connections):
            self.is_down, self.workers = True, 1
            while len(connections) > 1:
                self._retire(connections.pop())
        return None

    def reconnect(self, now: float) -> None:
        """Tries again at once, where gRPC would wait for its backoff."""
        self.retire()
        self._open(now)

    def retire(self) -> None:
        while self.connections:
            self._retire(self.connections.pop())

    def _open(self, now: float) -> None:
        self._up_since = self._up_since or now
        connection = self._connect(now)
        lifetime = min(max(now - self._up_since, SHORTEST_LIFETIME), _LONGEST_LIFETIME)
        connection.expires_at = now + lifetime * random.uniform(1, 2)
        connection.state()
        self.connections.append(connection)

    def _tend(self, chosen: Connection[_Stream], wanted: int, now: float) -> None:
        """May retire `chosen`, which still takes the call that it was chosen for."""
        connections = self.connections
        if wanted == len(connections) == 1:
            chosen.expires_at = now + _LONGEST_LIFETIME
        elif len(connections) >= wanted and any(c is not chosen and c.state() is READY for c in connections):
            connections.remove(chosen)
            self._retire(chosen)
        while len(connections) < wanted:
            self._open(now)
