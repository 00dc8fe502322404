"""The passes that run once, before a graph is stored: folding constants, and finding the dense layers."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.requests import ScoreRequest
from ragbag.graph.builder import Builder, rewrite, sizes_of
from ragbag.graph.errors import InvalidGraph, UnsupportedGraph
from ragbag.graph.executor import Executor
from ragbag.graph.ir import FLOAT, Graph, Node
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.sizes import symbols_in

# A folded constant may hold this many values, or twice as many as the largest that it comes from.
_MAX_FOLDED_VALUES = 1 << 20
_SMOOTH = ("sigmoid", "tanh", "erf")
# A larger shift would cancel against the product, and so lose digits.
_MAX_SHIFT = 16


def simplify(graph: Graph) -> Graph:
    graph = rewrite(_fold_constants(graph), _as_linear)
    for node in graph.nodes:
        if node.op == "recurrent" and any(
            x.value is None for x in node.inputs[-len(node.attrs["weights"]) :]
        ):
            raise UnsupportedGraph(
                f"The weights of {quoted(node.attrs['layer'])} depend on the request. Make them parameters."
            )
    return _name_layers_apart(_fold_affine(_without_divisions(graph)))


def _fold_constants(graph: Graph) -> Graph:
    # For each node that could be a constant, the largest constant that it comes from.
    origins: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.op == "constant":
            origins[node] = node
        elif node.op not in ("input", *LOOKUPS) and all(x in origins for x in node.inputs):
            origin = max((origins[x] or x for x in node.inputs), key=_count, default=node)
            if not symbols_in(*sizes_of(node)) and _count(node) <= max(
                _MAX_FOLDED_VALUES, 2 * _count(origin) * (origin is not node)
            ):
                origins[node] = origin if origin.op == "constant" else None

    def is_folded(node: Node | None) -> bool:
        return node in origins and node.op != "expand"

    # An expanded constant stays small, unless a larger one needs it.
    wanted = [
        n for n in origins if is_folded(n) and n.op != "constant" and not all(map(is_folded, graph.users[n]))
    ]
    values = {node: value for node in wanted if (value := _as_view(node)) is not None}
    # The executor computes the rest, since numpy's functions round differently from one CPU to another.
    if computed := {str(i): node for i, node in enumerate(wanted) if node not in values}:
        try:
            results = Executor(Graph({}, computed), {}, reduce_range=False).execute(ScoreRequest({}, {}), 1)
        except InvalidRequest as error:
            raise InvalidGraph(f"its constants cannot be computed: {str(error).rstrip('.')}") from None
        values |= {node: results[key] for key, node in computed.items()}

    def fold(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        if node not in values:
            return None
        origin = origins[node]
        return builder.constant(values[node], origin.attrs["name"] if origin else "")

    return rewrite(graph, fold)


def _count(node: Node) -> int:
    return math.prod(cast(tuple[int, ...], node.shape))


def _as_view(node: Node) -> NDArray[Any] | None:
    """A constant that is only reshaped or transposed, as most weights are, without a copy."""
    views = []
    while node.op in ("reshape", "permute"):
        views.append(node)
        node = node.inputs[0]
    value = node.value
    for view in reversed(views):
        if value is not None:
            shape = cast(tuple[int, ...], view.shape)
            value = value.reshape(shape) if view.op == "reshape" else value.transpose(view.attrs["axes"])
    return value


def _as_linear(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
    for side in (1, 0) if node.op == "matmul" else ():
        weight, x = inputs[side], inputs[1 - side]
        if weight.op == "expand" and weight.inputs[0].shape[-2:] == weight.shape[-2:]:
            weight = weight.inputs[0]
        if weight.value is None or not weight.value.size or any(size != 1 for size in weight.shape[:-2]):
            continue
        key, matrix = weight.attrs["name"], _matrix(builder, weight, is_transposed=side == 1)
        layer = key.removesuffix(".weight") or node.module or "dense"
        if side == 1:
            return builder.expand(builder.make("linear", x, matrix, layer=layer), node.shape)
        last = x.rank - 2, x.rank - 1
        product = builder.make("linear", builder.swap_axes(x, *last), matrix, layer=layer)
        return builder.expand(builder.swap_axes(product, *last), node.shape)
    return None


def _matrix(builder: Builder, weight: Node, *, is_transposed: bool) -> Node:
    matrix = weight.array[(0,) * (weight.rank - 2)]
    return builder.constant(matrix.T if is_transposed else matrix, weight.attrs["name"])


def _without_divisions(graph: Graph) -> Graph:
    """Turns (x - constant) / constant into one multiply-add, where only a smooth function reads it.

    Elsewhere the last bit can matter, as it does to floor(x / 7).
    """

    def rule(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        if (node.function, node.dtype) != ("div", FLOAT) or inputs[1].value is None:
            return None
        if not all(user and (user.op == "softmax" or user.function in _SMOOTH) for user in graph.users[node]):
            return None
        x, shift = inputs[0], None
        with np.errstate(all="ignore"):
            scale = np.asarray(1 / inputs[1].value)
            subtracted = x.inputs[1].value if x.function == "sub" else None
            if subtracted is not None and x.inputs[1].shape == scale.shape:
                x, shift = x.inputs[0], np.asarray(-subtracted * scale)
        if not ((np.abs(scale) > 1e-9) & (np.abs(scale) < 1e9)).all() or (
            shift is not None and not (np.abs(shift) < _MAX_SHIFT).all()
        ):
            return None
        scaled = builder.apply("mul", x, builder.constant(scale))
        return scaled if shift is None else builder.apply("add", scaled, builder.constant(shift))

    return rewrite(graph, rule)


def _fold_affine(graph: Graph) -> Graph:
    """Takes a constant scale and shift of each output, as from batch norm, into the layer before it."""
    # For a node of the old graph that is a layer's result: the product in the new graph, and its bias.
    layers: dict[Node, tuple[Node, NDArray[Any] | None]] = {}

    def fold(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op == "linear" and len(inputs) == 2:
            layers[node] = builder.copy(node, inputs), None
        for side in (0, 1) if node.op == "elementwise" and node.function in ("add", "mul") else ():
            old, constant = node.inputs[side], inputs[1 - side].value
            if old not in layers or len(graph.users[old]) > 1 or old.shape != node.shape:
                continue
            if constant is None or constant.size != constant.shape[-1]:
                continue
            (product, bias), vector = layers[old], constant.reshape(-1)
            x, weight = product.inputs
            with np.errstate(all="ignore"):
                if node.function == "add":
                    bias = vector if bias is None else bias + vector
                elif np.isfinite(scaled := weight.array * vector[:, None]).all():
                    product = builder.copy(product, [x, builder.constant(scaled, weight.attrs["name"])])
                    bias = None if bias is None else bias * vector
                else:
                    return None
            layers[node] = product, bias
            if bias is None:
                return product
            return builder.apply("add", product, builder.constant(bias.reshape(*[1] * (node.rank - 1), -1)))
        return None

    return rewrite(graph, fold)


def _name_layers_apart(graph: Graph) -> Graph:
    """One weight can hold several matrices, as attention's does. The later ones become name#2 and so on."""
    matrices: dict[str, dict[Node, int]] = {}

    def rename(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        if node.op != "linear":
            return None
        layer = node.attrs["layer"]
        numbers = matrices.setdefault(layer, {})
        number = numbers.setdefault(node.inputs[1], len(numbers) + 1)
        return builder.make("linear", *inputs, layer=layer if number == 1 else f"{layer}#{number}")

    return rewrite(graph, rename)
