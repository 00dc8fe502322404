"""Rewrites a graph for one set of shared inputs, so that less of its work is done for each row."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby

from ragbag.graph.builder import Builder, rewrite
from ragbag.graph.ir import Derived, Graph, Node
from ragbag.graph.narrowing import narrow
from ragbag.graph.sizes import Shape
from ragbag.graph.sources import Source, split_by_source, without_repeats

_MAX_TERMS = 16


def specialize(graph: Graph, differs_by_row: Derived) -> Graph:
    graph = rewrite(narrow(graph), _along_vectors)
    return rewrite(graph, _SumsOfProducts(graph, differs_by_row).rule)


def _along_vectors(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
    """Chooses between a product and a sum of multiples by which of them fills whole vectors."""
    last = node.rank - 2, node.rank - 1
    if node.op == "matmul":
        left, right = inputs
        is_transposed = right.op == "permute" and right.attrs["axes"][-1] != node.rank - 1
        if node.shape[-1] == 1 or (node.shape[-2] == 1 and is_transposed):
            terms = builder.apply("mul", left, builder.swap_axes(right, *last))
            return builder.reshape(builder.reduce("sum", terms, node.rank - 1), node.shape)
    if node.op == "reduce" and node.function == "sum" and node.dtype == "float32" and node.shape[-1] != 1:
        terms = inputs[0]
        if node.attrs["axis"] == last[0] and terms.op == "elementwise" and terms.function == "mul":
            for weights, rows in (terms.inputs, terms.inputs[::-1]):
                if weights.shape[-1] == 1 and weights.shape[-2] == rows.shape[-2]:
                    return builder.make("matmul", builder.swap_axes(weights, *last), rows)
    return None


class _SumsOfProducts:
    """Splits each dense layer into the parts that are shared, repeated or neither, and orders their sum.

    The cheap terms come first, and each full product then adds itself to the total in its own step.
    """

    def __init__(self, graph: Graph, differs_by_row: Derived) -> None:
        self._users = graph.users
        self._differs_by_row = differs_by_row
        # For a node of the old graph that is a sum with a product in it, its terms in the new graph.
        self._terms: dict[Node, list[Node]] = {}

    def rule(self, builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op == "linear" and inputs[0].shape[-1] == inputs[1].shape[1]:
            sources = split_by_source(builder, inputs[0], partial(self._kind, builder))
            terms = [term for source in sources for term in self._products(builder, node, inputs, source)]
        elif node.op == "elementwise" and node.function == "add" and any(map(self._is_open, node.inputs)):
            parts = zip(node.inputs, inputs, strict=True)
            terms = [
                term for old, new in parts for term in (self._terms[old] if self._is_open(old) else [new])
            ]
        elif node.op == "concat":
            # Neighbours that all rows share are joined once, and each run is then copied as one.
            axis, runs = node.attrs["axis"], groupby(inputs, self._differs_by_row)
            return builder.concat([builder.concat(list(run), axis) for _, run in runs], axis)
        else:
            return None
        self._terms[node] = terms
        return builder.expand(self._sum(builder, terms, node.shape), node.shape)

    def _sum(self, builder: Builder, terms: list[Node], shape: Shape) -> Node:
        def total(parts: list[Node]) -> list[Node]:
            return [reduce(partial(builder.apply, "add"), parts)] if parts else []

        terms = sorted(terms, key=lambda term: (term.shape == shape, term.op == "linear"))
        once = total([term for term in terms if not self._differs_by_row(term)])
        own = [term for term in terms if self._differs_by_row(term)]
        # Small terms are added to each other before they are spread over a larger one.
        small = sum(term.shape != shape for term in own) if once and once[0].shape == shape else 0
        return total([*once, *total(own[:small]), *own[small:]])[0]

    def _is_open(self, node: Node) -> bool:
        return node in self._terms and len(self._users[node]) == 1 and len(self._terms[node]) < _MAX_TERMS

    def _kind(self, builder: Builder, part: Node) -> Hashable:
        if self._sides(builder, part):
            return part
        return self._differs_by_row(part), without_repeats(builder, part).shape[:-1]

    def _sides(self, builder: Builder, part: Node) -> list[Node]:
        """a and b, if the part is a - b and neither needs a whole product for each row, as in DIN."""
        inner = part.inputs[0] if part.op == "reshape" else part
        if inner.op != "elementwise" or inner.function != "sub" or not self._differs_by_row(part):
            return []
        sides = [
            without_repeats(builder, builder.reshape(builder.expand(x, inner.shape), part.shape))
            for x in inner.inputs
        ]
        is_cheap = all(side.shape != part.shape or not self._differs_by_row(side) for side in sides)
        return sides if is_cheap and not all(map(self._differs_by_row, sides)) else []

    def _products(
        self, builder: Builder, node: Node, inputs: Sequence[Node], source: Source
    ) -> Iterator[Node]:
        weights = list(inputs[1:])
        if len(source.columns) < weights[0].array.shape[1]:
            weights[0] = builder.constant(weights[0].array[:, source.columns])
        first, *second = self._sides(builder, source.node) or [without_repeats(builder, source.node)]
        yield builder.copy(node, [first, *weights])
        for subtracted in second:
            # For int8 this negates the scales, since -128 has no opposite.
            yield builder.copy(node, [subtracted, *weights[:-1], builder.constant(-weights[-1].array)])
