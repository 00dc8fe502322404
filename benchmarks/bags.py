"""`Model.lookup` beside FBGEMM, torch.nn.EmbeddingBag, and a loop that only touches the rows.

ragbag's time includes validation and building its `KeyedRagged`. Each call has fresh int32 ids, uniform or
Zipf with exponent 1. The peers' tables lie where torch allocates them. The loop reads one byte of each cache
line of each row, with the best of several prefetch schemes.
"""

import argparse
import ctypes
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from bag_report import DTYPES, Case, judge, plot, print_cases, print_huge_pages, print_speedups
from bag_shapes import SHAPES, Shape, model_over
from harness import IMAGES, cpu_name, interleave, run_benchmark

from ragbag import KeyedRagged
from ragbag.core.sizes import parse_size
from ragbag.kernels.cpu import active_isa
from ragbag.kernels.table import PackedTable
from ragbag.runtime.backends.fbgemm import table_batched_operator

DISTRIBUTIONS = ("uniform", "zipf")
# Rows ahead for a first and a second prefetch, as touch_rows.cpp takes them. The fastest counts as the limit.
PREFETCH_DISTANCES = ((0, 0), (16, 0), (48, 0), (48, 16), (-32, 0), (-96, 0))


@dataclass(frozen=True)
class Contender:
    convert: Callable[[np.ndarray], Any]  # untimed: from one call's ids to what `run` takes
    run: Callable[[Any], Any]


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


def measure_without_huge_pages(arguments: argparse.Namespace) -> list[Case]:
    """The integer formats on one thread. ragbag reads the variable whenever it allocates a table."""
    one_thread = argparse.Namespace(**vars(arguments) | {"threads": [1]})
    pairs = itertools.product(arguments.shapes, [dtype for dtype in arguments.dtypes if "int" in dtype])
    with mock.patch.dict(os.environ, RAGBAG_HUGE_PAGES="0"):
        return [case for name, dtype in pairs for case in measure(name, dtype, one_thread)]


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
    # A run of only some cases must not replace the manual's plot.
    parser.add_argument("--plot", type=Path, default=None if sys.argv[1:] else IMAGES / "bags.png")
    parser.add_argument("--json", type=Path, help="also write the times here")
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {active_isa()}")
    with torch.inference_mode():
        pairs = itertools.product(arguments.shapes, arguments.dtypes)
        cases = [case for name, dtype in pairs for case in measure(name, dtype, arguments)]
        on_small_pages = measure_without_huge_pages(arguments) if 1 in arguments.threads else []
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(case) for case in cases]))
    if arguments.plot:
        plot(cases, arguments.plot)
    print_cases(cases)
    print_speedups(cases)
    if on_small_pages:
        print_huge_pages(cases, on_small_pages)
    judge(cases)


if __name__ == "__main__":
    run_benchmark(main)
