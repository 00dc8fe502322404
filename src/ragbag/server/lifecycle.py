"""A server's life as a command: load, announce, reload on SIGHUP or a changed file, and drain on SIGTERM."""

import logging
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from queue import Empty, SimpleQueue

from ragbag.core.description import Description
from ragbag.core.errors import quoted
from ragbag.server.announcing import start_up_line
from ragbag.server.hosts import Host, ThisProcess
from ragbag.server.metrics import Metrics
from ragbag.server.ports import reserve_port
from ragbag.server.reloading import Loader, ModelSource
from ragbag.server.renewal import Renewal
from ragbag.server.scrapes import MetricsSocket, metrics_port
from ragbag.server.settings import Settings, address_of
from ragbag.server.tuning import tune_process

log = logging.getLogger(__name__)

# A first load that takes longer is announced.
_PATIENCE = 0.5


class Interrupted(BaseException):
    """The server stopped during a load or a kernel. That thread goes on, so leave with `os._exit`."""


def serve_models(
    sources: Mapping[str, ModelSource],
    settings: Settings,
    *,
    watch: bool = False,
    start_host: Callable[[Settings], Host] = ThisProcess,
) -> None:
    """Serves a source for each of the settings' models until SIGTERM or SIGINT. Call it on the main thread.

    An engine is dropped once it has been replaced and its last request is answered.
    """
    events: SimpleQueue[object] = SimpleQueue()  # the one queue that a signal handler may use
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: events.put(number)))
        scrapes, renewal = None, Renewal(settings)
        if settings.http_port is not None:
            scrapes = stack.enter_context(closing(MetricsSocket()))
            held = stack.enter_context(reserve_port(settings.host, settings.http_port, "--http-port"))
            port = held.getsockname()[1]
            settings = replace(
                settings, http_port=port, http_port_is_reserved=True, metrics_socket=scrapes.descriptor
            )
        host = start_host(settings)
        stack.callback(host.stop)
        stack.enter_context(renewal.followed(host.renew))
        tune_process()
        metrics = Metrics(settings, host)
        if settings.metrics_port is not None:
            served = metrics_port(settings.host, settings.metrics_port, metrics, lambda: metrics.ready)
            print(f"metrics on http://{stack.enter_context(served)}/metrics", flush=True)
        if scrapes:
            scrapes.answer_with(metrics)
            scheme = "https" if settings.tls_cert else "http"
            print(f"HTTP on {scheme}://{address_of(settings.host, port)}", flush=True)
        loaders = [
            Loader(name, source, host, settings, metrics.models[name], watch=watch)
            for name, source in sources.items()
        ]
        try:
            if lines := _load_in_turn(loaders, events, host.address, settings):
                metrics.ready = True
                print(*lines, sep="\n", flush=True)
                _next_event(loaders, events)
        finally:
            is_loading = any([loader.stop() for loader in loaders])  # noqa: C419 (each must stop)
        metrics.ready = False
        delay = f" in {settings.stop_delay:g} s" if settings.stop_delay else ""
        log.info("stopping: new requests are refused%s, and accepted ones answered", delay)
        host.stop()
    log.info("stopped")
    if is_loading or host.is_computing:
        raise Interrupted


def _load_in_turn(
    loaders: list[Loader], events: SimpleQueue[object], address: str, settings: Settings
) -> list[str]:
    """The start-up lines, or none if told to stop. The order decides who gets memory, if it is short."""
    lines = []
    for loader in loaders:
        loader.start(events.put)
        try:
            event = _next_event(loaders, events, _PATIENCE)
        except Empty:
            log.info("listening on %s, and not ready until %s is loaded", address, quoted(loader.source.path))
            event = _next_event(loaders, events)
        if not isinstance(event, Description):
            return []
        lines.append(start_up_line(loader.name, event, address, settings))
    return lines


def _next_event(loaders: list[Loader], events: SimpleQueue[object], timeout: float | None = None) -> object:
    """What a first load gave, or the signal to stop."""
    while True:
        try:
            # A signal that another thread takes does not interrupt this wait.
            event = events.get(timeout=timeout or _PATIENCE)
        except Empty:
            if timeout:
                raise
            continue
        if isinstance(event, Exception):
            raise event
        if event != signal.SIGHUP:
            return event
        for loader in loaders:
            loader.ask_for_reload()
