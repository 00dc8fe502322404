"""Archives of torch.export. The graph is read for each embedding's settings, and never run."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ragbag.runtime.checkpoint import torch_save
from ragbag.runtime.checkpoint.calls import Call, graph_layers, weight_of_layer
from ragbag.runtime.checkpoint.entries import Entry, Layer
from ragbag.runtime.checkpoint.rebuild import no_data, not_dense
from ragbag.runtime.checkpoint.tensors import Strided
from ragbag.runtime.checkpoint.walk import walk
from ragbag.runtime.checkpoint.zips import Archive

# torch._export.serde.schema.ScalarType
_TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **{10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16"},
    **dict(
        enumerate(
            ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 29
        )
    ),
}
_OLD_GRAPH = "serialized_exported_program.json"


def read_archive(archive: Archive) -> list[Entry] | None:
    """None if the archive is of another kind."""
    if (folder := torch_save.folder_of(archive, _OLD_GRAPH)) is not None:
        weights = _read_saved(archive, f"{folder}serialized_state_dict.pt")
        return _with_layers(walk(weights), archive, f"{folder}{_OLD_GRAPH}")
    folder = torch_save.folder_of(archive, "archive_format")
    if folder is None:
        return None
    entries = []
    for graph in archive.names:
        if graph.startswith(f"{folder}models/") and graph.endswith(".json"):
            model = graph.removeprefix(f"{folder}models/").removesuffix(".json")
            weights = _read_weights(archive, f"{folder}data/weights/", model)
            entries += _with_layers(walk(weights, (model,) if model != "model" else ()), archive, graph)
    return entries


def _read_saved(archive: Archive, name: str) -> Any:
    inner = Archive(archive.member(name), archive.path)
    return torch_save.read_zipped(inner, torch_save.folder_of(inner, "data.pkl") or "")


def _read_weights(archive: Archive, folder: str, model: str) -> Any:
    if f"{folder}{model}.pt" in archive.names:
        return _read_saved(archive, f"{folder}{model}.pt")
    weights = {}
    for key, entry in json.loads(archive.read(f"{folder}{model}_weights_config.json"))["config"].items():
        name = folder + entry["path_name"]
        if entry["use_pickle"]:
            weights[key] = _read_saved(archive, name)
            continue
        meta, data = entry["tensor_meta"], archive.member(name)
        shape, strides = ([size["as_int"] for size in meta[field]] for field in ("sizes", "strides"))
        dtype = _TYPES.get(meta["dtype"])
        if dtype is None:
            weights[key] = not_dense(shape, "unknown", f"tensor of type number {meta['dtype']}")
        elif data.size == 0 and 0 not in shape:
            weights[key] = no_data(shape, dtype)
        else:
            weights[key] = Strided(data, dtype, shape, strides, meta["storage_offset"]["as_int"])
    return weights


def _with_layers(entries: list[Entry], archive: Archive, graph: str) -> list[Entry]:
    layers = _read_layers(json.loads(archive.read(graph))["graph_module"])
    return [dataclasses.replace(entry, layer=layers.get(entry.key)) for entry in entries]


def _read_layers(module: Mapping[str, Any]) -> dict[str, Layer]:
    keys = {
        spec[kind]["arg"]["name"]: spec[kind][f"{kind}_name"]
        for spec in module["signature"]["input_specs"]
        for kind in ("parameter", "buffer")
        if kind in spec
    }
    calls: list[Call] = []
    for node in module["graph"]["nodes"]:
        arguments = {given["name"]: next(iter(given["arg"].items())) for given in node["inputs"]}
        values = {name: value for name, (kind, value) in arguments.items() if kind != "as_none"}
        weight = values.get("weight")
        # Tied weights share one input of the graph, so the calling module tells more.
        key = _weight_of_caller(node) or (keys.get(weight.get("name")) if isinstance(weight, dict) else None)
        calls.append((node["target"].removeprefix("torch.ops."), key, values))
    return graph_layers(calls)


def _weight_of_caller(node: Mapping[str, Any]) -> str | None:
    """The stack is written as "id,path,class" for each module, outermost first."""
    frame = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
    return weight_of_layer(frame[1], frame[2]) if len(frame) == 3 else None
