"""`gather`, with torch.gather's meaning and a choice of algorithm."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints, as_int
from ragbag.core.errors import InvalidRequest, one_of
from ragbag.kernels import _native
from ragbag.kernels.cpu import MAX_THREADS, resolve_threads
from ragbag.kernels.operands import as_index, as_values, changed_in_use, check_index, like, native_machine

ALGORITHMS = ("auto", "sparse", "dense", "rows")
_VARIABLE = "RAGBAG_GATHER_ALGORITHM"


def gather(x: Any, dim: int, index: Any, *, algorithm: str = "auto", threads: int | None = None) -> Any:
    """Picks values along `dim`: for dim 1, `out[i, j, k] = x[i, index[i, j, k], k]`.

    The result has the shape of `index`, and is a tensor if `x` is one, else a numpy array. `algorithm` is
    "sparse" (a load an element), "dense" (compare and select over the whole axis), "rows" (a copy a row, for
    an index that repeats along the axes after `dim`) or "auto". That takes the algorithm in
    RAGBAG_GATHER_ALGORITHM, else the fastest by estimate. A named one is used or refused, never swapped.
    """
    return gather_and_name(x, dim, index, algorithm, threads)[0]


def gather_and_name(
    x: Any, dim: int, index: Any, algorithm: str = "auto", threads: int | None = None
) -> tuple[Any, str]:
    """The result, and the algorithm that made it."""
    # A small gather takes a few microseconds in all, so the usual arguments skip the full checks.
    usual_threads = threads is None or (type(threads) is int and 1 <= threads <= MAX_THREADS)
    if (
        usual_threads
        and type(dim) is int
        and -64 <= dim < 64
        and type(algorithm) is str
        and algorithm in ALGORITHMS
    ):
        answer: tuple[Any, str] | None = _native.gather(x, dim, index, algorithm, native_machine(), threads)
        if answer is not None:
            return answer
    threads = resolve_threads(threads)
    if one_of("algorithm", algorithm, ALGORITHMS) == "auto":
        algorithm = one_of(_VARIABLE, os.environ.get(_VARIABLE) or "auto", ALGORITHMS)
    source, positions = as_values(x, "x"), as_index(index, "index")
    axis = _axis(dim, max(source.ndim, 1))
    if not positions.size:  # as in torch, an empty index may have any shape
        return like(x, np.empty(positions.shape, source.dtype)), algorithm
    _check_shapes(source, axis, positions)
    answer = _native.gather(source, axis, positions, str(algorithm), native_machine(), threads)
    if not answer:
        raise _fault(np.atleast_1d(source).shape[axis], axis, positions, algorithm)
    return like(x, answer[0]), answer[1]


def _axis(dim: int, axes: int) -> int:
    if not -axes <= as_int(dim, "dim") < axes:
        raise InvalidRequest(f"dim must be from {-axes} to {axes - 1} for this x.")
    return int(dim) % axes


def _check_shapes(source: NDArray[Any], dim: int, index: Ints) -> None:
    shapes = f"index has shape {index.shape} and x has {source.shape}"
    if max(index.ndim, 1) != max(source.ndim, 1):
        raise InvalidRequest(f"{shapes}, but they must have the same number of axes.")
    for axis, (wanted, size) in enumerate(zip(index.shape, source.shape, strict=False)):
        if axis != dim and wanted > size:
            raise InvalidRequest(f"{shapes}, but index may be larger only along dim {dim}.")


def _fault(choices: int, dim: int, index: Ints, algorithm: str) -> InvalidRequest:
    check_index(index, choices, "index", f"dim {dim} of x")
    remedy = f'Use "sparse", or "auto" with {_VARIABLE} unset.'
    if algorithm == "dense" and choices > _native.MAX_DENSE_CHOICES:
        return InvalidRequest(
            f'algorithm "dense" reads the whole axis for each element, and takes an axis of up to '
            f"{_native.MAX_DENSE_CHOICES}, but dim {dim} of x has size {choices}. {remedy}"
        )
    if algorithm == "rows":
        firsts = tuple(slice(1 if axis > dim else None) for axis in range(index.ndim))
        differs = index != index[firsts]
        if differs.any():
            position = [int(i) for i in np.unravel_index(np.argmax(differs), index.shape)]
            return InvalidRequest(
                f'algorithm "rows" needs an index that repeats along the axes after dim {dim}, '
                f"but it changes at position {position}. {remedy}"
            )
    return changed_in_use("index")
