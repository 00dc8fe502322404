"""Reload, workers and shutdown, with `ragbag serve` as a real process."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support.processes import (
    checkpoint_of,
    first_checkpoint,
    is_running,
    needs_proc,
    read,
    served_value,
    under_load,
    with_one_worker_and_two,
    workers_of,
)
from support.served import served_model
from support.server import PATIENCE, ServerProcess, wait_until

import ragbag
from ragbag.loading.placement import Placement
from ragbag.runtime.options import RunOptions
from ragbag.server import shared_model

HELD = [sys.executable, "-m", "support.held", "serve"]
MIB = 1 << 20


@pytest.fixture
def path(tmp_path):
    return first_checkpoint(tmp_path)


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
    recipe = shared_model.Recipe(RunOptions(threads=asked), Placement.SHARED_MEMORY)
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
    assert "unanswered requests are dropped: 1" in server.output
    assert "Traceback" not in server.output
    assert "a kernel ran while Python exited" not in server.output


EARLY_SIGHUPS = """
import os, runpy, signal, sys

def hang_up_on_import(event, arguments):
    if event == "import" and arguments[0] in ("typer", "numpy", "grpc"):
        print("SIGHUP on importing", arguments[0], flush=True)
        os.kill(os.getpid(), signal.SIGHUP)

signal.signal(signal.SIGHUP, signal.SIG_DFL)
sys.addaudithook(hang_up_on_import)
runpy.run_module("ragbag", run_name="__main__")
"""


def test_sighup_before_the_first_load_is_ignored(path):
    with ServerProcess(path, command=[sys.executable, "-c", EARLY_SIGHUPS, "serve"]) as server:
        assert set(re.findall(r"SIGHUP on importing (\w+)", server.output)) == {"typer", "numpy", "grpc"}
        assert server.reload().startswith("reloaded")


SLOW_LOAD = """
import pathlib, sys, time
from ragbag.cli.main import main
from ragbag.loading.options import LoadOptions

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


def test_no_request_and_no_reload_waits_for_a_calibration(path):
    with (
        ServerProcess(path, "--workers", 2, "--log-level", "debug") as server,
        server.client() as client,
    ):
        calibrations = server.output.count("calibrating")
        assert server.output.count("calibrating the cost of searching int8") == 2
        client.top_k("a", np.ones(64))
        served_model().save(path.with_name("next"))
        path.with_name("next").replace(path)
        assert server.reload().startswith("reloaded")
        for name, table in client.tables.items():
            client.top_k(name, np.ones(table.dim))
        for layer in client.rnns:
            client.encode(layer, [[1, 2]], table="item")
        assert server.output.count("calibrating") == calibrations


SHORT_OF_MEMORY = """
import pathlib, sys
from ragbag.cli.main import main
from ragbag.loading import memory

memory.available_memory = lambda: 0 if pathlib.Path(sys.argv[2]).with_name("short").exists() else 1 << 30
main()
"""


def test_a_reload_that_moves_the_tables_says_where_they_are(path):
    command = [sys.executable, "-c", SHORT_OF_MEMORY, "serve"]
    with ServerProcess(path, "--workers", 2, "--metrics-port", 0, command=command) as server:

        def placement():
            samples = [sample for sample in server.samples() if sample.name == "ragbag_tables_placement"]
            with server.client() as client:
                described = client.describe().placement
            assert [sample.labels["place"] for sample in samples if sample.value] == [described]
            return described

        assert placement() == "memory"
        path.with_name("short").touch()
        server.reload()
        assert re.search("WARNING .* on disk, since they did not fit", server.output)
        assert placement() == "disk"
        path.with_name("short").unlink()
        server.reload()
        assert "in memory again" in server.output
        assert placement() == "memory"
