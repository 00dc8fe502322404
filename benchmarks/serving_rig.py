"""Starts servers, and compares the CPU time that they take a request. Linux only."""

import asyncio
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

import grpc
from h2load import H2load
from harness import print_markdown
from prometheus_client.parser import text_string_to_metric_families

import ragbag
from ragbag.wire.methods import SERVICE

ROUNDS, TURN_SECONDS = int(os.environ.get("ROUNDS", 9)), 0.25


class Sample(NamedTuple):
    cpu: float
    per_second: float
    batch: float


Turn = Callable[[], Sample]


class Target(NamedTuple):
    pid: int
    address: str
    # What it printed as it started.
    greeting: str

    def cpu_seconds(self) -> float:
        return time.clock_gettime(~self.pid << 3 | 2)  # the clock that clock_getcpuclockid gives

    def batches(self) -> tuple[float, float]:
        """The requests that have run, and their batches. A peer has none."""
        if not (url := re.search(r"metrics on (\S+)", self.greeting)):
            return 0, 0
        with build_opener(ProxyHandler({})).open(url[1]) as page:
            families = text_string_to_metric_families(page.read().decode())
        values = {sample.name: sample.value for family in families for sample in family.samples}
        return values["ragbag_batch_size_sum"], values["ragbag_batch_size_count"]

    def call(self, rpc: str, message: bytes) -> bytes:
        with grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            return channel.unary_unary(f"/{SERVICE}/{rpc}")(message, timeout=60)


class Rig(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def start(self, *command: object) -> Target:
        process = self.enter_context(
            subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        )
        self.callback(process.terminate)
        greeting = ""
        for line in process.stdout:
            greeting += line
            if ready := re.match(r"serving .*?\bon (\S+) ", line):
                return Target(process.pid, ready[1], greeting)
        raise SystemExit(f"the server ended: {command}")

    def ragbag(self, bundle: Path, *flags: object, launcher: tuple[str, ...] = ()) -> Target:
        quiet = ("--port", 0, "--metrics-port", 0, "--threads", 1, "--log-level", "error")
        return self.start(*launcher, sys.executable, "-m", "ragbag", "serve", bundle, *quiet, *flags)

    def peer(self, *arguments: object) -> Target:
        return self.start(sys.executable, Path(__file__).with_name("serving_peers.py"), *arguments)

    def empty_servers(self, reply: bytes) -> dict[str, Target]:
        """They parse nothing, and answer with `reply`. gRPC C++ joins where pkg-config finds it."""
        (file := self.folder / "reply").write_bytes(reply)
        servers = {"empty grpc.aio": self.peer("empty", file)}
        status, flags = subprocess.getstatusoutput("pkg-config --cflags --libs grpc++")
        if not status:
            source, program = Path(__file__).with_name("empty_server.cpp"), self.folder / "empty"
            compiler = os.environ.get("CXX", "c++")
            subprocess.run([compiler, "-std=c++17", "-O2", source, "-o", program, *flags.split()], check=True)
            server = self.start(program, file)
            servers["empty " + re.search(r"\((.*)\)", server.greeting)[1]] = server
        return servers

    def h2load(self, target: Target, rpc: str, messages: list[bytes]) -> H2load:
        reply_size = len(target.call(rpc, messages[0]))
        return H2load(self.folder, f"http://{target.address}/{SERVICE}/{rpc}", messages, reply_size)

    def unary(self, target: Target, rpc: str, messages: list[bytes], in_flight: int) -> Turn:
        """A closed loop. Each message has a connection, and its share of `in_flight`."""
        generator, each = self.h2load(target, rpc, messages), in_flight // len(messages)
        count = 8 * each

        def send() -> tuple[int, float]:
            nonlocal count
            sent = generator.send("-n", count, "-m", each)
            if sent.answered < 0.99 * count * len(messages):
                raise SystemExit(f"only {sent.answered:.0f} of {sent.calls} calls were answered")
            count = max(round(count * TURN_SECONDS / sent.seconds), 4 * each)
            return sent.calls, sent.seconds

        return measured(target, send)

    def from_python(self, target: Target, requests: list, in_flight: int, *, stream: bool) -> Turn:
        """A closed loop of `AsyncClient` calls, for streams and for more messages than h2load can vary."""
        runner = self.enter_context(asyncio.Runner())
        client = runner.run(_open(target.address, stream))
        self.callback(lambda: runner.run(client.close()))
        encoded = itertools.cycle([client._serialize(request) for request in requests])

        async def send() -> tuple[int, float]:
            began = time.perf_counter()

            async def caller() -> int:
                calls = 0
                while time.perf_counter() < began + TURN_SECONDS:
                    await client._call(next(encoded))
                    calls += 1
                return calls

            calls = sum(await asyncio.gather(*(caller() for _ in range(in_flight))))
            return calls, time.perf_counter() - began

        return measured(target, lambda: runner.run(send()))


async def _open(address: str, stream: bool) -> ragbag.AsyncClient:
    return ragbag.AsyncClient(address, stream=stream)


def measured(target: Target, send: Callable[[], tuple[int, float]]) -> Turn:
    def turn() -> Sample:
        before, cpu = target.batches(), target.cpu_seconds()
        calls, seconds = send()
        used = target.cpu_seconds() - cpu
        requests, batches = (now - then for now, then in zip(target.batches(), before, strict=True))
        return Sample(used / calls, calls / seconds, requests / batches if batches else 1)

    return turn


def compare(title: str, turns: dict[str, Turn]) -> dict[str, Sample]:
    """Medians over rounds in rotating order, after two rounds to warm up."""
    names = list(turns)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for number in range(ROUNDS + 2):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(turns[name]())
    medians = {name: Sample(*map(statistics.median, zip(*samples[name][2:], strict=True))) for name in names}
    print()
    print_markdown(
        [title, "CPU a request (µs)", "requests a second", "mean batch"],
        (
            [name, f"{s.cpu * 1e6:.0f}", f"{s.per_second:.0f}", f"{s.batch:.1f}"]
            for name, s in medians.items()
        ),
    )
    return medians
