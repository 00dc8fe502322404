"""Joins a Ray cluster, or starts a Ray on this machine that stays on loopback."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ragbag.core.errors import InvalidRequest, Unavailable, quoted

# Ray's sockets lie about 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_DIR = 16
# The least that Ray accepts. No rows pass through its object store.
OBJECT_STORE_BYTES = 80 << 20
_CONNECT_TIMEOUT = 5.0
# Once Ray's head is gone, calls to it block for a minute.
CLOSE_TIMEOUT = 15.0


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InvalidRequest("--shards needs Ray, which is not installed. Run: pip install 'ragbag[ray]'")


def loopback_environment(home: Path) -> dict[str, str]:
    """What keeps Ray's processes from reaching out, which they do even with usage statistics off."""
    # Without this file, Ray asks the clouds' metadata services where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
        # Despite its name, on every system: use 127.0.0.1, and seek no route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        # Ray may still report that reporting is off. It cannot send anything to this.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere:",
    }


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    return tempfile.TemporaryDirectory(
        prefix="ragbag-",
        dir=parent if len(parent) <= _LONGEST_TEMP_DIR else "/tmp",
        ignore_cleanup_errors=True,
    )


class RaySession:
    """Ray is started and stopped by a thread of its own.

    On the main thread it would take over SIGTERM while it starts. The thread lives on,
    because Linux ends Ray's processes when the thread that started them ends.
    """

    def __init__(self, address: str | None, processes: int) -> None:
        if address is not None and address != "auto":
            _check_reachable(address)
        self._ray = _local_ray(processes) if address is None else _connected({}, address=address)
        self._is_joined = address is not None
        self._thread = threading.Thread(target=self._hold, name="ragbag-ray", daemon=True)
        self._opened: Future[None] = Future()
        self._closing = threading.Event()

    def __enter__(self) -> None:
        self._thread.start()
        self._opened.result()

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT if self._is_joined else None)

    def _hold(self) -> None:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._ray)
            except Exception as error:
                self._opened.set_exception(error)
                return
            self._opened.set_result(None)
            self._closing.wait()


@contextlib.contextmanager
def _local_ray(processes: int) -> Iterator[None]:
    with scratch_folder() as scratch:
        # Whoever reaches Ray's ports can run code, so other users of this machine are locked out.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        with _connected(
            loopback_environment(Path(scratch)),
            address="local",
            num_cpus=processes,
            num_gpus=0,
            resources={"TPU": 0},  # looking for these asks a metadata service too
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            _temp_dir=scratch,
        ):
            yield


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and int(port) < 65_536):
        raise InvalidRequest(
            f'--ray-address is {quoted(address)}, but must be the head node\'s host:port, or "auto".'
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"no Ray answers at {quoted(address)} ({error}). Check --ray-address.") from None


@contextlib.contextmanager
def _connected(environment: Mapping[str, str], **options: Any) -> Iterator[None]:
    home = os.environ.get("HOME")
    # Otherwise a call that came after the shutdown would start a new Ray, with Ray's own defaults.
    os.environ.update(environment, RAY_ENABLE_AUTO_CONNECT="0")
    import ray  # which reads the environment

    try:
        try:
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:
            verb = "start" if options["address"] == "local" else f"be joined at {quoted(options['address'])}"
            raise Unavailable(f"Ray cannot {verb}: {' '.join(str(error).split())}") from None
        finally:
            if home is not None:
                os.environ["HOME"] = home
        yield
    finally:
        ray.shutdown(wait_for_processes=True)
