"""The model shapes that the bag benchmarks use, with tables and ids for them."""

from dataclasses import dataclass, replace

import numpy as np

from ragbag import Feature
from ragbag.formats.parts import ModelParts
from ragbag.kernels.table import PackedTable, row_bytes
from ragbag.quant.tables import quantize_table
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions


@dataclass(frozen=True)
class Shape:
    rows: tuple[int, ...]
    dim: int
    bag_sizes: tuple[int, ...]
    batch: int

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(f"t{i}" for i in range(len(self.rows)))

    @property
    def lengths(self) -> np.ndarray:
        return np.repeat(np.array(self.bag_sizes, np.int32), self.batch)

    def capped(self, dtype: str, max_bytes: int) -> "Shape":
        """Shortens the longest tables until all fit."""
        cap = max(self.rows)
        while sum(min(rows, cap) for rows in self.rows) * row_bytes(dtype, self.dim) > max_bytes:
            cap = cap * 49 // 50
        return replace(self, rows=tuple(min(rows, cap) for rows in self.rows))

    def ids(self, rng: np.random.Generator, distribution: str, calls: int) -> np.ndarray:
        """int32 (calls, ids a call), feature-major."""
        parts = []
        for rows, size in zip(self.rows, self.bag_sizes, strict=True):
            shape = (calls, size * self.batch)
            if distribution == "uniform":
                parts.append(rng.integers(rows, size=shape, dtype=np.int32))
            else:
                # Zipf with exponent 1. A prime multiplier scatters the popular rows over the table.
                ranks = np.exp(rng.random(shape, np.float32) * np.float32(np.log(rows + 1))).astype(np.int64)
                parts.append((ranks * 2_654_435_761 % rows).astype(np.int32))
        return np.hstack(parts)

    def tables(self, dtype: str) -> dict[str, PackedTable]:
        """Each repeats a block of random rows, which is quick to build and no quicker to read."""
        rng = np.random.default_rng(0)
        block = quantize_table(rng.standard_normal((8191, self.dim), np.float32), dtype, name="block").data
        tables = {}
        for key, rows in zip(self.keys, self.rows, strict=True):
            tables[key] = table = PackedTable.empty(dtype, rows, self.dim)
            shuffled = rng.permutation(block)
            for start in range(0, rows, len(block)):
                table.data[start : start + len(block)] = shuffled[: rows - start]
        return tables


def model_over(tables: dict[str, PackedTable], threads: int) -> Model:
    features = {name: Feature(name) for name in tables}
    return Model(ModelParts(tables, features, {}, "benchmark"), RunOptions(threads=threads))


def _even(tables: int, rows: int, dim: int, bag_size: int, batch: int) -> Shape:
    return Shape((rows,) * tables, dim, (bag_size,) * tables, batch)


# fmt: off
_CRITEO_ROWS = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992, 5461306, 10,
    5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)
_MLPERF_ROWS = (
    40_000_000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40_000_000, 3067956, 405282, 10, 2209, 11938,
    155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590152, 12973, 108, 36,
)
_MLPERF_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
# fmt: on

# The RMC models are DeepRecSys's, then come Criteo Kaggle and MLPerf Inference's DLRM-DCNv2.
SHAPES = {
    "RMC1": _even(8, 4_000_000, 32, 80, 128),
    "RMC2": _even(32, 500_000, 64, 120, 128),
    "RMC3": _even(10, 2_000_000, 32, 20, 128),
    "Criteo": Shape(_CRITEO_ROWS, 16, (1,) * 26, 256),
    "MLPerf": Shape(_MLPERF_ROWS, 128, _MLPERF_BAGS, 128),
    "batch-1": _even(26, 500_000, 64, 8, 1),
    "in-cache": _even(8, 2000, 64, 40, 128),
}
