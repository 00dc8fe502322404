"""Lays an LSTM's weights out for the active ISA. csrc/lstm/kernels.h describes the result."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.kernels import _native
from ragbag.kernels.lstm_weights import LstmWeights, cell_suffixes
from ragbag.kernels.table import allocate

_PANEL_VECTORS = 4


def pack_cells(weights: LstmWeights) -> list[tuple[Any, ...]]:
    """(bias, input, recurrent, projection) for each cell. A matrix is (words,) or (words, scales, sums)."""
    info, arrays = weights.info, weights.arrays
    lanes, offset = _native.lstm_layout()
    panel = _PANEL_VECTORS * lanes

    def pad_gates(array: NDArray[Any]) -> NDArray[Any]:
        gates = _pad(array.reshape(4, info.hidden_size, *array.shape[1:]), 1, lanes)
        return gates.reshape(-1, *array.shape[1:])

    def pack(key: str) -> tuple[NDArray[Any], ...]:
        pad_rows = (lambda array: _pad(array, 0, panel)) if key.startswith("weight_hr") else pad_gates
        matrix = pad_rows(arrays[key])
        if info.dtype == "fp32":
            return (_panels(matrix.view(np.int32), panel),)
        quarters = _pad(matrix, 1, 4).reshape(len(matrix), 4, -1).view(np.uint8) + np.uint8(offset)
        words = np.ascontiguousarray(quarters.transpose(0, 2, 1)).view(np.int32)[:, :, 0]
        sums = matrix.sum(axis=1, dtype=np.int64).astype(np.float32)
        return _panels(words, panel), _aligned(pad_rows(arrays[f"{key}_scale"])), _aligned(sums)

    cells = []
    for suffix in cell_suffixes(info):
        bias = np.zeros(4 * info.hidden_size, np.float32)
        if info.bias:
            bias = arrays[f"bias_ih{suffix}"] + arrays[f"bias_hh{suffix}"]
        matrices = [
            pack(f"weight_{kind}{suffix}") for kind in ("ih", "hh", "hr")[: 3 if info.proj_size else 2]
        ]
        cells.append((_aligned(pad_gates(bias)), *matrices))
    return cells


def _pad(array: NDArray[Any], axis: int, multiple: int) -> NDArray[Any]:
    return np.pad(array, [(0, -size % multiple * (i == axis)) for i, size in enumerate(array.shape)])


def _panels(words: NDArray[Any], panel: int) -> NDArray[Any]:
    return _aligned(words.reshape(-1, panel, words.shape[1]).transpose(0, 2, 1))


def _aligned(array: NDArray[Any]) -> NDArray[Any]:
    copy = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
