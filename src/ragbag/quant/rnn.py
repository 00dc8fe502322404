"""Turns a recurrent layer's fp32 arrays into its stored form, or refuses and names the array."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, as_floats
from ragbag.core.description import GATES
from ragbag.core.errors import CheckpointError, listed, one_of, quoted
from ragbag.kernels.rnn_weights import MAX_WEIGHT, MAX_WIDTH, RnnWeights, cell_of, expected_shapes
from ragbag.quant.matrices import quantize_matrix


def quantize_rnn(arrays: Mapping[str, Any], dtype: str, *, name: str) -> RnnWeights:
    """`arrays` has torch's names, and `dtype` is "fp32" or "int8". The result shares no memory with them."""
    one_of("a recurrent layer's dtype", dtype, ("fp32", "int8"))
    floats = checked_arrays(arrays, name=name)
    stored: dict[str, NDArray[Any]] = {}
    for key in floats:
        if dtype == "int8" and key.startswith("weight"):
            stored[key], stored[f"{key}_scale"] = quantize_matrix(floats[key])
        else:
            stored[key] = floats[key].copy()
    return RnnWeights(stored)


def checked_arrays(arrays: Mapping[str, Any], *, name: str) -> dict[str, Floats]:
    """As float32 and in torch's order, if they make a layer that can run."""
    cell = cell_of(arrays)
    where = f"{cell.upper()} {quoted(name)}"
    floats = {key: as_floats(array, f"{where}: {key}") for key, array in arrays.items()}
    keys = _checked_keys(floats, cell, where)
    for key in keys:
        _check_values(floats[key], f"{where}: {key}")
    return {key: floats[key] for key in keys}


def _checked_keys(arrays: Mapping[str, Floats], cell: str, where: str) -> list[str]:
    remedy = f"Save the whole state dict of a torch.nn.{cell.upper()}."
    if "weight_ih_l0" not in arrays:
        raise CheckpointError(f"{where} lacks weight_ih_l0. {remedy}")
    for key in ("weight_ih_l0", "weight_hr_l0"):
        if key in arrays and (arrays[key].ndim != 2 or not arrays[key].size):
            raise CheckpointError(f"{where}: {key} has shape {arrays[key].shape}, not a matrix's. {remedy}")
    if (gates := len(arrays["weight_ih_l0"])) % GATES[cell]:
        raise CheckpointError(
            f"{where}: weight_ih_l0 has {gates} rows, which are not {GATES[cell]} gates. {remedy}"
        )
    shapes = expected_shapes(RnnWeights(arrays).info)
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
                f"{where}: {key} is {shape[1]} wide, but the limit is {MAX_WIDTH}. Use a narrower layer."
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
