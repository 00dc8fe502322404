"""Finds LSTMs and GRUs among the entries, and says why other recurrent layers are left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ragbag.core.description import GATES
from ragbag.formats.checkpoint.contents import SourceRnn
from ragbag.formats.checkpoint.drop_ins import ExactCodes
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.rebuild import PackedParameters
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable
from ragbag.kernels.rnn_weights import cell_of, expected_shapes

DIRECTIONS = ("unidirectional", "bidirectional")
OTHER_CELL = "ragbag runs only LSTMs and GRUs"

_PLAIN = re.compile(r"(?:(.*)\.)?((?:weight|bias)_(?:ih|hh|hr))(_l\d{1,4}(?:_reverse)?)?", re.DOTALL)
_PACKED = re.compile(r"(?:(.*)\.)?_all_weight_values\.(\d{1,4})\.param", re.DOTALL)
_PACKED_CELL = re.compile(r"(?:(.*)\.)?_packed_weight_(ih|hh)", re.DOTALL)
_UNKNOWN_PACKING = "a quantized recurrent layer in a packing that ragbag cannot read"


def set_apart(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The entries of no recurrent layer, and one entry for each layer, whose value lists its members."""
    others = []
    layers: dict[tuple[tuple[str, ...], str], list[Entry]] = {}
    for entry in entries:
        key = entry.key
        match = _PLAIN.fullmatch(key) or _PACKED.fullmatch(key) or _PACKED_CELL.fullmatch(key)
        if match and not entry.skip_reason:
            layers.setdefault((entry.root, match[1] or ""), []).append(entry)
        else:
            others.append(entry)
    return others, [Entry(root, key, members) for (root, key), members in layers.items()]


def is_packed(members: Sequence[Entry]) -> bool:
    return any(isinstance(entry.value, PackedParameters) for entry in members)


def read_layer(members: Sequence[Entry], direction: str | None) -> SourceRnn | str:
    """The LSTM or GRU that one layer's entries make, or why they make none."""
    if halves := {match[2]: entry.value for entry in members if (match := _PACKED_CELL.fullmatch(entry.key))}:
        return _read_packed_cell(halves)
    if is_packed(members):
        return _read_packed(members, direction)
    tensors = {
        match[2] + (match[3] or "_l0"): entry.value  # a cell is one layer
        for entry in members
        if (match := _PLAIN.fullmatch(entry.key)) and isinstance(entry.value, Tensor)
    }
    return _fault(tensors) or SourceRnn(
        tensors, quantized=any(isinstance(t, ExactCodes) for t in tensors.values())
    )


def _read_packed_cell(halves: Mapping[str, Any]) -> SourceRnn | str:
    """torch.ao packs each of a lone cell's two products as it does a Linear."""
    tensors: dict[str, Tensor] = {}
    for half, packed in halves.items():
        match packed:
            case PackedParameters([Tensor() as weight, Tensor() as bias]):
                tensors |= {f"weight_{half}_l0": weight, f"bias_{half}_l0": bias}
            case _:
                return _UNKNOWN_PACKING
    return _fault(tensors) or SourceRnn(tensors, quantized=True)


def _read_packed(members: Sequence[Entry], direction: str | None) -> SourceRnn | str:
    """torch.ao numbers the cells, and its state dict does not say which are layers and which directions."""
    numbered = {int(match[2]): entry for entry in members if (match := _PACKED.fullmatch(entry.key))}
    cells = [
        _unpack_cell(numbered[index].value) if index in numbered else {} for index in range(len(members))
    ]
    if not all(cells):
        return _UNKNOWN_PACKING
    layer = members[0].layer
    if direction is None and layer and layer.bidirectional is not None:
        direction = DIRECTIONS[layer.bidirectional]
    readings = [
        _name_cells(cells, 1 + DIRECTIONS.index(each)) for each in ([direction] if direction else DIRECTIONS)
    ]
    valid = [tensors for tensors in readings if not _fault(tensors)]
    if len(valid) == 1:
        return SourceRnn(valid[0], quantized=True)
    if valid:
        fault = "is either two layers or one bidirectional layer, and the file does not record which"
    elif direction and any(not _fault(_name_cells(cells, count)) for count in (1, 2)):
        fault = f"does not have the shapes of a {direction} layer"
    else:
        return _fault(readings[0]) or ""
    remedy = (
        'Say which with layout={"NAME": "unidirectional"} or "bidirectional" (--layout NAME=bidirectional).'
    )
    first = _name_cells(cells[:1], 1)
    return SourceRnn({name: Unreadable(t.shape, t.dtype, fault, remedy) for name, t in first.items()})


def _unpack_cell(packed: Any) -> dict[str, Tensor]:
    match packed:
        case PackedParameters(
            [str(), _, _, _, [[Tensor() as w_ih, Tensor() as b_ih], [Tensor() as w_hh, Tensor() as b_hh]]]
        ):
            return {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    return {}


def _name_cells(cells: Sequence[Mapping[str, Tensor]], directions: int) -> dict[str, Tensor]:
    tensors = {
        f"{name}_l{index // directions}{'_reverse' * (index % directions)}": tensor
        for index, cell in enumerate(cells)
        for name, tensor in cell.items()
    }
    return {} if len(cells) % directions else tensors


def _fault(tensors: Mapping[str, Tensor]) -> str | None:
    is_projected = "weight_hr_l0" in tensors
    for name in ("weight_ih_l0", "weight_hh_l0", *["weight_hr_l0"] * is_projected):
        if name not in tensors or len(tensors[name].shape) != 2:
            return f"a recurrent layer without a matrix {name}"
    gates, width = tensors["weight_hh_l0"].shape
    cell = cell_of(tensors)
    if not is_projected and gates != GATES[cell] * width:
        return f"{'a plain RNN' if gates == width else 'a recurrent layer'}; {OTHER_CELL}"
    layer = "a GRU" if cell == "gru" else "an LSTM"
    expected = expected_shapes(SourceRnn(tensors).info("fp32"))
    for name in [*expected, *tensors]:
        if name not in tensors:
            return f"{layer} that lacks {name}"
        tensor = tensors[name]
        if (
            tensor.shape != expected.get(name)
            or 0 in tensor.shape
            or gates % GATES[cell]
            or not tensor.is_float
        ):
            return (
                f"{layer} whose {name} ({tensor.dtype}, shape {tensor.shape}) does not fit its other weights"
            )
    return None
