"""A layer's weights, packed for the active ISA. csrc/matmul/kernels.h gives the layout."""

from typing import Any

from numpy.typing import NDArray

from ragbag.core.arrays import Floats, plain
from ragbag.kernels import _native
from ragbag.kernels.table import allocate


def pack_matrix(weights: NDArray[Any], scales: Floats | None, *, reduce_range: bool) -> Any:
    """`weights` is (outputs, inputs): float32, or int8 codes with a scale for each output."""
    storage = allocate(_native.matrix_bytes(*weights.shape, scales is not None))
    if scales is None:
        return _native.pack_fp32(storage, plain(weights))
    return _native.pack_int8(storage, plain(weights), plain(scales), reduce_range)
