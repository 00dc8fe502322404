"""`Model.lookup` beside FBGEMM, torch.nn.EmbeddingBag, and a loop that only touches the rows."""

import argparse
import ctypes
import itertools
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bag_shapes import SHAPES, Shape, model_over
from harness import cpu_name, interleave, print_markdown, verdict

from ragbag import KeyedRagged
from ragbag.core.sizes import parse_size
from ragbag.kernels.cpu import active_isa
from ragbag.kernels.table import PackedTable
from ragbag.runtime.backends.fbgemm import table_batched_operator

DTYPES = ("int8", "int4", "fp16", "fp32")
DISTRIBUTIONS = ("uniform", "zipf")
# The shapes whose time is all in rows from memory. The others have small tables, or a few ids a call.
MEMORY_BOUND = ("RMC1", "RMC2", "RMC3")
# Rows ahead for a first and a second prefetch. The fastest counts as the limit.
PREFETCH_DISTANCES = ((0, 0), (16, 0), (48, 0), (48, 16))


@dataclass(frozen=True)
class Contender:
    convert: Callable[[np.ndarray], Any]  # untimed: from one call's ids to what `run` takes
    run: Callable[[Any], Any]


@dataclass(frozen=True)
class Case:
    shape: str
    dtype: str
    ids: str
    threads: int
    seconds: dict[str, float]

    def speedup(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds["ragbag"]


def ours(shape: Shape, tables: dict[str, PackedTable], threads: int) -> Contender:
    model, keys, lengths = model_over(tables, threads), shape.keys, shape.lengths
    return Contender(
        lambda ids: ids, lambda ids: model.lookup(KeyedRagged(keys, ids, lengths=lengths)).matrix
    )


def fbgemm(shape: Shape, tables: dict[str, PackedTable]) -> Contender:
    module = table_batched_operator(list(tables.items()))
    offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(shape.lengths)]).astype(np.int32))
    return Contender(torch.from_numpy, lambda ids: module(ids, offsets))


def torch_bags(shape: Shape, tables: dict[str, PackedTable]) -> Contender:
    """One module a table. Joining their outputs is left untimed."""
    weights = [torch.from_numpy(table.data.view(np.float32)).clone() for table in tables.values()]
    modules = [torch.nn.EmbeddingBag.from_pretrained(weight, mode="sum") for weight in weights]
    offsets = [torch.arange(shape.batch, dtype=torch.int32) * size for size in shape.bag_sizes]
    counts = [size * shape.batch for size in shape.bag_sizes]
    return Contender(
        lambda ids: torch.from_numpy(ids).split(counts),
        lambda parts: [module(ids, at) for module, ids, at in zip(modules, parts, offsets, strict=True)],
    )


@cache
def touch_rows() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("touch_rows.cpp")
        subprocess.run(
            ["c++", "-O3", "-std=c++17", "-shared", "-fPIC", source, "-o", f"{folder}/touch.so"], check=True
        )
        function = ctypes.CDLL(f"{folder}/touch.so").touch_rows
    function.argtypes = [
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 2,
        ctypes.c_void_p,
        *[ctypes.c_int64] * 2,
    ]
    return function


def touch(shape: Shape, tables: dict[str, PackedTable], ahead: tuple[int, int]) -> Contender:
    pointers = (ctypes.c_void_p * len(tables))(*(table.data.ctypes.data for table in tables.values()))
    counts = (ctypes.c_int64 * len(tables))(*(size * shape.batch for size in shape.bag_sizes))
    function, stride = touch_rows(), tables["t0"].data.shape[1]
    return Contender(
        lambda ids: ids.ctypes.data_as(ctypes.c_void_p),
        lambda ids: function(pointers, counts, len(tables), stride, ids, *ahead),
    )


def require_same_answers(contenders: dict[str, Contender], ids: np.ndarray) -> None:
    answers = {name: contender.run(contender.convert(ids)) for name, contender in contenders.items()}
    for name, answer in answers.items():
        matrix = np.asarray(torch.cat(answer, 1) if isinstance(answer, list) else answer)
        # FBGEMM rounds each int8 row's scale and bias to fp16.
        error = np.linalg.norm(matrix - answers["ragbag"]) / np.linalg.norm(matrix)
        if not error < 2e-3:
            raise SystemExit(f"{name} and ragbag disagree: relative error {error:.2g}")


