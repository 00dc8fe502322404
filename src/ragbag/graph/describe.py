"""What a graph takes, gives and needs."""

from types import MappingProxyType

from ragbag.core.description import GraphInfo, TensorInfo
from ragbag.graph.errors import refusing_invalid
from ragbag.graph.ir import Graph
from ragbag.graph.layers import dense_layers
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.rows import why_rows_depend


@refusing_invalid()
def describe_graph(graph: Graph) -> GraphInfo:
    outputs = {
        name: TensorInfo(
            node.dtype, tuple(size if isinstance(size, int) else str(size) for size in node.shape)
        )
        for name, node in graph.outputs.items()
    }
    return GraphInfo(
        MappingProxyType(graph.inputs),
        MappingProxyType(outputs),
        MappingProxyType(dense_layers(graph)),
        why_rows_depend(graph),
    )


def tables_in(graph: Graph) -> dict[str, int]:
    """The dim of each table that the graph reads."""
    return {node.attrs["table"]: node.attrs["dim"] for node in graph.nodes if node.op in LOOKUPS}
