"""Tells tables and LSTMs from everything else, and names them."""

import dataclasses
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ragbag.core.arrays import Floats
from ragbag.core.errors import CheckpointError, listed, quoted
from ragbag.runtime.checkpoint import fused
from ragbag.runtime.checkpoint.contents import Checkpoint, Skipped, SourceLstm, SourceTable
from ragbag.runtime.checkpoint.entries import Entry
from ragbag.runtime.checkpoint.forms import Saved
from ragbag.runtime.checkpoint.rebuild import PackedParameters
from ragbag.runtime.checkpoint.recurrent import read_layer, recurrent_layer
from ragbag.runtime.checkpoint.tensors import Tensor, Unreadable
from ragbag.runtime.checkpoint.walk import OPTIMIZER, is_optimizer_key
from ragbag.runtime.names import assign, find_all, no_match

_WRAPPERS = ("module", "_orig_mod")
_WEIGHT = re.compile(r"(^|\.)(weight|_packed_params\._packed_weight)$")
_MOMENT = re.compile(r"(^|[./])((max_)?exp_avg(_sq)?|exp_inf|momentum(1|2|_buffer)|square_avg|acc_delta)$")
_ATTENTION = re.compile(r"(^|\.)(in|q|k|v)_proj_weight$")
_FILE_SUFFIX = re.compile(r"(\.(pt|pth|pt2|tar|bin|ckpt|pkl|pickle|npy|npz|safetensors))+$", re.IGNORECASE)


def classify(
    saved: Saved, *, tables: Sequence[str] | None, root: str | None, layouts: Mapping[str, fused.Layout]
) -> Checkpoint:
    entries, skipped = _below(saved.entries, root)
    entries = [_mark_optimizer(entry) for entry in entries]
    namer = _Namer(saved.path)
    byte_names = {namer.name(e): e.path for e in entries if fused.is_byte_matrix(e) and not e.aside}
    given = {byte_names[name]: layout for name, layout in assign(layouts, byte_names, "layout").items()}
    entries = fused.decode(entries, given)

    lstms, entries = _find_lstms(entries, namer)
    keys = {(entry.root, entry.key) for entry in entries}
    reasons = [_reason(entry, keys) for entry in entries]
    if tables is not None:
        chosen = _choose(entries, reasons, tables, namer)
        reasons = [
            None if i in chosen else reason or "not chosen by tables=" for i, reason in enumerate(reasons)
        ]
    wanted = [entry for entry, reason in zip(entries, reasons, strict=True) if reason is None]
    skipped += [
        Skipped(e.path, reason, e.shape) for e, reason in zip(entries, reasons, strict=True) if reason
    ]

    _require_data([(namer.name(entry), entry.value) for entry in wanted], "table")
    named = _unique([(namer.name(entry), entry, entry.value.identity) for entry in wanted])
    if not named and not lstms:
        raise _nothing_found(saved.path, skipped)
    return Checkpoint(saved.form, {name: _table(e) for name, e in named.items()}, lstms, tuple(skipped))


class _Namer:
    def __init__(self, path: Path | None) -> None:
        self._stem = (_FILE_SUFFIX.sub("", path.name) or path.name) if path else None

    def name(self, entry: Entry, default: str = "table") -> str:
        parts = _WEIGHT.sub("", entry.key).split(".")
        # A wrapper is never the last part, which is the layer's own name.
        name = ".".join([part for part in parts[:-1] if part not in _WRAPPERS] + parts[-1:])
        if name and name not in _WRAPPERS:
            return name
        above = [key for key in entry.root if not re.fullmatch(r"(model_?)?(state(_?dict)?)?", key)]
        return above[-1] if above else self._stem or default


