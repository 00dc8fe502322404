"""Small models built straight from arrays, and bags computed the slow, exact way."""

import numpy as np

from ragbag import Feature
from ragbag.formats.parts import ModelParts
from ragbag.quant.tables import quantize_table
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions

T = np.array([[1, 10], [2, 20], [3, 30], [4, 40]], np.float32)

# Makes every call look long enough to be split among all of the model's threads.
ALWAYS_THREADED = {op: {"flops": 1e12} for op in ("ragged_gather", "ragged_gather_reduce")}


def model_of(tables, dtype="fp32", features=None, **options):
    """`tables` holds arrays, or tables that are already packed."""
    packed = {
        name: quantize_table(table, dtype, name=name) if isinstance(table, np.ndarray) else table
        for name, table in tables.items()
    }
    own = {name: Feature(name) for name in tables}
    return Model(ModelParts(packed, own | (features or {}), {}, "test"), RunOptions(**options))


def fma(a, b, c):
    """a * b + c with one rounding, in float32."""
    product, addend = np.float64(a) * np.float64(b), np.float64(c)
    total = product + addend
    late = total - product
    error = (product - (total - late)) + (addend - late)
    # Rounding the inexact sum to odd first keeps the second rounding from being wrong.
    even = (total.view(np.int64) & 1 == 0) & (error != 0)
    return np.where(even, np.nextafter(total, np.copysign(np.inf, error)), total).astype(np.float32)


def pool_exactly(rows, bags, pooling, padding_id=None):
    """The bits that the kernels promise: float32 steps in id order. Skips ids that are out of range."""
    lengths = [1] * len(bags.values) if pooling == "none" else bags.lengths
    out = np.zeros((len(lengths), rows.shape[1]), np.float32)
    end = 0
    for bag, length in enumerate(lengths):
        start, end = end, end + length
        kept = [
            i for i in range(start, end) if 0 <= bags.values[i] < len(rows) and bags.values[i] != padding_id
        ]
        for i in kept:
            row = rows[bags.values[i]]
            if pooling == "max":
                out[bag] = row if i == kept[0] else np.where(row > out[bag], row, out[bag])
            else:
                out[bag] = out[bag] + row if bags.weights is None else fma(bags.weights[i], row, out[bag])
        if pooling == "mean" and kept:
            out[bag] /= np.float32(len(kept))
    return out


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype == np.float32
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))
