"""The supervisor of several workers that share one port and one copy of the tables.

Workers are started afresh, never forked: gRPC's threads, and torch's, do not survive a fork.
"""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.server import counters
from ragbag.server.ports import reserve_port
from ragbag.server.settings import Settings, address_of
from ragbag.server.shared_model import SharedModel
from ragbag.server.slot import COMMAND_TIMEOUT, DIED, FROZE, Slot
from ragbag.server.transport import choose_transport
from ragbag.server.worker import Assignment
from ragbag.wire.description import decode_description
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.tls import Identity

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_LONGEST_BACKOFF = 10.0
_EXIT_TIMEOUT = 5.0


class WorkerPool:
    is_computing = False

    def __init__(self, settings: Settings) -> None:
        self._identity = settings.identity()  # refuses bad files before anything starts
        self._settings = settings
        self._port = reserve_port(settings.host, settings.port)
        address = self._port.getsockname()[:2]
        self.address = address_of(settings.host, address[1])
        self.restarts = 0
        self._models: dict[str, SharedModel] = {}
        # Held for a whole exchange with the workers, so that no replacement joins halfway through a swap.
        self._exchange = threading.Lock()
        self._starting = threading.Lock()
        self._stopping = threading.Event()
        proven = replace(settings, transport=choose_transport(settings.transport))  # so that only one warns
        assignment = Assignment(proven, address, log.getEffectiveLevel())
        self._slots = [Slot(assignment) for _ in range(settings.workers)]
        try:
            for slot in self._slots:
                slot.join()
            _ask(self._joined(), "renew", self._identity)
            _ask(self._joined(), "serve", [])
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

    def install(self, name: str, model: SharedModel, approve: Callable[[Description], None]) -> Description:
        """Every worker opens the model before any serves it, so that all swap or none does."""
        opening: set[object] = set()
        deadline = time.monotonic() + COMMAND_TIMEOUT
        try:
            while True:
                # Released between turns, for other models. A worker that joins then is told in the next.
                with self._exchange:
                    slots = self._joined()
                    if untold := [slot for slot in slots if slot.process not in opening]:
                        opening.update(slot.process for slot in untold)
                        self._open(untold, name, model)
                    if description := _opened(self._joined(), name):
                        approve(description)
                        self._models[name] = model
                        with suppress(RagbagError):  # any that die now are replaced, with this model
                            _ask(self._joined(), "serve", [name])
                        return description
                _pause_unless_past(deadline)
        except RagbagError:
            with self._exchange, suppress(RagbagError):
                _ask(self._joined(), "discard", name)
            raise

    def renew(self, identity: Identity) -> None:
        with self._exchange:
            self._identity = identity
            if slots := self._joined():
                _ask(slots, "renew", identity)

    def stop(self) -> None:
        with self._starting:
            self._stopping.set()
        for slot in self._slots:
            slot.process.terminate()
        deadline = time.monotonic() + self._settings.stop_delay + self._settings.drain_timeout + _EXIT_TIMEOUT
        for slot in self._slots:
            try:
                slot.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                log.error("worker %d did not stop, and is killed", slot.process.pid)
                slot.process.kill()
                slot.process.wait()
        self._port.close()

    def _joined(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.has_joined]

    def _replace_the_dead(self) -> None:
        """Waits for no worker to start, so one that hangs then holds up neither reloads nor other slots."""
        while not self._stopping.wait(_POLL_SECONDS):
            for slot in self._slots:
                if slot.process.poll() is None:
                    self._admit_once_started(slot)
                elif self._stopping.is_set():
                    return
                elif slot.restart_at is None:
                    self._note_death(slot)
                elif time.monotonic() >= slot.restart_at:
                    self._restart(slot)

    def _note_death(self, slot: Slot) -> None:
        if time.monotonic() - slot.started_at < _LONGEST_BACKOFF:
            _postpone(slot)
        else:
            slot.backoff, slot.restart_at = 0.0, time.monotonic()
        for block in counters.blocks_of(slot.counts):
            block[counters.QUEUED] = 0.0
        self.restarts += 1
        status = slot.process.returncode
        cause = f"signal {-status}" if status < 0 else f"exit status {status}"
        log.error("worker %d ended with %s, and is being replaced", slot.process.pid, cause)

    def _restart(self, slot: Slot) -> None:
        with self._exchange, self._starting:
            if self._stopping.is_set():
                return
            slot.has_joined = False
            slot.channel.close()
            try:
                slot.start()
            except OSError as error:
                log.error("a new worker could not start: %s", error)
                _postpone(slot)

    def _admit_once_started(self, slot: Slot) -> None:
        if not slot.is_starting:
            return
        if not slot.channel.has_news():
            if time.monotonic() - slot.started_at > COMMAND_TIMEOUT:
                slot.kill()
            return
        with self._exchange:
            try:
                slot.join()
                # It takes no connection until it can answer.
                deadline = time.monotonic() + COMMAND_TIMEOUT
                for name, model in self._models.items():
                    self._open([slot], name, model)
                    while not _opened([slot], name):
                        _pause_unless_past(deadline)
                _ask([slot], "renew", self._identity)  # the files may be half-written just now
                _ask([slot], "serve", list(self._models))
                log.info("worker %d is serving", slot.process.pid)
            except (RagbagError, OSError) as error:
                if not self._stopping.is_set():
                    log.error("a new worker could not start: %s", error)
                slot.kill()

    def _open(self, slots: list[Slot], name: str, model: SharedModel) -> None:
        _ask(slots, "open", (name, model.recipe.for_each_of(self._settings.workers)), model.descriptor)


def _opened(slots: list[Slot], name: str) -> Description | None:
    """None until every worker has opened the model."""
    replies = _ask(slots, "describe", name)
    return None if None in replies else decode_description(pb.DescribeResponse.FromString(replies[0]))


def _pause_unless_past(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise RagbagError(f"a worker took over {COMMAND_TIMEOUT:g} s to open the model.")
    time.sleep(_POLL_SECONDS)


def _postpone(slot: Slot) -> None:
    slot.backoff = min(2 * slot.backoff + _POLL_SECONDS, _LONGEST_BACKOFF)
    slot.restart_at = time.monotonic() + slot.backoff


def _ask(
    slots: list[Slot], command: str, argument: object = None, descriptor: int | None = None
) -> list[Any]:
    """The replies of the workers that live. Raises one's refusal or silence, once all have had their turn."""
    for slot in slots:
        slot.send((command, argument), descriptor)
    replies = {slot: reply for slot in slots if (reply := slot.reply()) is not DIED}
    for slot, reply in replies.items():
        if reply is FROZE:
            raise RagbagError(f"worker {slot.process.pid} did not answer, and was killed. Try again.")
        if isinstance(reply, RagbagError):
            raise reply
    if not replies:
        raise RagbagError("no worker is running. The log above has the cause.")
    return list(replies.values())