def _below(entries: Sequence[Entry], root: str | None) -> tuple[list[Entry], list[Skipped]]:
    """Under an explicit root, names keep every key below it."""
    if root is None:
        return list(entries), []
    prefix, above = ("", ()) if root == "." else (f"{root}.", (root,))
    inside = [
        dataclasses.replace(entry, root=above, key=entry.path.removeprefix(prefix))
        for entry in entries
        if entry.path.startswith(prefix)
    ]
    if not inside:
        raise no_match(root, dict.fromkeys(".".join(entry.root) for entry in entries if entry.root), "root")
    return inside, [
        Skipped(e.path, "outside root=", e.shape) for e in entries if not e.path.startswith(prefix)
    ]


def _mark_optimizer(entry: Entry) -> Entry:
    """Finds optimizer state in flat files, where only its key shows it."""
    first, *rest = re.split(r"[./]", entry.key, maxsplit=2)
    is_flat = is_optimizer_key(first) and bool(rest) and (len(first) > 3 or rest[0] == "state")
    return dataclasses.replace(entry, aside=OPTIMIZER) if is_flat or _MOMENT.search(entry.key) else entry


def _find_lstms(entries: Sequence[Entry], namer: _Namer) -> tuple[dict[str, SourceLstm], list[Entry]]:
    layers: dict[tuple[tuple[str, ...], str], list[Entry]] = {}
    others = []
    for entry in entries:
        if not entry.aside and (key := recurrent_layer(entry.key)) is not None:
            layers.setdefault((entry.root, key), []).append(entry)
        else:
            others.append(entry)
    found: list[tuple[str, Entry, Hashable]] = []
    for (root, key), members in layers.items():
        layer = Entry(root, key, read_layer(members))
        if isinstance(layer.value, str):
            others += [dataclasses.replace(member, aside=f"part of {layer.value}") for member in members]
            continue
        name, tensors = namer.name(layer, "lstm"), layer.value.tensors
        _require_data([(name, tensor) for tensor in tensors.values()], "LSTM")
        found.append((name, layer, tuple(tensor.identity for tensor in tensors.values())))
    return {name: layer.value for name, layer in _unique(found).items()}, others


def _reason(entry: Entry, keys: set[tuple[tuple[str, ...], str]]) -> str | None:
    """Why an entry is no table."""
    value = entry.value
    if entry.aside:
        return entry.aside
    if isinstance(value, PackedParameters) or "_packed_params._packed_params" in entry.key:
        return "part of a quantized Linear or another packed layer"
    if not isinstance(value, Tensor):
        return f"not a tensor ({value})"
    if len(value.shape) != 2:
        return f"{len(value.shape)}-D, not a matrix"
    if 0 in value.shape:
        return "empty"
    module, dot, leaf = entry.key.rpartition(".")
    if entry.layer and entry.layer.kind != "embedding":
        return f"weight of a {entry.layer.kind}"
    if (
        not entry.layer
        and leaf.startswith(("weight", "kernel"))
        and (entry.root, f"{module}{dot}bias") in keys
    ):
        return "weight of a Linear (it has a bias)"
    if _ATTENTION.search(entry.key):
        return "weight of a MultiheadAttention"
    if fused.is_byte_matrix(entry):
        return "uint8; if these are quantized rows, describe them with layout= or --layout"
    is_unknown = isinstance(value, Unreadable) and not value.dtype.startswith(
        ("int", "uint", "bool", "complex")
    )
    return None if value.is_float or is_unknown else f"{value.dtype}, not floats"


def _choose(
    entries: Sequence[Entry], reasons: Sequence[str | None], patterns: Iterable[str], namer: _Namer
) -> set[int]:
    """A full key picks any matrix of floats. Names and globs pick among the model's own."""
    paths: dict[str, int] = {}
    names: dict[str, list[int]] = {}
    for index, entry in enumerate(entries):
        shape = entry.shape or ()
        if reasons[index] is None or (len(shape) == 2 and 0 not in shape and entry.value.is_float):
            paths[entry.path] = index
            if entry.aside != OPTIMIZER:
                names.setdefault(namer.name(entry), []).append(index)
    chosen: set[int] = set()
    for pattern in patterns:
        if pattern in paths and pattern not in names:
            chosen.add(paths[pattern])
        else:
            chosen.update(index for name in find_all(pattern, names, "tables") for index in names[name])
    return chosen


