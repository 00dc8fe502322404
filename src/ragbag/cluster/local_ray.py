"""A Ray on this machine that stays on loopback.

A process of its own starts it, and shuts it down when its input ends. So Ray stops in good order, and its
files go, however the command ends. Killed along with the command, its agents would linger for a minute.
"""

import contextlib
import logging
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ragbag.core.errors import Unavailable

# Ray reaches out by default, even with usage statistics off.
LOOPBACK = {
    # Despite its name, on every system: use 127.0.0.1, and seek no route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray may still report that reporting is off. It cannot send anything to this.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
}
# The least that Ray accepts. No rows pass through its object store.
OBJECT_STORE_BYTES = 80 << 20
# Ray's sockets lie about 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_DIR = 16
_READY, _FAILED = "ray is at ", "ray failed: "


@contextlib.contextmanager
def local_ray(processes: int) -> Iterator[tuple[str, Path]]:
    """Yields its address, and a folder in TMPDIR that goes when Ray does.

    Ray must not be imported yet, since it reads the environment then.
    """
    # Whoever reaches Ray's ports can run code, so other users of this machine are locked out.
    os.environ.update(LOOPBACK, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    folder = Path(tempfile.gettempdir(), f"ragbag-{secrets.token_hex(8)}")
    command = [sys.executable, "-P", "-m", __name__, str(processes), str(folder)]
    # In a session of its own, so that Ctrl-C does not stop the shards before the server has drained.
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as owner:
        news = next((line for line in owner.stdout or () if line.startswith((_READY, _FAILED))), "")
        if not news.startswith(_READY):
            raise Unavailable(
                f"Ray cannot start: {news.removeprefix(_FAILED).strip() or 'its process ended.'}"
            )
        yield news.removeprefix(_READY).strip(), folder


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    short = parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp"
    return tempfile.TemporaryDirectory(prefix="ragbag-", dir=short, ignore_cleanup_errors=True)


def scratch_home(folder: str) -> dict[str, str]:
    """The environment for a home with the file without which Ray asks metadata services where it runs."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}


def _own_ray(processes: int, scratch: str) -> None:
    os.environ.update(LOOPBACK | scratch_home(scratch))
    import ray

    try:
        context = ray.init(
            address="local",
            num_cpus=processes,
            num_gpus=0,
            resources={"TPU": 0},  # looking for these asks a metadata service too
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=scratch,
        )
        news = _READY + context.address_info["gcs_address"]  # type: ignore[attr-defined]
    except Exception as error:
        news = _FAILED + " ".join(str(error).split())
    try:
        with contextlib.suppress(BrokenPipeError):  # the command has already ended
            os.write(sys.stdout.fileno(), f"\n{news}\n".encode())
        sys.stdin.read()
    finally:
        ray.shutdown(wait_for_processes=True)


if __name__ == "__main__":
    os.mkdir(sys.argv[2], 0o700)
    try:
        with scratch_folder() as scratch:
            _own_ray(int(sys.argv[1]), scratch)
    finally:
        shutil.rmtree(sys.argv[2], ignore_errors=True)
