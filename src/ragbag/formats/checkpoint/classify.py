"""Tells tables and recurrent layers from everything else."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from ragbag.core.description import bias_name
from ragbag.core.errors import CheckpointError, InvalidRequest, NotFound, listed, quoted
from ragbag.formats.checkpoint import derived, drop_ins, fused, recurrent
from ragbag.formats.checkpoint.biases import BiasColumn, bias_key, biases_by_weight
from ragbag.formats.checkpoint.companions import find_companions
from ragbag.formats.checkpoint.contents import Checkpoint, Skipped, SourceRnn, SourceTable
from ragbag.formats.checkpoint.dense_weights import likely_dense
from ragbag.formats.checkpoint.doubts import Doubt
from ragbag.formats.checkpoint.entries import NOT_LOOKED_UP, Entry
from ragbag.formats.checkpoint.forms import Saved
from ragbag.formats.checkpoint.grus import sort_grus
from ragbag.formats.checkpoint.naming import WEIGHT, Namer, below, unique
from ragbag.formats.checkpoint.rebuild import PackedParameters
from ragbag.formats.checkpoint.suspicion import Judge
from ragbag.formats.checkpoint.tensors import Exotic, Renormalized, Tensor, Unreadable
from ragbag.formats.checkpoint.torchrec_features import recorded_features
from ragbag.formats.checkpoint.walk import OPTIMIZER, is_optimizer_key
from ragbag.formats.names import Names, assign, find_all, find_one

_MOMENT = re.compile(r"(^|[./])((max_)?exp_avg(_sq)?|exp_inf|momentum(1|2|_buffer)|square_avg|acc_delta)$")
_ATTENTION = re.compile(r"(^|\.)(in|q|k|v)_proj_weight$")
_NO_FLOATS = ("int", "uint", "bool", "complex")
# The matrices of a GRU that loads stay among the entries, as `tables=` could always choose them.
_IN_GRU = "part of a GRU"
_COMPANION = "an unexplained companion of"
_DERIVED = "a pruned or parametrized"

_Keys = Collection[tuple[tuple[str, ...], str | None]]


def classify(
    saved: Saved, *, tables: Sequence[str] | None, root: str | None, layout: Mapping[str, str]
) -> Checkpoint:
    namer = Namer(saved.path)
    entries, skipped = below(saved.entries, root)
    entries = drop_ins.restore([_mark_optimizer(entry) for entry in entries], [*layout, *(tables or ())])
    entries, layers = recurrent.set_apart(derived.gather(entries))
    row_layouts, directions = _assign_layouts(layout, entries, layers, namer)
    entries = fused.decode(entries, row_layouts)
    companions = find_companions(entries, layers)

    read = [(layer, _read(layer, directions, tables is not None)) for layer in layers]
    rnns: dict[str, list[tuple[str, Entry]]] = {"lstm": [], "gru": []}
    for layer, rnn in read:
        if not isinstance(rnn, str):
            whole = dataclasses.replace(layer.value[0], key=layer.key, value=rnn)
            rnns[rnn.cell].append((namer.name(layer, rnn.cell), whole))
    lstms = rnns["lstm"]
    grus, faults = sort_grus(rnns["gru"], dict(lstms))
    for layer, rnn in read:
        if isinstance(rnn, str):
            why = f"part of {rnn}"
        elif rnn.cell == "gru":
            fault = faults.get(namer.name(layer, "gru"))
            why = f"part of a GRU that is left out: {fault.rstrip('.')}" if fault else _IN_GRU
        else:
            continue
        entries += [dataclasses.replace(member, skip_reason=why) for member in layer.value]

    keys = {(entry.root, entry.key) for entry in entries}
    reasons = [_reason(entry, keys) for entry in entries]
    for index, entry in enumerate(entries):
        # Only a graph can show that a companion is looked up, and it then needs it as a table.
        if not reasons[index] and entry.path in companions.withheld and not (saved.program and entry.layer):
            reasons[index] = f"{_COMPANION} {quoted(companions.withheld[entry.path])}"
    biases = {} if tables is None else biases_by_weight(entries)
    if tables is not None:
        chosen = _choose(entries, reasons, tables, namer, biases)
        reasons = [
            None if i in chosen else reason or "not among the chosen tables"
            for i, reason in enumerate(reasons)
        ]
    judged = list(zip(entries, reasons, strict=True))
    wanted = [(namer.name(entry), entry) for entry, reason in judged if reason is None]
    brought = [(bias_name(name), biases[entry.path]) for name, entry in wanted if entry.path in biases]
    wanted += [
        (name, dataclasses.replace(bias, value=BiasColumn(bias.value), layer=None)) for name, bias in brought
    ]
    loaded = {bias.path for _, bias in brought}
    skipped += [
        Skipped(entry.path, reason, entry.shape)
        for entry, reason in judged
        if reason and reason != _IN_GRU and entry.path not in loaded
    ]
    if not wanted and not lstms and not grus and not saved.program:
        raise _nothing_found(saved.path, skipped)

    _require_data([(name, _unless_scaled(entry, keys)) for name, entry in wanted], "table")
    _require_data(
        [(name, tensor) for name, layer in lstms for tensor in layer.value.tensors.values()], "LSTM"
    )
    found_tables = unique((name, entry, entry.value.identity) for name, entry in wanted)
    found_lstms = unique((name, layer, layer.value.identity) for name, layer in lstms)
    found_rnns = {"lstms": found_lstms, "grus": grus}

    explained = [entry for entry in entries if entry.path not in companions.withheld]
    dense = likely_dense(found_tables, explained) if tables is None else set()
    judge = Judge(companions, entries, found_tables, has_graph=saved.program is not None)
    doubts = [
        *judge.tables(dense),
        *judge.layers("LSTM", found_lstms),
        *judge.layers("GRU", grus),
        *(Doubt("GRU", name, f"is left out: {fault}") for name, fault in faults.items()),
    ]
    doubts += [
        judge.left_out_layer(namer.name(layer, "rnn"), layer, fault)
        for layer, fault in [*read, *((orphan, "without its weights") for orphan in companions.orphans)]
        if isinstance(fault, str) and not _is_left_out_on_purpose(fault, tables is not None)
    ]
    if tables is None and not saved.program:
        doubts += judge.left_out_tables(namer)
    return Checkpoint(
        saved.form,
        {
            name: _table(entry, saved.form == "torch.export", name in dense)
            for name, entry in found_tables.items()
        },
        {kind: {name: layer.value for name, layer in found.items()} for kind, found in found_rnns.items()},
        tuple(skipped),
        recorded_features(found_tables),
        doubts=tuple(doubts),
        program=saved.program,
    )


def _read(layer: Entry, directions: Mapping[str, str], has_chosen_tables: bool) -> SourceRnn | str:
    rnn = recurrent.read_layer(layer.value, directions.get(layer.path))
    is_derived = any(isinstance(member.value, derived.Derived) for member in layer.value)
    if is_derived and not isinstance(rnn, str) and (has_chosen_tables or rnn.cell == "gru"):
        return f"{_DERIVED} {rnn.cell.upper()}"
    return rnn


def _is_left_out_on_purpose(fault: str, has_chosen_tables: bool) -> bool:
    return fault.endswith(recurrent.OTHER_CELL) or (has_chosen_tables and fault.startswith(_DERIVED))


def _mark_optimizer(entry: Entry) -> Entry:
    """Finds optimizer state in flat files, where only its key shows it."""
    first, *rest = re.split(r"[./]", entry.key)
    is_flat = (
        is_optimizer_key(first) and rest not in ([], ["weight"]) and (first != "opt" or rest[0] == "state")
    )
    return (
        dataclasses.replace(entry, skip_reason=OPTIMIZER) if is_flat or _MOMENT.search(entry.key) else entry
    )


def _assign_layouts(
    layout: Mapping[str, str], entries: Sequence[Entry], layers: Sequence[Entry], namer: Namer
) -> tuple[dict[str, fused.Layout], dict[str, str]]:
    """The row layouts and the recurrent layers' directions that the user stated, by path."""
    rows = {
        pattern: fused.Layout.parse(text)
        for pattern, text in layout.items()
        if text not in recurrent.DIRECTIONS
    }
    directions = {pattern: text for pattern, text in layout.items() if pattern not in rows}
    tables = {
        namer.name(entry): entry.path
        for entry in entries
        if fused.is_byte_matrix(entry) and not entry.skip_reason
    }
    rnns = {namer.name(layer, "lstm"): layer.path for layer in layers if recurrent.is_packed(layer.value)}
    for given, names, kind in (
        (rows, tables, "quantized (uint8) rows"),
        (directions, rnns, "quantized LSTM or GRU"),
    ):
        if given and not names:
            raise NotFound(
                f"layout: {quoted(next(iter(given)))} matches nothing, as the source has no {kind}. "
                "Leave it out. To choose the format to load as, use dtype= (--dtype)."
            )
    return (
        {tables[name]: value for name, value in assign(rows, tables, "layout").items()},
        {rnns[name]: value for name, value in assign(directions, rnns, "layout").items()},
    )