def _require_data(named: Sequence[tuple[str, Tensor]], kind: str) -> None:
    faulty = [(name, tensor) for name, tensor in named if isinstance(tensor, Unreadable)]
    if faulty:
        first = faulty[0][1]
        names = dict.fromkeys(name for name, tensor in faulty if tensor.fault == first.fault)
        subject = f"{kind} {listed(names)}" if len(names) == 1 else f"each of the {kind}s {listed(names)}"
        raise CheckpointError(f"{subject} {first.fault}. {first.remedy}")


def _unique(found: Iterable[tuple[str, Entry, Hashable]]) -> dict[str, Entry]:
    named: dict[str, tuple[Entry, Hashable]] = {}
    for name, entry, identity in found:
        if name not in named:
            named[name] = entry, identity
            continue
        first, first_identity = named[name]
        if first.root != entry.root and first.key == entry.key and first_identity == identity:
            # One model saved twice, as in {"model": model, "state_dict": model.state_dict()}.
            named[name] = (first if first.layer else entry), identity
            continue
        remedy = "Choose one by its full key with tables= (--tables), or rename one."
        if first.root != entry.root:
            example = quoted(".".join(first.root or entry.root))
            remedy = f'Choose one with root={example} (--root), or keep both, with root=".".'
        raise CheckpointError(
            f"{quoted(first.path)} and {quoted(entry.path)} would both be named {quoted(name)}. {remedy}"
        )
    return {name: entry for name, (entry, _) in named.items()}


class _Renormalized(Tensor):
    """A table of an embedding with max_norm, as its lookups see it."""

    def __init__(self, tensor: Tensor, max_norm: float, norm_type: float) -> None:
        self._tensor, self._max_norm, self._norm_type = tensor, max_norm, norm_type
        self.shape, self.dtype = tensor.shape, tensor.dtype

    @property
    def identity(self) -> Hashable:
        return self._tensor.identity, self._max_norm, self._norm_type

    def raw(self, start: int, stop: int) -> Floats:
        return self.floats(start, stop)

    def floats(self, start: int, stop: int) -> Floats:
        rows = self._tensor.floats(start, stop)
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(rows.astype(np.float64), self._norm_type, axis=1, keepdims=True)
            scales = np.where(norms > self._max_norm, self._max_norm / (norms + 1e-7), 1)
            return rows * scales.astype(np.float32)


def _table(entry: Entry) -> SourceTable:
    layer, tensor = entry.layer, entry.value
    if layer is None or not _WEIGHT.search(entry.key):
        return SourceTable(entry.path, tensor)
    if layer.max_norm is not None:
        tensor = _Renormalized(tensor, layer.max_norm, layer.norm_type)
    return SourceTable(entry.path, tensor, layer.pooling, layer.padding_id)


def _nothing_found(path: Path | None, skipped: Sequence[Skipped]) -> CheckpointError:
    subject = quoted(path) if path else "the checkpoint"
    tensors = [entry for entry in skipped if entry.shape is not None]
    if tensors and all(entry.reason == OPTIMIZER for entry in tensors):
        return CheckpointError(
            f"{subject} holds only optimizer state, no model weights. Give the model's file."
        )
    ranked = sorted(
        tensors or skipped, key=lambda entry: (entry.reason == OPTIMIZER, len(entry.shape or ()) != 2)
    )
    found = "; ".join(f"{quoted(entry.key)}: {entry.reason}" for entry in ranked[:12])
    more = f"; and {len(ranked) - 12} more" if len(ranked) > 12 else ""
    return CheckpointError(
        f"{subject} holds no embedding table or LSTM. Found: {found or 'nothing'}{more}. "
        "To use a matrix as a table, name it with tables= (--tables)."
    )
