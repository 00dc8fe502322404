"""A router over ordinary servers in this process, with no Ray."""

import threading
from contextlib import ExitStack

import numpy as np

import ragbag
from ragbag.cluster.router import Router
from ragbag.cluster.serving import shard_settings
from ragbag.cluster.tls import admitting_only_the_router, link_options
from ragbag.formats.bundle import open_bundle
from ragbag.runtime.options import RunOptions
from ragbag.server.server import Server
from ragbag.server.settings import Settings

T = np.float32([[1, 10], [2, 20], [3, 30], [4, 40]])


def save(path, arrays, **options):
    ragbag.load(arrays, **options).save(path)
    return path


class Watched:
    """An engine that records its batches, and runs them only while `gate` is set."""

    def __init__(self, engine):
        self.description, self.prepare, self._run = engine.description, engine.prepare, engine.run
        self.batches = []
        self.gate = threading.Event()
        self.gate.set()

    def run(self, jobs):
        self.batches.append([job.request for job in jobs])
        self.gate.wait()
        return self._run(jobs)


class Shards(ExitStack):
    """`servers` and `engines` are keyed by (shard, replica)."""

    def __init__(self, path, shards, replicas=1, *, settings=None, **options):
        super().__init__()
        self._settings = settings or Settings()
        self.router = Router(open_bundle(path), shards, RunOptions(**options), link_options(self._settings))
        self.servers, self.engines = {}, {}
        for shard, link in enumerate(self.router.links):
            for replica in range(replicas):
                self.start(shard, replica)
            self.callback(link.close)

    def start(self, shard, replica=0):
        self.engines[shard, replica] = engine = Watched(self.router.specs[shard].load())
        with admitting_only_the_router(shard_settings(self._settings)) as settings:
            self.servers[shard, replica] = server = self.enter_context(Server(settings, engine))
        self.router.links[shard].connect(replica, server.address)
