"""Reads a checkpoint as it was saved, without its classes, without torch, and without running any of it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ragbag.core.arrays import is_array
from ragbag.core.errors import CheckpointError, InvalidRequest
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.checkpoint import live
from ragbag.runtime.checkpoint.classify import classify
from ragbag.runtime.checkpoint.contents import Checkpoint, Skipped, SourceLstm, SourceTable
from ragbag.runtime.checkpoint.entries import Files
from ragbag.runtime.checkpoint.forms import Saved, read_path
from ragbag.runtime.checkpoint.fused import Layout
from ragbag.runtime.checkpoint.packed import Affine, Bundled
from ragbag.runtime.checkpoint.recurrent import DIRECTIONS
from ragbag.runtime.checkpoint.tensors import InMemory, Tensor
from ragbag.runtime.checkpoint.walk import walk
from ragbag.runtime.extents import reading
from ragbag.runtime.names import find_all, patterns_of, per_name

__all__ = ["Checkpoint", "Skipped", "SourceLstm", "SourceTable", "read_checkpoint"]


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
        return classify(_read_live(source), tables=patterns, root=root, layout=layouts)
    if not os.fspath(source):
        raise CheckpointError("the checkpoint's path is empty. Give a file or a folder.")
    files, path = Files(), Path(os.path.expanduser(source))
    saved = read_path(path, files)
    with reading(path):
        if not isinstance(saved, Bundle):
            checkpoint = classify(saved, tables=patterns, root=root, layout=layouts)
        elif root is not None or layouts:
            raise InvalidRequest("root and layout mean nothing for a bundle. Leave them out.")
        else:
            checkpoint = _from_bundle(saved, patterns)
    return dataclasses.replace(checkpoint, files=tuple(files.paths))


def _read_live(source: Any) -> Saved:
    if live.is_module(source):
        return Saved("module", walk(source))
    if isinstance(source, Mapping) or is_array(source):
        return Saved("mapping", walk(source))
    raise InvalidRequest(
        f"the source is a {type(source).__name__}, but must be a path, a mapping of arrays, or a module."
    )


def _from_bundle(bundle: Bundle, patterns: list[str] | None) -> Checkpoint:
    chosen = set(bundle.tables)
    if patterns is not None:
        chosen = {name for pattern in patterns for name in find_all(pattern, bundle.tables, "tables")}
    if not chosen and not bundle.lstms:
        raise InvalidRequest("tables chooses nothing, and the bundle has no LSTM. Name at least one table.")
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
    lstms = {name: _bundled_lstm(weights) for name, weights in bundle.lstms.items()}
    return Checkpoint("bundle", tables, lstms, tuple(skipped), features, bundle=bundle)


def _bundled_lstm(weights: LstmWeights) -> SourceLstm:
    tensors: dict[str, Tensor] = {}
    for name, array in weights.arrays.items():
        if (scale := weights.arrays.get(f"{name}_scale")) is not None:
            tensors[name] = Affine(InMemory(array, "qint8"), array.shape[1], InMemory(scale), 0.0)
        elif not name.endswith("_scale"):
            tensors[name] = InMemory(array)
    return SourceLstm(tensors, quantized=weights.info.dtype == "int8", bundled=weights)
