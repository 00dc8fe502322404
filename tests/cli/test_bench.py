"""`ragbag bench` and its load generator. Only delays that a test itself imposes are asserted on."""

import json
import subprocess
import sys
import time

import pytest

pytest.importorskip("grpc")

from support.lstms import gru_arrays, lstm_arrays, named, uniform

import ragbag
from ragbag.client.load import Load, run_load
from ragbag.client.workloads import Workload
from ragbag.server.server import Server
from ragbag.server.settings import Settings


class Slow:
    """An engine whose batches each take at least `seconds`."""

    def __init__(self, model, seconds):
        self.description, self.prepare = model.describe(), model._engine.prepare
        self._run, self._seconds = model._engine.run, seconds
        self.batches = []

    def run(self, jobs):
        self.batches.append(len(jobs))
        time.sleep(self._seconds)
        return self._run(jobs)


@pytest.fixture(scope="module")
def model():
    arrays = {"item.weight": uniform(1, (50, 8)), "user.weight": uniform(2, (3, 4))}
    return ragbag.load(arrays | named("rnn", lstm_arrays(8, 6)) | named("gru", gru_arrays(4, 3)))


@pytest.fixture(scope="module")
def address(model):
    with Server(Settings(port=0), model._engine) as server:
        yield server.address


def measure(address, workload=None, stream=True, **load):
    client = ragbag.AsyncClient(address, stream=stream, retries=0)
    return run_load(client, workload or Workload(), Load(**{"duration": 0.2, "warmup": 0} | load))


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "ragbag", "bench", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("workload", "described"),
    [
        (Workload(batch=3), "lookup of 2 features, batch 3, 8 ids a bag"),
        (Workload(features=["us*"], length=0), 'lookup of "user", batch 1, 0 ids a bag'),
        (Workload(lstm="rnn"), 'encode with "rnn", batch 1, 8 vectors a sequence'),
        (Workload(lstm="rnn", features=["item"]), 'encode with "rnn", batch 1, 8 ids of "item" a sequence'),
        (Workload(lstm="gru", features=["user"]), 'encode with "gru", batch 1, 8 ids of "user" a sequence'),
        (Workload(top_k=5, features=["item"], batch=2), 'top 5 of "item", batch 2'),
    ],
)
def test_every_kind_of_request_fits_the_model(address, workload, described):
    report = measure(address, workload)
    assert report.request == described
    assert report.sent == report.answered > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_loop_counts_what_the_server_ran(model, stream):
    engine = Slow(model, 0.02)
    with Server(Settings(port=0), engine) as server:
        report = measure(server.address, stream=stream, concurrency=5, duration=0.4)
    batches = engine.batches[1:]  # the first is the trial request
    assert report.answered == sum(batches)
    assert max(batches) <= 5
    assert report.mean_batch_size == pytest.approx(sum(batches) / len(batches))
    assert report.latency_ms["p50"] >= 20
    assert report.throughput <= 5 / 0.02


def test_poisson_load_does_not_wait_for_answers_and_counts_refusals(model):
    with Server(Settings(port=0, max_queue=2), Slow(model, 0.25)) as server:
        report = measure(server.address, rate=200, duration=1)
    due = report.sent + 200 * report.behind_seconds
    assert 140 < due < 260
    assert 0 < report.answered < 20
    assert report.errors == {"OVERLOADED": report.sent - report.answered}
    assert "queue is full" in report.notes[0]


def test_latency_counts_from_when_a_request_was_due(address):
    class Stalling(ragbag.AsyncClient):
        calls = 0

        async def _call(self, request):
            self.calls += 1
            if self.calls == 2:
                time.sleep(0.6)  # the generator itself stalls, so later requests leave late
            return await super()._call(request)

    report = run_load(Stalling(address, stream=True), Workload(), Load(rate=100, duration=1.5, warmup=0))
    # A fifth of the requests fell due at least 0.3 s before the stall ended.
    assert report.latency_ms["p90"] >= 300


def test_a_generator_that_cannot_keep_up_says_so(address):
    report = measure(address, rate=1e7)
    assert report.behind_seconds > 0.1
    assert "may show its limit and not the server's" in report.notes[-1]


def test_the_command_prints_text_or_json(address):
    text = command(address, "--duration", "0.3", "--warmup", "0", "--unary").stdout
    assert "8 in flight, unary" in text
    assert "errors      none" in text
    assert "p99.9" in text
    report = json.loads(
        command(address, "--duration", "0.5", "--warmup", "0", "--rate", "200", "--json").stdout
    )
    assert (report["rate"], report["concurrency"], report["errors"]) == (200, None, {})
    assert 0 < report["latency_ms"]["p50"] <= report["latency_ms"]["p99"] <= report["latency_ms"]["max"]


def test_the_command_exits_2_on_a_request_that_cannot_succeed(address):
    done = command(address, "--lstm", "rnn", "--feature", "user")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == 'error: LSTM "rnn" takes inputs of size 8, but "user" has dim 4.\n'


@pytest.mark.parametrize(
    ("workload", "load", "message"),
    [
        ({}, {"rate": float("nan")}, "--rate is nan"),
        ({}, {"duration": 0}, "--duration is 0"),
        ({}, {"warmup": -1}, "--warmup is -1"),
        ({"features": ["itme"]}, {}, "itme"),
        ({"top_k": 3}, {}, '--feature must choose one of "item", "user"'),
        ({"top_k": 3, "lstm": "rnn"}, {}, "Give one"),
        ({"batch": 10**9}, {}, "does not fit a message"),
    ],
)
def test_bad_options_are_refused(address, workload, load, message):
    with pytest.raises(ragbag.RagbagError, match=message):
        measure(address, Workload(**workload), **load)
