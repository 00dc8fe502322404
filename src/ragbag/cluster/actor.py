"""A replica of a shard: the ordinary server, in a process that Ray keeps alive."""

import asyncio
import os
from dataclasses import replace
from typing import NamedTuple

import ray

from ragbag import __version__
from ragbag.cluster.shard import ShardSpec
from ragbag.cluster.tls import admitting_only_the_router, renew_shard
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.server.server import Server
from ragbag.server.settings import INLINE_COST, Settings
from ragbag.server.tuning import tune_process


class Whereabouts(NamedTuple):
    address: str
    node: str
    pid: int


class ShardActor:
    """It loads in `start`, because Ray gives up on an actor whose constructor fails."""

    def __init__(self) -> None:
        self._server: Server | None = None
        tune_process()

    async def start(self, spec: ShardSpec, settings: Settings, version: str) -> Whereabouts | RagbagError:
        """Serves `spec`, unless it already does."""
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        try:
            if version != __version__:
                raise InvalidRequest(f"it has ragbag {__version__}, but the router has {version}.")
            if self._server is None:
                with admitting_only_the_router(
                    replace(settings, host=host, max_inline_cost=INLINE_COST)
                ) as own:
                    self._server = Server(own, spec.load())
        except RagbagError as error:
            return type(error)(f"shard {spec.index} cannot start on {host}: {error}")
        return Whereabouts(self._server.address, ray.get_runtime_context().get_node_id(), os.getpid())

    async def renew(self, settings: Settings, chain: bytes) -> RagbagError | None:
        """One that has just restarted reads the files in `start`."""
        return renew_shard(self._server, settings, chain) if self._server else None

    async def watch(self) -> None:
        """Never returns while this process serves, so the call ends when the process does."""
        if self._server is not None:
            await asyncio.Event().wait()
