"""A client's connections to all addresses of its target, and which one takes the next call."""

import threading
from collections.abc import Callable, Collection
from time import monotonic
from typing import Any, Generic, TypeVar

from ragbag.client.connection import FAILED, Connection
from ragbag.client.replica import Replica
from ragbag.client.target import Address, Target
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.wire.errors import Unreachable, unreachable

_Stream = TypeVar("_Stream")

# The kernel deals connections to workers at random. This many each leaves one idle about 2% of the time.
_CONNECTIONS_A_WORKER = 4
_MAX_CONNECTIONS_AN_ADDRESS, _MAX_CONNECTIONS = 64, 256
# How long a replica that failed a call gets no other.
_AVOID_SECONDS = 1.0
# While no address is ready: how soon a failed connection is made anew, and how long a call waits for that.
_RECONNECT_SECONDS, _RECONNECT_PATIENCE = 0.1, 0.5


class Pool(Generic[_Stream]):
    """Any thread may call it. It never blocks, and leaves the closing of connections to the client."""

    def __init__(
        self, name: str, target: Target, open_channel: Callable[[Address], Any], connections: int | None
    ) -> None:
        self.name = name
        self.is_closed = False
        # Retired connections whose last call has ended.
        self.spent: list[Connection[_Stream]] = []
        self._target = target
        self._connections = connections
        self._addresses: list[Address] = []
        self._replicas: dict[Address, Replica[_Stream]] = {}
        self._order: list[Replica[_Stream]] = []
        self._turn = 0
        self._lock = threading.Lock()
        self._open_channel = open_channel
        self._opened: set[Connection[_Stream]] = set()
        self._retired: list[Connection[_Stream]] = []

    @property
    def proxy(self) -> str | None:
        """The environment variable that sends any of its connections through a proxy."""
        return next((address.proxy for address in self._target.addresses if address.proxy), None)

    def acquire(self, tried: Collection[Address], since: float) -> Connection[_Stream] | None:
        """A connection to an address that is not in `tried`, to be given back with `release`.

        None means that one may soon be ready, for a call that has been asking `since` then. If none will be,
        it raises `Unreachable`.
        """
        with self._lock:
            if self.is_closed:
                raise self.closed_error()
            now = monotonic()
            self._target.refresh(now)
            self._follow_target()
            try:
                connection = self._next_ready(tried, now) or self._last_resort(tried, since, now)
                if connection:
                    connection.calls += 1
                return connection
            finally:
                if self._retired:
                    self._mark_retired()

    def release(self, connection: Connection[_Stream]) -> None:
        with self._lock:
            connection.calls -= 1
            if connection.is_retired:
                self._spend_if_idle(connection)

    def first_connection(self) -> Connection[_Stream]:
        """For a caller that does its own balancing and retrying, and so never calls `acquire`."""
        if not self._target.addresses:
            self._target.look_up()
        with self._lock:
            if self.is_closed:
                raise self.closed_error()
            self._follow_target()
            if not self._order:
                raise self._unreachable()
            replica = self._order[0]
            if not replica.connections:
                replica.reconnect(monotonic())
            return replica.connections[0]

    def avoid(self, address: Address) -> None:
        with self._lock:
            now = monotonic()
            if replica := self._replicas.get(address):
                replica.avoided_until = now + _AVOID_SECONDS
            self._target.refresh(now, urgent=True)

    def take_spent(self) -> list[Connection[_Stream]]:
        with self._lock:
            spent, self.spent = self.spent, []
        return spent

    def close(self) -> list[Connection[_Stream]]:
        """Gives up every connection, in use or not."""
        with self._lock:
            self.is_closed = True
            connections, self.spent = [*self._opened, *self.spent], []
            self._opened.clear()
        return connections

    def closed_error(self) -> RagbagError:
        return InvalidRequest(f"the client for {self.name} is closed. Make a new one.")

    def _follow_target(self) -> None:
        addresses = self._target.addresses
        if addresses is self._addresses:
            return
        old = self._replicas
        self._replicas = {address: old.get(address) or self._new_replica(address) for address in addresses}
        self._addresses, self._order = addresses, list(self._replicas.values())
        for address in old.keys() - addresses:
            old[address].retire()

    def _new_replica(self, address: Address) -> Replica[_Stream]:
        """It gets no reference to the pool: a cycle would keep a dropped client's channels open."""
        opened, open_channel = self._opened, self._open_channel

        def connect(now: float) -> Connection[_Stream]:
            opened.add(connection := Connection[_Stream](open_channel(address), address, now))
            return connection

        return Replica(address, connect, self._retired.append)

    def _next_ready(self, tried: Collection[Address], now: float) -> Connection[_Stream] | None:
        order, avoided = self._order, []
        for _ in order:
            self._turn = (self._turn + 1) % len(order)
            replica = order[self._turn]
            if replica.address in tried:
                continue
            if now < replica.avoided_until:
                avoided.append(replica)
            elif connection := replica.ready_connection(self._wanted(replica), now):
                return connection
        # The one that failed longest ago is likeliest to have recovered.
        for replica in sorted(avoided, key=lambda replica: replica.avoided_until):
            if connection := replica.ready_connection(self._wanted(replica), now):
                return connection
        return None

    def _last_resort(
        self, tried: Collection[Address], since: float, now: float
    ) -> Connection[_Stream] | None:
        if now < since + _RECONNECT_SECONDS / 2:
            self._target.refresh(now, urgent=True)
        is_patient = now < since + _RECONNECT_PATIENCE
        waits = self._target.is_looking_up and (is_patient or not self._order)
        waits |= self._target.addresses is not self._addresses
        failed = []
        for replica in self._order:
            if replica.address in tried:
                continue
            connection = replica.connections[0]
            if not replica.is_down:  # a first attempt gets as long as it needs, unless there is an answer
                waits |= is_patient or not tried
            elif connection.state() is not FAILED:
                waits |= is_patient and now < connection.opened_at + _RECONNECT_PATIENCE
            elif connection.opened_at < since - _RECONNECT_SECONDS:
                replica.reconnect(now)
                waits = True
            else:
                failed.append(connection)
        if waits:
            return None
        if failed and not tried:
            return failed[0]  # a call on it fails at once, with gRPC's account of the cause
        raise self._unreachable()

    def _unreachable(self) -> Unreachable:
        if self._order:
            return unreachable(self.name, "no address accepts a connection")
        return Unreachable(f"cannot find the host of {self.name}: {self._target.fault}. Check its name.")

    def _wanted(self, replica: Replica[_Stream]) -> int:
        if self._connections is not None or replica.workers <= 1:
            return self._connections or 1
        share = max(_MAX_CONNECTIONS // len(self._order), 2)
        return min(replica.workers * _CONNECTIONS_A_WORKER, _MAX_CONNECTIONS_AN_ADDRESS, share)

    def _mark_retired(self) -> None:
        while self._retired:
            connection = self._retired.pop()
            connection.is_retired = True
            self._spend_if_idle(connection)

    def _spend_if_idle(self, connection: Connection[_Stream]) -> None:
        if not connection.calls and connection in self._opened:
            self._opened.remove(connection)
            self.spent.append(connection)
