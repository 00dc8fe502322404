"""Tells tables and LSTMs from everything else."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ragbag.core.errors import CheckpointError, InvalidRequest, NotFound, listed, quoted
from ragbag.runtime.checkpoint import derived, fused, recurrent
from ragbag.runtime.checkpoint.contents import Checkpoint, Skipped, SourceTable
from ragbag.runtime.checkpoint.entries import Entry
from ragbag.runtime.checkpoint.forms import Saved
from ragbag.runtime.checkpoint.naming import WEIGHT, Namer, below, unique
from ragbag.runtime.checkpoint.rebuild import PackedParameters
from ragbag.runtime.checkpoint.tensors import Exotic, Renormalized, Tensor, Unreadable
from ragbag.runtime.checkpoint.walk import OPTIMIZER, is_optimizer_key
from ragbag.runtime.names import assign, find_all

_MOMENT = re.compile(r"(^|[./])((max_)?exp_avg(_sq)?|exp_inf|momentum(1|2|_buffer)|square_avg|acc_delta)$")
_ATTENTION = re.compile(r"(^|\.)(in|q|k|v)_proj_weight$")
_MATRIX = re.compile(r"(.*?\.)??(weight[^.]*|kernel)", re.DOTALL)
_NO_FLOATS = ("int", "uint", "bool", "complex")

_Keys = Collection[tuple[tuple[str, ...], str]]


def classify(
    saved: Saved, *, tables: Sequence[str] | None, root: str | None, layout: Mapping[str, str]
) -> Checkpoint:
    namer = Namer(saved.path)
    entries, skipped = below(saved.entries, root)
    entries, layers = recurrent.set_apart(derived.gather([_mark_optimizer(entry) for entry in entries]))
    row_layouts, directions = _assign_layouts(layout, entries, layers, namer)
    entries = fused.decode(entries, row_layouts)

    lstms = []
    for layer in layers:
        lstm = recurrent.read_layer(layer.value, directions.get(layer.path))
        is_derived = any(isinstance(member.value, derived.Derived) for member in layer.value)
        if is_derived and tables is not None and not isinstance(lstm, str):
            lstm = "a pruned or parametrized LSTM"
        if isinstance(lstm, str):
            entries += [dataclasses.replace(member, aside=f"part of {lstm}") for member in layer.value]
        else:
            lstms.append(
                (
                    namer.name(layer, "lstm"),
                    dataclasses.replace(layer, value=lstm, layer=layer.value[0].layer),
                )
            )

    keys = {(entry.root, entry.key) for entry in entries}
    reasons = [_reason(entry, keys) for entry in entries]
    if tables is not None:
        chosen = _choose(entries, reasons, tables, namer)
        reasons = [
            None if i in chosen else reason or "not among the chosen tables"
            for i, reason in enumerate(reasons)
        ]
    judged = list(zip(entries, reasons, strict=True))
    wanted = [(namer.name(entry), entry) for entry, reason in judged if reason is None]
    skipped += [Skipped(entry.path, reason, entry.shape) for entry, reason in judged if reason]
    if not wanted and not lstms:
        raise _nothing_found(saved.path, skipped)

    _require_data([(name, _unless_scaled(entry, keys)) for name, entry in wanted], "table")
    _require_data(
        [(name, tensor) for name, layer in lstms for tensor in layer.value.tensors.values()], "LSTM"
    )
    found_tables = unique((name, entry, entry.value.identity) for name, entry in wanted)
    found_lstms = unique(
        (name, layer, [t.identity for t in layer.value.tensors.values()]) for name, layer in lstms
    )
    return Checkpoint(
        saved.form,
        {name: _table(entry) for name, entry in found_tables.items()},
        {name: layer.value for name, layer in found_lstms.items()},
        tuple(skipped),
        warnings=_unrun_code(found_tables, found_lstms),
    )


def _unrun_code(tables: Mapping[str, Entry], lstms: Mapping[str, Entry]) -> tuple[str, ...]:
    return tuple(
        f"{kind} {quoted(name)} has {entry.layer.own_code}, which ragbag does not run. Its stored weights "
        "are loaded, so answers may differ from the module's. Fold any change into the weights first."
        for kind, found in (("table", tables), ("LSTM", lstms))
        for name, entry in found.items()
        if entry.layer and entry.layer.own_code
    )


def _mark_optimizer(entry: Entry) -> Entry:
    """Finds optimizer state in flat files, where only its key shows it."""
    first, *rest = re.split(r"[./]", entry.key)
    is_flat = (
        is_optimizer_key(first) and rest not in ([], ["weight"]) and (first != "opt" or rest[0] == "state")
    )
    return dataclasses.replace(entry, aside=OPTIMIZER) if is_flat or _MOMENT.search(entry.key) else entry


def _assign_layouts(
    layout: Mapping[str, str], entries: Sequence[Entry], layers: Sequence[Entry], namer: Namer
) -> tuple[dict[str, fused.Layout], dict[str, str]]:
    """The row layouts and the LSTM directions that the user stated, by path."""
    rows = {
        pattern: fused.Layout.parse(text)
        for pattern, text in layout.items()
        if text not in recurrent.DIRECTIONS
    }
    directions = {pattern: text for pattern, text in layout.items() if pattern not in rows}
    tables = {
        namer.name(entry): entry.path for entry in entries if fused.is_byte_matrix(entry) and not entry.aside
    }
    lstms = {namer.name(layer, "lstm"): layer.path for layer in layers if recurrent.is_packed(layer.value)}
    for given, names, kind in (
        (rows, tables, "quantized (uint8) rows"),
        (directions, lstms, "quantized LSTM"),
    ):
        if given and not names:
            raise NotFound(
                f"layout: {quoted(next(iter(given)))} matches nothing, as the source has no {kind}. "
                "Leave it out. To choose the format to load as, use dtype= (--dtype)."
            )
    return (
        {tables[name]: value for name, value in assign(rows, tables, "layout").items()},
        {lstms[name]: value for name, value in assign(directions, lstms, "layout").items()},
    )


def _reason(entry: Entry, keys: _Keys) -> str | None:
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
    if entry.layer and entry.layer.kind != "embedding":
        return f"weight of a {entry.layer.kind}"
    matrix = _MATRIX.fullmatch(entry.key)
    if not entry.layer and matrix and (entry.root, f"{matrix[1] or ''}bias") in keys:
        return "weight of a Linear (it has a bias)"
    if isinstance(value, Exotic) and not WEIGHT.search(entry.key):
        return value.fault.removeprefix("is ")
    if _ATTENTION.search(entry.key):
        return "weight of a MultiheadAttention"
    if fused.is_byte_matrix(entry):
        return "uint8; if these are quantized rows, describe them with layout= (--layout)"
    return None if _may_be_table(entry) else f"{value.dtype}, not floats"


def _may_be_table(entry: Entry) -> bool:
    shape, value = entry.shape or (), entry.value
    if len(shape) != 2 or 0 in shape:
        return False
    return bool(value.is_float or (isinstance(value, Unreadable) and not value.dtype.startswith(_NO_FLOATS)))


def _choose(
    entries: Sequence[Entry], reasons: Sequence[str | None], patterns: Iterable[str], namer: Namer
) -> set[int]:
    """A full key picks any matrix of floats. Names and globs never pick optimizer state or internals."""
    paths: dict[str, int] = {}
    names: dict[str, list[int]] = {}
    unfit = {}
    for index, entry in enumerate(entries):
        if not _may_be_table(entry):
            unfit[entry.path] = unfit[namer.name(entry)] = reasons[index]
            continue
        paths[entry.path] = index
        if entry.aside not in (OPTIMIZER, derived.INTERNAL):
            names.setdefault(namer.name(entry), []).append(index)
    chosen: set[int] = set()
    for pattern in patterns:
        if pattern not in names and pattern in paths:
            chosen.add(paths[pattern])
        elif pattern not in names and pattern in unfit:
            raise InvalidRequest(f"tables: {quoted(pattern)} is no matrix of floats: {unfit[pattern]}.")
        else:
            chosen.update(index for name in find_all(pattern, names, "tables") for index in names[name])
    return chosen


def _unless_scaled(entry: Entry, keys: _Keys) -> Tensor:
    """Tools disagree on what the scale beside a float8 weight means."""
    tensor: Tensor = entry.value
    if tensor.dtype.startswith("float8") and any(
        (entry.root, entry.key + end) in keys for end in ("_scale", "_scale_inv")
    ):
        return Unreadable(
            tensor.shape, tensor.dtype, "is float8 with a separate scale", "Dequantize it first."
        )
    return tensor


def _require_data(named: Sequence[tuple[str, Tensor]], kind: str) -> None:
    faulty = [(name, tensor) for name, tensor in named if isinstance(tensor, Unreadable)]
    if faulty:
        first = faulty[0][1]
        names = dict.fromkeys(name for name, tensor in faulty if tensor.fault == first.fault)
        subject = f"{kind} {listed(names)}" if len(names) == 1 else f"each of the {kind}s {listed(names)}"
        raise CheckpointError(f"{subject} {first.fault}. {first.remedy}")


def _table(entry: Entry) -> SourceTable:
    layer, tensor = entry.layer, entry.value
    if layer is None or not WEIGHT.search(entry.key):
        return SourceTable(entry.path, tensor)
    if layer.padding_id is not None and layer.padding_id not in range(tensor.shape[0]):
        raise CheckpointError(
            f"{quoted(entry.path)} has {tensor.shape[0]} rows, but its module pads with id "
            f"{quoted(layer.padding_id)}. Save the state dict, and give padding_id= (--padding-id)."
        )
    if layer.max_norm is not None:
        tensor = Renormalized(tensor, float(layer.max_norm), float(layer.norm_type))
    padding_id = layer.padding_id
    # nn.Embedding, unlike a bag, returns its padding row, and initializers often leave that row non-zero.
    if layer.pooling is None and padding_id is not None and tensor.floats(padding_id, padding_id + 1).any():
        padding_id = None
    return SourceTable(entry.path, tensor, layer.pooling, padding_id, records_padding=layer.records_padding)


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
    found = "; ".join(
        f"{quoted(entry.key) if entry.key else 'one value'}: {quoted(entry.reason)[1:-1]}"
        for entry in ranked[:12]
    )
    remedy = "To use a matrix as a table, name it with tables= (--tables)."
    if not tensors:
        remedy = "A table must be a torch tensor or a numpy array. Convert lists with numpy.array."
    more = f"; and {len(ranked) - 12} more" if len(ranked) > 12 else ""
    return CheckpointError(
        f"{subject} holds no embedding table or LSTM. Found: {found or 'nothing'}{more}. {remedy}"
    )
