"""The router's connections to the replicas of a shard, and what it does when one fails."""

import itertools
import logging
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from time import monotonic, sleep
from typing import Any

import grpc

from ragbag.client import Client
from ragbag.core.errors import RagbagError, Unavailable
from ragbag.core.requests import Request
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


class Replica(Client):
    _may_use_proxy = False

    def __init__(self, address: str, tag: str, tls_name: str | None = None, **tls: Any) -> None:
        self._tls_name = tls_name
        super().__init__(address, timeout=None, connections=1, max_message_size=LARGEST_MESSAGE_SIZE, **tls)
        self.address = address
        self.is_up = True
        self.answered_at = 0.0
        # When it last answered a probe. While one is on its way, infinity.
        self.probed_at = 0.0
        self._tag = tag

    def submit(self, requests: Sequence[Request], deadlines: Sequence[float]) -> Sequence[Future[Reply]]:
        try:
            return self._submit(requests, revision=self._tag, deadlines=deadlines)
        except (RagbagError, ValueError) as error:  # ValueError is gRPC's word for a closed channel
            failed: list[Future[Reply]] = [Future() for _ in requests]
            for future in failed:
                future.set_exception(error if isinstance(error, RagbagError) else Unavailable(str(error)))
            return failed

    def probe(self, timeout: float) -> RagbagError | None:
        """Why this replica cannot serve, if it cannot."""
        try:
            self._next_connection().describe(pb.DescribeRequest(revision=self._tag), timeout=timeout)
        except grpc.RpcError as error:
            return from_rpc_error(error, self.address)
        except (Unavailable, ValueError) as error:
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
        self.tls = tls or {}
        # Replaced, never changed, so that readers need no lock.
        self._replicas: dict[int, Replica] = {}
        self._lock = threading.Lock()
        self._turns = itertools.count()

    def connect(self, slot: int, address: str) -> None:
        """Puts the replica at `address` in place of the one in `slot`, or raises if it cannot be reached."""
        replica = Replica(address, self._tag, **self.tls)
        if error := replica.probe(10 * PROBE_TIMEOUT):
            replica.close()
            raise Unavailable(f"{self.name} started, but the router cannot use it: {error}")
        self._replace(slot, {slot: replica})

    def disconnect(self, slot: int) -> None:
        self._replace(slot, {})

    def close(self) -> None:
        for slot in self._replicas:
            self.disconnect(slot)

    def choose(self, tried: Sequence[Replica]) -> Replica | None:
        left = [replica for replica in self._replicas.values() if replica.is_up and replica not in tried]
        return left[next(self._turns) % len(left)] if left else None

    def report_silence(self, replica: Replica, seconds: float) -> None:
        """Probes on another thread, and only once for all the requests that wait."""
        with self._lock:
            if min(seconds, monotonic() - replica.probed_at) < PATIENCE:
                return
            replica.probed_at = math.inf
        threading.Thread(target=self._probe, args=(replica,), name="ragbag-probe", daemon=True).start()

    def report_down(self, replica: Replica, error: RagbagError) -> None:
        with self._lock:
            was_up, replica.is_up = replica.is_up, False
        if was_up:
            log.warning("%s does not answer at %s: %s", self.name, replica.address, error)
            threading.Thread(
                target=replica.revive, args=(self.name,), name="ragbag-probe", daemon=True
            ).start()

    def _probe(self, replica: Replica) -> None:
        try:
            if fault := replica.probe(PROBE_TIMEOUT):
                self.report_down(replica, fault)
        finally:
            replica.probed_at = monotonic()

    def _replace(self, slot: int, successor: dict[int, Replica]) -> None:
        with self._lock:
            old = self._replicas.get(slot)
            self._replicas = {key: value for key, value in self._replicas.items() if key != slot} | successor
        if old:
            old.close()
