"""A graph's dense and recurrent layers, and the formats of their weights."""

from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import DenseInfo
from ragbag.graph.builder import Builder, rewrite
from ragbag.graph.ir import Derived, Graph, Node
from ragbag.graph.operators import LOOKUPS, VIEWS
from ragbag.graph.sources import split_by_source
from ragbag.kernels.rnn_weights import MAX_WIDTH
from ragbag.quant.matrices import quantize_matrix

# A narrower product takes longer to quantize than to multiply.
_MIN_INPUTS, _MIN_OUTPUTS = 16, 8
# One unnormalised count among raw inputs would set the scale for all of them, so only many are quantized.
_MIN_RAW_INPUTS = 128


def dense_layers(graph: Graph) -> dict[str, DenseInfo]:
    weights: dict[str, dict[Node, Node]] = {}
    for node in graph.nodes:
        if node.op == "linear":
            weights.setdefault(node.attrs["layer"], {})[node.inputs[1]] = node
    return {
        name: DenseInfo(
            inputs=sum(weight.array.shape[1] for weight in parts),
            outputs=len(next(iter(parts)).array),
            dtype="int8" if any(weight.dtype == "int8" for weight in parts) else "fp32",
            nbytes=sum(constant.array.nbytes for node in parts.values() for constant in node.inputs[1:]),
        )
        for name, parts in weights.items()
    }


def recurrent_layers(graph: Graph) -> dict[str, str]:
    return {
        node.attrs["layer"]: "int8" if "weight_ih_scale" in node.attrs["weights"] else "fp32"
        for node in graph.nodes
        if node.op == "recurrent"
    }


def with_formats(
    graph: Graph, dense: Mapping[str, str] | None = None, recurrent: Mapping[str, str] | None = None
) -> Graph:
    """Gives each named layer that format, "fp32" or "int8". Parts that int8 would not help stay fp32."""
    current = {
        "linear": {n: info.dtype for n, info in dense_layers(graph).items()},
        "recurrent": recurrent_layers(graph),
    }
    asked = {"linear": dense or {}, "recurrent": recurrent or {}}
    converter = _Converter()

    def convert(builder: Builder, node: Node, inputs: Sequence[Node]) -> Node | None:
        dtype = asked.get(node.op, {}).get(node.attrs.get("layer", ""))
        if dtype is None or dtype == current[node.op][node.attrs["layer"]]:
            return None
        return (converter.linear if node.op == "linear" else converter.recurrent)(
            builder, node, inputs, dtype
        )

    return rewrite(graph, convert)


class _Converter:
    def __init__(self) -> None:
        # A layer that is called twice keeps one copy of its weights.
        self._converted: dict[Hashable, list[Node]] = {}
        self._is_learned = Derived(lambda node: node.op in (*LOOKUPS, "linear", "recurrent"))

    def linear(self, builder: Builder, node: Node, inputs: Sequence[Node], dtype: str) -> Node | None:
        x, *weights = inputs
        if dtype == "fp32":
            return builder.make("linear", x, *self._weights(builder, weights, dtype), **node.attrs)
        outputs, width = weights[0].array.shape
        if outputs < _MIN_OUTPUTS or width > MAX_WIDTH or x.shape[-1] != width:
            return None
        # Unlike sources differ in scale, and so would lose bits to each other.
        sources = split_by_source(builder, x, self._kind)
        exact = [s for s in sources if len(s.columns) < (_MIN_RAW_INPUTS if s.kind == "raw" else _MIN_INPUTS)]
        if len(exact) == len(sources):
            return None
        parts = [(s.node, s.columns, "int8") for s in sources if all(s is not other for other in exact)]
        if exact:
            joined = builder.concat([source.node for source in exact], x.rank - 1)
            parts.append((joined, np.concatenate([source.columns for source in exact]), "fp32"))
        products = [
            builder.make("linear", part, *self._weights(builder, weights, dtype, columns), **node.attrs)
            for part, columns, dtype in parts
        ]
        return reduce(lambda total, product: builder.apply("add", total, product), products)

    def recurrent(self, builder: Builder, node: Node, inputs: Sequence[Node], dtype: str) -> Node:
        names = node.attrs["weights"]
        old = dict(zip(names, inputs[-len(names) :], strict=True))
        new: dict[str, Node] = {}
        for name in (name for name in names if not name.endswith("_scale")):
            keys = (name, f"{name}_scale")
            own = [old[key] for key in keys if key in old]
            new.update(
                zip(keys, self._weights(builder, own, dtype) if "weight" in name else own, strict=False)
            )
        return builder.make(
            "recurrent", *inputs[: -len(names)], *new.values(), **{**node.attrs, "weights": tuple(new)}
        )

    def _weights(self, builder: Builder, old: Sequence[Node], dtype: str, columns: Any = None) -> list[Node]:
        """A matrix, or some of its columns, at `dtype`: one constant, or codes and their scales."""
        key = (*old, dtype, None if columns is None else columns.tobytes())
        if key not in self._converted:
            matrix: NDArray[Any] = old[0].array if columns is None else old[0].array[:, columns]
            if len(old) == 2:
                matrix = matrix * old[1].array[:, None]
            is_codable = dtype == "int8" and np.isfinite(matrix).all()
            arrays = quantize_matrix(matrix) if is_codable else (matrix,)
            self._converted[key] = [builder.constant(array, old[0].attrs["name"]) for array in arrays]
        return self._converted[key]

    def _kind(self, part: Node) -> Hashable:
        if not self._is_learned(part):
            return "raw"
        origin = part
        while origin.op in VIEWS:
            origin = origin.inputs[0]
        repeated_from = part.inputs[0].shape[:-1] if part.op == "expand" else None
        if part.op == "reshape" and part.inputs[0].op == "expand":
            repeated_from = part.inputs[0].inputs[0].shape[:-1]
        return "lookup" if origin.op in LOOKUPS else origin.op, origin.function, repeated_from
