"""A request that would take a minute holds up nobody, and does not outlive its caller."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("grpc")

from support.bags import T
from support.lstms import lstm_arrays, named
from support.server import wait_until

import ragbag
from ragbag.runtime.callers import Abandoned
from ragbag.server.server import Server
from ragbag.server.settings import Settings

CALLS = {
    "sequence": lambda client: client.encode("both", np.ones((1, 1_000_000), np.int32), table="T"),
    "bag": lambda client: client.lookup({"wide": np.ones((1, 8_000_000), np.int32)}),
}


@pytest.fixture(scope="module")
def model():
    arrays = {"T.weight": T, "wide.weight": np.ones((2, 65_536), np.float32)}
    return ragbag.load(
        arrays | named("both", lstm_arrays(2, 768, bidirectional=True)), dtype="fp32", threads=1
    )


@pytest.mark.parametrize(("call", "stream"), [("sequence", False), ("bag", True)])
def test_others_are_served_meanwhile_and_the_work_stops_with_its_caller(model, call, stream, monkeypatch):
    events, run = [], model._engine.run

    def watched_run(jobs):
        if jobs[0].cost < 1:
            return run(jobs)
        events.append("began")
        try:
            return run(jobs)
        except Abandoned:
            events.append("stopped")
            raise

    monkeypatch.setattr(model._engine, "run", watched_run)
    with Server(Settings(port=0), model._engine) as server, ThreadPoolExecutor() as pool:
        with ragbag.Client(server.address, timeout=None, stream=stream) as leaver:
            left = pool.submit(CALLS[call], leaver)
            wait_until(lambda: events)
            with ragbag.Client(server.address, timeout=None) as other:
                assert other.lookup({"T": [1]})["T"].tolist() == [[2, 20]]
            assert events == ["began"]
        assert isinstance(left.exception(), ragbag.RagbagError)
        wait_until(lambda: events == ["began", "stopped"])
