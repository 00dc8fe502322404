"""Servers in this process that share a port on several loopback addresses."""

import socket
from collections import Counter
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest

import ragbag
from ragbag.server.server import Server
from ragbag.server.settings import Settings


def _has_more_loopback():
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", 0))
        except OSError:
            return False
    return True


needs_loopback_range = pytest.mark.skipif(not _has_more_loopback(), reason="needs 127.0.0.2")


@cache
def model_of(value):
    """Its one row is `value`, so a reply shows who sent it."""
    return ragbag.load({"T.weight": np.float32([[value, 0]])}, dtype="fp32")


def answer(client):
    return int(client.lookup({"T": [0]})["T"][0, 0])


def answers(client, calls=40):
    return Counter(answer(client) for _ in range(calls))


class Replicas(ExitStack):
    """Replica n listens on 127.0.0.(n + 1), and by default serves `model_of(n)`."""

    def __init__(self, count):
        super().__init__()
        self.port, self.servers = 0, {}
        for number in range(1, count + 1):
            self.start(number)

    @staticmethod
    def hosts(*numbers):
        return [f"127.0.0.{number + 1}" for number in numbers]

    def target(self, *numbers):
        return "ipv4:" + ",".join(f"{host}:{self.port}" for host in self.hosts(*numbers))

    def start(self, number, *, loaded=True):
        settings = Settings(host=self.hosts(number)[0], port=self.port)
        server = self.enter_context(Server(settings, model_of(number)._engine if loaded else None))
        self.port, self.servers[number] = server.port, server

    def serve(self, number, value):
        self.servers[number].swap(model_of(value)._engine)
