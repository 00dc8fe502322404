"""What gather and the grouped operators share.

Native code reads ordinary arrays and tensors in place, and answers None to anything else. The operator then
converts its arguments here, which also finds and words any fault, and asks again.
"""

import sys
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints, as_int_array, as_ints, to_numpy
from ragbag.core.errors import InvalidRequest
from ragbag.kernels import _native
from ragbag.kernels.cost import machine_rates, threads_for
from ragbag.kernels.cpu import resolve_threads

_LARGEST_ITEM = 16
# The kernel that measures the flop rate spends about an instruction on this many flops in each lane.
_FLOPS_PER_INSTRUCTION = 0.6


@cache
def native_machine() -> Any:
    rates = machine_rates()
    return _native.Machine(
        rates.flops_per_second / _native.vector_lanes() / _FLOPS_PER_INSTRUCTION,
        rates.cache_bytes_per_second,
        rates.memory_bytes_per_second,
        rates.cache_bytes,
        lambda seconds, limit: threads_for(seconds, resolve_threads(limit)),
    )


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_values(value: Any, what: str) -> NDArray[Any]:
    """An aligned array in native byte order. A float that numpy lacks comes as integers of its size."""
    if is_tensor(value):
        if value.is_quantized:
            raise InvalidRequest(f"{what} is a quantized tensor. Pass its dequantize() or int_repr().")
        value = value.detach().resolve_conj().resolve_neg()
        if lacks_numpy_dtype(value):
            value = value.view(getattr(sys.modules["torch"], f"int{8 * value.element_size()}"))
    array = to_numpy(value, what)
    if array.dtype.kind not in "biufc" or array.itemsize > _LARGEST_ITEM:
        raise InvalidRequest(f"{what} must hold numbers of up to 16 bytes, or bools, not {array.dtype}.")
    return _readable(array)


def lacks_numpy_dtype(value: Any) -> bool:
    return is_tensor(value) and str(value.dtype).startswith(
        ("torch.bfloat", "torch.float8", "torch.complex32")
    )


def like(original: Any, result: NDArray[Any]) -> Any:
    """Undoes `as_values` on a result."""
    if not is_tensor(original):
        return result
    tensor = sys.modules["torch"].from_numpy(result)
    return tensor.view(original.dtype) if lacks_numpy_dtype(original) else tensor


def as_index(value: Any, what: str) -> Ints:
    if isinstance(value, list | tuple):
        # numpy would read a True among integers as 1.
        items = np.array(value, dtype=object)
        return as_ints(list(items.flat), what).reshape(items.shape)
    return _readable(as_int_array(value, what))


def _readable(array: NDArray[Any]) -> NDArray[Any]:
    # The view drops an explicit byte order, even the native one.
    readable: NDArray[Any] = np.require(array, array.dtype.type, "A").view(array.dtype.type)
    return readable


def check_index(index: Ints, size: int, what: str, axis: str) -> None:
    if index.size and (index.min() < 0 or index.max() >= size):
        position = [int(i) for i in np.unravel_index(np.argmax((index < 0) | (index >= size)), index.shape)]
        where = position[0] if len(position) == 1 else position
        raise InvalidRequest(
            f"{what}: {index[tuple(position)]} at position {where} is out of range "
            f"for {axis}, of size {size}."
        )


def changed_in_use(what: str) -> InvalidRequest:
    return InvalidRequest(f"{what} changed while in use. Do not write to an array during a call.")
