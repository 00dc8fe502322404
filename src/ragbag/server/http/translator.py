"""Reads large JSON in a process of its own.

Python's parser, and numpy as it reads lists, hold the interpreter's lock throughout. In a thread, one large
body would stop the whole worker for seconds.
"""

import gc
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, NotFound, RagbagError


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Description:  # without what it has cached
            return Description, tuple(getattr(value, field.name) for field in fields(value))
        return (dict, (dict(value),)) if type(value) is MappingProxyType else NotImplemented


class Translator:
    """Its process starts when it is first needed, and ends when this one does. One thread may call `run`."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._process is not None and self._process.poll() is not None:
            self._end()
        if self._process is None:
            # In a session of its own, it gets none of the signals that a terminal sends to the server.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        try:
            _Pickler(self._process.stdin).dump((function, arguments))
            self._process.stdin.flush()
            outcome = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._end()
            raise RagbagError(
                "the process that reads large JSON ended, perhaps for lack of memory. Send less at a time."
            ) from None
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome

    def interrupt(self) -> None:
        """Any thread may call it."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if self._process is not None:
            self._end()

    def _end(self) -> None:
        process, self._process = self._process, None
        with suppress(OSError), process:
            process.kill()


def _answer_one() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        outcome = function(*arguments)
    except (InvalidRequest, NotFound) as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.buffer.flush()


def _main() -> None:
    gc.disable()  # it would walk millions of new lists again and again
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the server has gone
        while True:
            _answer_one()
            gc.collect()


if __name__ == "__main__":
    _main()
