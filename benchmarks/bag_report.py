"""The tables, plot and targets of bags.py."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import print_markdown, verdict

DTYPES = ("int8", "int4", "fp16", "fp32")
# The shapes whose time is all in rows from memory. The others have small tables, or a few ids a call.
MEMORY_BOUND = ("RMC1", "RMC2", "RMC3")
# A peer and a format, with the least speed-up of the geometric mean and of the slowest case.
TARGETS = {
    ("fbgemm", "int8"): (1.8, 1.2),
    ("fbgemm", "int4"): (1.8, 1.2),
    ("fbgemm", "fp16"): (1.3, 1.0),
    ("fbgemm", "fp32"): (1.3, 1.0),
    ("torch", "fp32"): (1.3, 1.0),
}


@dataclass(frozen=True)
class Case:
    shape: str
    dtype: str
    ids: str
    threads: int
    seconds: dict[str, float]

    def speedup(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds["ragbag"]


def speedups(cases: list[Case], peer: str, **wanted: object) -> list[float]:
    return [case.speedup(peer) for case in cases if wanted.items() <= vars(case).items()]


def print_cases(cases: list[Case]) -> None:
    def row(case: Case) -> list[object]:
        peers = [f"{case.speedup(peer):.2f}" if peer in case.seconds else "" for peer in ("fbgemm", "torch")]
        limit = f"{1 / case.speedup('touch'):.2f}" if "touch" in case.seconds else ""
        return [
            case.shape,
            case.dtype,
            case.ids,
            case.threads,
            f"{case.seconds['ragbag'] * 1e6:.0f}",
            *peers,
            limit,
        ]

    header = [
        "shape",
        "dtype",
        "ids",
        "threads",
        "ragbag µs",
        "× FBGEMM",
        "× EmbeddingBag",
        "time ÷ touching",
    ]
    print_markdown(header, map(row, cases))


def print_speedups(cases: list[Case]) -> None:
    columns = [(peer, dtype) for peer, dtype in TARGETS if speedups(cases, peer, dtype=dtype)]
    threads = sorted({case.threads for case in cases})

    def cell(shape: str, peer: str, dtype: str) -> str:
        groups = (speedups(cases, peer, shape=shape, dtype=dtype, threads=count) for count in threads)
        return " / ".join(f"{statistics.geometric_mean(group):.1f}" for group in groups)

    shapes = dict.fromkeys(case.shape for case in cases)
    rows = [[shape, *(cell(shape, *column) for column in columns)] for shape in shapes]
    for label, summarize in (("all cases", statistics.geometric_mean), ("slowest case", min)):
        rows.append(
            [label, *(f"{summarize(speedups(cases, peer, dtype=dtype)):.2f}" for peer, dtype in columns)]
        )
    print(f"\nTimes as fast as the peer, by threads: {' / '.join(map(str, threads))}")
    print_markdown(["shape", *map(" ".join, columns)], rows)


def print_huge_pages(cases: list[Case], without: list[Case]) -> None:
    def cell(group: list[Case], dtype: str) -> str:
        ratios = speedups(group, "fbgemm", dtype=dtype, threads=1)
        return f"{statistics.geometric_mean(ratios):.2f}, {min(ratios):.2f}"

    print("\nAgainst FBGEMM on one thread: the geometric mean, and the slowest case")
    print_markdown(
        ["format", "with huge pages", "with `RAGBAG_HUGE_PAGES=0`"],
        (
            [dtype, cell(cases, dtype), cell(without, dtype)]
            for dtype in dict.fromkeys(c.dtype for c in without)
        ),
    )


def judge(cases: list[Case]) -> None:
    for (peer, dtype), (mean, least) in TARGETS.items():
        if ratios := speedups(cases, peer, dtype=dtype):
            verdict(
                f"{dtype} against {peer}, geometric mean", statistics.geometric_mean(ratios), at_least=mean
            )
            verdict(f"{dtype} against {peer}, slowest case", min(ratios), at_least=least)
    if limits := [1 / c.speedup("touch") for c in cases if "touch" in c.seconds and c.shape in MEMORY_BOUND]:
        verdict("time over only touching the rows, slowest case", max(limits), at_most=1.25)


def plot(cases: list[Case], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    shapes = list(dict.fromkeys(case.shape for case in cases))
    for i, dtype in enumerate(DTYPES):
        groups = [speedups(cases, "fbgemm", shape=shape, dtype=dtype) for shape in shapes]
        if all(groups):
            means = np.array([statistics.geometric_mean(group) for group in groups])
            spread = np.abs([means - [*map(min, groups)], [*map(max, groups)] - means])
            axes.bar(np.arange(len(shapes)) + 0.2 * i - 0.3, means, 0.19, yerr=spread, label=dtype)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(shapes)), xticklabels=shapes, ylabel="times as fast as FBGEMM")
    axes.set_title("Model.lookup against FBGEMM (whiskers: uniform or Zipf ids, one or two threads)")
    axes.legend(ncols=4, frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)
