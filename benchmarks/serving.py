"""The server's CPU time a request, beside its peers. Linux only.

    python benchmarks/serving.py [small] [rmc2] [lstm] [overload]

Every server is a real process with one kernel thread. They take turns under the same client, and the time
counts all threads of the server's process, in user and kernel mode.
"""

import asyncio
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import cpu_name, print_markdown, verdict

import ragbag
from ragbag.client.load import Load, Report, run_load
from ragbag.client.workloads import Workload
from ragbag.core.requests import encode_request, lookup_request
from ragbag.kernels.table import PackedTable
from ragbag.quant.tables import quantize_table
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.server.metrics import proportional_memory
from ragbag.wire.responses import encode_result, response_head

ROUNDS, TURN_SECONDS = 15, 0.2
PEERS = Path(__file__).with_name("serving_peers.py")
rng = np.random.default_rng(0)


class Sample(NamedTuple):
    cpu: float
    per_second: float
    batch: float


Turn = Callable[[], Awaitable[Sample]]


class Target(NamedTuple):
    pid: int
    address: str


def start(stack: AsyncExitStack, *arguments: object) -> Target:
    command = [sys.executable, *map(str, arguments)]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.terminate)
    return Target(process.pid, re.search(r" on (\S+) ", process.stdout.readline())[1])


def start_ragbag(stack: AsyncExitStack, bundle: Path, *flags: object) -> Target:
    quiet = ("--port", 0, "--threads", 1, "--log-level", "error")
    return start(stack, "-m", "ragbag", "serve", bundle, *quiet, *flags)


def cpu_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # the clock that clock_getcpuclockid gives


async def load(stack: AsyncExitStack, target: Target, requests: list, in_flight: int, **options) -> Turn:
    """A closed loop of `in_flight` callers."""
    client = await stack.enter_async_context(ragbag.AsyncClient(target.address, **options))
    encoded = itertools.cycle([client._encode(request) for request in requests])

    async def turn() -> Sample:
        batches: list[float] = []
        began, cpu = time.perf_counter(), cpu_seconds(target.pid)

        async def caller() -> None:
            while time.perf_counter() < began + TURN_SECONDS:
                batches.append(1 / ((await client._call(next(encoded))).batched_requests or 1))

        await asyncio.gather(*(caller() for _ in range(in_flight)))
        count = len(batches)
        used = cpu_seconds(target.pid) - cpu
        return Sample(used / count, count / (time.perf_counter() - began), count / sum(batches))

    return turn


