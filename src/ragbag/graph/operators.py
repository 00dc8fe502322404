"""What each operator of the IR means: the operands that it takes, and the shape and type of its result.

Axes count from zero and are never negative. Operands that broadcast have one rank, and on each axis either
the same size or a literal 1. Nothing converts types but the casts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from ragbag.core.description import TensorInfo
from ragbag.core.errors import quoted
from ragbag.graph.errors import InvalidGraph
from ragbag.graph.ir import BOOL, FLOAT, INT, Node, ids_symbol
from ragbag.graph.sizes import Shape, Size, minimum, product, symbol, total
from ragbag.kernels.rnn_weights import MAX_WIDTH

_NUMBERS, _ALL = (FLOAT, INT), (FLOAT, INT, BOOL)

# The number of operands, the types that they may all be, and the result's type where it is not theirs.
# On integers, div and fmod truncate as C does, and the rest wrap. maximum, minimum and relu keep a NaN.
FUNCTIONS: dict[str, tuple[int, tuple[str, ...], str | None]] = {
    **dict.fromkeys(("neg", "abs"), (1, _NUMBERS, None)),
    **dict.fromkeys(("relu", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid"), (1, (FLOAT,), None)),
    **dict.fromkeys(("erf", "floor", "round", "trunc", "sin", "cos", "atan"), (1, (FLOAT,), None)),
    **dict.fromkeys(("add", "sub", "mul", "div", "fmod", "maximum", "minimum"), (2, _NUMBERS, None)),
    "pow": (2, (FLOAT,), None),
    **dict.fromkeys(("and", "or", "xor"), (2, (INT, BOOL), None)),
    **dict.fromkeys(("shift_left", "shift_right"), (2, (INT,), None)),
    **dict.fromkeys(("eq", "ne", "lt", "le"), (2, _ALL, BOOL)),
    # The first operand is the bool that chooses.
    "where": (3, _ALL, None),
    # Casts. A float is truncated, and one that no int64 holds becomes the lowest int64.
    **{dtype: (1, _ALL, dtype) for dtype in _ALL},
}
REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin")
SCANS = ("sum", "prod")
BAG_POOLINGS = ("sum", "mean", "max")
GATES = {"lstm": 4, "gru": 3}

_Result: TypeAlias = tuple[Shape, str]


class Context(Protocol):
    """What a builder gives these rules."""

    inputs: dict[str, TensorInfo]

    def require(self, margin: Size, text: str) -> None: ...

    def same(self, left: Size, right: Size) -> Size: ...


def expect(holds: object, fault: str) -> None:
    if not holds:
        raise InvalidGraph(fault)


def broadcast(context: Context, shapes: Sequence[Shape]) -> Shape:
    expect(len(set(map(len, shapes))) == 1, "its operands differ in rank")
    shape = []
    for sizes in zip(*shapes, strict=True):
        first, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            first = context.same(first, other)
        shape.append(first)
    return tuple(shape)


def with_size(shape: Shape, axis: int, size: Size) -> Shape:
    expect(type(axis) is int and 0 <= axis < len(shape), f"it has no axis {quoted(axis)}")
    return (*shape[:axis], size, *shape[axis + 1 :])


def _typed(dtypes: Sequence[str], *operands: Node) -> str:
    given = {operand.dtype for operand in operands}
    expect(len(given) == 1 and given <= set(dtypes), f"it cannot take {' and '.join(sorted(given))}")
    return operands[0].dtype


def _input(context: Context, *, name: str, part: str) -> _Result:
    """`part` is "" for a plain input. A ragged one has the flat "ids" and "weights", and the "lengths"."""
    info = context.inputs[name]
    expect(
        part in (("ids", "lengths", "weights")[: 2 + info.weighted] if info.ragged else ("",)), "no such part"
    )
    if part in ("ids", "weights"):
        return (symbol(ids_symbol(name)),), INT if part == "ids" else FLOAT
    return tuple(symbol(size) if isinstance(size, str) else size for size in info.shape), info.dtype


def _size(context: Context, *, value: Size) -> _Result:
    """A size as a number."""
    expect(not isinstance(value, int) or abs(value) < 2**63, "the size is too large")
    return (), INT


def _iota(context: Context, *, length: Size) -> _Result:
    """0, 1, 2 and so on."""
    return (length,), INT


def _reshape(context: Context, x: Node, *, shape: Shape) -> _Result:
    context.same(product(x.shape), product(shape))
    return shape, x.dtype


def _permute(context: Context, x: Node, *, axes: tuple[int, ...]) -> _Result:
    expect(sorted(axes) == list(range(x.rank)), "its axes are no permutation")
    return tuple(x.shape[axis] for axis in axes), x.dtype


def _expand(context: Context, x: Node, *, shape: Shape) -> _Result:
    for old, new in zip(x.shape, shape, strict=True):
        if old != 1:
            context.same(old, new)
    return shape, x.dtype


def _slice(context: Context, x: Node, *, axis: int, start: Size, length: Size, step: int) -> _Result:
    """Takes start, start + step and so on. A negative step goes backward. Nothing is clamped."""
    shape, size = with_size(x.shape, axis, length), x.shape[axis]
    expect(type(step) is int and 0 < abs(step) < 2**31, "its step is not valid")
    if shape != x.shape or (start, step) != (0, 1):
        last = start + step * (length - 1)
        low, high = (start, last) if step > 0 else (last, start)
        # An empty slice reads nothing, wherever it starts.
        unless_empty = minimum(length, 1)
        text = f"a slice of {length} from {start} to lie within {size}"
        for margin in (low, size - 1 - high):
            context.require(
                margin if isinstance(margin, int) and margin >= 0 else margin * unless_empty, text
            )
    return shape, x.dtype


def _concat(context: Context, *parts: Node, axis: int) -> _Result:
    shape = with_size(parts[0].shape, axis, 0)
    for part in parts:
        shape = tuple(context.same(a, b) for a, b in zip(shape, with_size(part.shape, axis, 0), strict=True))
    return with_size(shape, axis, total(part.shape[axis] for part in parts)), _typed(_ALL, *parts)


def _elementwise(context: Context, *operands: Node, function: str) -> _Result:
    count, dtypes, result = FUNCTIONS[function]
    expect(len(operands) == count, f"{function} takes {count} operands")
    if function == "where":
        _typed((BOOL,), operands[0])
    dtype = _typed(dtypes, *operands[function == "where" :])
    return broadcast(context, [operand.shape for operand in operands]), result or dtype


def _reduce(context: Context, x: Node, *, function: str, axis: int) -> _Result:
    """Keeps the axis, with size 1. Ties go to the first position, and a NaN wins."""
    expect(function in REDUCTIONS, "no such reduction")
    shape, dtype = with_size(x.shape, axis, 1), _typed(_NUMBERS, x)
    if function not in SCANS:
        context.require(x.shape[axis] - 1, f"{x.shape[axis]} to be at least 1, to take its {function}")
    return shape, INT if function.startswith("arg") else dtype


def _scan(context: Context, x: Node, *, function: str, axis: int) -> _Result:
    """The running sum or product."""
    expect(function in SCANS, "no such scan")
    return with_size(x.shape, axis, x.shape[axis]), _typed(_NUMBERS, x)


def _argsort(context: Context, x: Node, *, axis: int, descending: bool) -> _Result:
    """Stable. A NaN counts as the largest."""
    _typed(_NUMBERS, x)
    expect(type(descending) is bool, "its order is not valid")
    return with_size(x.shape, axis, x.shape[axis]), INT


def _softmax(context: Context, x: Node) -> _Result:
    """Along the last axis."""
    expect(x.rank, "it has no axis")
    return x.shape, _typed((FLOAT,), x)


def _layer_norm(context: Context, x: Node, *, eps: float) -> _Result:
    """(x - mean) / sqrt(variance + eps) along the last axis, with no weight or bias."""
    expect(type(eps) is float and math.isfinite(eps) and abs(eps) < 1e38, "its eps is not valid")
    return _softmax(context, x)


def _matmul(context: Context, left: Node, right: Node) -> _Result:
    """(..., m, k) by (..., k, n). The leading axes broadcast."""
    expect(min(left.rank, right.rank) >= 2, "it needs matrices")
    context.same(left.shape[-1], right.shape[-2])
    leading = broadcast(context, [left.shape[:-2], right.shape[:-2]])
    return (*leading, left.shape[-2], right.shape[-1]), _typed((FLOAT,), left, right)


def _linear(context: Context, x: Node, weight: Node, *scales: Node, layer: str) -> _Result:
    """(..., inputs) by a constant (outputs, inputs): floats, or int8 codes with a scale for each output.

    Passes make these from products with a constant. `layer` is the name that `dense=` knows it by.
    """
    expect(
        x.rank and weight.rank == 2 and 0 not in weight.shape and len(scales) < 2,
        "its operands are not valid",
    )
    expect(all(part.op == "constant" for part in (weight, *scales)), "its weights are not constant")
    expect(
        isinstance(layer, str) and weight.dtype == ("int8" if scales else FLOAT), "its weights are not valid"
    )
    if scales:
        expect(scales[0].shape == weight.shape[:1], "it needs a scale for each output")
        context.require(MAX_WIDTH - weight.shape[1], f"at most {MAX_WIDTH} inputs to an int8 layer")
    context.same(x.shape[-1], weight.shape[1])
    return (*x.shape[:-1], weight.shape[0]), _typed((FLOAT,), x, *scales)


def _gather(context: Context, x: Node, index: Node, *, axis: int, wrap: bool) -> _Result:
    """torch.gather, but the other axes broadcast. With `wrap`, a negative index counts from the end."""
    _typed((INT,), index)
    expect(type(wrap) is bool, "its wrap is not valid")
    others = broadcast(context, [with_size(x.shape, axis, 1), with_size(index.shape, axis, 1)])
    return with_size(others, axis, index.shape[axis]), _typed(_ALL, x)


def _scatter(
    context: Context, x: Node, index: Node, source: Node, *, axis: int, wrap: bool, add: bool
) -> _Result:
    """A copy of x with `source` written, or added, at `index` along the axis, in order.

    `index` and `source` broadcast with each other, and on the other axes to x.
    """
    _gather(context, x, index, axis=axis, wrap=wrap)
    written = broadcast(context, [index.shape, source.shape])
    for size, own in zip(with_size(written, axis, 1), x.shape, strict=True):
        if size != 1:
            context.same(size, own)
    expect(type(add) is bool, "its add is not valid")
    return x.shape, _typed(_NUMBERS if add else _ALL, x, source)


def _lookup(context: Context, ids: Node, *, table: str, dim: int) -> _Result:
    """The stored row of each id, on a new last axis."""
    _typed((INT,), ids)
    expect(isinstance(table, str) and type(dim) is int and dim > 0, "its table is not valid")
    return (*ids.shape, dim), FLOAT


def _bag(
    context: Context, ids: Node, *weights: Node, table: str, dim: int, pooling: str, padding_id: int | None
) -> _Result:
    """Pools the rows of the ids along the last axis, as `lookup` does. `weights` has the shape of the ids."""
    _lookup(context, ids, table=table, dim=dim)
    expect(
        ids.rank and pooling in BAG_POOLINGS and len(weights) <= (pooling != "max"),
        "its pooling is not valid",
    )
    expect(
        padding_id is None or (type(padding_id) is int and 0 <= padding_id < 2**63),
        "its padding id is not valid",
    )
    for each in weights:
        _typed((FLOAT,), each)
        for size, own in zip(each.shape, ids.shape, strict=True):
            context.same(size, own)
    return (*ids.shape[:-1], dim), FLOAT


def _ragged_bag(
    context: Context,
    ids: Node,
    lengths: Node,
    *weights: Node,
    table: str,
    dim: int,
    pooling: str,
    padding_id: int | None,
) -> _Result:
    """As `bag`, for flat ids with one length a bag."""
    _bag(context, ids, *weights, table=table, dim=dim, pooling=pooling, padding_id=padding_id)
    _typed((INT,), lengths)
    expect(ids.rank == lengths.rank == 1, "its ids and lengths are not flat")
    return (lengths.shape[0], dim), FLOAT


def _recurrent(
    context: Context, x: Node, *operands: Node, cell: str, layer: str, weights: tuple[str, ...], result: str
) -> _Result:
    """One LSTM or GRU layer in one direction, over x of (sequences, steps, inputs).

    The operands are the initial h and, for an LSTM, c, each (sequences, size), and then the arrays that
    `weights` names: weight_ih, weight_hh, and optionally bias_ih with bias_hh, and weight_hr. They must be
    constant once constants are folded. At int8 each matrix comes with a <name>_scale.
    `result` is "output", for h at every step, or "cell", for the last c. `dtype=` knows it as `layer`.
    """
    count = 2 if cell == "lstm" else 1
    states, arrays = operands[:count], dict(zip(weights, operands[count:], strict=True))
    expect(
        x.rank == 3 and isinstance(layer, str) and len(arrays) == len(weights), "its operands are not valid"
    )
    expect(result in ("output", "cell")[:count], "no such result")
    (gates, inputs), (_, width) = arrays["weight_ih"].shape, arrays["weight_hh"].shape
    for size in (gates, inputs, width):
        expect(isinstance(size, int) and 0 < size <= MAX_WIDTH, "its sizes are not valid")
    hidden = gates // GATES[cell]
    gates = hidden * GATES[cell]
    shapes: dict[str, Shape] = {"weight_ih": (gates, inputs), "weight_hh": (gates, width)}
    if cell == "lstm" and "weight_hr" in arrays:
        shapes["weight_hr"] = (width, hidden)
    else:
        expect(width == hidden, "its weights do not fit together")
    matrices = dict.fromkeys(shapes, "int8" if "weight_ih_scale" in arrays else FLOAT)
    if "weight_ih_scale" in arrays:
        shapes |= {f"{name}_scale": shape[:1] for name, shape in shapes.items()}
    if "bias_ih" in arrays:
        shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
    wanted = {name: (shape, matrices.get(name, FLOAT)) for name, shape in shapes.items()}
    expect(wanted == {n: (a.shape, a.dtype) for n, a in arrays.items()}, "its weights do not fit together")
    context.same(x.shape[2], inputs)
    for state, size in zip(states, (width, hidden)[:count], strict=True):
        for given, own in zip(state.shape, (x.shape[0], size), strict=True):
            context.same(given, own)
    shape = (x.shape[0], hidden) if result == "cell" else (*x.shape[:2], width)
    return shape, _typed((FLOAT,), x, *states)


# Beside these there is "constant", which the builder makes from an array.
OPERATORS: dict[str, Callable[..., _Result]] = {
    "input": _input,
    "size": _size,
    "iota": _iota,
    "reshape": _reshape,
    "permute": _permute,
    "expand": _expand,
    "slice": _slice,
    "concat": _concat,
    "elementwise": _elementwise,
    "reduce": _reduce,
    "scan": _scan,
    "argsort": _argsort,
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "linear": _linear,
    "gather": _gather,
    "scatter": _scatter,
    "lookup": _lookup,
    "bag": _bag,
    "ragged_bag": _ragged_bag,
    "recurrent": _recurrent,
}
VIEWS = ("reshape", "permute", "expand", "slice")
LOOKUPS = ("lookup", "bag", "ragged_bag")
