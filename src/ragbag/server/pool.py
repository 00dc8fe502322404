"""The supervisor of several workers that share one port and one copy of the tables.

Workers are started afresh, never forked: gRPC's threads, and torch's, do not survive a fork.
"""

import logging
import mmap
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.server import counters
from ragbag.server.ports import reserve_port
from ragbag.server.settings import Settings, address_of
from ragbag.server.shared_model import SharedModel
from ragbag.server.worker import Assignment
from ragbag.wire.description import decode_description
from ragbag.wire.generated import ragbag_pb2 as pb

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LONGEST_BACKOFF = 10.0
_COMMAND_TIMEOUT = 300.0
_EXIT_TIMEOUT = 5.0
_DIED = object()


class _Slot:
    """A place in the pool. Its counts pass from each process to the one that replaces it."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._counts_file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the slot)
        self._counts_file.truncate(counters.NBYTES)
        self.counts = counters.counters_in(mmap.mmap(self._counts_file.fileno(), counters.NBYTES))
        self.backoff = 0.0
        self.restart_at: float | None = None
        self.start()

    def start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            files = [theirs.fileno(), self._counts_file.fileno()]
            # -P keeps the working folder, where a checkpoint's own modules may lie, off the import path.
            command = [sys.executable, "-P", "-m", "ragbag.server.worker", *map(str, files)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files)
        self.started_at, self.restart_at = time.monotonic(), None
        with suppress(OSError):
            self._pipe.send(self._assignment)

    def send(self, command: str, model: SharedModel | None = None) -> None:
        with suppress(OSError):  # it has died, as its reply will show
            if model is None:
                self._pipe.send((command, None))
            else:
                self._pipe.send((command, model.recipe.for_each_of(self._assignment.settings.workers)))
                send_handle(self._pipe, model.descriptor, self.process.pid)

    def reply(self) -> Any:
        with suppress(EOFError, OSError):
            if self._pipe.poll(_COMMAND_TIMEOUT):
                return self._pipe.recv()
        self.process.kill()
        return _DIED


class WorkerPool:
    def __init__(self, settings: Settings) -> None:
        settings.credentials()  # refuses bad files before anything starts
        self._settings = settings
        self._port = reserve_port(settings.host, settings.port)
        address = self._port.getsockname()[:2]
        self.address = address_of(settings.host, address[1])
        self.restarts = 0
        self._model: SharedModel | None = None
        # Held for a whole exchange with the workers, so that no replacement joins halfway through a swap.
        self._exchange = threading.Lock()
        self._starting = threading.Lock()
        self._stopping = threading.Event()
        assignment = Assignment(settings, address, log.getEffectiveLevel())
        self._slots = [_Slot(assignment) for _ in range(settings.workers)]
        try:
            _ask(self._slots, "serve")
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._replace_the_dead, name="ragbag-supervisor", daemon=True).start()

    @property
    def all_counts(self) -> Sequence[Any]:
        return [slot.counts for slot in self._slots]

    @property
    def pids(self) -> Sequence[int]:
        return [slot.process.pid for slot in self._slots if slot.process.returncode is None]

    def install(self, model: SharedModel) -> Description:
        """Every worker opens the model before any serves it, so that all swap or none does."""
        with self._exchange:
            try:
                replies = _ask(self._slots, "prepare", model)
            except RagbagError:
                with suppress(RagbagError):
                    _ask(self._slots, "discard")
                raise
            self._model = model
            with suppress(RagbagError):  # any that die now are replaced, with this model
                _ask(self._slots, "serve")
        return decode_description(pb.DescribeResponse.FromString(replies[0]))

    def stop(self) -> None:
        with self._starting:
            self._stopping.set()
        for slot in self._slots:
            slot.process.terminate()
        deadline = time.monotonic() + self._settings.drain_timeout + _EXIT_TIMEOUT
        for slot in self._slots:
            try:
                slot.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                log.error("worker %d did not stop, and is killed", slot.process.pid)
                slot.process.kill()
                slot.process.wait()
        self._port.close()

    def _replace_the_dead(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            for slot in self._slots:
                if slot.process.poll() is None or self._stopping.is_set():
                    continue
                if slot.restart_at is None:
                    self._note_death(slot)
                elif time.monotonic() >= slot.restart_at:
                    self._replace(slot)

    def _note_death(self, slot: _Slot) -> None:
        now, status = time.monotonic(), slot.process.returncode
        died_young = now - slot.started_at < _LONGEST_BACKOFF
        slot.backoff = min(2 * slot.backoff + _POLL_SECONDS, _LONGEST_BACKOFF) if died_young else 0.0
        slot.restart_at = now + slot.backoff
        slot.counts[counters.QUEUED] = 0.0
        self.restarts += 1
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        log.error("worker %d ended with %s, and is being replaced", slot.process.pid, cause)

    def _replace(self, slot: _Slot) -> None:
        with self._exchange:
            try:
                with self._starting:
                    if self._stopping.is_set():
                        return
                    slot.start()
                # It takes no connection until it can answer.
                if self._model:
                    _ask([slot], "prepare", self._model)
                _ask([slot], "serve")
                log.info("worker %d is serving", slot.process.pid)
            except (RagbagError, OSError) as error:
                if not self._stopping.is_set():
                    log.error("a new worker could not start: %s", error)
                slot.process.kill()
                slot.restart_at = None


def _ask(slots: list[_Slot], command: str, model: SharedModel | None = None) -> list[Any]:
    """The replies of the workers that live. Raises one's refusal, once all have replied."""
    for slot in slots:
        slot.send(command, model)
    replies = [reply for slot in slots if (reply := slot.reply()) is not _DIED]
    for reply in replies:
        if isinstance(reply, RagbagError):
            raise reply
    if not replies:
        raise RagbagError("no worker is running. The log above has the cause.")
    return replies
