"""Everything about a server except its model."""

from dataclasses import dataclass, field
from pathlib import Path

import grpc

from ragbag.runtime.batcher import DEFAULT_BATCH_COST
from ragbag.wire.limits import Limits
from ragbag.wire.tls import server_credentials

# Waking the compute thread, and being woken by it, costs the loop about this much.
HAND_OFF_COST = 50e-6


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Times are in seconds, sizes in bytes."""

    name: str = "model"
    host: str = "127.0.0.1"
    port: int = 8001
    workers: int = 1
    metrics_port: int | None = None
    limits: Limits = field(default_factory=Limits)
    # A worker's accepted and unanswered requests, and the bytes of those with their replies.
    max_queue: int = 1024
    max_queue_size: int = 512 << 20
    max_batch_cost: float = DEFAULT_BATCH_COST
    max_delay: float = 0.0
    # Batches in flight. More than one helps only an engine that waits on the network.
    batch_threads: int = 1
    # With nothing else queued, work below this estimate runs on the event loop. Not for an engine that waits.
    max_inline_cost: float = 0.0
    drain_timeout: float = 30.0
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None

    def credentials(self) -> grpc.ServerCredentials | None:
        return server_credentials(self.tls_cert, self.tls_key, self.tls_client_ca)


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
