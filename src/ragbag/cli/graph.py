"""A source's graph as `inspect` shows it."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from ragbag.cli.output import print_table, printable
from ragbag.core.description import BATCH, COMPONENT_DTYPES, GraphInfo
from ragbag.core.sizes import format_size
from ragbag.graph.describe import describe_graph
from ragbag.graph.keyed_inputs import with_keyed_inputs
from ragbag.graph.layers import dense_layers
from ragbag.kernels.keys import KeyMap
from ragbag.loading.graphs import SourceGraph

_FROZEN_BATCH = (
    "The batch size is frozen: every request must have the example's number of rows. Export with "
    "dynamic_shapes that give axis 0 of each input Dim.AUTO, from an example of two rows or more, or call "
    "ragbag.load(module, example=...)."
)


def describe_source(
    source: SourceGraph, dense: Mapping[str, str], dtypes: Mapping[str, str], keys: Mapping[str, KeyMap]
) -> dict[str, Any] | None:
    """Its entry in `inspect --json`, as it would load with these formats."""
    graph = source.converted(dense, dtypes)
    if graph is None and source.fault is None:
        return None
    info = describe_graph(graph) if graph else GraphInfo({}, {}, {}, fault=source.fault)
    if graph and keys:
        info = with_keyed_inputs(info, graph, keys)
        graph = None if info.fault else graph
    stored = dense_layers(source.graph) if source.graph else {}
    every = {dtype: source.converted({"*": dtype}, source.recurrent) for dtype in COMPONENT_DTYPES}
    layers = {dtype: dense_layers(each) for dtype, each in every.items() if each}
    is_frozen = bool(graph) and not any(BATCH in each.shape for each in info.inputs.values())
    return {
        "inputs": {name: asdict(each) for name, each in info.inputs.items()},
        "outputs": {name: asdict(each) for name, each in info.outputs.items()},
        "dense": {
            name: {
                "inputs": layer.inputs,
                "outputs": layer.outputs,
                "stored_dtype": stored[name].dtype,
                "stored_bytes": stored[name].nbytes,
                "dtype": layer.dtype,
                "bytes": {dtype: layers[dtype][name].nbytes for dtype in COMPONENT_DTYPES},
                "takes_int8": layers["int8"][name].dtype == "int8",
            }
            for name, layer in info.dense.items()
        },
        "recurrent": {
            name: {"stored_dtype": dtype, "dtype": dtypes[name]} for name, dtype in source.recurrent.items()
        },
        "merges_requests": bool(graph) and info.runs_alone is None,
        "runs_alone": info.runs_alone,
        "frozen_batch": is_frozen,
        "fault": info.fault,
    }


def print_source(graph: dict[str, Any] | None) -> None:
    if graph is None:
        return
    print()
    if graph["fault"]:
        print(printable(f"The tables load, but the model cannot score: {graph['fault']}"))
        return
    for role in ("input", "output"):
        rows = ([name, _type(each), _shape(each)] for name, each in graph[f"{role}s"].items())
        print_table([role, "type", "shape"], rows)
        print()
    _print_layers(graph)
    if graph["merges_requests"]:
        print("Requests can merge into one batch.")
    else:
        print(printable(f"Each request runs alone, because {graph['runs_alone'].rstrip('.')}."))
    if graph["frozen_batch"]:
        print(f"Warning: {_FROZEN_BATCH}")


def _type(tensor: dict[str, Any]) -> str:
    return f"keys of {', '.join(tensor['keys'])}" if tensor["keys"] else str(tensor["dtype"])


def _shape(tensor: dict[str, Any]) -> str:
    shape = " × ".join(map(str, tensor["shape"])) or "scalar"
    if tensor["ragged"]:
        shape += " × weighted bag" if tensor["weighted"] else " × bag"
    return shape if tensor["group"] is None else f"{shape}, a key of {tensor['group']}"


def _print_layers(graph: dict[str, Any]) -> None:
    rows = [
        [
            *(name, layer["inputs"], layer["outputs"], layer["stored_dtype"]),
            format_size(layer["bytes"]["fp32"]),
            format_size(layer["bytes"]["int8"]) if layer["takes_int8"] else "-",
            layer["dtype"],
        ]
        for name, layer in graph["dense"].items()
    ]
    if rows:
        header = ["dense layer", "inputs", "outputs", "stored", *COMPONENT_DTYPES, "loads as"]
        print_table(header, rows, right=["inputs", "outputs", *COMPONENT_DTYPES])
        if not all(layer["takes_int8"] for layer in graph["dense"].values()):
            print("- stays fp32 with --dense int8: the layer is too narrow to gain, or reads raw inputs.")
        print()
    if graph["recurrent"]:
        rows = [[name, layer["stored_dtype"], layer["dtype"]] for name, layer in graph["recurrent"].items()]
        print_table(["recurrent layer", "stored", "loads as"], rows)
        print()
