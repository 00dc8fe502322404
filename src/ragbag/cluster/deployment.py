"""The actors of one revision. Ray places, watches and restarts them; this tells the router where they are."""

import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ragbag import __version__
from ragbag.cluster.actor import ShardActor, Whereabouts
from ragbag.cluster.links import ShardLink
from ragbag.cluster.shard import ShardSpec
from ragbag.cluster.tls import LinkRenewal
from ragbag.core.errors import RagbagError, Unavailable
from ragbag.core.sizes import format_size
from ragbag.server.settings import Settings

log = logging.getLogger(__name__)

# Beyond its rows: an interpreter, Ray's worker, and requests.
_PROCESS_BYTES = 200 << 20
_PLACEMENT_NOTICE = 5.0
_RENEWAL_POLL = 2.0
_RETRY_AFTER_DEATH, _RETRY_AFTER_REFUSAL = 0.2, 2.0


class Deployment:
    def __init__(self, specs: Sequence[ShardSpec], links: Sequence[ShardLink], settings: Settings) -> None:
        self._shards = list(zip(specs, links, strict=True))
        self._settings = settings
        self._groups: list[Any] = []
        self._actors: list[Any] = []
        self._keepers: list[threading.Thread] = []
        self._stopped = threading.Event()
        # Held while anything is created, so that `stop` misses nothing.
        self._lock = threading.Lock()

    def start(self, replicas: int, patience: float) -> None:
        """Returns once every replica serves. Ray has `patience` seconds to find room for each shard."""
        started = [self._launch(spec, link, replicas, patience) for spec, link in self._shards]
        for future in as_completed([future for futures in started for future in futures]):
            future.result()
        if replicas > 1 and sum(node["Alive"] for node in ray.nodes()) > 1:  # type: ignore[no-untyped-call]
            for (_, link), futures in zip(self._shards, started, strict=True):
                if len({future.result().node for future in futures}) == 1:
                    log.warning("all replicas of %s are on one node, since no other had room", link.name)

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            while self._actors:
                ray.kill(self._actors.pop())
            while self._groups:
                ray.util.remove_placement_group(self._groups.pop())
        for keeper in self._keepers:
            keeper.join(_PLACEMENT_NOTICE)
        for _, link in self._shards:
            link.close()

    def _launch(
        self, spec: ShardSpec, link: ShardLink, replicas: int, patience: float
    ) -> list[Future[Whereabouts]]:
        """One placement group a shard, so that its replicas are spread over nodes."""
        memory = spec.plan.nbytes_of(spec.index) + _PROCESS_BYTES
        with self._lock:
            self._check_running()
            group = ray.util.placement_group([{"memory": memory}] * replicas, strategy="SPREAD")
            self._groups.append(group)
        self._await_room(group, f"{replicas} × {format_size(memory)} of memory for {link.name}", patience)
        futures: list[Future[Whereabouts]] = [Future() for _ in range(replicas)]
        with self._lock:
            self._check_running()
            for slot, future in enumerate(futures):
                strategy = PlacementGroupSchedulingStrategy(group, slot)
                options = {
                    "num_cpus": 0,
                    "memory": memory,
                    "max_restarts": -1,
                    "scheduling_strategy": strategy,
                }
                self._actors.append(actor := ray.remote(ShardActor).options(**options).remote())
                arguments = actor, spec, link, slot, future
                keeper = threading.Thread(
                    target=self._keep, args=arguments, name="ragbag-keeper", daemon=True
                )
                keeper.start()
                self._keepers.append(keeper)
        return futures

    def _await_room(self, group: Any, need: str, patience: float) -> None:
        deadline, noticed = monotonic() + patience, False
        while not group.wait(_PLACEMENT_NOTICE):
            self._check_running()
            if monotonic() > deadline:
                raise Unavailable(
                    f"Ray found no room for {need}. Add nodes, raise --shards, or use a smaller dtype. "
                    "A reload needs room for both revisions."
                )
            if not noticed:
                log.warning("waiting for Ray to find %s", need)
                noticed = True

    def _check_running(self) -> None:
        if self._stopped.is_set():
            raise Unavailable("the server is shutting down.")

    def _keep(
        self, actor: Any, spec: ShardSpec, link: ShardLink, slot: int, started: Future[Whereabouts]
    ) -> None:
        """Follows one replica through its restarts. A failure before its first start is final."""
        name = f"{link.name}, replica {slot}, of revision {spec.revision}"
        known, complaint, pause = None, "", 0.0
        renewal = LinkRenewal(
            self._settings, link, slot, lambda chain: ray.get(actor.renew.remote(self._settings, chain))
        )
        while not self._stopped.wait(pause):
            try:
                found = ray.get(actor.start.remote(spec, self._settings, __version__))
                if isinstance(found, RagbagError):
                    raise found
                if found != known:
                    link.connect(slot, found.address)
                    log.info(
                        "%s serves on %s (pid %d, node %.8s)", name, found.address, found.pid, found.node
                    )
                    known, complaint = found, ""
                if not started.done():
                    started.set_result(found)
                ending = actor.watch.remote()
                while self._settings.tls_cert and not ray.wait([ending], timeout=_RENEWAL_POLL)[0]:
                    renewal.poll(found.address)
                ray.get(ending)
            except Exception as error:
                if not started.done():
                    started.set_exception(_as_refusal(link.name, error))
                    return
                died = isinstance(error, RayError)
                pause = _RETRY_AFTER_DEATH if died else _RETRY_AFTER_REFUSAL
                news = "waiting for Ray to restart it" if died else str(error)
                if news != complaint and not self._stopped.is_set():
                    log.warning("%s is down: %s", name, complaint := news)
        if not started.done():
            started.set_exception(Unavailable("the server is shutting down."))


def _as_refusal(name: str, error: Exception) -> RagbagError:
    if isinstance(error, RagbagError):
        return error
    log.debug("%s failed", name, exc_info=error)
    cause = str(error).strip().rpartition("\n")[2]
    return Unavailable(
        f"{name} failed while starting ({cause}). Every node needs ragbag, and memory for its rows."
    )
