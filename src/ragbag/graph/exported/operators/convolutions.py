"""Convolutions and pooling, from one strided slice for each position in the window."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.operators.joins import padded
from ragbag.graph.exported.operators.products import matmul
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import FLOAT, Node
from ragbag.graph.sizes import floor_divide, maximum, minimum


def _each(values: Sequence[int], count: int) -> list[int]:
    return list(values) * count if len(values) == 1 else list(values)


def _windows(
    b: Context, x: Node, first: int, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[Node]:
    """What each position of the window sees, along the axes from `first` on."""
    parts = [x]
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), first):
        span = gap * (b.fixed(size) - 1) + 1
        b.require(x.shape[axis] - span, f"{x.shape[axis]} to be at least {span}, the size of a window")
        b.spend(len(parts) * size)
        count = floor_divide(x.shape[axis] - span, step) + 1
        parts = [b.slice(part, axis, index * gap, count, step) for part in parts for index in range(size)]
    return parts


@lowers("conv1d", "conv2d", "conv3d", "convolution")
def convolution(
    b: Context,
    x: Node,
    /,
    weight: Node,
    bias: Node | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
    transposed: bool = False,
    output_padding: Any = None,
) -> Node:
    if transposed:
        raise Refused("it is a transposed convolution")
    outputs, inputs, *kernel = (b.fixed(size) for size in weight.shape)
    count, last, is_batched = len(kernel), weight.rank - 1, x.rank == weight.rank
    stride, dilation = _each(stride, count), _each(dilation, count)
    x = b.move_axis(b.with_rank(x, weight.rank), 1, last)
    for axis in range(count):
        if isinstance(padding, str):
            total = dilation[axis] * (kernel[axis] - 1) * (padding == "same")
        else:
            total = 2 * _each(padding, count)[axis]
        x = padded(b, x, 1 + axis, total // 2, total - total // 2)
    windows = _windows(b, x, 1, kernel, stride, dilation)
    matrix = b.flatten(b.move_axis(weight, 1, last), 1)
    if inputs == 1 and groups == outputs > 1:
        result = reduce(b.add, (b.mul(window, b.select(matrix, 1, i)) for i, window in enumerate(windows)))
    else:
        b.same(x.shape[last], inputs * groups)
        parts, each = [], outputs // groups
        for group in range(groups):
            seen = b.concat([b.slice(window, last, group * inputs, inputs) for window in windows], last)
            parts.append(matmul(b, seen, b.transposed(b.slice(matrix, 0, group * each, each))))
        result = b.concat(parts, last)
    result = b.move_axis(b.affine(result, None, bias), last, 1)
    return result if is_batched else b.squeeze(result, [0])


def _pooled_axes(b: Context) -> int:
    return int(b.call.operator.partition("pool")[2][0])


def _pool(
    b: Context,
    x: Node,
    function: str,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    fill: float,
) -> Node:
    count = _pooled_axes(b)
    kernel, stride, padding, dilation = (
        _each(e, count) for e in (kernel, stride or kernel, padding, dilation)
    )
    first = x.rank - count
    for axis, pad in enumerate(padding, first):
        x = padded(b, x, axis, pad, pad, value=fill)
    for axis, (size, step, pad, gap) in enumerate(zip(kernel, stride, padding, dilation, strict=True), first):
        if ceil_mode:
            # A last window may hang over the end, as long as it starts before the padding.
            length, span = x.shape[axis], gap * (size - 1) + 1
            steps = minimum(
                floor_divide(length - span + step - 1, step), floor_divide(length - pad - 1, step)
            )
            extra = maximum(steps * step + span - length, 0)
            x = padded(b, x, axis, 0, extra, value=0 if function == "add" else fill)
        x = reduce(partial(b.apply, function), _windows(b, x, axis, [size], [step], [gap]))
    return x


@lowers(*(f"max_pool{rank}d{more}" for rank in (1, 2, 3) for more in ("", "_with_indices")))
def max_pool(
    b: Context,
    x: Node,
    /,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Node, None]:
    return _pool(b, x, "maximum", kernel_size, stride, padding, dilation, ceil_mode, -math.inf), None


@lowers("avg_pool1d", "avg_pool2d", "avg_pool3d")
def avg_pool(
    b: Context,
    x: Node,
    /,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    def summed(values: Node, fill: float) -> Node:
        return _pool(b, values, "add", kernel_size, stride, padding, (1,), ceil_mode, fill)

    ones = b.full(x.shape[-_pooled_axes(b) :], 1, FLOAT)
    return b.div(summed(x, 0), divisor_override or summed(ones, float(count_include_pad)))


@lowers(
    *(
        f"{kind}_pool{rank}d"
        for rank in (1, 2, 3)
        for kind in ("adaptive_avg", "_adaptive_avg", "adaptive_max")
    )
)
def adaptive_pool(b: Context, x: Node, /, output_size: Sequence[int]) -> tuple[Node, None]:
    count = _pooled_axes(b)
    for axis, size in enumerate(_each(output_size, count), x.rank - count):
        parts, length = [], x.shape[axis]
        if size == length:
            continue
        b.spend(b.fixed(size))
        for index in range(size):
            start, stop = length * index // size, (length * (index + 1) + size - 1) // size
            window = b.slice(x, axis, start, stop - start)
            parts.append(
                b.reduce("max", window, axis) if "max" in b.call.operator else b.mean(window, [axis])
            )
        x = b.concat(parts, axis)
    return x, None
