"""Elementwise arithmetic, comparisons and logic."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import BOOL, FLOAT, INT, Node

_DIRECT = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan")
_COMPARISONS = {
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"not_equal": "ne", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}


def _name(b: Context) -> str:
    """The operator's, also for its in-place form."""
    return b.call.operator.removesuffix("_")


_FLOAT_FORMULAS: dict[str, Callable[[Context, Node], Node]] = {
    "rsqrt": lambda b, x: b.div(1, b.apply("sqrt", x)),
    "reciprocal": lambda b, x: b.div(1, x),
    "log2": lambda b, x: b.div(b.apply("log", x), math.log(2)),
    "log10": lambda b, x: b.div(b.apply("log", x), math.log(10)),
    "exp2": lambda b, x: b.apply("pow", 2.0, x),
    "erfc": lambda b, x: b.sub(1, b.apply("erf", x)),
    "frac": lambda b, x: b.sub(x, b.apply("trunc", x)),
    "special_expit": lambda b, x: b.apply("sigmoid", x),
    "isnan": lambda b, x: b.compare("ne", x, x),
    "isinf": lambda b, x: b.compare("eq", b.apply("abs", x), math.inf),
    "isfinite": lambda b, x: b.compare("lt", b.apply("abs", x), math.inf),
    "isposinf": lambda b, x: b.compare("eq", x, math.inf),
    "isneginf": lambda b, x: b.compare("eq", x, -math.inf),
}


@lowers(*_DIRECT)
def direct(b: Context, x: Node, /) -> Node:
    return b.apply(_name(b), b.floats(x))


@lowers(*_FLOAT_FORMULAS)
def formula(b: Context, x: Node, /) -> Node:
    return _FLOAT_FORMULAS[_name(b)](b, b.floats(x))


@lowers("neg", "negative", "abs", "absolute")
def signed(b: Context, x: Node, /) -> Node:
    return b.arithmetic(_name(b)[:3], x)


@lowers("sign", "sgn")
def sign(b: Context, x: Node, /) -> Node:
    return b.sub(b.cast(b.compare("gt", x, 0), b.dtype), b.compare("lt", x, 0))


