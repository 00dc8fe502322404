"""A place in the pool of workers, and the process that fills it."""

import mmap
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from ragbag.server import counters
from ragbag.server.channel import Channel
from ragbag.server.worker import SUPERVISOR_SIGNALS, Assignment

# What `reply` gives for a worker that has ended, and for one that it had to kill.
DIED, FROZE = object(), object()
COMMAND_TIMEOUT = 300.0
# A worker's pulse goes on while it works on a command.
_LONGEST_SILENCE = 10.0
_TICK = 0.1


class Slot:
    """Its counts pass from each process to the one that replaces it."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._counts_file = counters.counters_file(counters.nbytes_for(assignment.settings.model_names))
        self.counts = counters.counters_in(mmap.mmap(self._counts_file.fileno(), 0))
        self.backoff = 0.0
        self.restart_at: float | None = None
        self.start()

    def start(self) -> None:
        """The worker takes no command until `join`."""
        ours, theirs = socket.socketpair()
        with theirs:
            files = [theirs.fileno(), self._counts_file.fileno()]
            # -P keeps the working folder, where a checkpoint's own modules may lie, off the import path.
            command = [sys.executable, "-P", "-m", "ragbag.server.worker", *map(str, files)]
            if (metrics := self._assignment.settings.metrics_socket) is not None:
                files.append(metrics)
            # The worker inherits the mask, which protects it while it imports.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, SUPERVISOR_SIGNALS)
            try:
                self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=files)
            except OSError:
                ours.close()
                raise
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        ours.settimeout(_LONGEST_SILENCE)  # for a worker that freezes halfway through a message
        self.channel = Channel(ours)
        self.started_at, self.restart_at = time.monotonic(), None
        self.is_starting, self.has_joined = True, False
        self.send(self._assignment)

    def join(self) -> None:
        """Waits until the worker has started, or has failed to."""
        self.is_starting, self.has_joined = False, self.reply() not in (DIED, FROZE)

    def send(self, message: object, descriptor: int | None = None) -> None:
        try:
            self.channel.send(message, descriptor)
        except OSError:  # it has died, or cannot be told what the others are
            self.process.kill()

    def reply(self) -> Any:
        outcome = FROZE
        try:
            if self._await_reply():
                return self.channel.receive()[0]
        except TimeoutError:
            pass
        except (EOFError, OSError):
            outcome = DIED
        self.kill()
        return outcome

    def kill(self) -> None:
        self.is_starting = self.has_joined = False
        self.process.kill()
        # A process that waits for a disk, or lies in a frozen control group, does not end at once.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)

    def _await_reply(self) -> bool:
        """Counts ticks, not time, since this process may have been suspended along with the worker."""
        pulse, silence = self.counts[counters.PULSE], 0.0
        for _ in range(round(COMMAND_TIMEOUT / _TICK)):
            if self.channel.has_news(_TICK):
                return True
            before, pulse = pulse, self.counts[counters.PULSE]
            silence = silence + _TICK if self.has_joined and pulse == before else 0.0
            if silence > _LONGEST_SILENCE:
                break
        return False
