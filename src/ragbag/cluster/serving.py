"""`ragbag serve --shards`: the ordinary server in front of a router, with its shards on Ray.

Each revision of each model gets its own actors and its own router. A reload swaps routers, and the old
actors stop once the old router has answered its last request.
"""

import contextlib
import logging
import signal
import sys
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from ragbag.cluster import session
from ragbag.cluster.local_ray import local_ray
from ragbag.cluster.report import plan_report
from ragbag.cluster.router import Router
from ragbag.cluster.tls import link_options
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.formats.bundle import Bundle
from ragbag.formats.checkpoint import Checkpoint
from ragbag.kernels.cpu import available_threads
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import load_warnings
from ragbag.server.lifecycle import Interrupted, serve_models
from ragbag.server.logs import about_model
from ragbag.server.ports import free_host
from ragbag.server.reloading import ModelSource
from ragbag.server.settings import Settings
from ragbag.wire.limits import LARGEST_MESSAGE_SIZE, Limits

log = logging.getLogger(__name__)

# While one batch waits for its shards, another is cut and sent.
_ROUTER_THREADS = 2
_MAX_REPLICAS = 64
# Once Ray's head is gone, calls to it block for a minute.
_STOP_TIMEOUT = 15.0
# A cluster may be adding nodes. This machine will not grow.
_CLUSTER_PATIENCE, _LOCAL_PATIENCE = 300.0, 20.0


def serve_sharded(
    models: Mapping[str, tuple[Path, LoadOptions]],
    settings: Settings,
    *,
    shards: int,
    replicas: int = 1,
    ray_address: str | None = None,
    watch: bool = False,
) -> None:
    """Serves until SIGTERM or SIGINT. Call it on the main thread."""
    if settings.workers > 1:
        raise InvalidRequest("--shards runs one router, so it takes no --workers. Leave that out.")
    if any(options.mmap for _, options in models.values()):
        raise InvalidRequest("shards hold their rows in memory, so --shards takes no --mmap. Leave that out.")
    if not 1 <= replicas <= _MAX_REPLICAS:
        raise InvalidRequest(f"--replicas is {replicas}, but must be from 1 to {_MAX_REPLICAS}.")
    session.require_ray()
    launchers = {}
    for name, (source, options) in models.items():
        with about_model(name if settings.names else None):
            own = replace(settings, name=name)
            launchers[name] = _Launcher(source, options, own, shards, replicas, is_local=ray_address is None)
    if ray_address is not None and ray_address != "auto":
        session.check_reachable(ray_address)
    free_host(settings)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as stack:
        scratch = None
        if ray_address is None:
            ray_address, scratch = stack.enter_context(local_ray(min(shards * replicas, available_threads())))
        # Ray comes first, because it installs signal handlers that the server's must replace.
        stack.enter_context(session.joined(ray_address))
        sources = {}
        for name, (source, options) in models.items():
            stack.enter_context(launchers[name])
            sources[name] = ModelSource(source, partial(launchers[name].load, scratch), options.key_files)
        serve_models(sources, front_settings(settings), watch=watch)


def front_settings(settings: Settings) -> Settings:
    """However cheap a request is, the router waits for the network, which the event loop must never do."""
    return replace(settings, batch_threads=_ROUTER_THREADS, max_inline_cost=0.0)


def shard_settings(front: Settings) -> Settings:
    """The front server enforces the limits. Shards must not refuse the parts of what it has accepted."""
    cert, key = (path and path.absolute() for path in (front.tls_cert, front.tls_key))
    return Settings(
        name=front.name,
        port=0,
        limits=Limits(
            max_message_size=LARGEST_MESSAGE_SIZE,
            max_reply_size=LARGEST_MESSAGE_SIZE,
            max_ids=LARGEST_MESSAGE_SIZE,
            max_steps=front.limits.max_steps,
        ),
        max_queue=front.max_queue,
        max_queue_size=front.max_queue_size + LARGEST_MESSAGE_SIZE,
        max_wait=0.0,
        max_batch_cost=front.max_batch_cost,
        transport=front.transport,
        tls_cert=cert,
        tls_key=key,
        tls_client_ca=front.tls_client_ca and cert,
    )


class _Launcher:
    def __init__(
        self,
        source: Path,
        options: LoadOptions,
        settings: Settings,
        shards: int,
        replicas: int,
        *,
        is_local: bool,
    ) -> None:
        """Refuses what it can before Ray starts, which is slow."""
        self._source = source
        self._options = options
        self._settings = settings
        self._shards = shards
        self._replicas = replicas
        self._is_local = is_local
        self._live: set[contextlib.ExitStack] = set()
        # A finalizer may run on any thread, at any point, so it only puts its revision here.
        self._retired: SimpleQueue[contextlib.ExitStack | None] = SimpleQueue()
        plan_report(self._read()[0], options.choices, shards)
        link_options(settings)
        self._reaper = threading.Thread(target=self._reap, name="ragbag-reaper", daemon=True)

    def __enter__(self) -> None:
        self._reaper.start()

    def __exit__(self, *_: object) -> None:
        for revision in [*self._live, None]:
            self._retired.put(revision)
        self._reaper.join(_STOP_TIMEOUT)
        if self._reaper.is_alive():
            log.warning("Ray does not answer. Any shard that still runs ends with this process.")
            raise Interrupted

    def load(self, scratch: Path | None) -> Router:
        """A source that needs converting goes into `scratch`, which is removed even after a kill."""
        from ragbag.cluster.deployment import Deployment

        self._live.add(revision := contextlib.ExitStack())
        try:
            run = self._options.run_options
            if self._is_local and run.threads is None:
                run = replace(run, threads=max(available_threads() // (self._shards * self._replicas), 1))
            router = Router(self._bundle(revision, scratch), self._shards, run, link_options(self._settings))
            deployment = Deployment(router.specs, router.links, shard_settings(self._settings))
            revision.callback(deployment.stop)
            deployment.start(self._replicas, _LOCAL_PATIENCE if self._is_local else _CLUSTER_PATIENCE)
        except BaseException:
            self._retired.put(revision)
            raise
        weakref.finalize(router, self._retired.put, revision)
        return router

    def _reap(self) -> None:
        while (revision := self._retired.get()) is not None:
            self._live.discard(revision)
            try:
                revision.close()
            except Exception as error:  # Ray itself is gone, and the actors with it
                log.warning("the shards of a revision could not be stopped: %s", error)

    def _read(self) -> tuple[Checkpoint, Bundle | None]:
        """The source, and its bundle if shards can read that as it is."""
        options = self._options
        checkpoint = options.read(self._source)
        has_new_keys = options.keys is not None or options.unknown_id is not None
        changed = options.tables or has_new_keys or any(vars(options.choices).values())
        if not self._is_local and (checkpoint.bundle is None or changed):
            raise InvalidRequest(
                f"shards on a cluster read a bundle as it is. Run `ragbag convert` with these options on "
                f"{quoted(self._source)}, and serve the result from a path that every node has."
            )
        return checkpoint, None if changed else checkpoint.bundle

    def _bundle(self, revision: contextlib.ExitStack, scratch: Path | None) -> Bundle:
        checkpoint, bundle = self._read()
        for warning in load_warnings(checkpoint, self._options.choices):
            log.warning("%s", warning)
        if bundle is None:
            folder = revision.enter_context(
                tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True)
            )
            bundle = self._options.convert(checkpoint, Path(folder, "model.ragbag"))
        return bundle