def race(
    contenders: dict[str, Contender], draw: Callable[[int], np.ndarray], rounds: int
) -> dict[str, float]:
    """No call, of any contender, sees ids that were used before."""
    waiting: list[Any] = []

    def refill(name: str, calls: int) -> None:
        waiting[:] = map(contenders[name].convert, draw(calls))
        if torch.get_num_threads() > 1:
            time.sleep(0.003)  # lets the last contender's threads stop spinning

    timed = {name: lambda run=contender.run: run(waiting.pop()) for name, contender in contenders.items()}
    return interleave(timed, rounds=rounds, turn_seconds=0.008, before_turn=refill)


def measure(name: str, dtype: str, arguments: argparse.Namespace) -> Iterator[Case]:
    shape = SHAPES[name].capped(dtype, parse_size(arguments.max_size, "--max-size"))
    tables, rng = shape.tables(dtype), np.random.default_rng(0)
    peers = {"fbgemm": fbgemm(shape, tables)} | (
        {"torch": torch_bags(shape, tables)} if dtype == "fp32" else {}
    )
    for threads, ids in itertools.product(arguments.threads, arguments.ids):
        torch.set_num_threads(threads)
        contenders = {"ragbag": ours(shape, tables, threads)} | peers
        require_same_answers(contenders, shape.ids(rng, ids, 1)[0])
        if (threads, ids) == (1, "uniform"):
            contenders |= {f"touch {ahead}": touch(shape, tables, ahead) for ahead in PREFETCH_DISTANCES}
        seconds = race(contenders, lambda calls, ids=ids: shape.ids(rng, ids, calls), arguments.rounds)
        if touches := [seconds.pop(key) for key in list(seconds) if key.startswith("touch")]:
            seconds["touch"] = min(touches)
        yield Case(name, dtype, ids, threads, seconds)


def report(cases: list[Case]) -> bool:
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
    met = []
    targets = [("fbgemm", dtype, *((1.8, 1.2) if "int" in dtype else (1.3, 1.0))) for dtype in DTYPES]
    for peer, dtype, mean, least in [*targets, ("torch", "fp32", 1.3, 1.0)]:
        if ratios := [case.speedup(peer) for case in cases if case.dtype == dtype]:
            met.append(
                verdict(
                    f"{dtype} against {peer}, geometric mean",
                    statistics.geometric_mean(ratios),
                    at_least=mean,
                )
            )
            met.append(verdict(f"{dtype} against {peer}, slowest case", min(ratios), at_least=least))
    if limits := [1 / c.speedup("touch") for c in cases if "touch" in c.seconds and c.shape in MEMORY_BOUND]:
        met.append(verdict("time over only touching the rows, slowest case", max(limits), at_most=1.25))
    return all(met)


def plot(cases: list[Case], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    shapes = list(dict.fromkeys(case.shape for case in cases))
    for i, dtype in enumerate(DTYPES):
        groups = [
            [c.speedup("fbgemm") for c in cases if (c.shape, c.dtype) == (shape, dtype)] for shape in shapes
        ]
        if all(groups):
            means = np.array([statistics.geometric_mean(group) for group in groups])
            spread = np.abs([means - [*map(min, groups)], [*map(max, groups)] - means])
            axes.bar(np.arange(len(shapes)) + 0.2 * i - 0.3, means, 0.19, yerr=spread, label=dtype)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xticks=range(len(shapes)), xticklabels=shapes, ylabel="times as fast as FBGEMM")
    axes.set_title("Model.lookup against FBGEMM (whiskers: uniform or Zipf ids, one or two threads)")
    axes.legend(ncols=4, frameon=False, loc="upper left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--ids", nargs="+", choices=DISTRIBUTIONS, default=DISTRIBUTIONS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument(
        "--max-size", default="1GiB", help="rows are capped so that one copy of the tables fits"
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--json", type=Path, help="also write the times here")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {active_isa()}")
    with torch.inference_mode():
        pairs = itertools.product(arguments.shapes, arguments.dtypes)
        cases = [case for name, dtype in pairs for case in measure(name, dtype, arguments)]
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(case) for case in cases]))
    if arguments.plot:
        plot(cases, arguments.plot)
    raise SystemExit(0 if report(cases) else 1)


if __name__ == "__main__":
    main()
