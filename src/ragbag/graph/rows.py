"""Whether a graph's rows are independent, found by following the batch axis through every operator.

If they are, the graph at a batch of one is all that there is to know. The executor runs that for each row, so
requests can merge, split and share inputs without changing any answer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ragbag.core.description import BATCH
from ragbag.core.errors import quoted
from ragbag.graph.builder import Builder, sizes_of
from ragbag.graph.ir import Graph, Node, reads_ragged_input
from ragbag.graph.sizes import (
    Size,
    Symbolic,
    exact_quotient,
    never_negative,
    product,
    substitute,
    symbol,
    symbols_in,
)

_ONE_ROW = {BATCH: 1}
_VERBS = {
    "slice": "takes a part of",
    "concat": "concatenates along",
    "reduce": "reduces",
    "scan": "accumulates along",
    "argsort": "sorts",
    "softmax": "takes a softmax along",
    "layer_norm": "normalizes along",
    "linear": "contracts",
    "bag": "pools along",
}


class _BatchAxis(NamedTuple):
    """An axis that runs over (outer, batch, inner), as after merging the batch with its neighbours."""

    axis: int
    outer: Size


class _Dependent(Exception):
    pass


def why_rows_depend(graph: Graph) -> str | None:
    """None if no row's outputs depend on another row, or on their number."""
    for name, info in graph.inputs.items():
        if info.shape[:1] != (BATCH,) or BATCH in info.shape[1:]:
            is_frozen = info.shape and isinstance(info.shape[0], int)
            fault = (
                f"a first axis that is frozen at {info.shape[0]}" if is_frozen else "no batch axis of its own"
            )
            return f"input {quoted(name)} has {fault}"
    if not graph.inputs:
        return "it has no inputs"
    axes: dict[Node, _BatchAxis | None] = {}
    for node in graph.nodes:
        try:
            axes[node] = _follow(node, [axes[operand] for operand in node.inputs])
        except _Dependent as reason:
            return f"{f'module {quoted(node.module)}' if node.module else 'the graph'} {reason}"
    for name, node in graph.outputs.items():
        if axes[node] != (0, 1) or node.shape[0] != symbol(BATCH):
            return f"output {quoted(name)} does not have one row for each row of the inputs"
    for margin, text in graph.conditions:
        # More rows must neither break nor mend what holds for one: the margin is k * batch, or that less 1.
        at_one = substitute(margin, _ONE_ROW)
        is_row_limit = isinstance(margin + symbol(BATCH), int) and never_negative(at_one)
        if not is_row_limit and margin not in (
            at_one,
            symbol(BATCH) * at_one,
            symbol(BATCH) * (at_one + 1) - 1,
        ):
            return f"the graph needs {text}"
    return None


def row_limit(graph: Graph) -> tuple[float, str]:
    """The most rows that one request may have, and the condition that says so."""
    limits = ((margin + symbol(BATCH), text) for margin, text in graph.conditions)
    return min(((rows, text) for rows, text in limits if isinstance(rows, int)), default=(math.inf, ""))


def one_row(graph: Graph) -> Graph:
    """The graph at a batch of one."""

    def at_one(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(at_one, value))
        return substitute(value, _ONE_ROW) if isinstance(value, Symbolic) else value

    builder = Builder(
        {name: replace(info, shape=(1, *info.shape[1:])) for name, info in graph.inputs.items()}
    )
    for margin, text in graph.conditions:
        builder.require(at_one(margin), text)
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        builder.module = node.module
        attrs = {name: at_one(value) for name, value in node.attrs.items()}
        new[node] = builder.copy(replace(node, attrs=attrs), [new[operand] for operand in node.inputs])
    return builder.finish({name: new[node] for name, node in graph.outputs.items()})


def _follow(node: Node, operands: Sequence[_BatchAxis | None]) -> _BatchAxis | None:
    batched = [axis for axis, size in enumerate(node.shape) if BATCH in symbols_in(size)]
    if node.op == "ragged_bag" and not reads_ragged_input(node):
        raise _Dependent("pools bags whose ids or lengths it has computed")
    if node.op != "ragged_bag" and any(
        x.op == "input" and x.attrs["part"] in ("ids", "weights") for x in node.inputs
    ):
        raise _Dependent("works on the ids of all bags as one list")
    if BATCH in symbols_in(*sizes_of(node)[node.rank :]) or (node.op == "iota" and batched):
        raise _Dependent("uses the size of the batch as a value")
    if (
        node.op in _VERBS
        and operands[0]
        and operands[0].axis == node.attrs.get("axis", node.inputs[0].rank - 1)
    ):
        raise _Dependent(f"{_VERBS[node.op]} the batch axis")
    found = set(filter(None, _carried(node, operands)))
    if not batched and not found:
        return None
    if node.op in ("input", "expand") and not found:
        found = {_BatchAxis(batched[0], 1)}
    if len(found) != 1 or [each.axis for each in found] != batched:
        raise _Dependent("combines each row with other rows")
    size = node.shape[batched[0]]
    if size != symbol(BATCH) * substitute(size, _ONE_ROW):
        raise _Dependent("regroups the rows of the batch")
    return found.pop()


def _carried(node: Node, operands: Sequence[_BatchAxis | None]) -> Sequence[_BatchAxis | None]:
    """Where each operand's batch axis ends up."""
    first = operands[0] if operands else None
    axes = [None if operand is None else operand.axis for operand in operands]
    if node.op == "reshape" and first:
        return [_reshaped(node, first)]
    if node.op == "permute" and first:
        return [first._replace(axis=node.attrs["axes"].index(first.axis))]
    if node.op == "matmul" and (axes[0] == node.rank - 1 or axes[1] == node.rank - 2):
        raise _Dependent("contracts the batch axis")
    if node.op in ("gather", "scatter") and node.attrs["axis"] in (axes[:1] if node.op == "gather" else axes):
        raise _Dependent("picks among the rows of the batch")
    if node.op == "concat" and node.attrs["axis"] in axes:
        raise _Dependent("concatenates along the batch axis")
    if node.op == "recurrent" and any(axes):
        raise _Dependent("steps along the batch axis")
    return operands


def _reshaped(node: Node, old: _BatchAxis) -> _BatchAxis:
    before = product(node.inputs[0].shape[: old.axis]) * old.outer
    for axis, size in enumerate(node.shape):
        if BATCH in symbols_in(size):
            outer = exact_quotient(before, product(node.shape[:axis]))
            if outer is not None and exact_quotient(size, outer * symbol(BATCH)) is not None:
                return _BatchAxis(axis, outer)
    raise _Dependent("regroups the rows of the batch")
