"""For whom a thread works, so that the work stops once they have gone."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Protocol

from ragbag.kernels.stopping import stop_check


class Caller(Protocol):
    @property
    def cancelled(self) -> bool: ...

    @property
    def deadline(self) -> float:
        """A time of `time.monotonic`, or infinity."""


class Abandoned(Exception):
    """Ends work whose caller has gone. It is no RagbagError, so no operator takes it for a job's outcome."""


class Company:
    """Callers whose requests run as one, which goes on while any of them waits. With none, it never stops."""

    __slots__ = ("members",)

    def __init__(self, members: Sequence[Caller] = ()) -> None:
        self.members = members

    @property
    def cancelled(self) -> bool:
        return bool(self.members) and all(map(has_gone, self.members))

    @property
    def deadline(self) -> float:
        return max((member.deadline for member in self.members), default=math.inf)


class _Current(threading.local):
    caller: Caller = Company()


_current = _Current()


def has_gone(caller: Caller) -> bool:
    return caller.cancelled or caller.deadline <= monotonic()


def current_caller() -> Caller:
    return _current.caller


@contextmanager
def working_for(caller: Caller, meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Once `caller` has gone, this thread's long native calls and its waits for shards raise Abandoned.

    A long native call also calls `meanwhile` now and then.
    """

    def check() -> None:
        meanwhile()
        if has_gone(caller):
            raise Abandoned

    outer, _current.caller = _current.caller, caller
    try:
        with stop_check(check):
            yield
    finally:
        _current.caller = outer
