"""Loads one model, and reloads it when asked or when its files change."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.loading.memory import beside_other_loads
from ragbag.server.announcing import report_graph, report_placement
from ragbag.server.breaking import breaking_changes, summary
from ragbag.server.hosts import Host
from ragbag.server.logs import about_model
from ragbag.server.metrics import ModelState
from ragbag.server.settings import Settings
from ragbag.server.watch import Watch

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ModelSource:
    path: Path
    # Returns what the host installs. It runs on another thread, at the start and for each reload.
    load: Callable[[], Any]
    key_files: Sequence[Path] = ()


class _Refused(RagbagError):
    pass


class Loader:
    """Each has a thread of its own, so that one that is slow, or waits for a disk, delays no other."""

    def __init__(
        self,
        name: str,
        source: ModelSource,
        host: Host,
        settings: Settings,
        state: ModelState,
        *,
        watch: bool,
    ) -> None:
        self.name, self.source = name, source
        self._host, self._settings, self._state, self._watch = host, settings, state, watch
        self._files = Watch(source.path, source.key_files)
        self._wanted = threading.Event()
        self._loading = threading.Lock()
        self._is_stopped = False

    def start(self, tell: Callable[[Description | Exception], object]) -> None:
        """`tell` gets the outcome of the first load, and any error that ends the thread."""
        self._wanted.clear()
        threading.Thread(target=self._run, args=(tell,), name="ragbag-load", daemon=True).start()

    def ask_for_reload(self) -> None:
        self._wanted.set()

    def stop(self) -> bool:
        """No further load begins. Returns whether one is under way."""
        self._is_stopped = True
        return self._loading.locked()

    def _run(self, tell: Callable[[Description | Exception], object]) -> None:
        try:
            with about_model(self.name if self._settings.names else None):
                with self._loading:
                    if self._is_stopped:
                        return
                    first = self._load()
                    self._serve(first)
                tell(first)
                self._follow()
        except Exception as error:
            tell(error)

    def _follow(self) -> None:
        while not self._is_stopped:
            if self._wanted.wait(_POLL_SECONDS) or (self._watch and self._files.has_news()):
                self._wanted.clear()
                with self._loading:
                    if not self._is_stopped:
                        self._reload()

    def _load(self) -> Description:
        with beside_other_loads():
            with self._files.loading():
                model = self.source.load()
            description = self._host.install(self.name, model, self._approve)
            del model
            gc.collect()  # frees the old model, if it lies in a cycle
        return description

    def _approve(self, new: Description) -> None:
        old = self._state.description
        if self._settings.strict_reload and old and (changes := breaking_changes(old, new)):
            raise _Refused(
                f"--strict-reload refuses revision {new.revision}, since {summary(changes)}. "
                "Restart the server to serve it."
            )

    def _serve(self, new: Description) -> None:
        old, self._state.description = self._state.description, new
        report_placement(new, old)
        report_graph(new)

    def _reload(self) -> None:
        old, started_at = self._state.description, time.monotonic()
        assert old
        try:
            new = self._load()
        except Exception as error:
            if not self._is_stopped:
                self._state.reloads["refused" if isinstance(error, _Refused) else "failed"] += 1
                unforeseen = not isinstance(error, RagbagError | OSError)
                log.error(
                    "reload failed, so revision %s still serves: %s", old.revision, error, exc_info=unforeseen
                )
        else:
            self._serve(new)
            changes = breaking_changes(old, new)
            self._state.reloads["breaking" if changes else "ok"] += 1
            if changes:
                log.warning(
                    "requests that revision %s answered may now fail or get other shapes, since %s. "
                    "--strict-reload refuses such a revision.",
                    old.revision,
                    summary(changes),
                )
            seconds = time.monotonic() - started_at
            log.info("reloaded in %.2f s: revision %s replaces %s", seconds, new.revision, old.revision)
            return
        gc.collect()  # frees what the load left
