"""Everything about a server except its models."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ragbag.runtime.batcher import DEFAULT_BATCH_COST
from ragbag.wire.limits import Limits
from ragbag.wire.tls import Identity, read_identity

# Work that is shorter than this runs on the loop, which saves two threads waking each other.
INLINE_COST = 1e-3


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Times are in seconds, sizes in bytes."""

    name: str = "model"
    # Models that were given as NAME=SOURCE. They replace `name`, and label every metric.
    names: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8001
    workers: int = 1
    metrics_port: int | None = None
    http_port: int | None = None
    # Set by the command: whether it holds the HTTP port for its workers, and `MetricsSocket.descriptor`.
    http_port_is_reserved: bool = False
    metrics_socket: int | None = None
    limits: Limits = field(default_factory=Limits)
    # A worker's accepted and unanswered requests, and the bytes of those with their replies.
    max_queue: int = 1024
    max_queue_size: int = 512 << 20
    # A queue that goes on growing is cut back to this estimated wait. Zero never does.
    max_wait: float = 0.25
    max_batch_cost: float = DEFAULT_BATCH_COST
    max_delay: float = 0.0
    # Batches in flight. More than one helps only an engine that waits on the network.
    batch_threads: int = 1
    # With nothing else queued, work below this estimate runs on the loop. Not for an engine that waits.
    max_inline_cost: float = 0.0
    # Refuses a reload that drops or reshapes what is served.
    strict_reload: bool = False
    stop_delay: float = 0.0
    drain_timeout: float = 30.0
    transport: str = field(default_factory=lambda: os.environ.get("RAGBAG_TRANSPORT") or "auto")
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None

    @property
    def model_names(self) -> tuple[str, ...]:
        return self.names or (self.name,)

    def identity(self) -> Identity | None:
        """What the TLS files hold now. Refuses bad ones."""
        return read_identity(self.tls_cert, self.tls_key, self.tls_client_ca)


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
