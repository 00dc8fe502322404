"""How far quantized values lie from the originals. Sums run in float64, so no finite float32 overflows."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats

Doubles = NDArray[np.float64]

# For each format: its number of steps, and the rounding of its stored floats, relative and absolute.
# Other tools keep an int8 row's scale and bias as fp16, so int8 is allowed that much.
_FORMAT_PRECISION = {
    "fp32": (0, 2.0**-21, 0.0),
    "fp16": (0, 2.0**-11, 2.0**-25),
    "int8": (255, 2.0**-9, 1e-8),
    "int4": (15, 2.0**-9, 2.0**-20),
}


class RelativeError:
    """The relative L2 error, |actual - expected| / |expected|, of arrays that arrive in pieces."""

    def __init__(self) -> None:
        self._wrong = 0.0
        self._whole = 0.0

    def add(self, expected: Floats, actual: Floats) -> tuple[Doubles, Doubles]:
        """Takes (rows, dim) arrays. Returns each row's squared error and squared length."""
        exact = expected.astype(np.float64)
        wrong, whole = squared_lengths(actual - exact), squared_lengths(exact)
        self._wrong += float(wrong.sum())
        self._whole += float(whole.sum())
        return wrong, whole

    @property
    def value(self) -> float:
        return float(root_ratio(self._wrong, self._whole))


def relative_error(expected: Floats, actual: Floats) -> float:
    error = RelativeError()
    error.add(expected, actual)
    return error.value


def squared_lengths(rows: NDArray[Any]) -> Doubles:
    return np.asarray(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))


def root_ratio(wrong: Any, whole: Any) -> Doubles:
    """sqrt(wrong / whole), where an exact zero has no error and a NaN has an infinite one."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = np.sqrt(np.divide(wrong, whole))
    return np.where(np.equal(wrong, 0), 0.0, np.where(np.isnan(ratio), math.inf, ratio))


def cosines(wrong: Doubles, whole: Doubles, actual: Floats) -> Doubles:
    """Each row's cosine with its original, from what `RelativeError.add` returned. Two zero rows agree."""
    own = squared_lengths(actual)
    with np.errstate(divide="ignore", invalid="ignore"):
        cosine = (whole + own - wrong) / (2 * np.sqrt(whole * own))
    return np.where(wrong == 0, 1.0, np.where(np.isfinite(cosine), cosine, 0.0).clip(-1, 1))


def explainable_error(rows: Floats, dtype: str) -> Doubles:
    """For each row, the most L2 error that storing it as `dtype` can cause.

    That is the error of an even grid from its minimum to its maximum, which a range search only improves on,
    plus the rounding of the stored floats. A row that is further off was not made from this one.
    """
    steps, relative, absolute = _FORMAT_PRECISION[dtype]
    low, high = rows.min(axis=1).astype(np.float64), rows.max(axis=1).astype(np.float64)
    error: Doubles = math.sqrt(rows.shape[1]) * (relative * np.maximum(-low, high) + absolute)
    if steps:
        step = (high - low) / steps
        places = rows - low[:, None]
        places /= np.where(step > 0, step, 1.0)[:, None]
        places -= np.rint(places)
        error += step * np.sqrt(squared_lengths(places))
    return error


def top_hits(expected: NDArray[Any], actual: NDArray[Any], k: int) -> tuple[int, int]:
    """How many of each row's k best by `actual` are among its k best by `expected`, and of how many.

    A tie in `expected` counts as a hit.
    """
    bar = np.partition(expected, -k, axis=1)[:, -k, None]
    chosen = np.argsort(-actual, axis=1, kind="stable")[:, :k]
    return int((np.take_along_axis(expected, chosen, axis=1) >= bar).sum()), chosen.size
