"""Stops a long native call from Python. Ctrl-C does so on the main thread, with no help from here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ragbag.kernels import _native

SECONDS_BETWEEN_CHECKS: float = _native.SECONDS_BETWEEN_CHECKS


@contextmanager
def stop_check(check: Callable[[], object]) -> Iterator[None]:
    """This thread's native calls call `check` every SECONDS_BETWEEN_CHECKS, and end with what it raises."""
    outer = _native.swap_stop_check(check)
    try:
        yield
    finally:
        _native.swap_stop_check(outer)