async def compare(title: str, turns: dict[str, Turn]) -> dict[str, Sample]:
    """Medians over rounds in rotating order, after one round to warm up."""
    names = list(turns)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for number in range(ROUNDS + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(await turns[name]())
    medians = {name: Sample(*map(statistics.median, zip(*samples[name][1:], strict=True))) for name in names}
    print()
    print_markdown(
        [title, "CPU a request (µs)", "requests a second", "mean batch"],
        (
            [name, f"{s.cpu * 1e6:.0f}", f"{s.per_second:.0f}", f"{s.batch:.1f}"]
            for name, s in medians.items()
        ),
    )
    return medians


def int8_model(tables: int, rows: int, dim: int) -> ragbag.Model:
    block = quantize_table(rng.standard_normal((1000, dim), np.float32), "int8", name="block").data
    packed = {f"table{index}": PackedTable.empty("int8", rows, dim) for index in range(tables)}
    for table in packed.values():
        table.data.reshape(-1, *block.shape)[:] = block
    features = {name: ragbag.Feature(name, pooling="sum") for name in packed}
    return ragbag.Model(ModelParts(packed, features, {}, "benchmark"), RunOptions(threads=1))


def lookups(model: ragbag.Model, count: int, batch: int, bag: int) -> list:
    keys, rows = list(model.tables), model.tables["table0"].rows
    lengths = np.full(len(keys) * batch, bag)
    bags = (
        ragbag.KeyedRagged(keys, rng.integers(rows, size=lengths.sum()), lengths=lengths)
        for _ in range(count)
    )
    return [lookup_request(keyed, None, "error") for keyed in bags]


def require_same_answer(target: Target, model: ragbag.Model, request) -> None:
    with ragbag.Client(target.address) as client:
        np.testing.assert_allclose(client._execute(request).matrix, model._execute(request).matrix, atol=1e-4)


async def small(stack: AsyncExitStack, folder: Path) -> None:
    model = int8_model(26, 100_000, 64)
    model.save(bundle := folder / "small.ragbag")
    requests = lookups(model, 2048, batch=1, bag=8)
    head = response_head("0" * 16, model.describe().isa, True, 1, 1)
    (reply := folder / "reply").write_bytes(b"".join(encode_result(model._execute(requests[0]), head)))
    ours, empty, torch = (
        start_ragbag(stack, bundle),
        start(stack, PEERS, "empty", reply),
        start(stack, PEERS, "torch", bundle),
    )
    for target in (ours, empty, torch):
        require_same_answer(target, model, requests[0])
    turns = {
        f"{name}, {in_flight} in flight": await load(stack, target, requests, in_flight)
        for in_flight in (1, 64)
        for name, target in {"empty handler": empty, "grpcio and torch": torch, "ragbag unary": ours}.items()
    }
    turns["ragbag stream, 64 in flight"] = await load(stack, ours, requests, 64, stream=True)
    cpu = {name: sample.cpu for name, sample in (await compare("26 tables × 8 ids, dim 64", turns)).items()}
    for at in ("1 in flight", "64 in flight"):
        unary = cpu[f"ragbag unary, {at}"]
        verdict(f"unary CPU over an empty handler's, {at}", unary / cpu[f"empty handler, {at}"], at_most=1.5)
        verdict(
            f"unary requests a CPU-second over torch's, {at}",
            cpu[f"grpcio and torch, {at}"] / unary,
            at_least=2,
        )
    stream = cpu["ragbag stream, 64 in flight"]
    verdict("stream CPU over unary", stream / cpu["ragbag unary, 64 in flight"], at_most=0.5)
    verdict(
        "stream requests a CPU-second over torch's",
        cpu["grpcio and torch, 64 in flight"] / stream,
        at_least=4,
    )


async def rmc2(stack: AsyncExitStack, folder: Path) -> None:
    model = int8_model(32, 500_000, 64)
    model.save(bundle := folder / "rmc2.ragbag")
    requests = lookups(model, 32, batch=64, bag=120)
    ours = start_ragbag(stack, bundle)
    require_same_answer(ours, model, requests[0])
    head = response_head("0" * 16, model.describe().isa, True, 1, 1)
    (reply := folder / "reply").write_bytes(b"".join(encode_result(model._execute(requests[0]), head)))

    async def in_process() -> Sample:
        began, cpu = time.perf_counter(), time.thread_time()
        for request in requests:
            model.lookup(request.bags)
        count = len(requests)
        return Sample((time.thread_time() - cpu) / count, count / (time.perf_counter() - began), 1)

    turns = {
        "Model.lookup": in_process,
        "empty handler, 1 in flight": await load(stack, start(stack, PEERS, "empty", reply), requests, 1),
    }
    for in_flight, transport in itertools.product((1, 8), ("unary", "stream")):
        turn = await load(stack, ours, requests, in_flight, stream=transport == "stream")
        turns[f"ragbag {transport}, {in_flight} in flight"] = turn
    result = await compare("RMC2: 32 tables × 64 bags × 120 ids", turns)
    for name in list(turns)[2:]:
        verdict(
            f"{name}: CPU over Model.lookup's", result[name].cpu / result["Model.lookup"].cpu, at_most=1.3
        )


def lstm_bundle(folder: Path, inputs: int, hidden: int) -> Path:
    shapes = {"weight_ih_l0": (inputs,), "weight_hh_l0": (hidden,), "bias_ih_l0": (), "bias_hh_l0": ()}
    arrays = {f"rnn.{key}": rng.uniform(-0.1, 0.1, (4 * hidden, *shape)) for key, shape in shapes.items()}
    arrays["item.weight"] = rng.standard_normal((100_000, inputs))
    ragbag.load({key: array.astype(np.float32) for key, array in arrays.items()}).save(folder / "lstm.ragbag")
    return folder / "lstm.ragbag"


async def lstm(stack: AsyncExitStack, folder: Path) -> None:
    bundle = lstm_bundle(folder, 64, 128)
    histories = (rng.integers(100_000, size=(1, rng.integers(1, 51))) for _ in range(1024))
    requests = [encode_request("rnn", history, "item", None, False) for history in histories]
    servers = {"off": start_ragbag(stack, bundle, "--max-batch-cost", 0), "on": start_ragbag(stack, bundle)}
    turns = {
        f"{transport}, batching {batching}": await load(
            stack, target, requests, 32, stream=transport == "stream"
        )
        for transport in ("unary", "stream")
        for batching, target in servers.items()
    }
    result = await compare("LSTM 64 → 128, 1 to 50 steps, 32 in flight", turns)
    for transport in ("unary", "stream"):
        off, on = result[f"{transport}, batching off"], result[f"{transport}, batching on"]
        verdict(f"{transport} requests a CPU-second, batching on over off", off.cpu / on.cpu, at_least=1)


async def overload(stack: AsyncExitStack, folder: Path) -> None:
    """Requests costly enough that one generator can send three times what the server can answer."""
    queue = 64
    ours = start_ragbag(stack, lstm_bundle(folder, 128, 256), "--max-queue", queue)
    workload = Workload(features=["item"], lstm="rnn", batch=4, length=50)

    async def send(stream: bool, **load) -> Report:
        client = ragbag.AsyncClient(ours.address, stream=stream, retries=0)
        return await asyncio.to_thread(run_load, client, workload, Load(warmup=0.5, **load))

    capacity = (await send(True, concurrency=16, duration=1)).throughput
    rows, growth, slowing = [], [], []
    for transport in ("unary", "stream"):
        memory, p99 = [], []
        for seconds in (1, 4):
            report = await send(transport == "stream", rate=3 * capacity, duration=seconds)
            memory.append(proportional_memory(ours.pid) / 1e6)
            p99.append(report.latency_ms["p99"])
            rows.append(
                [
                    transport,
                    seconds,
                    report.sent,
                    report.answered,
                    report.errors,
                    f"{p99[-1]:.0f}",
                    f"{memory[-1]:.1f}",
                ]
            )
        growth.append(memory[1] / memory[0])
        slowing.append(p99[1] / p99[0])
    print(f"\nThree times a capacity of {capacity:.0f} requests a second, with --max-queue {queue}")
    print_markdown(["transport", "seconds", "sent", "answered", "refused", "p99 (ms)", "memory (MB)"], rows)
    verdict("memory after the long run over the short", max(growth), at_most=1.05)
    # A backlog that grew without bound would make this 4.
    verdict("p99 of the long run over the short", max(slowing), at_most=1.5)


async def main() -> None:
    cases = {case.__name__: case for case in (small, rmc2, lstm, overload)}
    print(cpu_name())
    for name in sys.argv[1:] or cases:
        async with AsyncExitStack() as stack:
            await cases[name](stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))


if __name__ == "__main__":
    asyncio.run(main())
