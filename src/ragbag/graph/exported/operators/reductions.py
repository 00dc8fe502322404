"""Reductions, running sums, and sorting."""

import math
from collections.abc import Sequence

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context
from ragbag.graph.exported.offsets import lengths_of
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import INT, Node
from ragbag.graph.sizes import Size, product

_Dims = int | Sequence[int] | None


def _finished(b: Context, x: Node, axes: Sequence[int], keepdim: bool) -> Node:
    return x if keepdim else b.squeeze(x, axes)


def _numbers(b: Context, x: Node) -> Node:
    return b.promoted(x, at_least=INT)[0]


@lowers("sum", "prod", "amax", "amin")
def total(b: Context, x: Node, /, dim: _Dims = None, keepdim: bool = False) -> Node:
    axes = b.axes(x.rank, dim)
    function = b.call.operator.removeprefix("a")
    return _finished(b, b.reduce_all(function, _numbers(b, b.cast(x, b.dtype)), axes), axes, keepdim)


@lowers("nansum")
def nansum(b: Context, x: Node, /, dim: _Dims = None, keepdim: bool = False) -> Node:
    axes = b.axes(x.rank, dim)
    return _finished(b, b.reduce_all("sum", b.where(b.compare("eq", x, x), x, 0), axes), axes, keepdim)


@lowers("nanmean")
def nanmean(b: Context, x: Node, /, dim: _Dims = None, keepdim: bool = False) -> Node:
    return b.div(nansum(b, x, dim, keepdim), nansum(b, b.floats(b.compare("eq", x, x)), dim, keepdim))


@lowers("mean")
def mean(b: Context, x: Node, /, dim: _Dims = None, keepdim: bool = False) -> Node:
    axes = b.axes(x.rank, dim)
    return _finished(b, b.mean(x, axes), axes, keepdim)


@lowers("any", "all", "count_nonzero")
def count(b: Context, x: Node, /, dim: _Dims = None, keepdim: bool = False) -> Node:
    name = b.call.operator
    axes = [] if dim == [] and name != "count_nonzero" else b.axes(x.rank, dim)
    hits = b.cast(b.compare("eq" if name == "all" else "ne", x, False), INT)
    found = _finished(b, b.reduce_all("sum", hits, axes), axes, keepdim)
    return found if name == "count_nonzero" else b.compare("eq" if name == "all" else "ne", found, 0)


@lowers("max", "min")
def extreme(
    b: Context, x: Node, /, dim: int | None = None, keepdim: bool = False, other: Node | None = None
) -> list[Node]:
    name = b.call.operator
    if other is not None:
        return [b.arithmetic(f"{name}imum", x, other)]
    x = b.with_rank(_numbers(b, x), 1)
    axes = b.axes(x.rank, dim)
    found = [b.reduce_all(name, x, axes), *([] if dim is None else [b.reduce(f"arg{name}", x, axes[0])])]
    return [_finished(b, each, axes, keepdim) for each in found]


@lowers("aminmax")
def extremes(b: Context, x: Node, /, dim: int | None = None, keepdim: bool = False) -> list[Node]:
    axes = b.axes(x.rank, dim)
    return [_finished(b, b.reduce_all(name, _numbers(b, x), axes), axes, keepdim) for name in ("min", "max")]


