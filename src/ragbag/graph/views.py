"""Where a node's values lie: a strided view of a buffer, whose sizes a request may still decide."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from ragbag.core.arrays import Bytes
from ragbag.graph.sizes import Shape, Size, exact_quotient, product


class Stage(IntEnum):
    """When a value is made: before any request, once for rows that share inputs, or for each row."""

    CONSTANT = 0
    ONCE = 1
    ROW = 2


@dataclass(frozen=True, eq=False)
class Buffer:
    stage: Stage
    item_bytes: int  # 8 for an integer, and 4 for a float or a bool
    size: Size  # for one row
    constant: Bytes | None = None


@dataclass(frozen=True)
class View:
    buffer: Buffer
    offset: Size
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, offset: Size = 0) -> "View":
        return cls(buffer, offset, shape, tuple(product(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def has_rows(self) -> bool:
        """Whether the values along the last axis lie side by side."""
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def is_dense(self) -> bool:
        return self.is_same(View.of(self.buffer, self.shape, self.offset))

    def is_same(self, other: "View") -> bool:
        alike = (
            a == b or size == 1 for size, a, b in zip(self.shape, self.strides, other.strides, strict=True)
        )
        return self.buffer is other.buffer and self.offset == other.offset and all(alike)

    def permuted(self, axes: Sequence[int]) -> "View":
        return replace(
            self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes)
        )

    def with_last(self, *axes: int) -> "View":
        """Moves these axes to the end."""
        return self.permuted([*(axis for axis in range(len(self.shape)) if axis not in axes), *axes])

    def expanded(self, shape: Shape) -> "View":
        strides = tuple(
            0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return replace(self, shape=shape, strides=strides)

    def sliced(self, axis: int, start: Size, length: Size, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(self.buffer, self.offset + start * self.strides[axis], tuple(shape), tuple(strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if that takes a copy."""
        if self.is_dense or 0 in self.shape:
            return View.of(self.buffer, shape, self.offset)
        runs: list[tuple[Size, Size]] = []  # (size, stride), each as long as the values stay evenly spaced
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size != 1:
                joins = runs and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if joins else size, stride))
        strides: list[Size] = []
        for size in reversed(shape):
            whole, stride = runs.pop() if runs else (1, 0)
            rest = exact_quotient(whole, size)
            if rest is None:
                return None
            strides.insert(0, stride)
            if rest != 1:
                runs.append((rest, stride * size))
        return None if runs else replace(self, shape=shape, strides=tuple(strides))
