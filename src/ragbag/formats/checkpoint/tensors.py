"""Tensors that are read a few rows at a time, wherever and however they are stored."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats
from ragbag.core.errors import CheckpointError
from ragbag.formats.checkpoint.elements import CARRIERS, FLOAT_TYPES, widen
from ragbag.formats.container import as_counts
from ragbag.formats.extents import Extent

# Up to this many bytes, one read with gaps costs less than several without.
_SMALL_READ = 1 << 16
_CACHE_LINE = 64
_MAX_SPLIT_AXES = 4


class Tensor(ABC):
    shape: tuple[int, ...]
    dtype: str

    @abstractmethod
    def raw(self, start: int, stop: int) -> NDArray[Any]:
        """Rows as stored, in any layout. The caller must not change them."""

    @property
    def identity(self) -> Hashable:
        """Equal for tied tensors."""
        return self

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (CARRIERS[self.dtype].itemsize if self.dtype in CARRIERS else 1)

    def floats(self, start: int, stop: int) -> Floats:
        return widen(self.raw(start, stop), self.dtype)

    def all_raw(self) -> NDArray[Any]:
        return self.raw(0, self.shape[0] if self.shape else 1)

    def all_floats(self) -> Floats:
        return self.floats(0, self.shape[0] if self.shape else 1)


class Unreadable(Tensor):
    """A tensor whose values are not there. `fault` is raised only if it is wanted."""

    def __init__(self, shape: Sequence[int], dtype: str, fault: str, remedy: str) -> None:
        self.shape, self.dtype, self.fault, self.remedy = as_counts(tuple(shape)), dtype, fault, remedy

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        raise CheckpointError(f"a tensor that a table needs {self.fault}. {self.remedy}")


class Exotic(Unreadable):
    """A tensor of a kind that tables seldom are, such as a graph's sparse adjacency matrix."""


class InMemory(Tensor):
    """A numpy array. `dtype` names the type whose bits it carries, if that is not its own."""

    def __init__(self, array: NDArray[Any], dtype: str | None = None) -> None:
        self._array, self.shape, self.dtype = array, array.shape, dtype or array.dtype.name

    @property
    def identity(self) -> Hashable:
        return self._array.ctypes.data, self.shape, self._array.strides, self.dtype, self._array.dtype.str

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        return np.atleast_1d(self._array)[start:stop]


