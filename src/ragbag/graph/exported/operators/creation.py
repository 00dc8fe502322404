"""Operators that make tensors from sizes and numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.references import Reference
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import INT, Node
from ragbag.graph.sizes import Size, exact_quotient, floor_divide, maximum

# What torch leaves unset is zero here.
_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def _filled(b: Context, shape: Sequence[Size], value: Operand) -> Node:
    return b.expand(b.typed(value, b.dtype), [b.size(size) for size in shape])


@lowers(*_FILLS, "full", "empty_strided", "empty_permuted")
def full(
    b: Context,
    size: Sequence[Size],
    /,
    fill_value: Operand | None = None,
    stride: Any = None,
    physical_layout: Any = None,
) -> Node:
    return _filled(b, size, _FILLS.get(b.call.operator, 0) if fill_value is None else fill_value)


@lowers(*(f"new_{name}" for name in (*_FILLS, "full")), lazy=True)
def new_full(b: Context, like: Reference, /, size: Sequence[Size], fill_value: Operand | None = None) -> Node:
    return _filled(b, size, _FILLS[b.call.operator[4:]] if fill_value is None else fill_value)


@lowers(*(f"{name}_like" for name in _FILLS), "zero")
def constant_like(b: Context, like: Node, /) -> Node:
    return _filled(b, like.shape, int(b.call.operator == "ones_like"))


@lowers("full_like", "fill")
def full_like(b: Context, like: Node, value: Operand, /) -> Node:
    return _filled(b, like.shape, value)


@lowers("scalar_tensor")
def scalar_tensor(b: Context, value: Operand, /) -> Node:
    return _filled(b, (), value)


@lowers("arange")
def arange(b: Context, /, end: Any, start: Any = 0, step: Any = 1) -> Node:
    if any(isinstance(each, float) for each in (start, end, step)):
        start, end, step = (
            int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end, step)
        )
    if any(isinstance(each, float) for each in (start, end, step)):
        count: Size | None = math.ceil((end - start) / step)
    elif (count := exact_quotient(b.size(end) - b.size(start), b.size(step))) is None:
        count = -floor_divide(start - end, step)
    steps = b.scaled(b.iota(b.size(count)), step)
    node = b.typed(b.add(steps, start) if start != 0 else steps, b.dtype)
    if start == 0 and node.dtype == INT:
        b.steps[node] = step
    return node


@lowers("linspace")
def linspace(b: Context, /, start: Operand, end: Operand, steps: Size) -> Node:
    step = b.div(b.sub(end, start), maximum(b.size(steps) - 1, 1))
    return b.add(b.mul(b.iota(steps), step), start)


@lowers("eye")
def eye(b: Context, n: Size, /, m: Size | None = None) -> Node:
    return b.compare("eq", b.iota(n, 0, 2), b.iota(n if m is None else m, 1, 2))


def lower_triangle(b: Context, rows: Size, columns: Size, diagonal: Size = 0) -> Node:
    limit = b.iota(rows, 0, 2)
    return b.compare("le", b.iota(columns, 1, 2), b.add(limit, diagonal) if diagonal else limit)


@lowers("tril")
def tril(b: Context, x: Node, /, diagonal: Size = 0) -> Node:
    return b.where(lower_triangle(b, x.shape[-2], x.shape[-1], diagonal), x, False)


@lowers("triu")
def triu(b: Context, x: Node, /, diagonal: Size = 0) -> Node:
    return b.where(lower_triangle(b, x.shape[-2], x.shape[-1], diagonal - 1), False, x)


@lowers("tril_indices", "triu_indices")
def triangle_indices(b: Context, /, row: int, col: int, offset: int = 0) -> Node:
    b.reserve(4 * (abs(b.fixed(row)) + 1) * (abs(b.fixed(col)) + 1))
    indices = np.tril_indices if b.call.operator == "tril_indices" else np.triu_indices
    return b.constant(np.array(indices(row, b.fixed(offset), col), np.int64))


@lowers("diag_embed")
def diag_embed(b: Context, x: Node, /) -> Node:
    return b.where(eye(b, x.shape[-1]), b.unsqueeze(x, x.rank), False)


@lowers("one_hot")
def one_hot(b: Context, x: Node, /, num_classes: Size = -1) -> Node:
    if num_classes == -1:
        raise Refused("the ids decide its number of classes", "Give one_hot its num_classes.")
    # Reading the classes by id refuses an id that is out of range, as torch does.
    classes = b.iota(num_classes, x.rank, x.rank + 1)
    return b.compare("eq", b.gather(classes, b.unsqueeze(x, x.rank), x.rank), classes)
