"""Computes only the position that is read, as when a transformer's answer is that of its last step."""

from collections.abc import Sequence
from typing import NamedTuple

from ragbag.graph.builder import Builder, rewrite
from ragbag.graph.ir import FLOAT, Derived, Graph, Node
from ragbag.graph.operators import with_size
from ragbag.graph.sizes import product


class _Demand(NamedTuple):
    """Only the position along `axis` that `selection`, a slice or a gather, reads."""

    selection: Node
    axis: int


def narrow(graph: Graph) -> Graph:
    # Each node that will hold only one position, with the axis of each operand that it then needs one of.
    narrowed: dict[Node, tuple[_Demand, list[int | None]]] = {}
    demands: dict[Node, set[_Demand | None]] = {node: {None} for node in graph.outputs.values()}
    has_floats = Derived(lambda node: node.dtype == FLOAT)
    for node in reversed(graph.nodes):
        demand, *others = demands[node]
        axes = None if demand is None or others else _operand_axes(node, demand.axis)
        if demand and axes:
            narrowed[node] = demand, axes
        elif _is_selection(node, has_floats):
            demand, axes = _Demand(node, node.attrs["axis"]), [node.attrs["axis"], None]
        for position, operand in enumerate(node.inputs):
            axis = axes[position] if axes else None
            demands.setdefault(operand, set()).add(
                None if axis is None or not demand else demand._replace(axis=axis)
            )
    new: dict[Node, Node] = {}

    def select(builder: Builder, x: Node, selection: Node, axis: int) -> Node:
        if selection.op == "slice":
            return builder.slice(x, axis, selection.attrs["start"], 1)
        index = builder.reshape(new[_index(selection)], (1,) * x.rank)
        return builder.make("gather", x, index, axis=axis, wrap=selection.attrs["wrap"])

    def rule(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node:
        if node in narrowed:
            (selection, axis), axes = narrowed[node]
            operands = [
                x if own is None or old in narrowed else select(builder, x, selection, own)
                for old, x, own in zip(node.inputs, inputs, axes, strict=True)
            ]
            is_reshape = node.op == "reshape"
            new[node] = (
                builder.reshape(operands[0], with_size(node.shape, axis, 1))
                if is_reshape
                else builder.copy(node, operands)
            )
        elif node.inputs and node.inputs[0] in narrowed:
            new[node] = builder.expand(inputs[0], node.shape)
        else:
            new[node] = builder.copy(node, inputs)
        return new[node]

    indices = [_index(demand.selection) for demand, _ in narrowed.values() if demand.selection.op == "gather"]
    return rewrite(graph, rule, first=indices) if narrowed else graph


def _index(gather: Node) -> Node:
    index = gather.inputs[1]
    return index.inputs[0] if index.op == "expand" else index


def _is_selection(node: Node, has_floats: Derived) -> bool:
    if node.op not in ("slice", "gather") or node.shape[node.attrs["axis"]] != 1:
        return False
    if node.inputs[0].shape[node.attrs["axis"]] == 1:
        return False
    # Only floats are narrowed, so an index that comes from none can be computed first.
    return node.op == "slice" or (product(_index(node).shape) == 1 and not has_floats(_index(node)))


def _operand_axes(node: Node, axis: int) -> list[int | None] | None:
    """None if one position of the result needs more than one of an operand's."""
    size, last = node.shape[axis], node.rank - 1
    if node.dtype != FLOAT:
        return None
    if node.op == "elementwise" or (node.op == "concat" and node.attrs["axis"] != axis):
        return [None if x.shape[axis] == 1 else axis for x in node.inputs]
    if node.op in ("linear", "softmax", "layer_norm", "reduce") and axis != node.attrs.get("axis", last):
        return [axis, *[None] * (len(node.inputs) - 1)]
    if node.op == "matmul" and axis == last - 1:
        return [axis, None]
    if node.op == "permute":
        return [node.attrs["axes"][axis]]
    if node.op == "reshape":
        old, before = node.inputs[0].shape, product(node.shape[:axis])
        same: list[int | None] = [a for a in range(len(old)) if old[a] == size and product(old[:a]) == before]
        return same[:1] or None
    return None
