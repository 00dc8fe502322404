"""Packed embedding tables. Rows lie back to back, little-endian, in memory as in a bundle.

fp32, fp16  dim values
int8        dim codes, fp32 scale, fp32 bias
int4        ceil(dim / 2) bytes with the even column in the low nibble, fp16 scale, fp16 bias

A code decodes as fma(code, scale, bias).
"""

import contextlib
import mmap
import os
from functools import cached_property
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes, Floats
from ragbag.core.description import DTYPES, TableInfo
from ragbag.kernels import _native

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def row_bytes(dtype: str, dim: int) -> int:
    return {"fp32": 4 * dim, "fp16": 2 * dim, "int8": dim + 8, "int4": (dim + 1) // 2 + 4}[dtype]


def huge_pages_wanted() -> bool:
    return os.environ.get("RAGBAG_HUGE_PAGES") != "0"


def allocate(nbytes: int) -> Bytes:
    """Aligned private memory, on huge pages where it is large enough and the system allows."""
    if nbytes < HUGE_PAGE // 2:
        return _aligned(np.empty(nbytes + _CACHE_LINE, np.uint8), _CACHE_LINE, nbytes)
    # Private, because shared anonymous memory gets no huge pages. A fork still shares it.
    region = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without them
            region.madvise(mmap.MADV_HUGEPAGE if huge_pages_wanted() else mmap.MADV_NOHUGEPAGE)
    return _aligned(np.frombuffer(region, np.uint8), HUGE_PAGE, nbytes)


def _aligned(memory: Bytes, alignment: int, nbytes: int) -> Bytes:
    start = -memory.ctypes.data % alignment
    return memory[start : start + nbytes]


class PackedTable:
    """A table over `data`, a contiguous uint8 (rows, row_bytes) array that may be a read-only mapping."""

    def __init__(self, data: Bytes, dtype: str, dim: int) -> None:
        if data.dtype != np.uint8 or data.shape[1:] != (row_bytes(dtype, dim),):
            raise ValueError(f"{data.dtype} {data.shape} is not the storage of {dtype} rows of dim {dim}")
        self.data = data
        self.dtype = dtype
        self.rows = len(data)
        self.dim = dim

    @classmethod
    def empty(cls, dtype: str, rows: int, dim: int) -> "PackedTable":
        stride = row_bytes(dtype, dim)
        return cls(allocate(rows * stride).reshape(rows, stride), dtype, dim)

    @property
    def info(self) -> TableInfo:
        return TableInfo(self.rows, self.dim, self.dtype, self.data.nbytes)

    @cached_property
    def native(self) -> Any:
        return _native.Table(self.data, DTYPES.index(self.dtype), self.dim)

    def dequantize(self, start: int = 0, stop: int | None = None) -> Floats:
        start, stop, _ = slice(start, stop).indices(self.rows)
        out = np.empty((max(stop - start, 0), self.dim), np.float32)
        _native.dequantize_rows(self.native, start, out)
        return out