def _reason(entry: Entry, keys: _Keys) -> str | None:
    """Why an entry is no table."""
    value = entry.value
    if entry.skip_reason:
        return entry.skip_reason
    if isinstance(value, PackedParameters) or "_packed_params._packed_params" in entry.key:
        return "part of a quantized Linear or another packed layer"
    if not isinstance(value, Tensor):
        return f"not a tensor ({value})"
    if len(value.shape) != 2:
        return f"{len(value.shape)}-D, not a matrix"
    if 0 in value.shape:
        return "empty"
    if entry.layer and entry.layer.kind != "embedding":
        return NOT_LOOKED_UP if entry.layer.kind == NOT_LOOKED_UP else f"weight of a {entry.layer.kind}"
    if not entry.layer and (entry.root, bias_key(entry.key)) in keys:
        return "weight of a Linear (it has a bias)"
    if isinstance(value, Exotic) and not WEIGHT.search(entry.key):
        return value.fault.removeprefix("is ")
    if not entry.layer and _ATTENTION.search(entry.key):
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
    entries: Sequence[Entry],
    reasons: Sequence[str | None],
    patterns: Iterable[str],
    namer: Namer,
    biases: Mapping[str, Entry],
) -> set[int]:
    """A full key picks any matrix of floats. Names and globs never pick optimizer state or internals.

    A companion is picked only by its name.
    """
    paths: dict[str, int] = {}
    names: dict[str, list[int]] = {}
    unfit = {}
    for index, entry in enumerate(entries):
        if not _may_be_table(entry):
            unfit[entry.path] = unfit[namer.name(entry)] = reasons[index]
            continue
        paths[entry.path] = index
        if entry.path in biases:  # it comes with its weight
            paths[biases[entry.path].path] = paths[bias_name(namer.name(entry))] = index
        if entry.skip_reason not in (OPTIMIZER, derived.INTERNAL):
            names.setdefault(namer.name(entry), []).append(index)
    globbed = Names(name for name, at in names.items() if not (reasons[at[0]] or "").startswith(_COMPANION))
    chosen: set[int] = set()
    indexed = Names(names)
    for pattern in patterns:
        if pattern not in names and pattern in paths:
            chosen.add(paths[pattern])
        elif pattern not in names and pattern in unfit:
            raise InvalidRequest(f"tables: {quoted(pattern)} is no matrix of floats: {unfit[pattern]}.")
        else:
            among = indexed if find_one(pattern, indexed, "tables") else globbed
            chosen.update(index for name in find_all(pattern, among, "tables") for index in names[name])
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


def _table(entry: Entry, is_from_graph: bool, may_be_dense: bool) -> SourceTable:
    layer, tensor = entry.layer, entry.value
    # A module's settings are those of its weight alone, where a graph's are those of what it looks up.
    if layer is None or not (is_from_graph or WEIGHT.search(entry.key)):
        # A quantized TorchRec collection has no layers, but its config tells the pooling.
        config = entry.owner and entry.owner.config
        pooling = config.pooling if config and config.pooling != "none" else None
        return SourceTable(entry.path, tensor, pooling, may_be_dense=may_be_dense)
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
        f"{subject} holds no embedding table, LSTM or GRU. Found: {found or 'nothing'}{more}. {remedy}"
    )
