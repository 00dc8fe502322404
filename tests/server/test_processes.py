"""Reload, workers and shutdown, with `ragbag serve` as a real process."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from safetensors.numpy import save
from support.server import PATIENCE, ServerProcess, wait_until

import ragbag
from ragbag.runtime.parts import RunOptions
from ragbag.server import shared_model
from ragbag.server.watch import Watch, fingerprint

with_one_worker_and_two = pytest.mark.parametrize("workers", [1, 2])
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

HELD = [sys.executable, "-m", "support.held", "serve"]
MIB = 1 << 20


def checkpoint_of(value, rows=64):
    return save({name: np.full((rows, 64), value, np.float32) for name in ("a.weight", "b.weight")})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(checkpoint_of(1))
    return tmp_path / "model.safetensors"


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


def is_running(pid):
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z")


@with_one_worker_and_two
def test_sighup_swaps_under_load_and_a_bad_file_changes_nothing(path, workers):
    with (
        ServerProcess(path, "--workers", workers, "--metrics-port", 0) as server,
        under_load(server) as wait_for,
    ):
        wait_for(1)
        for value in (2, 3, 2):
            path.write_bytes(checkpoint_of(value))
            assert server.reload().startswith("reloaded")
            wait_for(value)
        for bad in (checkpoint_of(4)[:-100], b"", checkpoint_of(np.nan)):
            path.write_bytes(bad)
            assert server.reload().startswith("reload failed")
            wait_for(2)
        path.unlink()
        assert "model.safetensors" in server.reload()
        assert [server.metric("ragbag_reloads_total", outcome=o) for o in ("ok", "failed")] == [3, 4]
        with server.client() as client:
            assert server.metric("ragbag_model_info", revision=client.revision) == 1
    assert "Traceback" not in server.output


@with_one_worker_and_two
def test_watch_follows_a_bundle_that_is_copied_over_the_mapped_one(tmp_path, workers):
    served, next_one = tmp_path / "served.ragbag", tmp_path / "next.ragbag"
    for file, value in ((served, 1), (next_one, 2)):
        ragbag.load({name: np.full((64, 64), value, np.float32) for name in ("a.weight", "b.weight")}).save(
            file
        )
    flags = "--watch", "--mmap", "--workers", workers
    with ServerProcess(served, *flags) as server, under_load(server) as wait_for:
        content = next_one.read_bytes()
        with served.open("wb", buffering=0) as copy:
            copy.write(content[:5000])
            server.wait_for("reload failed")
            wait_for(1)
            copy.write(content[5000:])
        wait_for(2)
        assert server.output.count("reload failed") == 1


def test_a_change_is_news_once_it_has_settled(tmp_path):
    (tmp_path / "v1").mkdir()
    (tmp_path / "current").symlink_to("v1")
    watch = Watch(tmp_path / "current")
    for content in ("half", "and the rest"):
        (tmp_path / "v1/shard").write_text(content)
        assert not watch.has_news()
    assert watch.has_news()
    watch.note_attempt()
    assert not watch.has_news()


def test_the_shards_beside_an_index_are_watched_too(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text("{}")
    before = fingerprint(index)
    (tmp_path / "server.log").write_text("no part of the model")
    assert fingerprint(index) == before
    (tmp_path / "model-00001-of-00001.safetensors").write_text("new")
    assert fingerprint(index) != before


@needs_proc
@with_one_worker_and_two
def test_there_is_one_copy_of_the_tables_before_and_after_reloads(path, workers):
    with ServerProcess(path, "--dtype", "fp32", "--workers", workers, "--metrics-port", 0) as server:
        with under_load(server) as wait_for:
            wait_for(1)
            without_tables = server.metric("ragbag_memory_bytes")
            for value in (2, 3):
                path.write_bytes(checkpoint_of(value, rows=256 * MIB // 512))
                server.reload()
                wait_for(value)
                wait_until(
                    lambda: 0.7 < (server.metric("ragbag_memory_bytes") - without_tables) / (256 * MIB) < 1.4
                )
        descriptors = [
            str(link.readlink()) for link in Path(f"/proc/{server.pid}/fd").iterdir() if link.exists()
        ]
        assert sum("ragbag-model" in target for target in descriptors) == (workers > 1)
    path.unlink()


@needs_proc
def test_a_client_spreads_over_workers_and_a_dead_one_is_replaced(path):
    with ServerProcess(path, "--workers", 2, "--metrics-port", 0) as server:
        with server.client() as client:
            assert {served_value(client) for _ in range(20)} == {1}
            port = server.address.rpartition(":")[2]
            established = rf"0100007F:{int(port):04X} \S+ 01 "
            assert len(re.findall(established, read("/proc/net/tcp") + read("/proc/net/tcp6"))) >= 8
        path.write_bytes(checkpoint_of(2))
        server.reload()
        path.write_bytes(b"a replacement must not read the file again")
        original = workers_of(server)
        with under_load(server, retries=10) as wait_for:
            for replaced, pid in enumerate(original, start=1):
                os.kill(pid, signal.SIGKILL)
                server.wait_for(r"worker \d+ is serving", replaced)
                wait_for(2)
        assert len(workers_of(server) - original) == 2
        assert server.metric("ragbag_worker_restarts_total") == server.metric("ragbag_workers") == 2
        assert server.metric("ragbag_requests_total", status="OK") > 20


@pytest.mark.parametrize(("asked", "workers", "threads"), [(None, 2, 2), (None, 8, 1), (3, 2, 3)])
def test_workers_divide_the_available_cores(monkeypatch, asked, workers, threads):
    monkeypatch.setattr(shared_model, "available_threads", lambda: 4)
    recipe = shared_model.Recipe(RunOptions(threads=asked), in_memory=True)
    assert recipe.for_each_of(workers).options.threads == threads


@needs_proc
def test_no_worker_outlives_a_killed_parent(path):
    with ServerProcess(path, "--workers", 2) as server:
        workers = workers_of(server)
        assert len(workers) == 2
        server.process.kill()
        wait_until(lambda: not any(map(is_running, workers)), "the workers to end")


@with_one_worker_and_two
def test_a_taken_port_is_an_error_even_if_its_owner_would_share(path, workers):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        command = [sys.executable, "-m", "ragbag", "serve", path, f"--workers={workers}"]
        run = subprocess.run(
            [*command, f"--port={owner.getsockname()[1]}"], capture_output=True, text=True, timeout=PATIENCE
        )
    assert (run.returncode, run.stderr.count("\n")) == (2, 1)
    assert "Address already in use" in run.stderr


def held_server(path, *flags, **options):
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])])
    hold = path.with_name("hold")
    hold.touch()
    return hold, ServerProcess(
        path, *flags, command=HELD, env={"HOLD": str(hold), "PYTHONPATH": search_path}, **options
    )


def health_of(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


def test_sigterm_turns_not_ready_answers_the_queue_and_exits_zero(path):
    hold, server = held_server(path, "--metrics-port", 0)
    with server, ThreadPoolExecutor(3) as threads, grpc.insecure_channel(server.address) as channel:
        clients = [server.client(stream=stream, retries=0) for stream in (False, False, True)]
        asked = [threads.submit(served_value, client) for client in clients]
        wait_until(lambda: server.metric("ragbag_queued_requests") == 3)
        assert health_of(channel) == "SERVING"
        server.process.terminate()
        wait_until(lambda: health_of(channel) == "NOT_SERVING")
        assert server.metric("ragbag_ready") == 0
        for client in clients:
            with pytest.raises(ragbag.Unavailable, match="shutting down"):
                served_value(client)
        hold.unlink()
        assert [reply.result() for reply in asked] == [1, 1, 1]
        assert server.process.wait(PATIENCE) == 0
    assert "Traceback" not in server.output


def test_a_drain_gives_up_at_its_timeout(path):
    _, server = held_server(path, "--metrics-port", 0, "--drain-timeout", 0.1)
    with server, server.client(retries=0) as client, ThreadPoolExecutor(1) as threads:
        asked = threads.submit(served_value, client)
        wait_until(lambda: server.metric("ragbag_queued_requests") == 1)
        assert server.stop() == 0
        assert isinstance(asked.exception(), ragbag.Unavailable)


SLOW_LOAD = """
import pathlib, sys, time
from ragbag.cli.main import main
from ragbag.runtime.loading import LoadOptions

def load_slowly(options, source, load=LoadOptions.load, **rest):
    model = load(options, source, **rest)
    print("has read the file", flush=True)
    while source.with_name("hold").exists():
        time.sleep(0.01)
    return model

LoadOptions.load = load_slowly
main()
"""


def test_a_loading_server_is_not_ready_and_stops_when_told(path):
    path.with_name("hold").touch()
    with ServerProcess(path, command=[sys.executable, "-c", SLOW_LOAD, "serve"], wait=False) as server:
        with grpc.insecure_channel(server.wait_for(r"listening on (\S+), and not ready")[1]) as channel:
            assert health_of(channel) == "NOT_SERVING"
        assert server.stop() == 0


def test_a_file_that_changes_while_it_is_read_is_not_served(path):
    with ServerProcess(path, command=[sys.executable, "-c", SLOW_LOAD, "serve"]) as server:
        path.with_name("hold").touch()
        path.write_bytes(checkpoint_of(2))
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("has read the file", 2)
        path.write_bytes(checkpoint_of(3, rows=65))
        path.with_name("hold").unlink()
        server.wait_for("reload failed.*changed while it was read")
        with server.client() as client:
            assert served_value(client) == 1
