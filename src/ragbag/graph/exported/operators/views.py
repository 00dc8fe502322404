"""Operators whose results share the memory of their operand."""

import itertools
from collections.abc import Sequence
from typing import Any

from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import Node
from ragbag.graph.operators import expect
from ragbag.graph.sizes import (
    Size,
    evaluate,
    floor_divide,
    maximum,
    minimum,
    never_negative,
    product,
    symbols_in,
)

# What torch writes for a slice with no end.
_NO_END = 2**62


def _resolved(b: Context, shape: Sequence[Size], total: Size) -> list[Size]:
    """Works out a size that is given as -1."""
    sizes = [b.size(size) for size in shape]
    if -1 in sizes:
        sizes[sizes.index(-1)] = floor_divide(total, product(size for size in sizes if size != -1))
    return sizes


@lowers("view", "reshape", "_unsafe_view", view=True)
def reshape(b: Context, x: Node, shape: Sequence[Size], /) -> Node:
    return b.reshape(x, _resolved(b, shape, product(x.shape)))


@lowers("view_as", "reshape_as", view=True)
def reshape_as(b: Context, x: Node, /, other: Node) -> Node:
    return b.reshape(x, other.shape)


@lowers("flatten", "ravel", view=True)
def flatten(b: Context, x: Node, /, start_dim: int = 0, end_dim: int = -1) -> Node:
    return b.flatten(x, b.axis(x.rank, start_dim), b.axis(x.rank, end_dim) + 1)


@lowers("unflatten", view=True)
def unflatten(b: Context, x: Node, /, dim: int, sizes: Sequence[Size]) -> Node:
    axis = b.axis(x.rank, dim)
    return b.reshape(x, (*x.shape[:axis], *_resolved(b, sizes, x.shape[axis]), *x.shape[axis + 1 :]))


@lowers("unsqueeze", view=True)
def unsqueeze(b: Context, x: Node, /, dim: int) -> Node:
    return b.unsqueeze(x, b.axis(x.rank + 1, dim))


@lowers("squeeze", view=True)
def squeeze(b: Context, x: Node, /, dim: int | Sequence[int] | None = None) -> Node:
    """A free axis stays, even in a request that makes it 1."""
    return b.squeeze(x, [axis for axis in b.axes(x.rank, dim) if x.shape[axis] == 1 and dim != []])


@lowers("atleast_1d", "atleast_2d", view=True)
def at_least(b: Context, x: Node, /) -> Node:
    return b.with_rank(x, 1 if b.call.operator == "atleast_1d" else 2)


@lowers("permute", view=True)
def permute(b: Context, x: Node, /, dims: Sequence[int]) -> Node:
    return b.permute(x, [b.axis(x.rank, dim) for dim in dims])


@lowers("transpose", "swapaxes", "swapdims", view=True)
def transpose(b: Context, x: Node, first: int, second: int, /) -> Node:
    return b.swap_axes(x, b.axis(x.rank, first), b.axis(x.rank, second))


@lowers("t", "numpy_T", "matrix_H", view=True)
def reverse_axes(b: Context, x: Node, /) -> Node:
    return b.permute(x, range(x.rank)[::-1])


@lowers("mT", "mH", "adjoint", view=True)
def transpose_matrices(b: Context, x: Node, /) -> Node:
    return b.transposed(x)


@lowers("movedim", "moveaxis", view=True)
def move_axes(b: Context, x: Node, /, source: int | list[int], destination: int | list[int]) -> Node:
    sources, targets = (
        [b.axis(x.rank, d) for d in ([e] if isinstance(e, int) else e)] for e in (source, destination)
    )
    moved = dict(zip(targets, sources, strict=True))
    others = [axis for axis in range(x.rank) if axis not in sources]
    return b.permute(x, [moved[axis] if axis in moved else others.pop(0) for axis in range(x.rank)])


@lowers("expand", "broadcast_to", view=True)
def expand(b: Context, x: Node, /, size: Sequence[Size], implicit: bool = False) -> Node:
    x = b.with_rank(x, len(size))
    return b.expand(x, [own if new == -1 else b.size(new) for own, new in zip(x.shape, size, strict=True)])


@lowers("expand_as", view=True)
def expand_as(b: Context, x: Node, /, other: Node) -> Node:
    return b.expand(x, other.shape)


def position(b: Context, index: Size, size: Size) -> Size:
    """Counts a negative index from the end. A formula must keep the sign that it had in the example."""
    if never_negative(b.size(index)):
        return index
    if not symbols_in(index) <= b.examples.keys() or evaluate(index, b.examples) >= 0:
        b.require(index, f"the index {index} to be at least 0")
        return index
    b.require(-index - 1, f"the index {index} to be negative")
    return size + index


