"""Latency against load, up to three times capacity. Writes docs/images/latency.png. Linux only.

The server has one core and the generator of `ragbag bench` another. Capacity is the throughput of a closed
loop; each point then sends Poisson arrivals at a multiple of it.
"""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from bag_shapes import Shape, model_over
from harness import IMAGES, cpu_name, print_markdown, run_benchmark, verdict
from matplotlib.figure import Figure
from served import RAGBAG, Served, serve

from ragbag.server.metrics import proportional_memory

LOADS = (0.1, 0.3, 0.5, 0.7, 0.85, 1, 1.5, 2, 3)
# The default, and a strict one.
WAITS = (0.25, 0.02)
SECONDS, WARMUP = 3, 1.5
SHAPE = Shape(rows=(100_000,) * 26, dim=128, bag_sizes=(120,) * 26, batch=8)
PLOT = IMAGES / "latency.png"

# What `ragbag bench --json` reports, and the server's memory afterwards.
Point = tuple[SimpleNamespace, int]


def measure(server: Served, *load: object) -> Point:
    flags = "--batch", SHAPE.batch, "--length", SHAPE.bag_sizes[0], "--duration", SECONDS, "--warmup", WARMUP
    output = subprocess.check_output([*RAGBAG, "bench", server.address, "--json", *map(str, flags + load)])
    return SimpleNamespace(**json.loads(output)), proportional_memory(server.pid)


def sweep(bundle: Path) -> tuple[float, dict[float, dict[float, Point]]]:
    server_core, generator_core = sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as stack:
        os.sched_setaffinity(0, {server_core})  # which child processes inherit
        servers = {wait: serve(stack, bundle, "--max-wait", wait) for wait in WAITS}
        os.sched_setaffinity(0, {generator_core})
        capacity = measure(servers[WAITS[0]], "--concurrency", 256)[0].throughput
        points: dict[float, dict[float, Point]] = {wait: {} for wait in WAITS}
        for load in LOADS:
            for wait, server in servers.items():
                points[wait][load] = measure(server, "--rate", load * capacity)
        return capacity, points


def plot(capacity: float, points: dict[float, dict[float, Point]]) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    latency, throughput = figure.subplots(1, 2)
    for color, (wait, series) in zip(("C0", "C1"), points.items(), strict=True):
        reports = [report for report, _ in series.values()]
        for name, style in (("p99", "o-"), ("p50", ".--")):
            times = [report.latency_ms[name] for report in reports]
            latency.plot(LOADS, times, style, color=color, label=f"{name}, --max-wait {wait}")
        throughput.plot(LOADS, [r.throughput for r in reports], "o-", color=color, label=f"--max-wait {wait}")
    latency.set(yscale="log", ylabel="latency of answered requests (ms)")
    latency.yaxis.set_major_formatter("{x:g}")
    throughput.set(ylabel="answers a second", ylim=(0, 1.25 * capacity))
    for axes in (latency, throughput):
        axes.set(xlabel=f"offered load, as a multiple of capacity ({capacity:,.0f} a second)", xlim=(0, 3.1))
        axes.axvline(1, color="gray", linewidth=0.8)
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right")
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=100)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model_over(SHAPE.tables("int8"), 1).save(bundle := Path(folder, "model.ragbag"))
        capacity, points = sweep(bundle)
    print(f"{cpu_name()}; {points[WAITS[0]][1][0].request}; capacity {capacity:,.0f} a second")
    for wait, series in points.items():
        print(f"\n--max-wait {wait}")
        print_markdown(
            [
                "load",
                "answers a second",
                "refused",
                "p50 (ms)",
                "p99 (ms)",
                "mean batch",
                "server MB",
                "generator CPU",
            ],
            (
                [
                    f"{load}×",
                    f"{report.throughput:,.0f}",
                    f"{1 - report.answered / report.sent:.0%}",
                    *(f"{report.latency_ms[name]:.1f}" for name in ("p50", "p99")),
                    f"{report.mean_batch_size:.1f}",
                    f"{memory / 1e6:.0f}",
                    f"{report.generator_cpu:.0%}",
                ]
                for load, (report, memory) in series.items()
            ),
        )
        (full, full_memory), (over, over_memory) = series[1.5], series[3]
        verdict("requests sent at 3×, over those due", over.sent / (3 * capacity * SECONDS), at_least=0.95)
        verdict("answers at 3×, over capacity", over.throughput / capacity, at_least=0.8)
        verdict("memory at 3× over that at 1.5×", over_memory / full_memory, at_most=1.1)
        verdict("p99 at 3× over that at 1.5×", over.latency_ms["p99"] / full.latency_ms["p99"], at_most=2)
    plot(capacity, points)


if __name__ == "__main__":
    run_benchmark(main)
