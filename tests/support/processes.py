"""A tiny model that shows its revision in every reply, and views of a server's processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from support.server import wait_until

with_one_worker_and_two = pytest.mark.parametrize("workers", [1, 2])
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def checkpoint_of(value, rows=64):
    return save({name: np.full((rows, 64), value, np.float32) for name in ("a.weight", "b.weight")})


def first_checkpoint(folder):
    (folder / "model.safetensors").write_bytes(checkpoint_of(1))
    return folder / "model.safetensors"


def served_value(client):
    """The one value that fills a reply from both tables."""
    (value,) = np.unique(client.lookup({"a": [0, 63], "b": [63, 0]}).matrix)
    return value


@contextmanager
def under_load(server, retries=0):
    """Yields the values that unary and stream callers see. Any error or mixed reply fails the test."""
    seen, done = [], threading.Event()

    def call(stream):
        with server.client(stream=stream, retries=retries) as client:
            while not done.wait(0.002):
                seen.append((stream, served_value(client)))

    with ThreadPoolExecutor(2) as threads:
        callers = [threads.submit(call, stream) for stream in (False, True)]

        def wait_for(value):
            start = len(seen)
            wanted = {(False, value), (True, value)}
            wait_until(lambda: wanted <= set(seen[start:]) or any(c.done() and c.result() for c in callers))

        try:
            yield wait_for
        finally:
            done.set()
        for caller in callers:
            caller.result()


def workers_of(server):
    tasks = Path(f"/proc/{server.pid}/task").iterdir()
    return {int(pid) for task in tasks for pid in read(task / "children").split()}


def read(path):
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def state_of(pid):
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1]


def is_running(pid):
    return state_of(pid) not in ("", "Z")
