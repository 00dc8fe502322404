"""Finds LSTMs among the entries, and says why other recurrent layers are left out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ragbag.runtime.checkpoint.contents import SourceLstm
from ragbag.runtime.checkpoint.entries import Entry
from ragbag.runtime.checkpoint.rebuild import PackedParameters
from ragbag.runtime.checkpoint.tensors import Tensor

_PLAIN = re.compile(r"(?:(.*)\.)?((?:weight|bias)_(?:ih|hh|hr))(_l\d{1,4}(?:_reverse)?)?", re.DOTALL)
_PACKED = re.compile(r"(?:(.*)\.)?_all_weight_values\.(\d{1,4})\.param", re.DOTALL)


def recurrent_layer(key: str) -> str | None:
    """The key of the recurrent layer that `key` is a weight of."""
    match = _PLAIN.fullmatch(key) or _PACKED.fullmatch(key)
    return (match[1] or "") if match else None


def read_layer(entries: Sequence[Entry]) -> SourceLstm | str:
    """The LSTM that one layer's entries make, or why they make none."""
    cells, tensors = {}, {}
    for entry in entries:
        if (packed := _PACKED.fullmatch(entry.key)) and isinstance(entry.value, PackedParameters):
            cells[int(packed[2])] = _unpack_cell(entry.value.state)
        elif (plain := _PLAIN.fullmatch(entry.key)) and isinstance(entry.value, Tensor):
            tensors[plain[2] + (plain[3] or "_l0")] = entry.value  # an LSTMCell is one layer
    if cells:
        if not all(cells.get(index) for index in range(len(cells))):
            return "a quantized recurrent layer in a packing that ragbag cannot read"
        tensors = _name_cells([cells[index] for index in range(len(cells))], entries)
    return _fault(tensors) or SourceLstm(tensors, quantized=bool(cells))


def _unpack_cell(state: Any) -> dict[str, Tensor]:
    match state:
        case [str(), _, _, _, [[Tensor() as w_ih, Tensor() as b_ih], [Tensor() as w_hh, Tensor() as b_hh]]]:
            return {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
    return {}


def _name_cells(cells: Sequence[Mapping[str, Tensor]], entries: Sequence[Entry]) -> dict[str, Tensor]:
    directions = 2 if _is_bidirectional(cells, entries) else 1
    return {
        f"{name}_l{index // directions}{'_reverse' * (index % directions)}": tensor
        for index, cell in enumerate(cells)
        for name, tensor in cell.items()
    }


def _is_bidirectional(cells: Sequence[Mapping[str, Tensor]], entries: Sequence[Entry]) -> bool:
    if len(cells) % 2:
        return False
    hidden = cells[0]["weight_hh"].shape[-1]
    return cells[-1]["weight_ih"].shape[-1] != hidden


def _fault(tensors: Mapping[str, Tensor]) -> str | None:
    for name in ("weight_ih_l0", "weight_hh_l0"):
        if name not in tensors or len(tensors[name].shape) != 2:
            return f"a recurrent layer without a matrix {name}"
    gates, width = tensors["weight_hh_l0"].shape
    is_projected = "weight_hr_l0" in tensors
    if not is_projected and gates != 4 * width:
        kind = {3 * width: "a GRU", width: "a plain RNN"}.get(gates, "a recurrent layer")
        return f"{kind}; ragbag runs only LSTMs"
    expected: dict[str, tuple[int, ...]] = {}
    directions = ["", "_reverse"] if "weight_ih_l0_reverse" in tensors else [""]
    layer, inputs = 0, tensors["weight_ih_l0"].shape[1]
    while f"weight_ih_l{layer}" in tensors:
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (gates, inputs), "weight_hh": (gates, width)}
        if "bias_ih_l0" in tensors:
            shapes |= {"bias_ih": (gates,), "bias_hh": (gates,)}
        if is_projected:
            shapes["weight_hr"] = (width, gates // 4)
        expected |= {f"{name}_l{layer}{side}": shape for side in directions for name, shape in shapes.items()}
        layer, inputs = layer + 1, width * len(directions)
    for name in [*expected, *tensors]:
        if name not in tensors:
            return f"an LSTM that lacks {name}"
        tensor = tensors[name]
        if tensor.shape != expected.get(name) or 0 in tensor.shape or gates % 4 or not tensor.is_float:
            return (
                f"an LSTM whose {name} ({tensor.dtype}, shape {tensor.shape}) does not fit its other weights"
            )
    return None