def sliced(
    b: Context, x: Node, axis: int, start: Size | None, end: Size | None, step: int, exported: Size | None
) -> Node:
    """Python's slice. Where export found a simpler length, requests that would clamp it are refused."""
    size = x.shape[axis]
    expect(b.fixed(step) > 0, "its step is not positive")
    first = position(b, start or 0, size)
    stop = size if end is None or (isinstance(end, int) and end >= _NO_END) else position(b, end, size)
    clamped = minimum(maximum(first, 0), size)
    length = (maximum(minimum(stop, size) - clamped, 0) + step - 1) // step
    if exported is None or isinstance(length, int) or length == exported:
        return b.slice(x, axis, clamped, length, step)
    if exported == (stop - first + step - 1) // step:
        return b.slice(x, axis, first, exported, step)
    for margin in (length - exported, exported - length):
        b.require(margin, f"the slice {first}:{stop} of {size} to have the length {exported}")
    return b.slice(x, axis, clamped, exported, step)


@lowers("slice", view=True)
def slice_(
    b: Context, x: Node, /, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Node:
    axis = b.axis(x.rank, dim)
    return sliced(b, x, axis, start, end, step, b.exported_size(axis))


@lowers("narrow", view=True)
def narrow(b: Context, x: Node, /, dim: int, start: Size, length: Size) -> Node:
    axis = b.axis(x.rank, dim)
    return b.slice(x, axis, position(b, start, x.shape[axis]), b.size(length))


@lowers("select", view=True)
def select(b: Context, x: Node, /, dim: int, index: Size) -> Node:
    axis = b.axis(x.rank, dim)
    return b.select(x, axis, position(b, index, x.shape[axis]))


@lowers("unbind", view=True)
def unbind(b: Context, x: Node, /, dim: int = 0) -> list[Node]:
    axis = b.axis(x.rank, dim)
    return [b.select(x, axis, index) for index in range(b.fixed(b.same(x.shape[axis], len(b.call.results))))]


@lowers("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", view=True)
def split(b: Context, x: Node, sizes: Size | list[Size], /, dim: int = 0) -> list[Node]:
    axis = b.axis(x.rank, dim)
    if not isinstance(sizes, list):
        whole = len(b.call.results) - 1
        last = x.shape[axis] - b.size(sizes) * whole
        b.require(sizes - last, f"{x.shape[axis]} to split into {whole + 1} parts of {sizes}")
        sizes = [*[sizes] * whole, last]
    parts, start = [], b.size(0)
    for size in sizes:
        parts.append(b.slice(x, axis, start, b.size(size)))
        start += size
    b.same(start, x.shape[axis])
    return parts


@lowers("chunk", "unsafe_chunk", view=True)
def chunk(b: Context, x: Node, /, chunks: int, dim: int = 0) -> list[Node]:
    return split(b, x, floor_divide(x.shape[b.axis(x.rank, dim)] + chunks - 1, chunks), dim)


@lowers("tensor_split", view=True)
def tensor_split(b: Context, x: Node, where: int | list[Size], /, dim: int = 0) -> list[Node]:
    axis = b.axis(x.rank, dim)
    if isinstance(where, list):
        return [sliced(b, x, axis, *ends, 1, None) for ends in itertools.pairwise([0, *where, None])]
    expect(where == len(b.call.results), "it has too few results")
    return split(b, x, [(x.shape[axis] + where - 1 - index) // where for index in range(where)], dim)


@lowers("as_strided", view=True)
def as_strided(b: Context, x: Node, /, size: Sequence[Size], stride: Any, storage_offset: Any = None) -> Node:
    """Only as decompositions use it: to restate the strides of axes of size 1."""
    (source, *_), (result,) = b.call.operands, b.call.results
    steps = [
        [step.formula for step, own in zip(each.strides, x.shape, strict=True) if own != 1]
        for each in (source, result or source)
    ]
    if tuple(size) != x.shape or storage_offset is not None or steps[0] != steps[1]:
        raise Refused("it depends on how its tensor is laid out in memory")
    return x


@lowers("diagonal", view=True)
def diagonal(b: Context, x: Node, /, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    pair = [b.axis(x.rank, dim1), b.axis(x.rank, dim2)]
    x = b.permute(x, [*(axis for axis in range(x.rank) if axis not in pair), *pair])
    (rows, columns), down, right = x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = maximum(minimum(rows - down, columns - right), 0)
    flat, axis = b.flatten(x, x.rank - 2), x.rank - 2
    if isinstance(columns, int):
        return b.slice(flat, axis, down * columns + right, length, columns + 1)
    return b.gather(
        flat, b.add(b.mul(b.iota(length, axis, flat.rank), columns + 1), down * columns + right), axis
    )


@lowers("unfold", view=True)
def unfold(b: Context, x: Node, /, dimension: int, size: int, step: int) -> Node:
    axis = b.axis(x.rank, dimension)
    b.spend(b.fixed(size))
    count = floor_divide(x.shape[axis] - size, step) + 1
    return b.concat(
        [b.unsqueeze(b.slice(x, axis, i, count, step), x.rank) for i in range(b.fixed(size))], x.rank
    )
