"""The router's connections to the replicas of a shard, and what it does when one fails."""

import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from time import monotonic, sleep
from typing import Any

import grpc

from ragbag.client import Client
from ragbag.core.errors import DeadlineExceeded, Overloaded, RagbagError, Unavailable
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.wire.errors import from_rpc_error
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import LARGEST_MESSAGE_SIZE
from ragbag.wire.responses import Reply

log = logging.getLogger(__name__)

# A dead process closes its connections, but a dead host only falls silent. After PATIENCE seconds without an
# answer, a replica has PROBE_TIMEOUT to show that it lives, which it can do however busy its kernels are.
PATIENCE = 1.0
PROBE_TIMEOUT = 2.0
_PROBE_INTERVAL = 0.1
# Frees the router's thread from a shard that lives but never answers.
_LONGEST_WAIT = 600.0


class _Replica(Client):
    def __init__(self, address: str, tag: str, tls_name: str | None = None, **tls: Any) -> None:
        super().__init__(address, timeout=None, connections=1, max_message_size=LARGEST_MESSAGE_SIZE, **tls)
        self.address = address
        self.is_up = True
        self._tag = tag
        self._tls_name = tls_name

    def submit(self, requests: Sequence[Request]) -> Sequence[Future[Reply]]:
        try:
            return self._submit(requests, revision=self._tag)
        except (RagbagError, ValueError) as error:  # ValueError is gRPC's word for a closed channel
            failed: Future[Reply] = Future()
            failed.set_exception(error if isinstance(error, RagbagError) else Unavailable(str(error)))
            return [failed] * len(requests)

    def probe(self, timeout: float) -> RagbagError | None:
        """Why this replica cannot serve, if it cannot."""
        try:
            self._next_connection().describe(pb.DescribeRequest(revision=self._tag), timeout=timeout)
        except grpc.RpcError as error:
            return from_rpc_error(error, self.address)
        except ValueError as error:
            return Unavailable(str(error))
        return None

    def revive(self, name: str) -> None:
        while not self._closed:
            if self.probe(PROBE_TIMEOUT) is None:
                self.is_up = not self._closed
                log.info("%s answers again at %s", name, self.address)
                return
            sleep(_PROBE_INTERVAL)

    def close(self) -> None:
        self.is_up = False
        super().close()

    def _channel_options(self) -> list[Any]:
        name = [("grpc.ssl_target_name_override", self._tls_name)] if self._tls_name else []
        return [*super()._channel_options(), *name]


class ShardLink:
    """Spreads messages over the replicas that are up. `tls` holds the options of their clients."""

    def __init__(self, name: str, tag: str, tls: Mapping[str, Any] | None = None) -> None:
        self.name = name
        self._tag = tag
        self._tls = tls or {}
        # Replaced, never changed, so that readers need no lock.
        self._replicas: dict[int, _Replica] = {}
        self._lock = threading.Lock()
        self._turns = itertools.count()

    def connect(self, slot: int, address: str) -> None:
        """Puts the replica at `address` in place of the one in `slot`, or raises if it cannot be reached."""
        replica = _Replica(address, self._tag, **self._tls)
        if error := replica.probe(10 * PROBE_TIMEOUT):
            replica.close()
            raise Unavailable(f"{self.name} started, but the router cannot use it: {error}")
        self._replace(slot, {slot: replica})

    def disconnect(self, slot: int) -> None:
        self._replace(slot, {})

    def close(self) -> None:
        for slot in self._replicas:
            self.disconnect(slot)

    def send(self, requests: Sequence[Request]) -> "Exchange":
        """Sends the requests in one message, without waiting."""
        return Exchange(self, requests)

    def choose(self, tried: Sequence[_Replica]) -> _Replica | None:
        left = [replica for replica in self._replicas.values() if replica.is_up and replica not in tried]
        return left[next(self._turns) % len(left)] if left else None

    def report_down(self, replica: _Replica, error: RagbagError) -> None:
        with self._lock:
            was_up, replica.is_up = replica.is_up, False
        if was_up:
            log.warning("%s does not answer at %s: %s", self.name, replica.address, error)
            threading.Thread(
                target=replica.revive, args=(self.name,), name="ragbag-probe", daemon=True
            ).start()

    def _replace(self, slot: int, successor: dict[int, _Replica]) -> None:
        with self._lock:
            old = self._replicas.get(slot)
            self._replicas = {key: value for key, value in self._replicas.items() if key != slot} | successor
        if old:
            old.close()


class Exchange:
    """Requests on their way to one shard. Those that a replica fails go to the next."""

    def __init__(self, link: ShardLink, requests: Sequence[Request]) -> None:
        self._link = link
        self._requests = requests
        self._tried: list[_Replica] = []
        self._sent_at = 0.0
        self._pending = self._send(range(len(requests)))

    def outcomes(self) -> list[Result | RagbagError]:
        outcomes: dict[int, Result | RagbagError] = {}
        while self._pending:
            replica, again = self._tried[-1], []
            for position, future in self._pending.items():
                outcomes[position] = outcome = self._wait(replica, future)
                if isinstance(outcome, Unavailable | Overloaded):
                    again.append(position)
            self._pending = self._send(again) if again else {}
        return [outcomes[i] if i in outcomes else self._unavailable() for i in range(len(self._requests))]

    def _send(self, positions: Sequence[int]) -> dict[int, Future[Reply]]:
        replica = self._link.choose(self._tried)
        if replica is None:
            return {}
        self._tried.append(replica)
        self._sent_at = monotonic()
        return dict(zip(positions, replica.submit([self._requests[i] for i in positions]), strict=True))

    def _wait(self, replica: _Replica, future: Future[Reply]) -> Result | RagbagError:
        heard_at = self._sent_at
        while True:
            try:
                return future.result(max(heard_at + PATIENCE - monotonic(), 0) if replica.is_up else 0).result
            except TimeoutError:
                if monotonic() > self._sent_at + _LONGEST_WAIT:
                    future.cancel()
                    return DeadlineExceeded(f"{self._link.name} gave no answer in {_LONGEST_WAIT:.0f} s.")
                fault = replica.probe(PROBE_TIMEOUT) if replica.is_up else self._unavailable()
            except RagbagError as error:
                if replica.is_up and not isinstance(error, Unavailable):
                    return error.with_traceback(None)
                fault = error
            if fault:
                future.cancel()
                self._link.report_down(replica, fault)
                return self._unavailable()
            heard_at = monotonic()

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"the request needs {self._link.name}, which is down. Try again shortly.")
