"""Threads for work that must not queue. An executor would either queue it, or keep its threads for ever."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeAlias

Task: TypeAlias = Callable[[], object]

_IDLE_SECONDS = 5.0

# The last to finish is the next to work, so that those which a burst left over fall idle, and end.
_idle: list[SimpleQueue[Task]] = []
os.register_at_fork(after_in_child=_idle.clear)


def start(task: Task) -> None:
    """Runs `task`, which must not raise, on another thread. At the limit on threads, it runs on this one."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        try:
            threading.Thread(target=_serve, args=(inbox,), name="ragbag-spare", daemon=True).start()
        except RuntimeError:
            task()
            return
    inbox.put(task)


def run_side_by_side(tasks: Sequence[Task]) -> None:
    """Runs the first on this thread. Once all have ended, raises what one of them raised."""
    futures: list[Future[object]] = [Future() for _ in tasks[1:]]
    for task, future in zip(tasks[1:], futures, strict=True):
        start(partial(_settle, future, task))
    try:
        if tasks:
            tasks[0]()
    finally:
        if futures:
            wait(futures)
    for future in futures:
        future.result()


def _settle(future: Future[object], task: Task) -> None:
    try:
        future.set_result(task())
    except Exception as error:
        future.set_exception(error)


def _serve(inbox: SimpleQueue[Task]) -> None:
    while True:
        try:
            task = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # a task is on its way
                continue
            return
        task()
        del task  # it may hold a model that has been replaced
        _idle.append(inbox)
