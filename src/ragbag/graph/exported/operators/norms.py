"""Normalization layers, vector norms and distances."""

import math
from collections.abc import Sequence

import numpy as np

from ragbag.graph.exported.context import EVAL, Context, Refused
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import Node
from ragbag.graph.operators import with_size
from ragbag.graph.sizes import Size, floor_divide, product

_FLOAT32_EPS = float(np.finfo(np.float32).eps)


def standardized(b: Context, x: Node, start: int, eps: float) -> Node:
    """Over all the axes from `start` on."""
    return b.reshape(b.make("layer_norm", b.flatten(x, start), eps=float(eps)), x.shape)


def _by_channel(b: Context, x: Node, *vectors: Node | None) -> list[Node | None]:
    return [vector and b.along(vector, 1, x.rank) for vector in vectors]


@lowers("layer_norm", "native_layer_norm")
def layer_norm(
    b: Context,
    x: Node,
    /,
    normalized_shape: Sequence[Size],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> tuple[Node, None, None]:
    return b.affine(standardized(b, x, x.rank - len(normalized_shape), eps), weight, bias), None, None


@lowers("rms_norm", "_fused_rms_norm")
def rms_norm(
    b: Context,
    x: Node,
    /,
    normalized_shape: Sequence[Size],
    weight: Node | None = None,
    eps: float | None = None,
) -> tuple[Node, None]:
    if eps is None and b.torch_dtype == "float64":
        eps = float(np.finfo(np.float64).eps)
    power = b.mean(b.mul(x, x), range(x.rank - len(normalized_shape), x.rank))
    return b.affine(
        b.div(x, b.apply("sqrt", b.add(power, _FLOAT32_EPS if eps is None else eps))), weight, None
    ), None


@lowers("batch_norm", "native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
@lowers("_batch_norm_no_update", "_native_batch_norm_legit_functional")
def batch_norm(
    b: Context,
    x: Node,
    /,
    weight: Node | None,
    bias: Node | None,
    eps: float,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    training: bool = False,
    momentum: float = 0.0,
    cudnn_enabled: bool = True,
) -> list[Node | None]:
    weight, bias, mean, variance = _by_channel(b, x, weight, bias, running_mean, running_var)
    if mean is None or variance is None:
        axes = [0, *range(2, x.rank)]
        x = b.sub(x, b.mean(x, axes))
        variance = b.mean(b.mul(x, x), axes)
    scale = b.div(weight or 1, b.apply("sqrt", b.add(variance, eps)))
    shift = b.sub(bias or 0, b.mul(mean, scale)) if mean else bias
    return [b.affine(x, scale, shift), None, None, None, None]


@lowers("instance_norm")
def instance_norm(
    b: Context,
    x: Node,
    /,
    weight: Node | None,
    bias: Node | None,
    running_mean: Node | None,
    running_var: Node | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Node | None:
    if not use_input_stats:
        return batch_norm(b, x, weight, bias, eps, running_mean, running_var)[0]
    if running_mean is not None:
        raise Refused("it was exported in training mode", EVAL)
    return b.affine(standardized(b, x, 2, eps), *_by_channel(b, x, weight, bias))


@lowers("group_norm")
def group_norm(
    b: Context,
    x: Node,
    /,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Node:
    groups = b.reshape(x, (x.shape[0], num_groups, floor_divide(product(x.shape[1:]), num_groups)))
    return b.affine(b.reshape(standardized(b, groups, 2, eps), x.shape), *_by_channel(b, x, weight, bias))


@lowers("native_group_norm")
def native_group_norm(
    b: Context,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    rows: Size,
    channels: Size,
    area: Size,
    /,
    group: int,
    eps: float,
) -> tuple[Node, None, None]:
    return group_norm(b, x, group, weight, bias, eps), None, None


@lowers("linalg_vector_norm", "norm")
def vector_norm(
    b: Context,
    x: Node,
    order: float | None = 2,
    /,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Node:
    axes, x = b.axes(x.rank, dim), b.floats(x)
    if order in (2, None):
        norm = b.apply("sqrt", b.reduce_all("sum", b.mul(x, x), axes))
    elif order in (math.inf, -math.inf):
        norm = b.reduce_all("max" if order == math.inf else "min", b.apply("abs", x), axes)
    elif order in (0, 1):
        norm = b.reduce_all("sum", b.apply("abs", x) if order else b.floats(b.compare("ne", x, 0)), axes)
    else:
        powers = b.apply("pow", b.apply("abs", x), b.floats(order or 0))
        norm = b.apply("pow", b.reduce_all("sum", powers, axes), b.div(1, order or 0))
    return norm if keepdim else b.squeeze(norm, axes)


@lowers("linalg_norm", "frobenius_norm")
def linalg_norm(
    b: Context,
    x: Node,
    /,
    ord: float | str | None = None,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
) -> Node:
    if ord in (None, "fro"):
        return vector_norm(b, x, 2, dim, keepdim)
    if isinstance(ord, str) or len(b.axes(x.rank, dim)) != 1:
        raise Refused("it takes a matrix norm other than Frobenius's")
    return vector_norm(b, x, ord, dim, keepdim)


@lowers("_weight_norm")
def weight_norm(b: Context, /, v: Node, g: Node, dim: int = 0) -> Node:
    return b.mul(v, b.div(g, vector_norm(b, v, 2, [axis for axis in range(v.rank) if axis != dim], True)))


@lowers("cosine_similarity")
def cosine_similarity(b: Context, x: Node, y: Node, /, dim: int = 1, eps: float = 1e-8) -> Node:
    shape = b.broadcast_shape([x, y])
    axis = b.axis(len(shape), dim)
    units = []
    for each in (b.with_rank(x, len(shape)), b.with_rank(y, len(shape))):
        each = b.expand(each, with_size(each.shape, axis, shape[axis]))
        units.append(b.div(each, b.arithmetic("maximum", vector_norm(b, each, 2, axis, True), eps)))
    return b.squeeze(b.reduce("sum", b.mul(*units), axis), [axis])


@lowers("pairwise_distance")
def pairwise_distance(
    b: Context, x: Node, y: Node, /, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Node:
    return vector_norm(b, b.add(b.sub(x, y), eps), p, -1, keepdim)


@lowers("cdist", "_cdist_forward")
def cdist(b: Context, x: Node, y: Node, /, p: float = 2, compute_mode: int | None = None) -> Node:
    return vector_norm(b, b.sub(b.unsqueeze(x, x.rank - 1), b.unsqueeze(y, y.rank - 2)), p, -1)
