"""MLPerf's DLRM-DCNv2 at full size, served: int4 tables of random values, and int8 dense layers.

It needs 14 GB of memory and as much disk, so `make bench` runs it only with BENCHMARKS=mlperf.

It measures requests one at a time, and then searches for the highest rate of Poisson arrivals at which p99
stays within MLPerf's bound.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import cpu_name, print_markdown, run_benchmark
from scoring_cases import BUILD, CASES, SHORT_ROWS, Case, repeat_rows
from served import serve

import ragbag
from ragbag.client.load import Load, LoadReport, run_load
from ragbag.client.workloads import Maker, Samples, Workload
from ragbag.core.description import Description, TableInfo
from ragbag.core.requests import score_request
from ragbag.formats.blocks import ConversionPlan, table_info
from ragbag.formats.bundle.writer import write_plan
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cpu import resolve_threads
from ragbag.loading.options import LoadOptions
from ragbag.runtime.model import Model
from ragbag.server.metrics import proportional_memory

ROWS = 270
P99_MS = 60
SEARCH_STEPS = 5
OPTIONS = LoadOptions(dtype="int4", dense="int8")


@dataclass(frozen=True, eq=False)
class RepeatedRows:
    """A table's source that repeats a block of packed rows, so that no full table is ever held."""

    info: TableInfo
    block: np.ndarray

    def fill(self, start: int, out: np.ndarray) -> None:
        repeat_rows(self.block, start, out)


@dataclass(frozen=True, kw_only=True)
class Ranking(Workload):
    """`ragbag bench` gives all bags one length, and MLPerf gives each table its own."""

    case: Case

    def fit(self, model: Description, samples: Samples) -> tuple[Maker, str]:
        return lambda random: score_request(self.case.request(random, ROWS), None), f"{ROWS} rows"


def write_bundle(case: Case, short: ModelParts, path: Path) -> None:
    tables = {
        name: RepeatedRows(table_info(t.dtype, case.rows[name.removeprefix("tables.")], t.dim), t.data)
        for name, t in short.tables.items()
    }
    write_plan(ConversionPlan(tables, short.features, short.components), path, threads=resolve_threads(None))


def require_same_answers(case: Case, short: ModelParts, address: str) -> None:
    """Row `id` of a served table is row `id % SHORT_ROWS` of the short one."""
    request = case.request(np.random.default_rng(0), ROWS)
    folded = {name: value % SHORT_ROWS if name in case.ids else value for name, value in request.items()}
    with ragbag.Client(address) as client:
        served = client.score(request)["output"]
    if not np.array_equal(served, Model(short, OPTIONS.run_options).score(folded)["output"]):
        raise SystemExit("the server and the model in this process disagree.")


def measure(case: Case, address: str, load: Load) -> LoadReport:
    return run_load(ragbag.AsyncClient(address, retries=0), Ranking(case=case), load)


def keeps_up(report: LoadReport) -> bool:
    return report.latency_ms is not None and not report.errors and report.latency_ms["p99"] <= P99_MS


def search_rates(case: Case, address: str, capacity: float, seconds: float) -> list[LoadReport]:
    """Halves the gap between the highest rate that kept up and the lowest that did not."""
    low, high, reports = 0.0, capacity, []
    for _ in range(SEARCH_STEPS):
        rate = (low + high) / 2
        reports.append(measure(case, address, Load(rate=rate, duration=seconds)))
        low, high = (rate, high) if keeps_up(reports[-1]) else (low, rate)
    return sorted(reports, key=lambda report: report.rate)


def print_reports(reports: list[LoadReport]) -> None:
    def row(report: LoadReport) -> list[object]:
        load = (
            f"{report.concurrency} in flight"
            if report.rate is None
            else f"Poisson, {report.rate:.1f} a second"
        )
        times = [f"{report.latency_ms[p]:.1f}" if report.latency_ms else "" for p in ("p50", "p99")]
        return [load, report.sent, report.sent - report.answered, f"{report.throughput:.1f}", *times]

    print()
    print_markdown(["load", "requests", "failed", "answers a second", "p50 ms", "p99 ms"], map(row, reports))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-rows", type=int, default=40_000_000, help="shortens the tables")
    parser.add_argument("--threads", type=int, default=resolve_threads(None), help="the server's threads")
    parser.add_argument("--seconds", type=float, default=30, help="how long each rate is tried")
    arguments = parser.parse_args()
    case = CASES["DCNv2"].capped(arguments.max_rows)
    short = OPTIONS.parts(case.archive())
    with ExitStack() as stack:
        # Not the system's temporary folder, which may be in memory.
        bundle = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=BUILD)), "mlperf.ragbag")
        write_bundle(case, short, bundle)
        start = time.perf_counter()
        server = serve(stack, bundle, "--threads", arguments.threads)
        print(f"{cpu_name()}, {arguments.threads} threads; requests of {ROWS} rows")
        print(
            f"The bundle is {bundle.stat().st_size / 1e9:.1f} GB. The server started in "
            f"{time.perf_counter() - start:.0f} s, and holds {proportional_memory(server.pid) / 1e9:.1f} GB.",
            flush=True,
        )
        require_same_answers(case, short, server.address)
        alone, busy = (
            measure(case, server.address, Load(concurrency=callers, duration=arguments.seconds / 3))
            for callers in (1, 4)
        )
        # No rate can keep up if the usual request is too slow with the server to itself.
        hopeless = alone.latency_ms is None or alone.latency_ms["p50"] > P99_MS
        rates = [] if hopeless else search_rates(case, server.address, busy.throughput, arguments.seconds)
    print_reports([alone, busy, *rates])
    if kept := [report for report in rates if keeps_up(report)]:
        best = kept[-1]
        print(f"\np99 stays within {P99_MS} ms at {best.rate:.1f} requests a second ({best.sent} were sent).")
    else:
        print(f"\np99 stays within {P99_MS} ms at no rate that was tried.")


if __name__ == "__main__":
    run_benchmark(main)
