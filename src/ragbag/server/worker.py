"""One of several processes on a port. It obeys its supervisor, and ends when that does."""

import gc
import mmap
import os
import signal
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle

from ragbag.core.protocol import Engine
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server import counters
from ragbag.server.logs import start_logging
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.server.shared_model import open_engine
from ragbag.server.tuning import tune_process
from ragbag.wire.description import encode_description


@dataclass(frozen=True)
class Assignment:
    """The first message to a worker. Each later one is a command and its argument, and gets one reply."""

    settings: Settings
    address: tuple[str, int]
    log_level: int


class _Worker:
    def __init__(self, supervisor: Connection, counts_file: int) -> None:
        self._supervisor = supervisor
        self._assignment: Assignment = supervisor.recv()
        start_logging(self._assignment.log_level)
        self._counts = counters.counters_in(mmap.mmap(counts_file, counters.NBYTES))
        self._prepared: Engine | None = None
        self.server: Server | None = None

    def obey(self) -> None:
        command, argument = self._supervisor.recv()
        try:
            reply = self._run(command, argument)
        except Exception as error:
            reply = as_ragbag_error(error)
        self._supervisor.send(reply)

    def _run(self, command: str, argument: object) -> object:
        settings = self._assignment.settings
        if command == "prepare":
            self._prepared = open_engine(recv_handle(self._supervisor), argument)  # type: ignore[arg-type]
            return encode_description(self._prepared.description, "", settings.limits, 0).SerializeToString()
        engine, self._prepared = self._prepared, None
        if command == "serve" and self.server is None:
            self.server = Server(settings, engine, counts=self._counts, reserved=self._assignment.address)
        elif command == "serve" and self.server and engine:
            self.server.swap(engine)
        del engine
        gc.collect()
        return None


def main() -> None:
    # A terminal sends these to the whole group, and they are the supervisor's to act on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    terminated, terminate = os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(terminate, b"."))
    tune_process()
    supervisor = Connection(int(sys.argv[1]))
    worker = None
    try:
        worker = _Worker(supervisor, int(sys.argv[2]))
        while terminated not in wait([supervisor, terminated]):
            worker.obey()
    except (EOFError, ConnectionError):
        pass  # the supervisor is gone
    finally:
        if worker and worker.server:
            worker.server.stop()


if __name__ == "__main__":
    main()
