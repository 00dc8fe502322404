"""One of several processes on a port. It obeys its supervisor, and ends when that does."""

import gc
import mmap
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server import counters
from ragbag.server.channel import Channel
from ragbag.server.logs import start_logging
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.server.shared_model import Recipe, open_engine
from ragbag.server.tuning import tune_process
from ragbag.wire.description import encode_description
from ragbag.wire.tls import Identity

# A terminal sends these to the whole group, and they are the supervisor's to act on.
SUPERVISOR_SIGNALS = signal.SIGINT, signal.SIGHUP
_PULSE_SECONDS = 0.5
_OPENING_PATIENCE = 0.02


@dataclass(frozen=True)
class Assignment:
    """The first message to a worker. Each later one is a command and its argument, and gets one reply."""

    settings: Settings
    address: tuple[str, int]
    log_level: int


class _Worker:
    def __init__(self, supervisor: Channel, counts_file: int) -> None:
        self._supervisor = supervisor
        self._assignment: Assignment = supervisor.receive()[0]
        start_logging(self._assignment.log_level)
        self._counts = counters.counters_in(mmap.mmap(counts_file, 0))
        # By model. Each opens on a thread of its own, so that a large one holds up no other.
        self._opening: dict[str, Future[Engine]] = {}
        self._openers: list[threading.Thread] = []
        self._identity: Identity | None = None
        self.server: Server | None = None
        threading.Thread(target=self._beat, name="ragbag-pulse", daemon=True).start()
        supervisor.send("started")

    def obey(self) -> None:
        (command, argument), descriptor = self._supervisor.receive()
        try:
            reply = self._run(command, argument, descriptor)
        except OSError as error:
            reply = RagbagError(f"worker {os.getpid()} cannot load the model: {error}.")
        except Exception as error:
            reply = as_ragbag_error(error)
        self._supervisor.send(reply)

    @property
    def is_opening(self) -> bool:
        return any(thread.is_alive() for thread in self._openers)

    def _beat(self) -> None:
        while True:
            self._counts[counters.PULSE] += 1
            time.sleep(_PULSE_SECONDS)

    def _run(self, command: str, argument: Any, descriptor: int | None) -> object:
        if command == "open":
            self._open(*argument, descriptor=descriptor)
            return None
        if command == "renew":
            self._identity = argument
            if self.server:
                self.server.renew(argument)
            return None
        if command == "describe":
            return self._describe(argument)
        if command == "serve":
            self._serve({name: self._opening.pop(name).result() for name in argument})
        else:
            self._opening.pop(argument, None)
        gc.collect()
        return None

    def _open(self, name: str, recipe: Recipe, *, descriptor: int | None) -> None:
        if descriptor is None:
            raise RagbagError(f"worker {os.getpid()} has too many open files. Raise `ulimit -n`.")
        self._opening[name] = Future()
        arguments = self._opening[name], descriptor, recipe
        opener = threading.Thread(target=_open_into, args=arguments, name="ragbag-open", daemon=True)
        self._openers = [opener, *filter(threading.Thread.is_alive, self._openers)]
        opener.start()

    def _describe(self, name: str) -> bytes | None:
        """None while the model is still opening."""
        try:
            description = self._opening[name].result(_OPENING_PATIENCE).description
        except TimeoutError:
            return None
        return encode_description(description, name, self._assignment.settings.limits, 0).SerializeToString()

    def _serve(self, engines: dict[str, Engine]) -> None:
        if self.server is None:
            settings, address = self._assignment.settings, self._assignment.address
            self.server = Server(
                settings, engines, counts=self._counts, reserved=address, identity=self._identity
            )
            return
        for name, engine in engines.items():
            self.server.swap(engine, name)


def _open_into(outcome: Future[Engine], descriptor: int, recipe: Recipe) -> None:
    try:
        outcome.set_result(open_engine(descriptor, recipe))
    except Exception as error:
        outcome.set_exception(error)


def main() -> None:
    for number in SUPERVISOR_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    terminated, terminate = os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(terminate, b"."))
    tune_process()
    supervisor = Channel(socket.socket(fileno=int(sys.argv[1])))
    worker = None
    try:
        worker = _Worker(supervisor, int(sys.argv[2]))
        while terminated not in wait([supervisor.fileno(), terminated]):
            worker.obey()
    except (EOFError, ConnectionError):
        pass  # the supervisor is gone
    finally:
        if worker and worker.server:
            worker.server.stop()
        if worker and (worker.is_opening or (worker.server and worker.server.is_computing)):
            os._exit(0)


if __name__ == "__main__":
    main()
