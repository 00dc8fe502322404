"""Operators that join, repeat, pad or reorder tensors."""

from collections.abc import Sequence

import numpy as np

from ragbag.core.errors import quoted
from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import Node
from ragbag.graph.operators import expect, with_size
from ragbag.graph.sizes import Size, maximum, product


@lowers("cat", "concat", "concatenate")
def cat(b: Context, parts: Sequence[Node], /, dim: int = 0) -> Node:
    # torch lets an empty vector stand beside tensors of any shape.
    kept = [b.cast(part, b.dtype) for part in parts if part.shape != (0,)] or list(parts)
    return b.concat(kept, b.axis(kept[0].rank, dim))


@lowers("stack")
def stack(b: Context, parts: Sequence[Node], /, dim: int = 0) -> Node:
    axis = b.axis(parts[0].rank + 1, dim)
    return cat(b, [b.unsqueeze(part, axis) for part in parts], axis)


@lowers("hstack")
def hstack(b: Context, parts: Sequence[Node], /) -> Node:
    return cat(b, [b.with_rank(part, 1) for part in parts], int(parts[0].rank > 1))


@lowers("vstack", "row_stack")
def vstack(b: Context, parts: Sequence[Node], /) -> Node:
    return cat(b, [b.with_rank(part, 2) for part in parts])


@lowers("column_stack")
def column_stack(b: Context, parts: Sequence[Node], /) -> Node:
    return cat(b, [part if part.rank > 1 else b.along(part, 0, 2) for part in parts], 1)


@lowers("broadcast_tensors")
def broadcast_tensors(b: Context, parts: Sequence[Node], /) -> list[Node]:
    shape = b.broadcast_shape(parts)
    return [b.expand(part, shape) for part in parts]


def _repeated(b: Context, x: Node, axis: int, count: Size, is_interleaved: bool) -> Node:
    if count == 1 or x.shape[axis] == 1:
        return b.expand(x, with_size(x.shape, axis, x.shape[axis] * count))
    spread = b.unsqueeze(x, axis + is_interleaved)
    return b.flatten(b.expand(spread, with_size(spread.shape, axis + is_interleaved, count)), axis, axis + 2)


@lowers("repeat", "tile")
def repeat(b: Context, x: Node, counts: Sequence[Size], /) -> Node:
    x = b.with_rank(x, len(counts))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = _repeated(b, x, axis, b.size(count), False)
    return x


@lowers("repeat_interleave")
def repeat_interleave(
    b: Context,
    x: Node | None = None,
    /,
    *,
    repeats: Size | Node,
    dim: int | None = None,
    output_size: Size | None = None,
) -> Node:
    """Without x, it gives the positions to repeat."""
    if x is None:
        expect(isinstance(repeats, Node), "it has nothing to repeat")
        x = b.iota(product(b.promoted(repeats)[0].shape))
    x, axis = (b.flatten(x), 0) if dim is None else (x, b.axis(x.rank, dim))
    if not isinstance(repeats, Node) or repeats.value is None:
        return _repeated(b, x, axis, b.size(repeats), True)
    if repeats.value.size == 1:
        return _repeated(b, x, axis, int(repeats.value.item()), True)
    b.same(x.shape[axis], repeats.value.size)
    b.reserve(int(np.abs(repeats.value.astype(float)).sum()))
    index = np.repeat(np.arange(repeats.value.size), repeats.value)
    return b.gather(x, b.along(b.constant(index), axis, x.rank), axis)


@lowers("flip")
def flip(b: Context, x: Node, /, dims: Sequence[int]) -> Node:
    for axis in b.axes(x.rank, dims) if dims else ():
        x = b.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers("fliplr", "flipud")
def flip_matrix(b: Context, x: Node, /) -> Node:
    return flip(b, x, [int(b.call.operator == "fliplr")])


@lowers("roll")
def roll(b: Context, x: Node, /, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Node:
    if not dims:
        return b.reshape(roll(b, b.flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        axis = b.axis(x.rank, dim)
        moved = shift % maximum(x.shape[axis], 1)
        kept = x.shape[axis] - moved
        x = b.concat([b.slice(x, axis, kept, moved), b.slice(x, axis, 0, kept)], axis)
    return x


def padded(
    b: Context, x: Node, axis: int, before: Size, after: Size, mode: str = "constant", value: Operand = 0
) -> Node:
    """A negative amount crops."""
    cut, cut_after = (-amount if isinstance(amount, int) and amount < 0 else 0 for amount in (before, after))
    if (cut or cut_after) and mode != "constant":
        raise Refused(f"it crops in the mode {quoted(mode)}")
    x = b.slice(x, axis, cut, x.shape[axis] - cut - cut_after)
    size, before, after = x.shape[axis], before + cut, after + cut_after

    def edge(amount: Size, is_end: bool) -> Node:
        shape = with_size(x.shape, axis, amount)
        if mode == "constant" or amount == 0:
            return b.expand(b.typed(value, x.dtype), shape)
        if mode == "replicate":
            return b.expand(b.slice(x, axis, size - 1 if is_end else 0, 1), shape)
        if mode == "reflect":
            return b.slice(x, axis, size - 2 if is_end else amount, amount, -1)
        expect(mode == "circular", "its mode is not valid")
        return b.slice(x, axis, 0 if is_end else size - amount, amount)

    return b.concat([edge(before, False), x, edge(after, True)], axis)


@lowers("pad", "constant_pad_nd")
def pad(
    b: Context, x: Node, amounts: Sequence[Size], /, mode: str = "constant", value: Operand | None = None
) -> Node:
    for index, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        x = padded(b, x, x.rank - 1 - index, b.size(pair[0]), b.size(pair[1]), mode, value or 0)
    return x


@lowers(*(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)))
def pad_from_edges(b: Context, x: Node, /, padding: Sequence[Size]) -> Node:
    return pad(b, x, padding, "reflect" if b.call.operator.startswith("reflection") else "replicate")