@lowers("argmax", "argmin")
def position(b: Context, x: Node, /, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None or not x.rank:
        return b.reshape(
            b.reduce(b.call.operator, b.flatten(_numbers(b, x)), 0), [1] * (x.rank if keepdim else 0)
        )
    axis = b.axis(x.rank, dim)
    return _finished(b, b.reduce(b.call.operator, _numbers(b, x), axis), [axis], keepdim)


@lowers("var", "std", "var_mean", "std_mean")
def variance(
    b: Context,
    x: Node,
    /,
    dim: _Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> list[Node]:
    axes = b.axes(x.rank, dim)
    center = b.mean(x, axes)
    squares = b.reduce_all("sum", b.mul(b.sub(x, center), b.sub(x, center)), axes)
    freedom = b.sub(
        product(x.shape[axis] for axis in axes), int(unbiased) if correction is None else correction
    )
    spread = b.div(squares, b.arithmetic("maximum", freedom, 0))
    spread = b.apply("sqrt", spread) if b.call.operator.startswith("std") else spread
    return [_finished(b, each, axes, keepdim) for each in (spread, center)]


@lowers("logsumexp", "special_logsumexp")
def logsumexp(b: Context, x: Node, /, dim: _Dims, keepdim: bool = False) -> Node:
    axes = b.axes(x.rank, dim)
    peak = b.reduce_all("max", b.floats(x), axes)
    peak = b.where(b.compare("eq", b.apply("abs", peak), math.inf), 0, peak)
    summed = b.reduce_all("sum", b.apply("exp", b.sub(x, peak)), axes)
    return _finished(b, b.add(b.apply("log", summed), peak), axes, keepdim)


@lowers("cumsum", "cumprod")
def running(b: Context, x: Node, /, dim: int) -> Node:
    x = b.with_rank(b.cast(x, b.dtype), 1)
    return b.make("scan", x, function=b.call.operator[3:].removesuffix("_"), axis=b.axis(x.rank, dim))


@lowers("diff")
def diff(
    b: Context, x: Node, /, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None
) -> Node:
    if n == 1 and x.rank == 1 and not prepend and not append and (lengths := lengths_of(b, x, True)):
        return lengths
    axis = b.axis(x.rank, dim)
    x = b.concat(b.promoted(*filter(None, (prepend, x, append))), axis)
    b.spend(n)
    for _ in range(n):
        x = b.sub(b.slice(x, axis, 1, x.shape[axis] - 1), b.slice(x, axis, 0, x.shape[axis] - 1))
    return x


@lowers("argsort")
def argsort(
    b: Context, x: Node, /, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Node:
    return b.make("argsort", _numbers(b, x), axis=b.axis(x.rank, dim), descending=descending)


@lowers("sort")
def sort(
    b: Context, x: Node, /, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Node, Node]:
    order = argsort(b, x, dim, descending)
    return b.gather(x, order, b.axis(x.rank, dim)), order


@lowers("topk")
def topk(
    b: Context, x: Node, /, k: Size, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Node, Node]:
    axis = b.axis(x.rank, dim)
    order = b.slice(argsort(b, x, dim, largest), axis, 0, b.size(k))
    return b.gather(x, order, axis), order


@lowers("kthvalue")
def kthvalue(b: Context, x: Node, /, k: Size, dim: int = -1, keepdim: bool = False) -> list[Node]:
    axis = b.axis(x.rank, dim)
    order = b.slice(argsort(b, x, dim), axis, b.size(k) - 1, 1)
    return [_finished(b, each, [axis], keepdim) for each in (b.gather(x, order, axis), order)]


@lowers("median")
def median(b: Context, x: Node, /, dim: int | None = None, keepdim: bool = False) -> list[Node]:
    """The lower of the two middle values, or the first NaN."""
    x, axis = (b.flatten(x), 0) if dim is None or not x.rank else (x, b.axis(x.rank, dim))
    middle = b.slice(argsort(b, x, axis), axis, (x.shape[axis] - 1) // 2, 1)
    highest = b.reduce("max", x, axis)
    place = b.where(b.compare("ne", highest, highest), b.reduce("argmax", x, axis), middle)
    return [_finished(b, each, [axis], keepdim) for each in (b.gather(x, place, axis), place)]


@lowers("bucketize")
def bucketize(
    b: Context, x: Operand, /, boundaries: Node, out_int32: bool = False, right: bool = False
) -> Node:
    """Counts the boundaries that are not above, so that a NaN lands after them all."""
    x, boundaries = b.promoted(x, boundaries)
    above = b.compare("lt" if right else "le", b.unsqueeze(x, x.rank), boundaries)
    return b.sub(boundaries.shape[-1], b.squeeze(b.reduce("sum", b.cast(above, INT), x.rank), [x.rank]))


@lowers("searchsorted")
def searchsorted(
    b: Context,
    boundaries: Node,
    x: Operand,
    /,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Node:
    boundaries = b.unsqueeze(boundaries, boundaries.rank - 1) if boundaries.rank > 1 else boundaries
    return bucketize(b, x, boundaries, right=right or side == "right")


@lowers("isin")
def isin(b: Context, x: Node, among: Operand, /, assume_unique: bool = False, invert: bool = False) -> Node:
    matches = b.compare("eq", b.unsqueeze(x, x.rank), b.flatten(b.promoted(among)[0]))
    found = b.squeeze(b.reduce("sum", b.cast(matches, INT), x.rank), [x.rank])
    return b.compare("eq" if invert else "ne", found, 0)
