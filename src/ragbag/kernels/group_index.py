"""Selects rows of many arrays, or adds to them, in one call."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints, as_floats, is_array, plain
from ragbag.core.errors import InvalidRequest
from ragbag.kernels import _native
from ragbag.kernels.cpu import resolve_threads
from ragbag.kernels.operands import (
    as_index,
    as_values,
    changed_in_use,
    check_index,
    is_tensor,
    lacks_numpy_dtype,
    like,
    native_machine,
)


def group_index_select(
    arrays: Iterable[Any], indices: Iterable[Any], *, threads: int | None = None
) -> list[Any]:
    """`[array[index] for array, index in zip(arrays, indices)]`, for flat indices from 0 up.

    The arrays may differ in shape and dtype. Each result is a tensor if its array is one, else a numpy array.
    """
    arrays, indices = _groups(threads, arrays=arrays, indices=indices)
    results: list[Any] | None = _native.group_index_select(arrays, indices, native_machine(), threads)
    if results is not None:
        return results
    sources, ids = _rows_and_ids(arrays, indices)
    selected = _unless_changed(_native.group_index_select(sources, ids, native_machine(), threads))
    return list(map(like, arrays, selected))


def group_index_add(
    arrays: Iterable[Any], indices: Iterable[Any], updates: Iterable[Any], *, threads: int | None = None
) -> list[Any]:
    """Copies of the arrays with `update[i]` added to row `index[i]`, as `torch.index_add` on dim 0 gives.

    An update has its array's dtype and row shape. The updates of a repeated id add up in their order, and
    16-bit floats are summed in float32 and rounded once.
    """
    arrays, indices, updates = _groups(threads, arrays=arrays, indices=indices, updates=updates)
    results: list[Any] | None = _native.group_index_add(arrays, indices, updates, native_machine(), threads)
    if results is not None:
        return results
    sources, ids = _rows_and_ids(arrays, indices)
    addends = [_update(i, arrays[i], updates[i], sources[i], len(ids[i])) for i in range(len(arrays))]
    starts, steps = tuple(map(_widened, arrays, sources)), tuple(map(_widened, updates, addends))
    sums = _unless_changed(_native.group_index_add(starts, ids, steps, native_machine(), threads))
    return list(map(_narrowed, arrays, sources, sums))


def _groups(threads: int | None, **groups: Iterable[Any]) -> list[tuple[Any, ...]]:
    if threads is not None:
        resolve_threads(threads)
    for name, group in groups.items():
        # One array would be taken apart into rows, each then read as an array of its own.
        if not isinstance(group, Iterable) or (name == "arrays" and is_array(group)):
            raise InvalidRequest(f"{name} must be a list of arrays, not one {type(group).__name__}.")
    tuples = [tuple(group) for group in groups.values()]
    if len(set(map(len, tuples))) > 1:
        counts = ", ".join(f"{len(group)} {name}" for name, group in zip(groups, tuples, strict=True))
        raise InvalidRequest(f"there are {counts}. Give as many of each.")
    return tuples


def _rows_and_ids(
    arrays: tuple[Any, ...], indices: tuple[Any, ...]
) -> tuple[tuple[NDArray[Any], ...], tuple[Ints, ...]]:
    sources = tuple(_rows(array, f"arrays[{i}]") for i, array in enumerate(arrays))
    ids = tuple(plain(as_index(index, f"indices[{i}]")) for i, index in enumerate(indices))
    for i, (source, index) in enumerate(zip(sources, ids, strict=True)):
        if index.ndim > 1:
            raise InvalidRequest(f"indices[{i}] must be flat, but has shape {index.shape}.")
        check_index(index, len(source), f"indices[{i}]", f"the rows of arrays[{i}]")
    return sources, tuple(np.atleast_1d(index) for index in ids)


def _rows(value: Any, what: str) -> NDArray[Any]:
    array = as_values(value, what)
    if not array.ndim:
        raise InvalidRequest(f"{what} is a single number, and has no rows.")
    return array if array[:1].flags.c_contiguous else array.copy(order="C")


def _update(i: int, array: Any, update: Any, source: NDArray[Any], count: int) -> NDArray[Any]:
    addend = _rows(update, f"updates[{i}]")
    dtype, own = _dtype_name(array, source), _dtype_name(update, addend)
    if dtype == "bool" or dtype.startswith(("float8", "float128", "complex32")):
        raise InvalidRequest(f"arrays[{i}] is {dtype}, which cannot be added to. Convert it first.")
    if addend.shape != (count, *source.shape[1:]):
        raise InvalidRequest(
            f"updates[{i}] has shape {addend.shape}, but must be {(count, *source.shape[1:])}: "
            f"one row of arrays[{i}] for each id."
        )
    if own != dtype:
        raise InvalidRequest(f"updates[{i}] is {own}, but arrays[{i}] is {dtype}. Convert one of them.")
    return addend


def _dtype_name(original: Any, converted: NDArray[Any]) -> str:
    return str(original.dtype).removeprefix("torch.") if lacks_numpy_dtype(original) else converted.dtype.name


def _widened(original: Any, converted: NDArray[Any]) -> NDArray[Any]:
    if lacks_numpy_dtype(original):
        return as_floats(original, "a bfloat16 tensor")
    return converted.astype(np.float32, order="C") if converted.dtype == np.float16 else converted


def _narrowed(original: Any, converted: NDArray[Any], total: NDArray[Any]) -> Any:
    if is_tensor(original):
        return sys.modules["torch"].from_numpy(total).to(original.dtype)
    return total.astype(converted.dtype, copy=False)


def _unless_changed(results: list[Any] | None) -> list[Any]:
    if results is None:
        raise changed_in_use("an index")
    return results
