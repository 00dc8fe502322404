"""This machine's speeds, measured with the real kernels in a few milliseconds, once a process."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ragbag.core.description import COMPONENT_DTYPES, DTYPES, GATES
from ragbag.kernels import _native
from ragbag.kernels.cpu import default_reduce_range
from ragbag.kernels.rnn import PackedRnn, RnnInput
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.kernels.table import PackedTable
from ragbag.kernels.top_k import Search, search_table

log = logging.getLogger(__name__)

_DEFAULT_CACHE_BYTES = 8 << 20


@dataclass(frozen=True)
class Rates:
    """All for one thread."""

    flops_per_second: float
    # Whole cache lines, read in random order.
    cache_bytes_per_second: float
    memory_bytes_per_second: float
    call_seconds: float
    cache_bytes: int


def calibrate() -> None:
    """Measures every rate now. Later, a request would wait for it, and other requests would distort it."""
    machine_rates()
    for dtype in DTYPES:
        scan_rates(dtype)
    for cell in GATES:
        for dtype in COMPONENT_DTYPES:
            rnn_rates(cell, dtype)


@cache
def machine_rates() -> Rates:
    log.debug("calibrating the cost of lookups")
    rng = np.random.default_rng(0)
    small, large = _zeros("int8", 128, 64), _zeros("fp32", 4096, 64)
    call = _time_bags(small, np.zeros(1, np.int64))
    decode = _time_bags(small, rng.integers(small.rows, size=8192))
    every_row = rng.permutation(large.rows)
    cached = _time_bags(large, every_row)
    uncached = _time_bags(large, every_row, before=lambda: _native.evict_from_caches(large.native))
    return Rates(
        flops_per_second=8192 * 64 * 3 / decode,
        cache_bytes_per_second=large.data.nbytes / cached,
        memory_bytes_per_second=large.data.nbytes / max(uncached, cached),
        # The Python around a native call costs about three times what the bare call does.
        call_seconds=4 * call,
        cache_bytes=_last_level_cache_bytes(),
    )


@cache
def rnn_rates(cell: str, dtype: str) -> tuple[float, float]:
    """Seconds for a weight at one step, and for a hidden unit's gates at one step."""
    log.debug("calibrating the cost of an %s %s", dtype, cell.upper())
    hidden, steps = 64, 64
    gates = GATES[cell] * hidden

    def seconds_per_step(input_size: int) -> float:
        arrays: dict[str, np.ndarray] = {}
        for name, columns in (("weight_ih_l0", input_size), ("weight_hh_l0", hidden)):
            arrays[name] = np.zeros((gates, columns), np.int8 if dtype == "int8" else np.float32)
            if dtype == "int8":
                arrays[f"{name}_scale"] = np.ones(gates, np.float32)
        rnn = PackedRnn(RnnWeights(arrays), reduce_range=default_reduce_range())
        request = RnnInput(np.full(8, steps // 8), np.ones((steps, input_size), np.float32))
        return best_time(lambda: rnn.run([request], 1), tries=3) / steps

    narrow, wide = seconds_per_step(16), seconds_per_step(272)
    per_weight = max(wide - narrow, wide / 4) / (gates * 256)
    return per_weight, max(narrow - per_weight * gates * (16 + hidden), narrow / 8) / hidden


@cache
def scan_rates(dtype: str) -> tuple[float, float]:
    """Seconds for top_k to read a stored value, and to score it against one query."""
    log.debug("calibrating the cost of searching %s rows", dtype)
    rng = np.random.default_rng(0)
    table = PackedTable.empty(dtype, 8192, 64)
    # These bytes are small, finite numbers in every format. Equal rows would defeat the search's pruning.
    table.data[:] = rng.integers(32, 64, table.data.shape, np.uint8)

    def seconds_per_value(queries: int) -> float:
        search = Search(rng.standard_normal((queries, table.dim), np.float32), 1, False, None, None)
        return best_time(lambda: search_table(table, [search], 1), tries=3) / (table.rows * table.dim)

    one, many = seconds_per_value(1), seconds_per_value(16)
    per_query = max(many - one, many / 4) / 15
    return max(one - per_query, 0.0), per_query


def best_time(
    call: Callable[[], object], before: Callable[[], object] = lambda: None, tries: int = 5
) -> float:
    """The fastest try, since other processes can only slow one down."""
    best = math.inf
    for _ in range(tries):
        before()
        start = time.perf_counter()
        call()
        best = min(best, time.perf_counter() - start)
    return max(best, 1e-9)


def _zeros(dtype: str, rows: int, dim: int) -> PackedTable:
    table = PackedTable.empty(dtype, rows, dim)
    table.data.fill(0)
    return table


def _time_bags(table: PackedTable, ids: np.ndarray, before: Callable[[], object] = lambda: None) -> float:
    plan = _native.BagPlan([(table.native, 0, -1, False, (0.0, 0.0), (0.0, 0.0))], False)
    lengths = np.array([len(ids)])
    return best_time(lambda: _native.run_bags([_native.BagJob(plan, ids, lengths, None)], 1), before)


def _last_level_cache_bytes() -> int:
    try:
        files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(file.read_text().strip().removesuffix("K")) << 10 for file in files)
    except (OSError, ValueError):
        return _DEFAULT_CACHE_BYTES
