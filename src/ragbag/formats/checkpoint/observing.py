"""Tells a caller which paths a read depends on, even if the read then fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_observer: ContextVar[Callable[[Path], object] | None] = ContextVar("observer", default=None)


@contextmanager
def observing_paths(observer: Callable[[Path], object]) -> Iterator[None]:
    """`observer` gets each file and folder just before this thread reads it, or finds it missing."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def about_to_read(path: Path) -> None:
    if observer := _observer.get():
        observer(path)
