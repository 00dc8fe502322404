"""Notices that the TLS files were renewed."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ragbag.core.errors import RagbagError
from ragbag.server.settings import Settings
from ragbag.wire.tls import Identity

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Renewal:
    """Make it before the server reads the files, so that no change falls between the two."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._files = [file for file in (settings.tls_cert, settings.tls_key, settings.tls_client_ca) if file]
        self._tried = self._last_seen = self._contents()

    @contextmanager
    def followed(self, renew: Callable[[Identity], None]) -> Iterator[None]:
        stopped = threading.Event()

        def follow() -> None:
            while not stopped.wait(POLL_SECONDS):
                self.poll(renew)

        if self._files:
            threading.Thread(target=follow, name="ragbag-renewal", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def poll(self, renew: Callable[[Identity], None]) -> None:
        """Acts once the files differ from those last tried, and have been still since the last call."""
        before, self._last_seen = self._last_seen, self._contents()
        if before != self._last_seen or before == self._tried:
            return
        self._tried = before
        try:
            if identity := self._settings.identity():
                renew(identity)
        except (RagbagError, OSError) as error:
            log.error("the TLS files have changed, but the old ones stay in use: %s", error)
        else:
            log.info("the TLS files have changed, and new connections use them")

    def _contents(self) -> list[bytes | None]:
        """They are small, and contents show a swap of links as well as a write."""
        return list(map(_content, self._files))


def _content(file: Path) -> bytes | None:
    try:
        return file.read_bytes()
    except OSError:
        return None
