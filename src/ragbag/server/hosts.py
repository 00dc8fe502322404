"""What listens on the port: this process, or a pool of workers."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ragbag.core.description import Description
from ragbag.core.protocol import Engine
from ragbag.server.metrics import Workers
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.tls import Identity


class Host(Workers, Protocol):
    address: str

    def install(self, name: str, model: Any, approve: Callable[[Description], None]) -> Description:
        """Serves what a load returned. If this or `approve` raises, the earlier revision still serves.

        Different models may be installed at once, from different threads.
        """

    def renew(self, identity: Identity) -> None: ...

    def stop(self) -> None: ...

    @property
    def is_computing(self) -> bool:
        """After `stop`, whether a kernel still runs in this process."""


class ThisProcess:
    restarts = 0

    def __init__(self, settings: Settings) -> None:
        self._server = Server(settings)
        self.address = self._server.address
        self.all_counts: Sequence[Any] = [self._server.counts]
        self.pids: Sequence[int] = [os.getpid()]

    def install(self, name: str, model: Engine, approve: Callable[[Description], None]) -> Description:
        approve(model.description)
        self._server.swap(model, name)
        return model.description

    def renew(self, identity: Identity) -> None:
        self._server.renew(identity)

    def stop(self) -> None:
        self._server.stop()

    @property
    def is_computing(self) -> bool:
        return self._server.is_computing
