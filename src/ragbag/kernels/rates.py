"""This machine's speeds, measured with the real kernels in a few milliseconds, once a process."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ragbag.kernels import _native
from ragbag.kernels.table import PackedTable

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


@cache
def machine_rates() -> Rates:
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
