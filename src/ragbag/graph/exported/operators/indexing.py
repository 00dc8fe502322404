"""Reading and writing by tensors of positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.operators.lookups import table_of, take
from ragbag.graph.exported.operators.views import position, sliced
from ragbag.graph.exported.references import Reference, replace_slice
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import BOOL, INT, Node
from ragbag.graph.operators import with_size
from ragbag.graph.sizes import Shape, Size, product


class _Plan(NamedTuple):
    """An advanced index, as one gather."""

    # x with its axes in the order `axes`, and those that are indexed merged into `axis`.
    x: Node
    axes: list[int]
    axis: int
    positions: Node
    # The gathered values take `shape`, and then the order `result_axes`.
    shape: Shape
    result_axes: list[int]


def _counting_axis(index: Node, size: Size) -> int | None:
    """The axis along which an index just counts up to `size`, as arange(batch) does."""
    index = index.inputs[0] if index.op == "expand" else index
    inner = index.inputs[0] if index.op == "reshape" else index
    counts = inner.op == "iota" and inner.shape == (size,) and size != 1 and size in index.shape
    return index.shape.index(size) if counts else None


def _by_rows(b: Context, indices: Sequence[Node | None]) -> list[Node] | None:
    """Flat indices as matrices, if one is arange(rows).repeat_interleave(n). It then counts along an axis."""
    given = [index for index in indices if index is not None]
    if len(given) < max(len(indices), 2) or any(x.rank != 1 or x.shape != given[0].shape for x in given):
        return None
    for repeated in (index.inputs[0] for index in given if index.op == "reshape"):
        if (
            repeated.op == "expand"
            and repeated.rank == 2
            and _counting_axis(repeated, repeated.shape[0]) == 0
        ):
            return [b.reshape(index, repeated.shape) for index in given]
    return None


def _plan(b: Context, x: Node, indices: Sequence[Node | None]) -> _Plan:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype != INT for index in given.values()) or any(
        v.dtype == "uint8" for v in b.call.operands[1 : 1 + len(given)]
    ):
        raise Refused(
            "a mask's values decide its size", "Use torch.where or masked_fill in place of the mask."
        )
    shape = b.broadcast_shape(list(given.values()))
    given = {axis: b.with_rank(index, len(shape)) for axis, index in given.items()}
    # Axes that their index only counts along are matched by broadcasting, so rows stay independent.
    matched: dict[int, int] = {}
    for axis, index in given.items():
        if len(matched) < len(given) - 1 and (place := _counting_axis(index, x.shape[axis])) is not None:
            matched.setdefault(place, axis)
    places, picked = sorted(matched), [axis for axis in given if axis not in matched.values()]
    free = [place for place in range(len(shape)) if place not in matched]
    before, after = list(range(min(given))), [a for a in range(min(given), x.rank) if a not in given]
    axes, axis = [*before, *(matched[place] for place in places), *picked, *after], len(before) + len(places)

    index = _flat_index(b, [given[each] for each in picked], [x.shape[each] for each in picked])
    index = b.expand(
        index, [size if place in matched else shape[place] for place, size in enumerate(index.shape)]
    )
    index = b.flatten(b.permute(index, places + free), len(places))
    index = b.reshape(index, (*[1] * len(before), *index.shape, *[1] * len(after)))

    sizes = (*(x.shape[a] for a in before), *(shape[p] for p in places + free), *(x.shape[a] for a in after))
    leading, indexed = (
        list(range(len(before))),
        [len(before) + (places + free).index(p) for p in range(len(shape))],
    )
    # numpy's rule: the new axes come first unless the indexed ones were side by side.
    order = leading + indexed if max(given) - min(given) < len(given) else indexed + leading
    merged = b.flatten(b.permute(x, axes), axis, axis + len(picked))
    return _Plan(merged, axes, axis, index, sizes, [*order, *range(len(order), len(sizes))])


def _flat_index(b: Context, indices: Sequence[Node], sizes: Sequence[Size]) -> Node:
    """Out of range if any of its parts is."""
    if len(indices) == 1:
        return indices[0]
    flat, is_valid = b.scalar(0, INT), b.scalar(True, BOOL)
    for index, size in zip(indices, sizes, strict=True):
        index = _from_end(b, index, size)
        is_valid = b.apply(
            "and", is_valid, b.apply("and", b.compare("ge", index, 0), b.compare("lt", index, size))
        )
        flat = b.add(b.mul(flat, size), index)
    return b.where(is_valid, flat, product(sizes))


def _from_end(b: Context, index: Node, size: Size) -> Node:
    return b.where(b.compare("lt", index, 0), b.add(index, size), index)


@lowers("index", "_unsafe_index", lazy=True)
def index(b: Context, x: Reference, /, indices: Sequence[Any]) -> Node:
    if table := table_of(b):
        return b.make("lookup", _from_end(b, indices[0], b.checkpoint.tables[table["table"]].rows), **table)
    indices = [part for each in indices for part in _unmasked(b, each)]
    matrices = _by_rows(b, indices)
    plan = _plan(b, x.read(b), matrices or indices)
    gathered = b.reshape(b.gather(plan.x, plan.positions, plan.axis, True), plan.shape)
    result = b.permute(gathered, plan.result_axes)
    return b.flatten(result, 0, 2) if matrices else result


def _unmasked(b: Context, index: Node | None) -> list[Node | None]:
    """A stored mask is as good as its positions."""
    if index is None or index.dtype != BOOL or index.value is None:
        return [index]
    b.reserve(index.value.size * index.rank)
    return [b.constant(np.array(part, np.int64)) for part in np.nonzero(index.value)]


@lowers("index_put", "_unsafe_index_put")
def index_put(
    b: Context, x: Node, /, indices: Sequence[Node | None], values: Node, accumulate: bool = False
) -> Node:
    values, (*skipped, mask) = b.cast(values, x.dtype), indices
    if mask and mask.dtype == BOOL and not any(skipped):
        rest = x.rank - len(skipped) - mask.rank
        if all(size == 1 for size in values.shape[: max(values.rank - rest, 0)]):
            values = b.reshape(values, values.shape[max(values.rank - rest, 0) :])
            mask = b.reshape(mask, (*mask.shape, *[1] * rest))
            return b.where(mask, b.add(x, values) if accumulate else values, x)
    matrices = _by_rows(b, indices)
    plan = _plan(b, x, matrices or indices)
    rank = len(plan.shape) - bool(matrices)
    values = b.with_rank(b.squeeze(values, range(values.rank - rank)), rank)
    if matrices and values.shape[0] != 1:
        values = b.reshape(values, (*matrices[0].shape, *values.shape[1:]))
    values = b.unpermute(b.expand(values, [plan.shape[axis] for axis in plan.result_axes]), plan.result_axes)
    values = b.reshape(values, with_size(plan.x.shape, plan.axis, plan.positions.shape[plan.axis]))
    written = b.make("scatter", plan.x, plan.positions, values, axis=plan.axis, wrap=True, add=accumulate)
    return b.unpermute(b.reshape(written, [x.shape[axis] for axis in plan.axes]), plan.axes)


@lowers("index_select", lazy=True)
def index_select(b: Context, x: Reference, /, dim: int, index: Node) -> Node:
    if table := table_of(b):
        return b.make("lookup", b.flatten(index), **table)
    node = x.read(b)
    return take(b, node, b.axis(node.rank, dim), b.flatten(index))


def _cropped(b: Context, x: Node, shape: Shape, but: int | None = None) -> Node:
    for axis, size in enumerate(shape):
        x = x if axis == but else b.slice(x, axis, 0, size)
    return x


@lowers("gather")
def gather(b: Context, x: Node, /, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    axis = b.axis(x.rank, dim)
    small = index.inputs[0] if index.op == "expand" else index
    return b.expand(b.gather(_cropped(b, x, index.shape, axis), small, axis), index.shape)


@lowers("take_along_dim")
def take_along_dim(b: Context, x: Node, /, indices: Node, dim: int | None = None) -> Node:
    if dim is None:
        return b.gather(b.flatten(x), b.flatten(indices), 0)
    return b.gather(x, indices, b.axis(x.rank, dim), True)


@lowers("take")
def take_flat(b: Context, x: Node, /, index: Node) -> Node:
    return take(b, b.flatten(x), 0, index, True)


def _scattered(b: Context, x: Node, axis: int, index: Node, source: Operand, add: bool) -> Node:
    source = b.with_rank(b.typed(source, x.dtype), x.rank)
    return b.make("scatter", x, index, source, axis=axis, wrap=False, add=add)


@lowers("scatter", "scatter_add", "scatter_reduce")
def scatter(
    b: Context,
    x: Node,
    dim: int,
    index: Node,
    source: Operand,
    /,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if reduce not in (None, "add", "sum") or not include_self:
        raise Refused("it does more than to write or to add")
    axis = b.axis(x.rank, dim)
    for own, size in zip(with_size(x.shape, axis, 1), with_size(index.shape, axis, 1), strict=True):
        b.same(own, size)
    source = _cropped(b, source, index.shape) if isinstance(source, Node) and source.rank else source
    return _scattered(b, x, axis, index, source, bool(reduce) or b.call.operator.startswith("scatter_add"))


@lowers("index_add", "index_copy", "index_fill")
def index_write(b: Context, x: Node, dim: int, index: Node, source: Operand, /, alpha: Operand = 1) -> Node:
    axis, name = b.axis(x.rank, dim), b.call.operator
    index = _from_end(b, index, x.shape[axis]) if name.startswith("index_fill") else index
    return _scattered(
        b, x, axis, b.along(index, axis, x.rank), b.scaled(source, alpha), name.startswith("index_add")
    )


@lowers("slice_scatter")
def slice_scatter(
    b: Context,
    x: Node,
    /,
    src: Node,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Node:
    axis, blank = b.axis(x.rank, dim), Node("blank", (), {}, x.shape, x.dtype)
    view = sliced(b, blank, axis, start, end, step, src.shape[axis])
    return src if view is blank else replace_slice(b, x, view, b.cast(src, x.dtype))


@lowers("select_scatter")
def select_scatter(b: Context, x: Node, /, src: Node, dim: int, index: Size) -> Node:
    axis = b.axis(x.rank, dim)
    start = position(b, index, x.shape[axis])
    return slice_scatter(b, x, b.unsqueeze(src, axis), axis, start, start + 1)
