"""A server's life as a command: load, announce, reload on SIGHUP or a changed file, and drain on SIGTERM."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from ragbag.core.description import Description
from ragbag.core.errors import CheckpointError, RagbagError, listed, quoted
from ragbag.core.protocol import Engine
from ragbag.server.metrics import Metrics, Workers
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.server.tuning import tune_process
from ragbag.server.watch import Watch, fingerprint

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Interrupted(BaseException):
    """The server stopped during a load. That thread cannot be stopped, so leave with `os._exit`."""


class Host(Workers, Protocol):
    """What listens on the port: this process, or a pool of workers."""

    address: str

    def install(self, model: Any) -> Description:
        """Serves what the load function returned. If it raises, the earlier model still serves."""

    def stop(self) -> None: ...


class _ThisProcess:
    restarts = 0

    def __init__(self, settings: Settings) -> None:
        self._server = Server(settings)
        self.address = self._server.address
        self.all_counts: Sequence[Any] = [self._server.counts]
        self.pids: Sequence[int] = [os.getpid()]

    def install(self, model: Engine) -> Description:
        self._server.swap(model)
        return model.description

    def stop(self) -> None:
        self._server.stop()


def run_server(
    load: Callable[[], Any],
    settings: Settings,
    *,
    source: Path,
    watch: bool = False,
    start_host: Callable[[Settings], Host] = _ThisProcess,
) -> None:
    """Serves the Engine that `load` returns until SIGTERM or SIGINT. Call it on the main thread.

    `load` runs on another thread, at the start and for each reload. An engine is dropped once it has been
    replaced and its last request is answered.
    """
    events: SimpleQueue[object] = SimpleQueue()  # the one queue that a signal handler may use
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: events.put(number)))
        host = start_host(settings)
        stack.callback(host.stop)
        tune_process()
        metrics = Metrics(settings.name, host)
        if settings.metrics_port is not None:
            address = stack.enter_context(metrics.served(settings.host, settings.metrics_port))
            print(f"metrics on http://{address}/metrics", flush=True)
        loader = _Loader(load, host, settings, source, metrics, events)
        loader.follow(Watch(source) if watch else None)
        metrics.ready = False
        log.info("stopping: new requests are refused, and accepted ones answered")
        host.stop()
    log.info("stopped")
    if loader.busy:
        raise Interrupted


class _Loader:
    def __init__(
        self,
        load: Callable[[], Any],
        host: Host,
        settings: Settings,
        source: Path,
        metrics: Metrics,
        events: SimpleQueue[object],
    ) -> None:
        self._load = load
        self._host = host
        self._settings = settings
        self._source = source
        self._metrics = metrics
        self._events = events
        self._started_at = 0.0
        self.busy = False

    def follow(self, watch: Watch | None) -> None:
        """Loads, and reloads when asked, until told to stop."""
        wanted = silent = True
        while True:
            if wanted and not self.busy:
                if watch:
                    watch.note_attempt()
                wanted, self.busy, self._started_at = False, True, time.monotonic()
                threading.Thread(target=self._load_and_install, name="ragbag-load", daemon=True).start()
            event = None
            with suppress(Empty):
                event = self._events.get(timeout=_POLL_SECONDS)
            if event in (signal.SIGTERM, signal.SIGINT):
                return
            if isinstance(event, Description | Exception):
                self.busy = False
                self._report(event)
                del event
                gc.collect()  # frees what a failed load left, or the old model, if it lies in a cycle
            elif event == signal.SIGHUP or (watch and watch.has_news()):
                wanted = True
            elif silent and self._metrics.model is None:
                silent = False
                log.info(
                    "listening on %s, and not ready until %s is loaded",
                    self._host.address,
                    quoted(self._source),
                )

    def _load_and_install(self) -> None:
        try:
            before = fingerprint(self._source)
            model = self._load()
            if fingerprint(self._source) != before:
                raise CheckpointError(
                    f"{quoted(self._source)} changed while it was read. Write it under another name, and "
                    "rename it when it is complete."
                )
            self._events.put(self._host.install(model))
        except Exception as error:
            self._events.put(error)

    def _report(self, outcome: Description | Exception) -> None:
        metrics, serving = self._metrics, self._metrics.model
        if isinstance(outcome, Exception):
            if serving is None:
                raise outcome
            metrics.reloads["failed"] += 1
            unforeseen = None if isinstance(outcome, RagbagError) else outcome
            log.error(
                "reload failed, so revision %s still serves: %s",
                serving.revision,
                outcome,
                exc_info=unforeseen,
            )
            return
        metrics.model, metrics.ready = outcome, True
        if serving is None:
            print(_start_up_line(outcome, self._host.address, self._settings), flush=True)
        else:
            metrics.reloads["ok"] += 1
            seconds = time.monotonic() - self._started_at
            log.info(
                "reloaded in %.2f s: revision %s replaces %s", seconds, outcome.revision, serving.revision
            )
            if gone := [name for name in (*serving.features, *serving.lstms) if not _has(outcome, name)]:
                log.warning("the new revision no longer has %s", listed(gone))


def _has(model: Description, name: str) -> bool:
    return name in model.features or name in model.lstms


def _start_up_line(model: Description, address: str, settings: Settings) -> str:
    security = "mutual TLS" if settings.tls_client_ca else "TLS" if settings.tls_cert else "no TLS"
    facts = [
        f"revision {model.revision}",
        f"ISA {model.isa}",
        f"reduce_range {'on' if model.reduce_range else 'off'}",
        f"{settings.workers} worker{'s' * (settings.workers != 1)}",
        security,
    ]
    line = f"serving {quoted(settings.name)} on {address} ({', '.join(facts)})"
    if assumed := [name for name in model.features if name in model.assumed_pooling]:
        line += f'; pooling "sum" is assumed for {listed(assumed)}: set it with --pooling'
    return line
