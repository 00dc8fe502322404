"""The activations of torch.nn, written with the IR's few functions."""

import math

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context
from ragbag.graph.exported.operators.arithmetic import clamp
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import FLOAT, Node

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@lowers("relu")
def relu(b: Context, x: Node, /) -> Node:
    return b.apply("relu", x) if x.dtype == FLOAT else clamp(b, x, 0)


@lowers("relu6")
def relu6(b: Context, x: Node, /) -> Node:
    return clamp(b, x, 0, 6)


@lowers("hardtanh")
def hardtanh(b: Context, x: Node, /, min_val: float = -1, max_val: float = 1) -> Node:
    return clamp(b, x, min_val, max_val)


@lowers("leaky_relu")
def leaky_relu(b: Context, x: Node, /, negative_slope: Operand = 0.01) -> Node:
    return b.where(b.compare("gt", x, 0), x, b.mul(x, negative_slope))


@lowers("prelu")
def prelu(b: Context, x: Node, /, weight: Node) -> Node:
    return leaky_relu(b, x, b.along(weight, int(x.rank > 1), x.rank))


@lowers("_prelu_kernel")
def prelu_kernel(b: Context, x: Node, /, weight: Node) -> Node:
    return leaky_relu(b, x, weight)


@lowers("rrelu")
def rrelu(b: Context, x: Node, /, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Node:
    return leaky_relu(b, x, (lower + upper) / 2)


@lowers("rrelu_with_noise_functional")
def rrelu_with_noise(
    b: Context, x: Node, /, noise: Node, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Node, Node]:
    return rrelu(b, x, lower, upper), noise


@lowers("elu")
def elu(b: Context, x: Node, /, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    below = b.scaled(b.apply("expm1", b.scaled(x, input_scale)), alpha * scale)
    return b.where(b.compare("gt", x, 0), b.scaled(x, scale), below)


@lowers("selu")
def selu(b: Context, x: Node, /) -> Node:
    return elu(b, x, _SELU_ALPHA, _SELU_SCALE)


@lowers("celu")
def celu(b: Context, x: Node, /, alpha: float = 1) -> Node:
    return elu(b, x, alpha, 1, 1 / alpha)


@lowers("gelu")
def gelu(b: Context, x: Node, /, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), 0.044715))
        curve = b.apply("tanh", b.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


@lowers("silu")
def silu(b: Context, x: Node, /) -> Node:
    return b.mul(x, b.apply("sigmoid", x))


@lowers("softplus")
def softplus(b: Context, x: Node, /, beta: float = 1, threshold: float = 20) -> Node:
    scaled = b.scaled(x, beta)
    curve = b.scaled(b.apply("log1p", b.apply("exp", scaled)), 1 / beta)
    return b.where(b.compare("gt", scaled, threshold), x, curve)


@lowers("mish")
def mish(b: Context, x: Node, /) -> Node:
    return b.mul(x, b.apply("tanh", softplus(b, x)))


@lowers("hardsigmoid")
def hardsigmoid(b: Context, x: Node, /) -> Node:
    return b.div(relu6(b, b.add(x, 3)), 6)


@lowers("hardswish")
def hardswish(b: Context, x: Node, /) -> Node:
    return b.mul(x, hardsigmoid(b, x))


@lowers("log_sigmoid", "log_sigmoid_forward")
def log_sigmoid(b: Context, x: Node, /) -> tuple[Node, None]:
    tail = b.apply("log1p", b.apply("exp", b.apply("neg", b.apply("abs", x))))
    return b.sub(clamp(b, x, max=0), tail), None


@lowers("hardshrink")
def hardshrink(b: Context, x: Node, /, lambd: float = 0.5) -> Node:
    return b.where(b.compare("le", b.apply("abs", x), lambd), 0, x)


@lowers("softshrink")
def softshrink(b: Context, x: Node, /, lambd: float = 0.5) -> Node:
    return b.sub(x, clamp(b, x, -lambd, lambd))


@lowers("threshold")
def thresholded(b: Context, x: Node, /, threshold: float, value: float) -> Node:
    return b.where(b.compare("le", x, threshold), value, x)


@lowers("glu")
def glu(b: Context, x: Node, /, dim: int = -1) -> Node:
    axis = b.axis(x.rank, dim)
    half = x.shape[axis] // 2
    b.same(half * 2, x.shape[axis])
    return b.mul(b.slice(x, axis, 0, half), b.apply("sigmoid", b.slice(x, axis, half, half)))


@lowers("softmax", "_softmax", "special_softmax")
def softmax(b: Context, x: Node, /, dim: int, half_to_float: bool = False) -> Node:
    x = b.with_rank(b.floats(x), 1)
    axis, last = b.axis(x.rank, dim), x.rank - 1
    return b.move_axis(b.make("softmax", b.move_axis(x, axis, last)), last, axis)


@lowers("_safe_softmax")
def safe_softmax(b: Context, x: Node, /, dim: int) -> Node:
    is_masked = b.compare("eq", b.reduce("max", x, b.axis(x.rank, dim)), -math.inf)
    return b.where(is_masked, 0, softmax(b, x, dim))


@lowers("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(b: Context, x: Node, /, dim: int, half_to_float: bool = False) -> Node:
    x = b.with_rank(b.floats(x), 1)
    axis = b.axis(x.rank, dim)
    shifted = b.sub(x, b.reduce("max", x, axis))
    return b.sub(shifted, b.apply("log", b.reduce("sum", b.apply("exp", shifted), axis)))
