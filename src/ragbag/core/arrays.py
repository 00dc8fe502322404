"""Turns what callers pass (lists, numpy, torch) into plain arrays, refusing anything lossy."""

import math
from collections.abc import Sequence
from itertools import chain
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


def is_freed(tensor: Any) -> bool:
    """FSDP and offloading free a tensor's storage but keep its shape. Its `numpy()` then reads garbage."""
    try:
        return not tensor.untyped_storage().nbytes() and tensor.numel() > 0
    except (AttributeError, RuntimeError):  # it has no plain storage
        return False


def viewed(value: Any) -> Any:
    """A plain torch tensor as numpy, at a fraction of `to_numpy`'s cost. Anything else stays as it is."""
    if type(value).__name__ != "Tensor":
        return value
    try:
        return value.numpy()
    except (AttributeError, TypeError, RuntimeError):
        return value


def to_numpy(value: Any, what: str) -> NDArray[Any]:
    """A numpy view of `value` where one exists, else a copy."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach") and is_freed(value):
        raise InvalidRequest(f"{what}: the tensor's storage has been freed. Gather or load it first.")
    value = viewed(value)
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
        raise too_wide(what, int(array.max()))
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


def array_from_lists(items: Sequence[Any], what: str) -> NDArray[Any]:
    """Nested lists as an array of their own type. numpy alone would read True among ids as 1."""
    array = to_numpy(items, what)
    kind = array.dtype.kind
    if kind == "b" or not array.size or (kind == "f" and not np.abs(array).max() >= 2**63):
        return array
    for _ in range(array.ndim - 1):
        items = list(chain.from_iterable(items))
    types = set(map(type, items))
    if kind not in "iuf":
        require_numbers(items, what, array.shape)
    if kind in "iu" and bool in types:
        raise InvalidRequest(f"{what} must be integers or bools, not both. Give its values one type.")
    if kind in "iu" or types == {int}:
        return _ints_from_list(list(items), what).reshape(array.shape)
    return array


def require_numbers(items: Sequence[Any], what: str, shape: tuple[int, ...]) -> None:
    """Names the first of an array's flat `items` that is missing, or else the first that is no number."""
    # The text around a gap may be keys, which are no fault. pandas marks a gap in text with NaN.
    for position, item in enumerate(items):
        if item is None or (isinstance(item, float) and math.isnan(item)):
            raise InvalidRequest(
                f"{what}: position {place_in(shape, position)} holds {item}. Fill in missing values as in "
                "training."
            )
    for position, item in enumerate(items):
        if not isinstance(item, int | float | np.integer | np.floating | np.bool_) and not is_array(item):
            where = place_in(shape, position)
            raise InvalidRequest(
                f"{what} must hold real numbers, but position {where} holds {_described(item)}"
            )


def place_in(shape: tuple[int, ...], position: int) -> int | list[int]:
    """A flat position, as messages give it."""
    return [int(i) for i in np.unravel_index(position, shape)] if len(shape) > 1 else position


def _described(item: object) -> str:
    if isinstance(item, str | bytes):
        return "text. Turn it into numbers as in training."
    return f"a {type(item).__name__}. Convert it to an int or a float."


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
        raise too_wide(what, max(items, key=abs)) from None


def too_wide(what: str, value: int) -> InvalidRequest:
    shown = value if value.bit_length() <= 256 else f"a {value.bit_length()}-bit number"
    return InvalidRequest(f"{what}: {shown} is out of range for a signed 64-bit integer.")
