"""Replicas, as real processes, are restarted one after the other."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support.clients import KINDS, make_client
from support.replicas import answer, model_of, needs_loopback_range
from support.server import ServerProcess, wait_until

pytestmark = needs_loopback_range


def test_a_rolling_restart_under_load_fails_no_call(tmp_path):
    """The second replica begins with two workers. Each process serves a value of its own."""
    seen, done, rush = {kind: set() for kind in KINDS}, threading.Event(), threading.Event()

    def start(value, host, port, workers):
        model_of(value).save(path := tmp_path / f"{value}.ragbag")
        return stack.enter_context(ServerProcess(path, "--host", host, "--port", port, "--workers", workers))

    def call(kind):
        with make_client(kind, f"ipv4:127.0.0.2:{port},127.0.0.3:{port}") as client:
            while not done.is_set():
                rush.wait(0.1)  # leaves the cores to a server that is starting
                seen[kind].add(answer(client))

    def stop(server):
        rush.set()
        assert server.stop() == 0
        rush.clear()

    def wait_for(*values):
        wait_until(
            lambda: all({*values} <= each for each in seen.values()) or any(c.done() for c in callers), values
        )

    with ExitStack() as stack, ThreadPoolExecutor(2 * len(KINDS)) as threads:
        first = start(1, "127.0.0.2", 0, 1)
        port = first.address.rpartition(":")[2]
        second = start(2, "127.0.0.3", port, 2)
        callers = [threads.submit(call, kind) for kind in 2 * KINDS]
        try:
            wait_for(1, 2)
            stop(first)
            start(3, "127.0.0.2", port, 1)
            stop(second)
            start(4, "127.0.0.3", port, 1)
            wait_for(3, 4)
        finally:
            done.set()
        for caller in callers:
            caller.result()
