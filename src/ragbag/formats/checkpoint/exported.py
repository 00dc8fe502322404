"""Archives of torch.export, in the layouts of before and since torch 2.8."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ragbag.formats.checkpoint import program_uses, torch_save
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.program import TYPES, Program, read_program
from ragbag.formats.checkpoint.rebuild import no_data, not_dense, size_of, strided
from ragbag.formats.checkpoint.walk import walk
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.limits import allowance, load_json

_OLD_GRAPH = "serialized_exported_program.json"
_CONSTANT = "a constant that the graph does not look up"


def read_archive(archive: Archive) -> tuple[list[Entry], Program | None] | None:
    """None if the archive is of another kind. Of several programs, only one named "model" is returned."""
    if (folder := torch_save.folder_of(archive, _OLD_GRAPH)) is not None:
        weights = _read_saved(archive, f"{folder}serialized_state_dict.pt")
        name = f"{folder}serialized_constants.pt"
        has_constants = name in archive.names and archive.names[name].file_size
        constants = _read_saved(archive, name) if has_constants else {}
        return _read_model(archive, f"{folder}{_OLD_GRAPH}", (), weights, constants)
    folder = torch_save.folder_of(archive, "archive_format")
    if folder is None:
        return None
    entries, programs = [], {}
    for graph in archive.names:
        if graph.startswith(f"{folder}models/") and graph.endswith(".json"):
            model = graph.removeprefix(f"{folder}models/").removesuffix(".json")
            weights, constants = (_read_tensors(archive, folder, model, k) for k in ("weights", "constants"))
            root = (model,) if model != "model" else ()
            found, programs[model] = _read_model(archive, graph, root, weights, constants)
            entries += found
    return entries, next(iter(programs.values())) if len(programs) == 1 else programs.get("model")


def _read_model(
    archive: Archive, graph: str, root: tuple[str, ...], weights: Any, constants: Any
) -> tuple[list[Entry], Program]:
    allowance().visit(len(archive.names))
    nbytes = sum(info.file_size for info in archive.names.values())
    return read_model(load_json(archive.read(graph)), nbytes, root, weights, constants)


def read_model(
    document: Mapping[str, Any], nbytes: int, root: tuple[str, ...], weights: Any, constants: Any
) -> tuple[list[Entry], Program]:
    entries, extras = walk(weights, root), walk(constants, root) if constants else []
    program = dataclasses.replace(
        read_program(document),
        tensors={entry.key: entry.value for entry in (*extras, *entries)},
        prefix="".join(f"{part}." for part in root),
        nbytes=nbytes,
    )
    layers, looked_up = program_uses.layers(program), set(program_uses.lookups(program).values())
    entries += [
        entry if entry.key in looked_up else dataclasses.replace(entry, skip_reason=_CONSTANT)
        for entry in extras
    ]
    return [dataclasses.replace(entry, layer=layers.get(entry.key)) for entry in entries], program


def _read_saved(archive: Archive, name: str) -> Any:
    inner = Archive(archive.member(name), archive.path)
    return torch_save.read_zipped(inner, torch_save.folder_of(inner, "data.pkl") or "")


def _read_tensors(archive: Archive, folder: str, model: str, kind: str) -> Any:
    folder = f"{folder}data/{kind}/"
    weights: dict[str, Any] = {}
    config = f"{folder}{model}_{kind}_config.json"
    if f"{folder}{model}.pt" in archive.names:
        return _read_saved(archive, f"{folder}{model}.pt")
    if kind == "constants" and config not in archive.names:
        return weights
    for key, entry in load_json(archive.read(config))["config"].items():
        name = folder + entry["path_name"]
        if kind == "constants" and not entry["path_name"].startswith("tensor_"):
            continue  # an object of a custom class
        if entry["use_pickle"]:
            weights[key] = _read_saved(archive, name)
            continue
        meta, data = entry["tensor_meta"], archive.member(name)
        shape, strides = (size_of([size["as_int"] for size in meta[field]]) for field in ("sizes", "strides"))
        dtype = TYPES.get(meta["dtype"])
        if dtype is None:
            weights[key] = not_dense(shape, "unknown", f"tensor of type number {meta['dtype']}")
        elif data.size == 0 and 0 not in shape:
            weights[key] = no_data(shape, dtype)
        else:
            weights[key] = strided(data, dtype, shape, strides, meta["storage_offset"]["as_int"])
    return weights
