"""Element types, under torch's names, and their exact widening to float32."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, plain

# Exponent bits and exponent bias.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7),
    "float8_e4m3fnuz": (4, 8),
    "float8_e5m2": (5, 15),
    "float8_e5m2fnuz": (5, 16),
    "float8_e8m0fnu": (8, 127),
}
_NUMPY_FLOATS = ("float16", "float32", "float64", np.dtype(np.longdouble).name)
_NUMPY_OTHERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

FLOAT_TYPES = frozenset({*_NUMPY_FLOATS, "bfloat16", *_FLOAT8})

# How numpy holds each type. One that numpy lacks is held as its bits.
CARRIERS: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in (*_NUMPY_FLOATS, *_NUMPY_OTHERS, "complex64", "complex128")},
    **dict.fromkeys((*_FLOAT8, "quint8", "quint4x2", "quint2x4"), np.dtype(np.uint8)),
    "bfloat16": np.dtype(np.uint16),
    "qint8": np.dtype(np.int8),
    "qint32": np.dtype(np.int32),
}


def widen(raw: NDArray[Any], dtype: str) -> Floats:
    """Contiguous float32. Values past its range become infinite, for the caller to refuse."""
    if dtype == "bfloat16":
        bits = raw.astype(np.uint32, order="C")
        bits <<= 16
        return bits.view(np.float32)
    if dtype in _FLOAT8:
        return plain(_float8_values(dtype)[raw])
    if raw.dtype == np.float32:
        return plain(raw)
    with np.errstate(over="ignore", invalid="ignore"):
        return raw.astype(np.float32, order="C")


@cache
def _float8_values(dtype: str) -> Floats:
    exponent_bits, bias = _FLOAT8[dtype]
    codes = np.arange(256)
    if exponent_bits == 8:
        return np.where(codes == 255, np.nan, 2.0 ** (codes - bias)).astype(np.float32)
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 127, steps)
    values = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype.endswith("fnuz"):
        values[128] = np.nan
    elif dtype.endswith("fn"):
        values[(codes & 127) == 127] = np.nan
    else:
        values[exponent == 31] = np.where(fraction[exponent == 31], np.nan, np.inf)
    return np.asarray(np.where(codes < 128, values, -values), np.float32)
