"""Trigonometric and hyperbolic functions, written with the few that the kernels have."""

import math
from collections.abc import Callable

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import Node


def _asin(b: Context, x: Node) -> Node:
    return b.apply("atan", b.div(x, b.apply("sqrt", b.mul(b.sub(1, x), b.add(1, x)))))


def _sinh(b: Context, x: Node) -> Node:
    return b.mul(b.sub(b.apply("expm1", x), b.apply("expm1", b.apply("neg", x))), 0.5)


def _asinh(b: Context, x: Node) -> Node:
    size = b.apply("abs", x)
    inverse = b.div(1, size)
    excess = b.div(size, b.add(inverse, b.apply("sqrt", b.add(b.mul(inverse, inverse), 1))))
    result = b.apply("log1p", b.add(size, excess))
    return b.where(b.compare("lt", x, 0), b.apply("neg", result), result)


def _cosh(b: Context, x: Node) -> Node:
    return b.mul(b.add(b.apply("exp", x), b.apply("exp", b.apply("neg", x))), 0.5)


def _acosh(b: Context, x: Node) -> Node:
    excess = b.sub(x, 1)
    return b.apply("log1p", b.add(excess, b.mul(b.apply("sqrt", excess), b.apply("sqrt", b.add(x, 1)))))


_FORMULAS: dict[str, Callable[[Context, Node], Node]] = {
    "tan": lambda b, x: b.div(b.apply("sin", x), b.apply("cos", x)),
    "arctan": lambda b, x: b.apply("atan", x),
    "asin": _asin,
    "acos": lambda b, x: b.mul(b.apply("atan", b.apply("sqrt", b.div(b.sub(1, x), b.add(1, x)))), 2),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "atanh": lambda b, x: b.mul(b.sub(b.apply("log1p", x), b.apply("log1p", b.apply("neg", x))), 0.5),
    "acosh": _acosh,
    "deg2rad": lambda b, x: b.mul(x, math.pi / 180),
    "rad2deg": lambda b, x: b.mul(x, 180 / math.pi),
}
_FORMULAS |= {f"arc{name}": _FORMULAS[f"a{name}"] for name in ("sin", "cos", "sinh", "cosh", "tanh")}


@lowers(*_FORMULAS)
def formula(b: Context, x: Node, /) -> Node:
    return _FORMULAS[b.call.operator.removesuffix("_")](b, b.floats(x))


def _is_negative(b: Context, x: Node) -> Node:
    """Also for -0, which only its reciprocal tells from 0."""
    return b.apply("or", b.compare("lt", x, 0), b.compare("lt", b.div(1, x), 0))


def _ratio(b: Context, top: Node, bottom: Node) -> Node:
    """Of two magnitudes. It is 0 for two zeros, and 1 for two infinities."""
    return b.where(b.compare("eq", top, bottom), b.compare("ne", top, 0), b.div(top, bottom))


@lowers("copysign")
def copysign(b: Context, x: Node, sign: Operand, /) -> Node:
    size = b.apply("abs", b.floats(x))
    return b.where(_is_negative(b, b.floats(sign)), b.apply("neg", size), size)


@lowers("atan2", "arctan2")
def atan2(b: Context, y: Node, x: Node, /) -> Node:
    y, x = b.floats(y), b.floats(x)
    acute = b.apply("atan", _ratio(b, b.apply("abs", y), b.apply("abs", x)))
    return copysign(b, b.where(_is_negative(b, x), b.sub(math.pi, acute), acute), y)


@lowers("hypot")
def hypot(b: Context, x: Node, y: Node, /) -> Node:
    """Scaled by the longer side, so that no square overflows."""
    x, y = b.apply("abs", x), b.apply("abs", y)
    longer = b.apply("maximum", x, y)
    ratio = _ratio(b, b.apply("minimum", x, y), longer)
    length = b.mul(longer, b.apply("sqrt", b.add(b.mul(ratio, ratio), 1)))
    return b.where(b.apply("or", *(b.compare("eq", side, math.inf) for side in (x, y))), math.inf, length)
