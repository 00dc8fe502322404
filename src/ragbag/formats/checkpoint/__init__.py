"""Reads a checkpoint as it was saved, without its classes, without torch, and without running any of it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ragbag.core.arrays import is_array
from ragbag.core.description import bias_name
from ragbag.core.errors import CheckpointError, InvalidRequest
from ragbag.formats.bundle import Bundle
from ragbag.formats.checkpoint import live
from ragbag.formats.checkpoint.classify import classify
from ragbag.formats.checkpoint.collisions import with_collision_maps
from ragbag.formats.checkpoint.contents import (
    Checkpoint,
    KeptComponent,
    Skipped,
    SourceComponent,
    SourceRnn,
    SourceTable,
)
from ragbag.formats.checkpoint.doubts import DOUBTS, stored_doubts
from ragbag.formats.checkpoint.entries import Files
from ragbag.formats.checkpoint.forms import Saved, read_path
from ragbag.formats.checkpoint.fused import Layout
from ragbag.formats.checkpoint.live_program import is_program, read_live_program
from ragbag.formats.checkpoint.packed import Affine, Bundled
from ragbag.formats.checkpoint.recurrent import DIRECTIONS
from ragbag.formats.checkpoint.tensors import InMemory, Tensor
from ragbag.formats.checkpoint.walk import walk
from ragbag.formats.extents import reading, within_limits
from ragbag.formats.limits import limited
from ragbag.formats.names import Names, find_all, patterns_of, per_name
from ragbag.kernels.rnn_weights import RnnWeights

__all__ = ["Checkpoint", "Skipped", "SourceRnn", "SourceTable", "read_checkpoint"]


def read_checkpoint(
    source: Any,
    *,
    tables: str | Iterable[str] | None = None,
    root: str | None = None,
    layout: str | Mapping[str, str] | None = None,
) -> Checkpoint:
    """Lists what a path, mapping, array or module holds. A table's rows are read only when asked for."""
    if isinstance(source, Checkpoint) and tables is None and root is None and layout is None:
        return source
    patterns = patterns_of(tables, "tables")
    layouts = per_name(layout, "layout")
    for text in layouts.values():
        if text not in DIRECTIONS:
            Layout.parse(text)
    if root is not None and not isinstance(root, str):
        raise InvalidRequest(f"root must be a dotted key, not {type(root).__name__}.")
    if not isinstance(source, str | os.PathLike):
        with within_limits("the source"):
            return _from_saved(_read_live(source), patterns, root, layouts)
    if not os.fspath(source):
        raise CheckpointError("the checkpoint's path is empty. Give a file or a folder.")
    files, path = Files(), Path(os.path.expanduser(source))
    with limited() as allowance, reading(path):
        saved = read_path(path, files)
        if not isinstance(saved, Bundle):
            checkpoint = _from_saved(saved, patterns, root, layouts)
            allowance.require_stored(checkpoint.weight_bytes)
        elif root is not None or layouts:
            raise InvalidRequest("root and layout mean nothing for a bundle. Leave them out.")
        else:
            checkpoint = _from_bundle(saved, patterns)
    return dataclasses.replace(checkpoint, files=tuple(files.paths))


def _from_saved(
    saved: Saved, tables: list[str] | None, root: str | None, layout: dict[str, str]
) -> Checkpoint:
    return with_collision_maps(classify(saved, tables=tables, root=root, layout=layout), saved.entries)


def _read_live(source: Any) -> Saved:
    if is_program(source):
        return read_live_program(source)
    if live.is_module(source):
        return Saved("module", walk(source))
    if isinstance(source, Mapping) or is_array(source):
        return Saved("mapping", walk(source))
    raise InvalidRequest(
        f"the source is a {type(source).__name__}, but must be a path, a mapping of arrays, a module, "
        "or an exported program."
    )


def _from_bundle(bundle: Bundle, patterns: list[str] | None) -> Checkpoint:
    read = dict(bundle.read_components())
    doubts = stored_doubts(read.pop(DOUBTS, {}))
    components = {
        kind: {name: _AS_SOURCE.get(kind, KeptComponent)(component) for name, component in named.items()}
        for kind, named in read.items()
    }
    chosen = set(bundle.tables)
    if patterns is not None:
        names = Names(bundle.tables)
        chosen = {name for pattern in patterns for name in find_all(pattern, names, "tables")}
        chosen |= set(map(bias_name, chosen)) & bundle.tables.keys()
        doubts = [doubt for doubt in doubts if doubt.noun != "table" or doubt.name in chosen]
    if "keys" in components:
        components["keys"] = {name: keys for name, keys in components["keys"].items() if name in chosen}
    if not chosen and not any(components.values()):
        raise InvalidRequest(
            "tables chooses nothing, and the bundle has nothing else. Name at least one table."
        )
    tables, skipped = {}, []
    for name, stored in bundle.stored.items():
        if name in chosen:
            own = bundle.features[name]
            tables[name] = SourceTable(
                name, Bundled(stored), own.pooling, own.padding_id, records_padding=True
            )
        else:
            skipped.append(Skipped(name, "not among the chosen tables", (stored.info.rows, stored.info.dim)))
    features = {name: feature for name, feature in bundle.features.items() if feature.table in chosen}
    return Checkpoint(
        "bundle", tables, components, tuple(skipped), features, bundle=bundle, doubts=tuple(doubts)
    )


def _bundled_rnn(weights: RnnWeights) -> SourceRnn:
    tensors: dict[str, Tensor] = {}
    for name, array in weights.arrays.items():
        if (scale := weights.arrays.get(f"{name}_scale")) is not None:
            tensors[name] = Affine(InMemory(array, "qint8"), array.shape[1], InMemory(scale), 0.0)
        elif not name.endswith("_scale"):
            tensors[name] = InMemory(array)
    return SourceRnn(tensors, quantized=weights.info.dtype == "int8", bundled=weights)


# The kinds that options can change after they were bundled.
_AS_SOURCE: dict[str, Callable[[Any], SourceComponent]] = {"lstms": _bundled_rnn, "grus": _bundled_rnn}
