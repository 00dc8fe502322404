"""This process's connection to Ray."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from importlib.util import find_spec

from ragbag.core.errors import InvalidRequest, Unavailable, quoted

_CONNECT_TIMEOUT = 5.0


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InvalidRequest("--shards needs Ray. Run pip install '.[ray]' in ragbag's source folder.")


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    # Otherwise a call that came after the shutdown would start a new Ray, with Ray's own defaults.
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
    import ray  # which reads the environment

    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        cause = " ".join(str(error).split())
        raise Unavailable(f"Ray cannot be joined at {quoted(address)}: {cause}") from None
    try:
        yield
    finally:
        ray.shutdown()


def check_reachable(address: str) -> None:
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
