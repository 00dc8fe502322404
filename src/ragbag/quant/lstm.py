"""Turns an LSTM's fp32 arrays into its stored form, or refuses and names the array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, as_floats
from ragbag.core.errors import CheckpointError, listed, one_of, quoted
from ragbag.kernels.lstm_weights import MAX_WEIGHT, MAX_WIDTH, LstmWeights, expected_shapes

_PIECE_VALUES = 1 << 16
_SMALLEST_SCALE = np.finfo(np.float32).smallest_subnormal


def quantize_lstm(arrays: Mapping[str, Any], dtype: str, *, name: str) -> LstmWeights:
    """`arrays` has torch's names, and `dtype` is "fp32" or "int8". The result shares no memory with them."""
    one_of("an LSTM's dtype", dtype, ("fp32", "int8"))
    where = f"LSTM {quoted(name)}"
    floats = {key: as_floats(array, f"{where}: {key}") for key, array in arrays.items()}
    stored: dict[str, NDArray[Any]] = {}
    for key in _checked_keys(floats, where):
        _check_values(floats[key], f"{where}: {key}")
        if dtype == "int8" and key.startswith("weight"):
            stored[key], stored[f"{key}_scale"] = _quantize_matrix(floats[key])
        else:
            stored[key] = floats[key].copy()
    return LstmWeights(stored)


def dequantize_lstm(weights: LstmWeights) -> dict[str, Floats]:
    """The float32 arrays that `weights` stand for, under torch's names."""
    arrays = weights.arrays
    return {
        key: arrays[key] * arrays[f"{key}_scale"][:, None] if f"{key}_scale" in arrays else arrays[key]
        for key in expected_shapes(weights.info)
    }


def _checked_keys(arrays: Mapping[str, Floats], where: str) -> list[str]:
    remedy = "Save the whole state dict of a torch.nn.LSTM."
    if "weight_ih_l0" not in arrays:
        raise CheckpointError(f"{where} lacks weight_ih_l0. {remedy}")
    for key in ("weight_ih_l0", "weight_hr_l0"):
        if key in arrays and (arrays[key].ndim != 2 or not arrays[key].size):
            raise CheckpointError(f"{where}: {key} has shape {arrays[key].shape}, not a matrix's. {remedy}")
    if (gates := len(arrays["weight_ih_l0"])) % 4:
        raise CheckpointError(f"{where}: weight_ih_l0 has {gates} rows, which are not four gates. {remedy}")
    shapes = expected_shapes(LstmWeights(arrays).info)
    if missing := [key for key in shapes if key not in arrays]:
        raise CheckpointError(f"{where} lacks {listed(missing)}. {remedy}")
    if stray := [key for key in arrays if key not in shapes]:
        raise CheckpointError(f"{where} has {listed(stray)}, which its first layer does not match. {remedy}")
    for key, shape in shapes.items():
        if arrays[key].shape != shape:
            raise CheckpointError(
                f"{where}: {key} has shape {arrays[key].shape}, but the other arrays imply {shape}. {remedy}"
            )
        if len(shape) == 2 and shape[1] > MAX_WIDTH:
            raise CheckpointError(
                f"{where}: {key} is {shape[1]} wide, but the limit is {MAX_WIDTH}. Use a narrower LSTM."
            )
    return list(shapes)


def _check_values(array: Floats, where: str) -> None:
    if array.min() >= -MAX_WEIGHT and array.max() <= MAX_WEIGHT:
        return
    position = tuple(np.argwhere(~(np.abs(array) <= MAX_WEIGHT))[0].tolist())
    value = array[position]
    fault = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}"
    raise CheckpointError(
        f"{where} holds {fault} in row {position[0]}, but weights must be finite and within "
        f"{MAX_WEIGHT:g} of zero. Use a checkpoint from before it diverged."
    )


def _quantize_matrix(matrix: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Gives each row the best of a few scales.

    Among them are the grids that other int8 tools use, for a row or for the whole matrix, so weights that
    were quantized before keep their codes.
    """
    magnitudes = np.abs(matrix)
    peaks = magnitudes.max(axis=1)
    top = peaks.max()
    shared = [top / 127, top / 128, magnitudes.min(where=magnitudes > 0, initial=top)]
    choices = [peaks / np.float32(code) for code in (127, 128, 127.5, 126.5, 126)]
    # Far below a row's own scale, a shared one would only clip.
    choices += [np.maximum(scale, peaks / 129) for scale in shared]
    candidates = np.maximum(np.stack(choices), _SMALLEST_SCALE)
    codes, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32)
    step = max(1, _PIECE_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), step):
        piece = slice(start, start + step)
        rows, tried = matrix[piece].astype(np.float64), candidates[:, piece, None]
        errors = [np.square(_codes(rows, scale) * scale - rows).sum(axis=1) for scale in tried]
        scales[piece] = tried[np.argmin(errors, axis=0), np.arange(len(rows)), 0]
        codes[piece] = _codes(rows, scales[piece, None])
    return codes, scales


def _codes(rows: NDArray[np.float64], scales: Floats) -> NDArray[np.float64]:
    return np.asarray(np.rint(rows / scales).clip(-128, 127))
