"""`--workers 2` on a machine in trouble, as real processes."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import pytest
from support.processes import (
    checkpoint_of,
    first_checkpoint,
    needs_proc,
    served_value,
    state_of,
    workers_of,
)
from support.server import ServerProcess, wait_until

pytestmark = needs_proc

FLAGS = "--workers", 2, "--metrics-port", 0
# Python tries each of these for a temporary file. The server's own view of them becomes read-only.
READ_ONLY = """for folder in /tmp /var/tmp /usr/tmp "$PWD" "$TMPDIR"; do
    [ -d "$folder" ] || continue
    mount --rbind "$folder" "$folder" && mount -o remount,bind,ro "$folder" || exit 1
done; cd "$PWD" """
# The supervisor soon gives up on a worker that a file "frozen-PID" names, and on no other.
# While a file named "hold" exists, a new worker freezes before it imports anything.
IMPATIENT = """
import pathlib, subprocess, sys, types
from ragbag.cli.main import main
from ragbag.server import slot

FREEZE = "import os, signal, sys; os.kill(os.getpid(), signal.SIGSTOP); os.execv(sys.argv[1], sys.argv[1:])"

def reply(self, reply=slot.Slot.reply):
    is_frozen = pathlib.Path(sys.argv[2]).with_name(f"frozen-{self.process.pid}").exists()
    slot._LONGEST_SILENCE = 0.2 if is_frozen else 60
    try:
        return reply(self)
    finally:
        slot._LONGEST_SILENCE = 60

def start(command, start=subprocess.Popen, **options):
    is_held = pathlib.Path(sys.argv[2]).with_name("hold").exists()
    return start([sys.executable, "-Sc", FREEZE] * is_held + command, **options)

slot.Slot.reply = reply
slot.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": start})
main()
"""


@pytest.fixture
def path(tmp_path):
    return first_checkpoint(tmp_path)


def server_with_mounts(mounts, path, scratch):
    """`mounts` is a shell command, which only the server sees the effects of."""
    scratch.mkdir()
    script = f'unset TEMP TMP; export TMPDIR="$0"; {mounts} && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, scratch]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and mount, and the right to use them")
    return ServerProcess(path, *FLAGS, command=[*private, sys.executable, "-m", "ragbag", "serve"])


def assert_serves_and_reloads(server, path):
    with server.client(retries=0) as client:
        assert served_value(client) == 1
        path.write_bytes(checkpoint_of(2))
        assert server.reload().startswith("reloaded")
        assert served_value(client) == 2
    assert server.metric("ragbag_requests_total", status="OK") == 2
    assert server.metric("ragbag_worker_restarts_total") == 0


def test_workers_serve_after_tmpdir_has_filled(path):
    scratch = path.with_name("scratch")
    with server_with_mounts('mount -t tmpfs -o size=64k none "$TMPDIR"', path, scratch) as server:
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            Path(f"/proc/{server.pid}/root{scratch}/filler").write_bytes(bytes(1 << 20))
        assert_serves_and_reloads(server, path)


def test_workers_serve_where_nothing_is_writable(path):
    with server_with_mounts(READ_ONLY, path, path.with_name("scratch")) as server:
        assert_serves_and_reloads(server, path)


@contextmanager
def with_spare_descriptors(pid, spare):
    taken = set(map(int, os.listdir(f"/proc/{pid}/fd")))
    free = (number for number in count() if number not in taken)
    limit = next(islice(free, spare, None)) if spare else 3  # then none is gained by closing one either
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def values_of_all_workers(server):
    with server.client(connections=16, retries=0) as client:
        return {served_value(client) for _ in range(16)}


def frozen_newcomer(server, *others):
    return wait_until(lambda: [pid for pid in workers_of(server) - set(others) if state_of(pid) == "T"])[0]


def test_reloads_and_replacements_outlast_a_lack_of_descriptors_and_a_frozen_worker(path):
    with ServerProcess(path, *FLAGS, command=[sys.executable, "-c", IMPATIENT, "serve"]) as server:
        healthy, frozen = workers_of(server)
        outcomes = []
        # Each step of a reload, in turn, is the one that finds no descriptor.
        for pid, spare in [(healthy, 0), *((server.pid, spare) for spare in range(6))]:
            with with_spare_descriptors(pid, spare):
                outcomes.append(server.reload())
        assert all("many open files" in outcome for outcome in outcomes[:2])

        path.write_bytes(checkpoint_of(2))
        path.with_name("hold").touch()
        path.with_name(f"frozen-{frozen}").touch()
        os.kill(frozen, signal.SIGSTOP)
        wait_until(lambda: state_of(frozen) == "T")
        outcomes.append(server.reload())
        assert f"worker {frozen} did not answer" in outcomes[-1]
        first = frozen_newcomer(server, frozen)
        assert values_of_all_workers(server) == {1}

        with with_spare_descriptors(server.pid, 0):
            os.kill(first, signal.SIGKILL)
            server.wait_for("could not start.*many open files", 2)
        second = frozen_newcomer(server, frozen, first)
        outcomes.append(server.reload())  # which waits for no newcomer
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCONT):  # as a terminal sends to its group
            os.kill(second, number)
        server.wait_for(f"worker {second} is serving")
        assert values_of_all_workers(server) == {2}

        failed = sum(outcome.startswith("reload failed") for outcome in outcomes)
        assert server.metric("ragbag_reloads_total", outcome="failed") == failed
        assert server.metric("ragbag_reloads_total", outcome="ok") == len(outcomes) - failed
        assert server.metric("ragbag_worker_restarts_total") == server.metric("ragbag_workers") == 2
    assert "Traceback" not in server.output
