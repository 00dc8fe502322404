"""Turns what callers pass (lists, numpy, torch) into plain arrays, refusing anything lossy."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.errors import InvalidRequest

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.signedinteger[Any]]
Bytes: TypeAlias = NDArray[np.uint8]

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_INT64_MAX = 2**63 - 1


def is_array(value: object) -> bool:
    return hasattr(value, "ndim") and hasattr(value, "dtype")


def to_numpy(value: Any, what: str) -> NDArray[Any]:
    """A numpy view of `value` where one exists, else a copy."""
    if type(value) is np.ndarray:
        return value
    if np.ma.isMaskedArray(value):
        raise InvalidRequest(f"{what}: a masked array would lose its mask. Pass a plain array.")
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if value.is_floating_point() and str(value.dtype)[6:] not in ("float16", "float32", "float64"):
                value = value.float()  # numpy has no bfloat16 or float8
            return np.asarray(value.numpy())
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"{what}: cannot be read as an array ({error}).") from None


def as_int_array(value: Any, what: str) -> Ints:
    """An int32 or int64 array of any shape and stride."""
    array = to_numpy(value, what)
    if array.dtype in (_INT32, _INT64):
        return array
    if array.dtype.kind not in "iu":
        if array.size:
            raise InvalidRequest(f"{what} must be integers, not {array.dtype}.")
        return np.empty(array.shape, np.int64)
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() > _INT64_MAX:
        raise _too_wide(what, int(array.max()))
    return array.astype(np.int32 if array.itemsize < 4 else np.int64)


def as_ints(value: Any, what: str) -> Ints:
    """A flat, contiguous, aligned int32 or int64 array."""
    if type(value) is np.ndarray and value.ndim == 1 and (value.dtype is _INT64 or value.dtype is _INT32):
        return plain(value)
    if isinstance(value, list | tuple):
        return _ints_from_list(value, what)
    array = as_int_array(value, what)
    if array.ndim != 1:
        raise InvalidRequest(f"{what} must be flat, but have shape {array.shape}.")
    return plain(array)


def as_floats(value: Any, what: str) -> Floats:
    """A contiguous, aligned float32 array. Values past float32 become infinite, for the caller to refuse."""
    array = to_numpy(value, what)
    if array.dtype != np.float32:
        if array.dtype.kind not in "fiu" and array.size:
            raise InvalidRequest(f"{what} must be real numbers, not {array.dtype}.")
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, order="C")
    return plain(array)


def as_int(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise InvalidRequest(f"{what} must be an integer, not {type(value).__name__}.")
    return int(value)


def plain(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, or a copy of it, in the layout that native code reads."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def require_finite(array: Floats, what: str) -> None:
    finite = np.isfinite(array)
    if not finite.all():
        position = [int(i) for i in np.argwhere(~finite)[0]]
        where = position[0] if len(position) == 1 else position
        raise InvalidRequest(f"{what}: {array[tuple(position)]} at position {where} is not a finite float32.")


def _ints_from_list(items: list[Any] | tuple[Any, ...], what: str) -> Ints:
    # numpy would read True as 1, so the types are checked first.
    if not set(map(type, items)) <= {int}:
        items = [item.item() if is_array(item) and item.ndim == 0 else item for item in items]
        for position, item in enumerate(items):
            if isinstance(item, bool) or not isinstance(item, int):
                raise InvalidRequest(
                    f"{what} must be integers, but position {position} holds a {type(item).__name__}."
                )
    try:
        return np.array(items, dtype=np.int64)
    except OverflowError:
        raise _too_wide(what, max(items, key=abs)) from None


def _too_wide(what: str, value: int) -> InvalidRequest:
    shown = value if value.bit_length() <= 256 else f"a {value.bit_length()}-bit number"
    return InvalidRequest(f"{what}: {shown} is out of range for a signed 64-bit integer.")
