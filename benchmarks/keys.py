"""`Model.lookup` by key beside the same lookup by row, and by string beside a Python dict."""

import argparse
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from bag_shapes import SHAPES, Shape, model_over
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict

from ragbag import Feature, KeyedRagged
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cpu import active_isa
from ragbag.kernels.keys import KeyMap
from ragbag.kernels.table import PackedTable
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions

MOST_TIME, MOST_BYTES = 2.0, 24.0
# Turns one call's rows into a contender's input, untimed, and then answers that.
Contender = tuple[Callable[[np.ndarray], Any], Callable[[Any], np.ndarray]]


def hashed(rows: np.ndarray) -> np.ndarray:
    """A distinct key for each row, spread over all 64 bits."""
    keys = (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return keys ^ keys >> np.uint64(29)


def codes(rows: np.ndarray) -> list[str]:
    """Ten characters, as a product's code has. They are new objects, as those of a parsed request are."""
    return [f"B{row:09d}" for row in rows.tolist()]


def keyed_model(tables: dict[str, PackedTable], maps: Mapping[str, KeyMap]) -> Model:
    features = {name: Feature(name) for name in tables}
    return Model(ModelParts(tables, features, {"keys": maps}, "benchmark"), RunOptions(threads=1))


def lookup(model: Model, shape: Shape) -> Callable[[Any], np.ndarray]:
    names, lengths = shape.keys, shape.lengths
    return lambda ids: model.lookup(KeyedRagged(names, ids, lengths=lengths)).matrix


def race(contenders: Mapping[str, Contender], shape: Shape, distribution: str) -> dict[str, float]:
    """Nanoseconds an id. No call sees ids that were used before."""
    rng = np.random.default_rng(0)
    (rows,) = shape.ids(rng, distribution, 1)
    first, *others = (run(convert(rows)) for convert, run in contenders.values())
    if not all(np.array_equal(first, other) for other in others):
        raise SystemExit("the contenders disagree")
    waiting: list[Any] = []

    def refill(name: str, calls: int) -> None:
        waiting[:] = map(contenders[name][0], shape.ids(rng, distribution, calls))

    calls = {name: lambda run=run: run(waiting.pop()) for name, (_, run) in contenders.items()}
    return {
        name: 1e9 * seconds / len(rows)
        for name, seconds in interleave(calls, rounds=31, before_turn=refill).items()
    }


def integers(shape: Shape, tables: dict[str, PackedTable]) -> None:
    """Every table has a map of its own. One map for all shows how much of the cost is their memory."""
    keys = hashed(np.arange(shape.rows[0]))
    start = time.perf_counter()
    maps = {name: KeyMap.build(keys, table_rows=len(keys)) for name in tables}
    build_seconds = (time.perf_counter() - start) / len(maps)
    by_row, by_key = model_over(tables, 1), keyed_model(tables, maps)
    by_one_map = keyed_model(tables, dict.fromkeys(tables, maps["t0"]))
    lines, ratios = [], []
    for batch, distribution in ((shape.batch, "uniform"), (shape.batch, "zipf"), (1, "uniform")):
        sized = replace(shape, batch=batch)
        contenders = {
            "rows": (np.copy, lookup(by_row, sized)),
            "keys": (hashed, lookup(by_key, sized)),
            "one map": (hashed, lookup(by_one_map, sized)),
        }
        rows, keyed, shared = race(contenders, sized, distribution).values()
        figures = f"{rows:.1f}", f"{keyed:.1f}", f"{keyed / rows:.2f}×", f"{shared / rows:.2f}×"
        lines.append((batch, distribution, *figures))
        ratios += [keyed / rows] * (batch == shape.batch)
    print(f"\n64-bit keys. A map takes {build_seconds:.2f} s to build.")
    print_markdown(("batch", "ids", "rows, ns an id", "keys, ns an id", "ratio", "ratio with one map"), lines)
    verdict(f"time of keys over rows at batch {shape.batch}, highest", max(ratios), at_most=MOST_TIME)
    verdict("bytes a key", maps["t0"].info.nbytes / len(keys), at_most=MOST_BYTES)


def strings(shape: Shape, tables: dict[str, PackedTable]) -> None:
    """All tables share one map, and one dict, since ten dicts would not fit in memory."""
    keys = codes(np.arange(shape.rows[0]))
    start = time.perf_counter()
    key_map = KeyMap.build(keys, table_rows=len(keys))
    middle = time.perf_counter()
    row_of = dict(zip(keys, range(len(keys)), strict=True))
    built = middle - start, time.perf_counter() - middle
    dict_bytes = sys.getsizeof(row_of) / len(keys) + sys.getsizeof(keys[-1]) + sys.getsizeof(len(keys))
    by_row = lookup(model_over(tables, 1), shape)
    contenders = {
        "ragbag": (codes, lookup(keyed_model(tables, dict.fromkeys(tables, key_map)), shape)),
        "dict": (codes, lambda ids: by_row(np.fromiter(map(row_of.__getitem__, ids), np.int32, len(ids)))),
    }
    times = race(contenders, shape, "uniform")
    sizes = key_map.info.nbytes / len(keys), dict_bytes
    print(f"\nLists of strings of {len(keys[0])} characters, batch {shape.batch}, uniform.")
    print_markdown(
        ("mapped by", "lookup, ns an id", "bytes a key", "build, s"),
        [
            (name, f"{times[name]:.1f}", f"{size:.1f}", f"{seconds:.1f}")
            for name, size, seconds in zip(times, sizes, built, strict=True)
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--only", choices=("integers", "strings"))
    options = parser.parse_args()
    shape = replace(SHAPES["RMC3"], rows=(options.rows,) * 10)
    print(f"RMC3's shape with {options.rows:,} rows a table, {options.dtype}; {cpu_name()}, {active_isa()}")
    tables = shape.tables(options.dtype)
    for part in (integers, strings):
        if options.only in (None, part.__name__):
            part(shape, tables)


if __name__ == "__main__":
    run_benchmark(main)
