"""Arithmetic on sizes, and the assertions that export makes about them."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ragbag.core.description import BATCH
from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context
from ragbag.graph.exported.offsets import count_of
from ragbag.graph.exported.references import Reference
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import FLOAT, INT, Node
from ragbag.graph.operators import expect
from ragbag.graph.sizes import Size, Symbolic, floor_divide, maximum, minimum, product, symbols_in


@dataclass(frozen=True)
class _Claim:
    """A comparison of two sizes."""

    function: str
    left: Size
    right: Size


_SIZE_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    **{"_operator.add": operator.add, "_operator.sub": operator.sub, "_operator.mul": operator.mul},
    **{"_operator.floordiv": floor_divide, "_operator.mod": lambda x, y: x - floor_divide(x, y) * y},
    **{"torch.sym_min": minimum, "torch.sym_max": maximum},
}
_FLOAT_FUNCTIONS = {
    **{f"_operator.{name}": name for name in ("add", "sub", "mul", "pow")},
    **{"_operator.truediv": "div", "torch.sym_min": "minimum", "torch.sym_max": "maximum"},
}
# The words for each, its opposite, and the margins that left less right gives.
_COMPARISONS: dict[str, tuple[str, str, Callable[[Size], tuple[Size, ...]]]] = {
    "ge": ("be at least", "lt", lambda d: (d,)),
    "gt": ("be more than", "le", lambda d: (d - 1,)),
    "le": ("be at most", "gt", lambda d: (-d,)),
    "lt": ("be less than", "ge", lambda d: (-d - 1,)),
    "eq": ("equal", "ne", lambda d: (d, -d)),
    "ne": ("differ from", "eq", lambda d: (maximum(d, -d) - 1,)),
}


@lowers("sym_size")
def size(b: Context, x: Node, /, dim: int) -> Size:
    return x.shape[b.axis(x.rank, dim)]


@lowers("sym_numel")
def numel(b: Context, x: Node, /) -> Size:
    return product(x.shape)


@lowers("item", "_local_scalar_dense")
def item(b: Context, x: Node, /) -> Size | Node:
    """A number that is no size stays a tensor."""
    count = count_of(b, x)
    return b.reshape(x, ()) if count is None else count


@lowers(*_SIZE_FUNCTIONS | _FLOAT_FUNCTIONS)
def binary(b: Context, x: Operand, y: Operand, /) -> Operand:
    name = b.call.operator
    if isinstance(x, Size) and isinstance(y, Size):
        b.spend(len(str(x)) * len(str(y)) // 1000)
        if name in _SIZE_FUNCTIONS:
            result = _SIZE_FUNCTIONS[name](x, y)
            expect(not isinstance(result, int) or abs(result) < 2**64, "a size is too large")
            return result
        if name == "_operator.pow" and isinstance(x, Symbolic) and isinstance(y, int) and 0 <= y <= 8:
            return product([x] * y)
    function = _FLOAT_FUNCTIONS[name]
    return b.apply(function, *b.promoted(x, y, at_least=FLOAT if function in ("div", "pow") else INT))


@lowers("_operator.neg")
def negative(b: Context, x: Operand, /) -> Operand:
    return b.apply("neg", x) if isinstance(x, Node) else -x


@lowers("torch.sym_float")
def as_float(b: Context, x: Operand, /) -> Node:
    return b.floats(x)


@lowers("torch._sym_sqrt", "torch.sym_sqrt")
def square_root(b: Context, x: Operand, /) -> Node:
    return b.apply("sqrt", b.floats(x))


@lowers(*(f"_operator.{name}" for name in _COMPARISONS))
def comparison(b: Context, x: Operand, y: Operand, /) -> frozenset[_Claim]:
    return frozenset([_Claim(b.call.operator.removeprefix("_operator."), b.size(x), b.size(y))])


@lowers("_operator.and_")
def both(b: Context, x: frozenset[_Claim], y: frozenset[_Claim], /) -> frozenset[_Claim]:
    b.spend(len(x) + len(y))
    return x | y


@lowers("torch.sym_not")
def opposite(b: Context, claims: frozenset[_Claim], /) -> frozenset[_Claim]:
    (claim,) = claims
    return frozenset([_Claim(_COMPARISONS[claim.function][1], claim.left, claim.right)])


@lowers("_assert_scalar")
def assert_scalar(b: Context, claims: frozenset[_Claim], /, assert_msg: str) -> None:
    b.spend(len(claims))
    for claim in sorted(claims, key=str):
        words, _, margins = _COMPARISONS[claim.function]
        difference = claim.left - claim.right
        # torch keeps sizes of 0 and 1 out of its reasoning, but the graph is right at them.
        if symbols_in(difference) != {BATCH} and not (claim.function == "ne" and claim.right in (0, 1)):
            for margin in margins(difference):
                b.require(margin, f"{claim.left} to {words} {claim.right}")


@lowers("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(b: Context, x: Operand, /, min: int | None = None, max: int | None = None) -> None:
    """Export asserts the same bounds with _assert_scalar."""


@lowers("_assert_async", lazy=True)
def assert_values(b: Context, x: Reference, /, assert_msg: str = "") -> None:
    """It changes no answer that torch gives, and checking it would tie the rows together."""


@lowers("_assert_tensor_metadata", lazy=True)
def assert_metadata(b: Context, x: Reference, /, size: Any = None, stride: Any = None) -> None:
    """Types are settled when the graph is read."""