class Strided(Tensor):
    """A view of stored bytes. `strides` and `offset` count elements; without strides, rows are contiguous."""

    def __init__(
        self,
        data: Extent,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
        *,
        byte_order: str = "<",
    ) -> None:
        self.shape, self.dtype = as_counts(shape), dtype
        self._strides = row_major(self.shape) if strides is None else as_counts(strides)
        self._carrier = CARRIERS[dtype].newbyteorder(">" if byte_order == ">" else "<")
        self.span = span = _span(self.shape, self._strides)
        size = self._carrier.itemsize
        what = f"a tensor of shape {self.shape}"
        self._data = data.part(as_counts([offset])[0] * size if span else 0, span * size, what)

    @property
    def identity(self) -> Hashable:
        return self._data, self.shape, self._strides, self.dtype

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        shape, strides = (stop - start, *self.shape[1:]), self._strides or (1,)
        if self._is_dense(shape, strides):
            return self._read(start * strides[0], shape, strides)
        if len(shape) == 2 and strides[0] == 1:
            return self._read_columns(start, stop)
        out = np.empty(shape, self._carrier)
        self._gather(out, start * strides[0], strides)
        return out

    def _is_dense(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        return _span(shape, strides) <= max(4 * math.prod(shape), _SMALL_READ // self._carrier.itemsize)

    def _read(self, first: int, shape: Sequence[int], strides: Sequence[int]) -> NDArray[Any]:
        if 0 in shape:
            return np.empty(shape, self._carrier)
        size = self._carrier.itemsize
        data = self._data.array(first * size, _span(shape, strides) * size)
        return np.ndarray(shape, self._carrier, data.data, strides=[stride * size for stride in strides])

    def _read_columns(self, start: int, stop: int) -> NDArray[Any]:
        size = self._carrier.itemsize
        # Columns a power of two apart would share cache sets when they are transposed.
        columns = np.empty((self.shape[1], (stop - start) * size + _CACHE_LINE), np.uint8)[:, :-_CACHE_LINE]
        for index, column in enumerate(columns):
            self._data.store.fill(column, self._data.start + (start + index * self._strides[1]) * size)
        return columns.view(self._carrier).T

    def _gather(self, out: NDArray[Any], first: int, strides: Sequence[int]) -> None:
        """Halves a scattered view along its widest step until each part is worth one read."""
        if self._is_dense(out.shape, strides):
            out[...] = self._read(first, out.shape, strides)
            return
        axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
        half, before = out.shape[axis] // 2, (slice(None),) * axis
        self._gather(out[(*before, slice(half))], first, strides)
        self._gather(out[(*before, slice(half, None))], first + half * strides[axis], strides)


class Tiled(Tensor):
    """A tensor saved in pieces, each with its offsets. The caller has checked that they cover it."""

    def __init__(
        self, shape: Sequence[int], dtype: str, tiles: Sequence[tuple[Sequence[int], Tensor]]
    ) -> None:
        self.shape, self.dtype, self._tiles = tuple(shape), dtype, tiles
        self._tops = np.array([corner[0] for corner, _ in tiles], np.int64)
        self._bottoms = self._tops + np.array([tile.shape[0] for _, tile in tiles], np.int64)

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        out = np.empty((stop - start, *self.shape[1:]), CARRIERS[self.dtype])
        for index in np.flatnonzero((self._tops < stop) & (self._bottoms > start)).tolist():
            (top, *corner), tile = self._tiles[index]
            first, last = max(start, top), min(stop, top + tile.shape[0])
            piece: NDArray[Any] = tile.raw(first - top, last - top)
            if piece.shape == out.shape:
                return piece
            across = (slice(left, left + width) for left, width in zip(corner, tile.shape[1:], strict=True))
            out[(slice(first - start, last - start), *across)] = piece
        return out


class Renormalized(Tensor):
    """The table of an embedding with max_norm, as its lookups see it."""

    def __init__(self, tensor: Tensor, max_norm: float, norm_type: float) -> None:
        self._tensor, self._max_norm, self._norm_type = tensor, max_norm, norm_type
        self.shape, self.dtype = tensor.shape, tensor.dtype

    @property
    def identity(self) -> Hashable:
        return self._tensor.identity, self._max_norm, self._norm_type

    def raw(self, start: int, stop: int) -> Floats:
        return self.floats(start, stop)

    def floats(self, start: int, stop: int) -> Floats:
        rows = self._tensor.floats(start, stop)
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(rows.astype(np.float64), self._norm_type, axis=1, keepdims=True)
            scales = np.where(norms > self._max_norm, self._max_norm / (norms + 1e-7), 1)
            return rows * scales.astype(np.float32)


def covers(shape: Sequence[int], boxes: Sequence[tuple[Sequence[int], Sequence[int]]]) -> bool:
    """Whether boxes, given as (offsets, sizes), fill `shape` exactly once."""
    boxes = [box for box in boxes if 0 not in box[1]]
    if 0 in shape or any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in boxes):
        return not boxes
    split = [
        axis
        for axis, size in enumerate(shape)
        if any((offsets[axis], sizes[axis]) != (0, size) for offsets, sizes in boxes)
    ]
    if len(split) > _MAX_SPLIT_AXES:
        return False
    # With signs that alternate along each edge, all corners cancel but the whole's, and only then.
    signs: Counter[tuple[int, ...]] = Counter()
    for weight, (offsets, sizes) in [*((1, box) for box in boxes), (-1, ([0] * len(shape), shape))]:
        for ends in itertools.product((0, 1), repeat=len(split)):
            corner = tuple(offsets[axis] + end * sizes[axis] for axis, end in zip(split, ends, strict=True))
            signs[corner] += weight * (-1) ** sum(ends)
    return not any(signs.values())


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else last + 1
