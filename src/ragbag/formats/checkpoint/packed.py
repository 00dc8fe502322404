"""Tables that are already quantized. Their codes are moved into ragbag's row layout, never rounded again."""

from abc import abstractmethod
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Bytes, Floats
from ragbag.formats.bundle.reader import StoredTable
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.kernels.table import row_bytes

FLOAT_ROWS = {"fp32": "<f4", "fp16": "<f2"}
SCALE_TYPES = {"int8": "<f4", "int4": "<f2"}


class Packed(Tensor):
    """A matrix whose `format` is one of ragbag's dtypes."""

    format: str

    @abstractmethod
    def fill(self, start: int, out: Bytes) -> None:
        """Writes rows in ragbag's layout, from row `start`, to all of `out`."""

    @property
    def is_float(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self.shape[0] * row_bytes(self.format, self.shape[1])

    def raw(self, start: int, stop: int) -> Bytes:
        out = np.empty((stop - start, row_bytes(self.format, self.shape[1])), np.uint8)
        self.fill(start, out)
        return out

    def floats(self, start: int, stop: int) -> Floats:
        rows = self.raw(start, stop)
        if self.format in FLOAT_ROWS:
            return rows.view(FLOAT_ROWS[self.format]).astype(np.float32)
        codes, scale, bias = split_rows(rows, self.format, self.shape[1])
        with np.errstate(all="ignore"):
            return np.asarray(codes * scale.astype(np.float64) + bias, np.float32)


def unpack_nibbles(data: Bytes, dim: int) -> Bytes:
    return np.stack([data & 15, data >> 4], axis=-1).reshape(len(data), 2 * data.shape[1])[:, :dim]


def scales_and_biases(rows: Bytes, dtype: str) -> NDArray[Any]:
    """A (rows, 2) view of the end of each int8 or int4 row."""
    kind = np.dtype(SCALE_TYPES[dtype])
    return rows[:, -2 * kind.itemsize :].view(kind)


def split_rows(rows: Bytes, dtype: str, dim: int) -> tuple[Bytes, NDArray[Any], NDArray[Any]]:
    """One code a byte, and columns of scales and biases."""
    tail = scales_and_biases(rows, dtype)
    codes = rows[:, :dim] if dtype == "int8" else unpack_nibbles(rows[:, :-4], dim)
    return codes, tail[:, :1], tail[:, 1:]


def join_rows(out: Bytes, dtype: str, codes: Bytes, scale: NDArray[Any], bias: NDArray[Any]) -> None:
    out[:, : codes.shape[1]] = codes
    tail = scales_and_biases(out, dtype)
    with np.errstate(all="ignore"):
        tail[:, 0], tail[:, 1] = scale.reshape(-1), bias.reshape(-1)


class Affine(Packed):
    """One of torch's quantized tensors: (code - zero point) * scale, with one pair a row or one in all."""

    def __init__(self, codes: Tensor, dim: int, scale: Tensor | float, zero_point: Tensor | float) -> None:
        self.codes, self._scale, self._zero_point = codes, scale, zero_point
        self.shape, self.dtype = (codes.shape[0], dim), codes.dtype
        self.format = "int4" if codes.dtype == "quint4x2" else "int8"

    @property
    def identity(self) -> Hashable:
        parts = (self.codes, self._scale, self._zero_point)
        return tuple(part.identity if isinstance(part, Tensor) else part for part in parts)

    def parameters(self, start: int, stop: int) -> tuple[Floats, Floats]:
        scale, zero_point = (
            part.floats(start, stop) if isinstance(part, Tensor) else np.full(stop - start, part, np.float32)
            for part in (self._scale, self._zero_point)
        )
        return scale, zero_point

    def fill(self, start: int, out: Bytes) -> None:
        stop = start + len(out)
        codes = self.codes.raw(start, stop)
        scale, zero_point = self.parameters(start, stop)
        if self.dtype == "qint8":
            codes, zero_point = codes.view(np.uint8) ^ 128, zero_point + 128
        with np.errstate(all="ignore"):
            join_rows(out, self.format, codes, scale, -zero_point * scale)

    def floats(self, start: int, stop: int) -> Floats:
        codes = self.codes.raw(start, stop)
        if self.format == "int4":
            codes = unpack_nibbles(codes, self.shape[1])
        scale, zero_point = self.parameters(start, stop)
        with np.errstate(all="ignore"):
            return np.ascontiguousarray((codes - zero_point[:, None]) * scale[:, None], np.float32)


class Bundled(Packed):
    def __init__(self, stored: StoredTable) -> None:
        self.stored = stored
        self.shape = (stored.info.rows, stored.info.dim)
        self.dtype = self.format = stored.info.dtype

    @property
    def identity(self) -> Hashable:
        return self.stored

    def fill(self, start: int, out: Bytes) -> None:
        self.stored.fill(start, out)
