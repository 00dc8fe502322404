"""The grouped operators against numpy, on every ISA. test_operators_on_tensors.py has torch."""

import numpy as np
import pytest

from ragbag import InvalidRequest
from ragbag.kernels import group_index_add, group_index_select

DTYPES = ["u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
# On both sides of every width at which the kernel changes.
WIDTHS = [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 300]
T = np.array([[1, 10], [2, 20], [3, 30], [4, 40]], np.float32)


def values(rng, shape, dtype):
    numbers = rng.random(shape) * 250
    return (numbers * (1 - 2j) if dtype[0] == "c" else numbers).astype(dtype)


def mixed_group(dtypes, rows=9, count=40):
    rng = np.random.default_rng(0)
    arrays = [values(rng, (rows, width), dtype) for width in WIDTHS for dtype in dtypes]
    indices = [rng.integers(rows, size=count + i % 3).astype(["i4", "i8"][i % 2]) for i in range(len(arrays))]
    updates = [values(rng, a[i].shape, a.dtype.str[1:]) for a, i in zip(arrays, indices, strict=True)]
    return arrays, indices, updates


def added(array, index, update):
    result = array.astype(np.float32 if array.dtype == np.float16 else array.dtype)
    np.add.at(result, index, update)
    return result.astype(array.dtype)


def assert_all_equal(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


def check_both(arrays, indices, updates, **options):
    assert_all_equal(
        group_index_select(arrays, indices, **options), map(np.ndarray.__getitem__, arrays, indices)
    )
    assert_all_equal(
        group_index_add(arrays, indices, updates, **options), map(added, arrays, indices, updates)
    )


def test_every_width_and_dtype_in_one_call(isa):
    check_both(*mixed_group(DTYPES))


def test_threads_keep_the_order_of_repeated_ids():
    check_both(*mixed_group(["f4"], count=2500), threads=3)


def test_inputs_are_unchanged_and_results_are_new():
    array, update = T.copy(), np.ones((3, 2), np.float32)
    (result,) = group_index_add([array], [[1, 1, 3]], [update])
    assert result.tolist() == [[1, 10], [4, 22], [3, 30], [5, 41]]
    np.testing.assert_array_equal(array, T)
    assert not np.shares_memory(group_index_add([array], [[]], [update[:0]])[0], array)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[::2],
        lambda a: a[::-1],
        lambda a: a[:, 1:3],
        lambda a: a[:, 0, 0],
        lambda a: a[..., ::2],
        lambda a: a.transpose(0, 2, 1),
        lambda a: np.broadcast_to(a[:1], a.shape),
    ],
)
def test_views_of_any_stride(isa, view):
    array = view(np.arange(8 * 4 * 6, dtype=np.float32).reshape(8, 4, 6))
    index = np.array([3, 9, 0, 9, 3, 9])[::2]
    check_both([array], [index], [array[:3]])
    check_both([array], [index.copy()], [array[:3]])


def test_empty_groups_indices_and_arrays():
    nothing = np.zeros(0, np.int64)
    check_both([], [], [])
    check_both([T, T[:0]], [nothing, nothing], [T[:0], T[:0]])


def test_lists_and_generators_are_accepted():
    results = group_index_select((a for a in (T, [5, 6])), [np.array([3], np.uint8), (1, 1)])
    assert [result.tolist() for result in results] == [[[4, 40]], [6, 6]]


@pytest.mark.parametrize("bad", [4, -1, 2**32])
@pytest.mark.parametrize("width", [0, 2, 100])
def test_an_id_out_of_range_is_named(isa, bad, width):
    arrays, indices = [T, np.zeros((4, width))], [np.array([0]), np.array([0, bad])]
    message = rf"indices\[1\]: {bad} at position 1 is out of range for the rows of arrays\[1\], of size 4"
    with pytest.raises(InvalidRequest, match=message):
        group_index_select(arrays, indices)
    with pytest.raises(InvalidRequest, match=message):
        group_index_add(arrays, indices, [T[:1], np.zeros((2, width))])


@pytest.mark.parametrize(
    ("arrays", "index", "update", "message"),
    [
        ([T, T], [0], T[:1], "there are 2 arrays, 1 indices, 1 updates"),
        (T, [0], T[:1], "arrays must be a list of arrays, not one ndarray"),
        (None, [0], T[:1], "arrays must be a list of arrays"),
        ({"t": T}, [0], T[:1], "must hold numbers"),
        ([np.array(1.0)], [0], T[:1], "has no rows"),
        ([T], [[0]], T[:1], r"indices\[0\] must be flat"),
        ([T], [0.0], T[:1], "must be integers"),
        ([T], [0], T[:2], r"has shape \(2, 2\), but must be \(1, 2\)"),
        ([T], [0], T[:1].reshape(1, 1, 2), r"but must be \(1, 2\)"),
        ([T], [0], T[:1].astype(np.int32), r"updates\[0\] is int32, but arrays\[0\] is float32"),
        ([T > 0], [0], T[:1] > 0, "is bool, which cannot be added to"),
    ],
)
def test_bad_arguments_are_refused(arrays, index, update, message):
    with pytest.raises(InvalidRequest, match=message):
        group_index_add(arrays, [np.array(index)], [update])
