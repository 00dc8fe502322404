"""Matrix products, and the contractions that come down to them."""

from collections.abc import Sequence
from typing import Any

from ragbag.graph.builder import Operand
from ragbag.graph.exported.context import Context, Refused
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import FLOAT, Node
from ragbag.graph.operators import expect
from ragbag.graph.sizes import product

# A tensor, and a label for each of its axes.
_Term = tuple[Node, list[str]]


@lowers("matmul", "mm", "bmm", "mv", "dot", "vdot", "linalg_matmul")
def matmul(b: Context, x: Node, y: Node, /) -> Node:
    left, right = b.with_rank(x, 2), b.unsqueeze(y, 1) if y.rank == 1 else y
    rank = max(left.rank, right.rank)
    left, right = b.with_rank(left, rank), b.with_rank(right, rank)
    if x.dtype == FLOAT:
        result = b.make("matmul", left, right)
    else:
        terms = b.mul(b.unsqueeze(left, rank), b.unsqueeze(right, rank - 2))
        result = b.squeeze(b.reduce("sum", terms, rank - 1), [rank - 1])
    return b.squeeze(result, [rank - 2] * (x.rank == 1) + [rank - 1] * (y.rank == 1))


@lowers("linear")
def linear(b: Context, x: Node, /, weight: Node, bias: Node | None = None) -> Node:
    return b.affine(matmul(b, x, b.transposed(weight) if weight.rank > 1 else weight), None, bias)


@lowers("addmm", "baddbmm", "addmv", "addbmm")
def add_product(
    b: Context, bias: Node, x: Node, y: Node, /, beta: Operand = 1, alpha: Operand = 1
) -> Operand:
    result = matmul(b, x, y)
    if b.call.operator.startswith("addbmm"):
        result = b.squeeze(b.reduce("sum", result, 0), [0])
    return b.scaled(result, alpha) if beta == 0 else b.add(b.scaled(result, alpha), b.scaled(bias, beta))


@lowers("outer", "ger")
def outer(b: Context, x: Node, y: Node, /) -> Node:
    return b.mul(b.unsqueeze(x, 1), y)


@lowers("inner")
def inner(b: Context, x: Node, y: Node, /) -> Node:
    return tensordot(b, x, y, [-1], [-1]) if x.rank and y.rank else b.mul(x, y)


@lowers("linalg_vecdot")
def vecdot(b: Context, x: Node, y: Node, /, dim: int = -1) -> Node:
    terms = b.mul(x, y)
    axis = b.axis(terms.rank, dim)
    return b.squeeze(b.reduce("sum", terms, axis), [axis])


@lowers("bilinear")
def bilinear(b: Context, x: Node, y: Node, /, weight: Node, bias: Node | None = None) -> Node:
    return b.affine(einsum(b, "...i,oij,...j->...o", [x, weight, y]), None, bias)


@lowers("_trilinear")
def trilinear(
    b: Context,
    x: Node,
    y: Node,
    z: Node,
    /,
    expand1: list[int],
    expand2: list[int],
    expand3: list[int],
    sumdim: list[int],
    unroll_dim: int = 1,
) -> Node:
    def labels(missing: list[int]) -> list[str]:
        return [str(axis) for axis in range(x.rank + len(expand1)) if axis not in missing]

    return _contracted(b, [(x, labels(expand1)), (y, labels(expand2)), (z, labels(expand3))], labels(sumdim))


@lowers("tensordot")
def tensordot(b: Context, x: Node, y: Node, /, dims_self: Sequence[int], dims_other: Sequence[int]) -> Node:
    left, right = [f"x{axis}" for axis in range(x.rank)], [f"y{axis}" for axis in range(y.rank)]
    for own, other in zip(dims_self, dims_other, strict=True):
        right[other] = left[own]
    kept = [label for label in left + right if (label in left) != (label in right)]
    return _contracted(b, [(x, left), (y, right)], kept)


@lowers("einsum")
def einsum(b: Context, equation: str, tensors: Sequence[Node], /, path: Any = None) -> Node:
    expect(len(equation) < 1000, "its equation is too long")
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(f".{index}" for index in range(hidden, 0, -1) if dots), *after]

    terms = [
        (x, labels(text, x.rank - len(text) + 3)) for x, text in zip(tensors, given.split(","), strict=True)
    ]
    every = [label for _, own in terms for label in own]
    if not arrow:
        wanted = "..." + "".join(
            sorted(label for label in every if every.count(label) == 1 and label.isalpha())
        )
    return _contracted(b, terms, labels(wanted, len({label for label in every if label.startswith(".")})))


def _contracted(b: Context, terms: Sequence[_Term], wanted: list[str]) -> Node:
    if any(len(set(labels)) != x.rank or len(labels) != x.rank for x, labels in terms):
        raise Refused("it repeats a label within one operand")
    result, *others = terms
    for index, term in enumerate(others):
        later = {*wanted, *(label for _, labels in others[index + 1 :] for label in labels)}
        result = _pair(b, result, term, later)
    return _arranged(b, _summed(b, result, set(wanted)), [[label] for label in wanted])


def _summed(b: Context, term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return b.squeeze(b.reduce_all("sum", x, axes), axes), [label for label in labels if label in kept]


def _arranged(b: Context, term: _Term, groups: Sequence[Sequence[str]]) -> Node:
    """One axis for each group of labels. A label that the term lacks has size 1."""
    x, labels = term
    sizes = dict(zip(labels, x.shape, strict=True))
    x = b.permute(x, [labels.index(label) for group in groups for label in group if label in sizes])
    return b.reshape(x, [product(sizes.get(label, 1) for label in group) for group in groups])


def _pair(b: Context, left: _Term, right: _Term, kept: set[str]) -> _Term:
    # An axis that is summed over may be 1 on one side, and is then that side's alone.
    ones = {n for x, labels in (left, right) for n, size in zip(labels, x.shape, strict=True) if size == 1}
    common = set(left[1]) & set(right[1]) - ones
    left, right = _summed(b, left, kept | common), _summed(b, right, kept | common)
    summed = [label for label in left[1] if label not in kept]
    shared = [label for label in left[1] if label in right[1] and label in kept]
    rows, columns = ([n for n in labels if n not in shared + summed] for _, labels in (left, right))
    labels = [*shared, *rows, *columns]
    if not summed:
        return b.mul(*(_arranged(b, term, [[label] for label in labels]) for term in (left, right))), labels
    # With nothing shared, the rows keep their axes, so that a batch among them stays one of its own.
    row_groups = [rows] if shared or not rows else [[label] for label in rows]
    leading = [[label] for label in shared]
    result = matmul(
        b,
        _arranged(b, left, [*leading, *row_groups, summed]),
        _arranged(b, right, [*leading, summed, columns]),
    )
    sizes = {n: size for x, own in (left, right) for n, size in zip(own, x.shape, strict=True)}
    return b.reshape(result, (*result.shape[: len(shared)], *(sizes[n] for n in rows + columns))), labels
