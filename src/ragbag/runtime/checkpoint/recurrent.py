"""Finds LSTMs among the entries, and says why other recurrent layers are left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ragbag.kernels.lstm_weights import expected_shapes
from ragbag.runtime.checkpoint.contents import SourceLstm
from ragbag.runtime.checkpoint.entries import Entry
from ragbag.runtime.checkpoint.rebuild import PackedParameters
from ragbag.runtime.checkpoint.tensors import Tensor, Unreadable

DIRECTIONS = ("unidirectional", "bidirectional")

_PLAIN = re.compile(r"(?:(.*)\.)?((?:weight|bias)_(?:ih|hh|hr))(_l\d{1,4}(?:_reverse)?)?", re.DOTALL)
_PACKED = re.compile(r"(?:(.*)\.)?_all_weight_values\.(\d{1,4})\.param", re.DOTALL)


def set_apart(entries: Sequence[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The entries of no recurrent layer, and one entry for each layer, whose value lists its members."""
    others = []
    layers: dict[tuple[tuple[str, ...], str], list[Entry]] = {}
    for entry in entries:
        if not entry.aside and (match := _PLAIN.fullmatch(entry.key) or _PACKED.fullmatch(entry.key)):
            layers.setdefault((entry.root, match[1] or ""), []).append(entry)
        else:
            others.append(entry)
    return others, [Entry(root, key, members) for (root, key), members in layers.items()]


def is_packed(members: Sequence[Entry]) -> bool:
    return any(isinstance(entry.value, PackedParameters) for entry in members)


def read_layer(members: Sequence[Entry], direction: str | None) -> SourceLstm | str:
    """The LSTM that one layer's entries make, or why they make none."""
    if is_packed(members):
        return _read_packed(members, direction)
    tensors = {
        match[2] + (match[3] or "_l0"): entry.value  # an LSTMCell is one layer
        for entry in members
        if (match := _PLAIN.fullmatch(entry.key)) and isinstance(entry.value, Tensor)
    }
    return _fault(tensors) or SourceLstm(tensors)


def _read_packed(members: Sequence[Entry], direction: str | None) -> SourceLstm | str:
    """torch.ao numbers the cells, and its state dict does not say which are layers and which directions."""
    numbered = {int(match[2]): entry for entry in members if (match := _PACKED.fullmatch(entry.key))}
    cells = [
        _unpack_cell(numbered[index].value) if index in numbered else {} for index in range(len(members))
    ]
    if not all(cells):
        return "a quantized recurrent layer in a packing that ragbag cannot read"
    layer = members[0].layer
    if direction is None and layer and layer.bidirectional is not None:
        direction = DIRECTIONS[layer.bidirectional]
    readings = [
        _name_cells(cells, 1 + DIRECTIONS.index(each)) for each in ([direction] if direction else DIRECTIONS)
    ]
    valid = [tensors for tensors in readings if not _fault(tensors)]
    if len(valid) == 1:
        return SourceLstm(valid[0], quantized=True)
    first = cells[0]["weight_ih"]
    if valid:
        fault = "is either two layers or one bidirectional layer, and the file does not record which"
    elif direction and any(not _fault(_name_cells(cells, count)) for count in (1, 2)):
        fault = f"does not have the shapes of a {direction} LSTM"
    else:
        return _fault(readings[0]) or ""
    remedy = (
        'Say which with layout={"NAME": "unidirectional"} or "bidirectional" (--layout NAME=bidirectional).'
    )
    return SourceLstm({"weight_ih_l0": Unreadable(first.shape, first.dtype, fault, remedy)})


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
    if not is_projected and gates != 4 * width:
        kind = {3 * width: "a GRU", width: "a plain RNN"}.get(gates, "a recurrent layer")
        return f"{kind}; ragbag runs only LSTMs"
    expected = expected_shapes(SourceLstm(tensors).info("fp32"))
    for name in [*expected, *tensors]:
        if name not in tensors:
            return f"an LSTM that lacks {name}"
        tensor = tensors[name]
        if tensor.shape != expected.get(name) or 0 in tensor.shape or gates % 4 or not tensor.is_float:
            return (
                f"an LSTM whose {name} ({tensor.dtype}, shape {tensor.shape}) does not fit its other weights"
            )
    return None
