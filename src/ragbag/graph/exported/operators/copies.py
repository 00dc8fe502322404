"""Copies, casts, and the operators that do nothing once a model is in evaluation mode."""

import numpy as np

from ragbag.formats.checkpoint.program import Call, Value
from ragbag.graph.exported.context import EVAL, INTEGER_RANGES, Context, Refused, kind_of
from ragbag.graph.exported.offsets import is_count
from ragbag.graph.exported.references import Memory, Reference
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import BOOL, FLOAT, INT, Node

_TRAINING_FLAGS = ("train", "training")
_OVERFLOWING = ("add", "sub", "mul", "neg", "abs", "shift_left", "sum", "prod")
_RANDOM = (
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal", "uniform", "poisson", "exponential", "random"),
)


def refuse_training(call: Call) -> None:
    if call.operator.removesuffix("_") in _RANDOM:
        raise Refused("it draws random numbers", f"{EVAL} Pass any noise in as an input.")
    is_training = any(call.argument(flag) is True for flag in _TRAINING_FLAGS)
    chance = next(
        (call.argument(n) for n in ("p", "dropout", "dropout_p") if call.argument(n) is not None), None
    )
    if (is_training and chance != 0) or call.argument("dropout_p"):
        if "batch_norm" in call.operator and call.argument("running_mean") is None:
            return  # it has no running statistics, and so works the same way in both modes
        raise Refused("it was exported in training mode", EVAL)


def may_copy(call: Call) -> bool:
    """Whether this call of a view returns a copy for some strides."""
    return call.operator in ("reshape", "reshape_as", "flatten", "ravel") and not _is_contiguous(
        call.operands[0]
    )


def _is_contiguous(value: Value) -> bool:
    expected = 1
    for size, stride in zip(reversed(value.sizes), reversed(value.strides), strict=True):
        if size.example is None or (size.example != 1 and stride.example != expected):
            return False
        expected *= size.example
    return True


def wrapped(b: Context, x: Node, dtype: str | None) -> Node:
    """Integers are held in 64 bits, so a narrower type's overflow is done by hand."""
    if dtype not in INTEGER_RANGES or dtype == INT or (dtype == "int32" and is_count(x)):
        return x
    low, count = INTEGER_RANGES[dtype]
    if x.value is not None and np.all((low <= x.value) & (x.value < low + count)):
        return x
    result = b.add(b.apply("and", b.sub(x, low), count - 1), low) if low else b.apply("and", x, count - 1)
    b.wrapped[result] = x, dtype
    return result


def wrapped_arithmetic(b: Context, x: Node, dtype: str | None) -> Node:
    inner = x
    while inner.op in ("reshape", "expand"):
        inner = inner.inputs[0]
    is_done = inner in b.wrapped and b.wrapped[inner][1] == dtype
    return wrapped(b, x, dtype) if inner.function in _OVERFLOWING and not is_done else x


def plain_ids(b: Context, ids: Node) -> Node:
    """Undoes a cast to int32. An id that it would change is out of any table's range as it is."""
    source, dtype = b.wrapped.get(ids, (ids, None))
    return source if dtype == "int32" and source.op == "input" else ids


def converted(b: Context, x: Node, source: str | None) -> Node:
    """As the type of the call's result. `source` is torch's type of x."""
    x = b.cast(x, b.dtype)
    if b.dtype != INT or source == BOOL:
        return x
    (low, count), (own_low, own_count) = (
        INTEGER_RANGES[b.torch_dtype or INT],
        INTEGER_RANGES.get(source or "", INTEGER_RANGES[INT]),
    )
    return x if low <= own_low and own_low + own_count <= low + count else wrapped(b, x, b.torch_dtype)


@lowers("detach", "alias", "lift_fresh", "positive", "resolve_conj", "resolve_neg", "real", lazy=True)
def same(b: Context, x: Reference, /) -> Reference:
    return x


@lowers("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", lazy=True)
def dropout(b: Context, x: Reference, /, p: float, train: bool) -> Reference:
    return x


@lowers("native_dropout")
def native_dropout(b: Context, x: Node, /, p: float, train: bool | None) -> tuple[Node, Node]:
    if train is None and p:
        raise Refused("it was exported in training mode", EVAL)
    return x, b.full(x.shape, True, BOOL)


@lowers("clone", "lift_fresh_copy", "detach_copy", "alias_copy")
def clone(b: Context, x: Node, /) -> Node:
    return x


@lowers("contiguous", lazy=True)
def contiguous(b: Context, x: Reference, /) -> Reference | Node:
    return x if _keeps_strides(b.call) or (x.memory.key and not x.parent) else x.read(b)


@lowers("to", "type_as", lazy=True)
def to(b: Context, x: Reference, /, other: Node | None = None, copy: bool = False) -> Reference | Node:
    source = b.call.operands[0].dtype
    if source == b.torch_dtype and not copy and _keeps_strides(b.call):
        return x
    if x.memory.key and not x.parent and kind_of(source) == b.dtype == FLOAT:
        return Reference(Memory(None, x.memory.key, x.memory.owner))  # a table stays unread
    return converted(b, x.read(b), source)


def _keeps_strides(call: Call) -> bool:
    (source, *_), (result,) = call.operands, call.results
    return result is not None and [s.example for s in source.strides] == [s.example for s in result.strides]


@lowers("_to_copy")
def to_copy(b: Context, x: Node, /) -> Node:
    return converted(b, x, b.call.operands[0].dtype)


@lowers("copy")
def copy(b: Context, x: Node, /, src: Node) -> Node:
    extra = max(src.rank - x.rank, 0)
    return b.expand(b.squeeze(converted(b, src, b.call.operands[-1].dtype), range(extra)), x.shape)
