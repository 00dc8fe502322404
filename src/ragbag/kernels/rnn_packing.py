"""Lays a recurrent layer's weights out for the active ISA, with each gate padded to whole vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.kernels import _native
from ragbag.kernels.matrix import pack_matrix
from ragbag.kernels.rnn_weights import MAX_INPUT, RnnWeights, cell_suffixes


def pack_network(weights: RnnWeights, *, reduce_range: bool) -> Any:
    info = weights.info
    sizes = info.input_size, info.hidden_size, info.proj_size, info.directions
    cells = [_pack_cell(weights, suffix, reduce_range) for suffix in cell_suffixes(info)]
    return _native.Recurrent(info.cell == "gru", *sizes, MAX_INPUT, cells)


def _pack_cell(weights: RnnWeights, suffix: str, reduce_range: bool) -> tuple[Any, ...]:
    """(bias, recurrent bias, input, recurrent, projection), from the arrays whose names end in `suffix`."""
    arrays, hidden_size = weights.arrays, weights.info.hidden_size

    def pad_gates(array: NDArray[Any]) -> NDArray[Any]:
        gates = array.reshape(-1, hidden_size, *array.shape[1:])
        padding = [(0, 0), (0, -hidden_size % _native.lanes()), (0, 0)]
        return np.pad(gates, padding[: gates.ndim]).reshape(-1, *array.shape[1:])

    def pack(key: str) -> Any:
        pad = np.asarray if key.startswith("weight_hr") else pad_gates
        scales = pad(arrays[f"{key}_scale"]) if f"{key}_scale" in arrays else None
        return pack_matrix(pad(arrays[key]), scales, reduce_range=reduce_range)

    zeros = np.zeros(len(arrays[f"weight_ih{suffix}"]), np.float32)
    bias, recurrent_bias = (pad_gates(arrays.get(f"bias_{kind}{suffix}", zeros)) for kind in ("ih", "hh"))
    biases = (bias, recurrent_bias) if weights.info.cell == "gru" else (bias + recurrent_bias, None)
    keys = (f"weight_{kind}{suffix}" for kind in ("ih", "hh", "hr"))
    return (*biases, *(pack(key) for key in keys if key in arrays))
