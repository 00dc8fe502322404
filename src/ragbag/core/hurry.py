"""Keeps rare long work, such as compiling a graph, off a thread that others wait for."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class TakesLong(BaseException):
    """Hurried work would take long, and has changed nothing. Start it again on another thread."""


class _State(threading.local):
    hurried = False


_state = _State()


def in_a_hurry(function: Callable[..., _Value], *arguments: Any) -> _Value:
    _state.hurried = True
    try:
        return function(*arguments)
    finally:
        _state.hurried = False


def is_hurried() -> bool:
    return _state.hurried


def before_long_work() -> None:
    if _state.hurried:
        raise TakesLong