@lowers("floor", "ceil", "round", "trunc", "fix")
def rounded(b: Context, x: Node, /, decimals: int = 0) -> Node:
    if x.dtype != FLOAT:
        return x
    if _name(b) == "ceil":
        return b.apply("neg", b.apply("floor", b.apply("neg", x)))
    if decimals:
        inward, outward = (b.mul, b.div) if decimals > 0 else (b.div, b.mul)
        return outward(b.apply("round", inward(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))
    return b.apply(_name(b).replace("fix", "trunc"), x)


@lowers("add")
def add(b: Context, x: Operand, y: Operand, /, alpha: Operand = 1) -> Node:
    return b.add(x, b.scaled(y, alpha))


@lowers("sub", "subtract")
def sub(b: Context, x: Operand, y: Operand, /, alpha: Operand = 1) -> Node:
    return b.sub(x, b.scaled(y, alpha))


@lowers("rsub")
def rsub(b: Context, x: Operand, y: Operand, /, alpha: Operand = 1) -> Node:
    return sub(b, y, x, alpha)


@lowers("mul", "multiply")
def mul(b: Context, x: Operand, y: Operand, /) -> Node:
    return b.mul(x, y)


def _truncated(b: Context, x: Operand, y: Operand) -> tuple[Node, Node]:
    """C's remainder, and where its sign is not the divisor's."""
    rest = b.arithmetic("fmod", x, y)
    if isinstance(y, int | float):
        return rest, b.compare("lt" if y > 0 else "gt", rest, 0)
    differs = b.apply("xor", b.compare("lt", rest, 0), b.compare("lt", y, 0))
    return rest, b.apply("and", b.compare("ne", rest, 0), differs)


@lowers("div", "divide", "true_divide")
def div(b: Context, x: Operand, y: Operand, /, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return b.div(x, y)
    if rounding_mode == "floor":
        return floor_div(b, x, y)
    quotient = b.arithmetic("div", x, y)
    return b.apply("trunc", quotient) if quotient.dtype == FLOAT else quotient


@lowers("floor_divide")
def floor_div(b: Context, x: Operand, y: Operand, /) -> Node:
    rest, is_off = _truncated(b, x, y)
    if rest.dtype == INT:
        return b.sub(b.arithmetic("div", x, y), is_off)
    # floor(x / y) would be one too high where the quotient rounds up to a whole number.
    exact = b.apply("round", b.sub(b.div(b.sub(x, rest), y), is_off))
    return b.where(b.compare("eq", y, 0), b.div(x, y), exact)


@lowers("remainder")
def remainder(b: Context, x: Operand, y: Operand, /) -> Node:
    rest, is_off = _truncated(b, x, y)
    return b.where(is_off, b.add(rest, y), rest)


@lowers("fmod", "maximum", "minimum")
def binary(b: Context, x: Operand, y: Operand, /) -> Node:
    return b.arithmetic(_name(b), x, y)


@lowers("fmax", "fmin")
def extreme_number(b: Context, x: Node, y: Node, /) -> Node:
    keeps = b.compare("ge" if _name(b) == "fmax" else "le", x, y)
    return b.where(b.apply("or", keeps, b.compare("ne", y, y)), x, y)


@lowers("pow", "float_power")
def power(b: Context, x: Operand, exponent: Operand, /) -> Node:
    if isinstance(x, Node) and isinstance(exponent, int | float):
        x = b.cast(x, FLOAT if b.dtype == FLOAT else INT)
        if exponent in (0.5, -0.5, -1, -2) and x.dtype == FLOAT:
            positive = b.apply("sqrt", x) if abs(exponent) == 0.5 else power(b, x, -exponent)
            return positive if exponent > 0 else b.div(1, positive)
        if exponent in range(4 if x.dtype == FLOAT else 64):
            return reduce(b.mul, [x] * int(exponent)) if exponent else b.full(x.shape, 1, x.dtype)
    if b.dtype != FLOAT:
        raise Refused("it raises integers to a power that is not a small fixed number")
    return b.apply("pow", b.floats(x), b.floats(exponent))


@lowers("square")
def square(b: Context, x: Node, /) -> Node:
    return b.mul(x, x)


@lowers("clamp", "clip", "clamp_min", "clamp_max")
def clamp(b: Context, x: Node, /, min: Operand | None = None, max: Operand | None = None) -> Node:
    x = x if min is None else b.arithmetic("maximum", x, min)
    return x if max is None else b.arithmetic("minimum", x, max)


@lowers("lerp")
def lerp(b: Context, x: Node, /, end: Node, weight: Operand) -> Node:
    return b.add(x, b.mul(b.sub(end, x), weight))


@lowers("addcmul", "addcdiv")
def add_combined(b: Context, x: Node, /, tensor1: Node, tensor2: Node, value: Operand = 1) -> Node:
    return b.add(x, (b.mul if _name(b) == "addcmul" else b.div)(b.scaled(tensor1, value), tensor2))


@lowers("logit", "special_logit")
def logit(b: Context, x: Node, /, eps: float | None = None) -> Node:
    x = b.floats(x) if eps is None else clamp(b, x, eps, 1 - eps)
    return b.apply("log", b.div(x, b.sub(1, x)))


@lowers("logaddexp")
def logaddexp(b: Context, x: Node, y: Node, /) -> Node:
    gap = b.where(b.compare("eq", x, y), 0.0, b.apply("neg", b.apply("abs", b.sub(x, y))))
    return b.add(b.arithmetic("maximum", x, y), b.apply("log1p", b.apply("exp", gap)))


@lowers("xlogy")
def xlogy(b: Context, x: Operand, y: Operand, /) -> Node:
    is_zero = b.apply("and", b.compare("eq", x, 0), b.compare("eq", y, y))
    return b.where(is_zero, 0.0, b.mul(x, b.apply("log", b.floats(y))))


@lowers("nan_to_num")
def nan_to_num(
    b: Context, x: Node, /, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Node:
    if x.dtype != FLOAT:
        return x
    largest = float(np.finfo(np.float32).max)
    result = b.where(b.compare("ne", x, x), nan or 0.0, x)
    result = b.where(b.compare("eq", x, math.inf), largest if posinf is None else posinf, result)
    return b.where(b.compare("eq", x, -math.inf), -largest if neginf is None else neginf, result)


@lowers(*_COMPARISONS)
def compare(b: Context, x: Operand, y: Operand, /) -> Node:
    return b.compare(_COMPARISONS[_name(b)], x, y)


@lowers("isclose")
def isclose(
    b: Context, x: Node, y: Node, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Node:
    gap = b.apply("abs", b.sub(b.floats(x), y))
    allowed = b.add(b.mul(b.apply("abs", b.floats(y)), float(rtol)), float(atol))
    is_near = b.apply("and", b.compare("le", gap, allowed), b.compare("lt", gap, math.inf))
    close = b.apply("or", b.compare("eq", x, y), is_near)
    both_nan = b.apply("and", b.compare("ne", x, x), b.compare("ne", y, y))
    return b.apply("or", close, both_nan) if equal_nan else close


@lowers("where")
def where(b: Context, condition: Node, x: Operand, y: Operand, /) -> Node:
    return b.where(condition, x, y)


@lowers("masked_fill")
def masked_fill(b: Context, x: Node, /, mask: Node, value: Operand) -> Node:
    return b.where(mask, b.typed(value, x.dtype), x)


@lowers("logical_and", "logical_or", "logical_xor")
def logical(b: Context, x: Node, y: Node, /) -> Node:
    return b.apply(_name(b).removeprefix("logical_"), b.cast(x, BOOL), b.cast(y, BOOL))


@lowers("logical_not")
def logical_not(b: Context, x: Node, /) -> Node:
    return b.compare("eq", x, False)


@lowers("bitwise_not")
def bitwise_not(b: Context, x: Node, /) -> Node:
    return logical_not(b, x) if x.dtype == BOOL else b.sub(-1, x)


def _bitwise(function: str, b: Context, x: Operand, y: Operand, /) -> Node:
    return b.apply(function, *b.promoted(x, y))


for _function in ("and", "or", "xor"):
    lowers(f"bitwise_{_function}", f"__{_function}__")(partial(_bitwise, _function))
for _side in ("left", "right"):
    lowers(f"bitwise_{_side}_shift", f"__{_side[0]}shift__")(partial(_bitwise, f"shift_{_side}"))
