"""gather against numpy, on every ISA. test_operators_on_tensors.py compares it with torch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragbag import InvalidRequest, kernels
from ragbag.kernels import cpu, gather
from ragbag.kernels.gathering import gather_and_name

ALGORITHMS = ["auto", "sparse", "dense", "rows"]
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
X = np.arange(2 * 5 * 40, dtype=np.float32).reshape(2, 5, 40)


def expected(x, dim, index):
    where = list(np.indices(index.shape))
    where[dim] = index
    return x[tuple(where)]


def rows_index(x, count, dtype=np.int64):
    """An index on dim 1 that is expanded along the last axis."""
    ids = np.random.default_rng(0).integers(x.shape[1], size=(len(x), count, 1)).astype(dtype)
    return np.broadcast_to(ids, (len(x), count, x.shape[2]))


LAYOUTS = {
    "contiguous": np.ascontiguousarray,
    "as it is": lambda a: a,
    "transposed": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "spaced": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
}


def test_the_package_exports_five_operators():
    assert kernels.__all__ == [
        "embedding_bag",
        "estimate_cost",
        "gather",
        "group_index_add",
        "group_index_select",
    ]
    assert all(callable(getattr(kernels, name)) for name in kernels.__all__)


@every_algorithm
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8", "c16"])
@given(data=st.data())
def test_any_shape_and_layout_gives_the_same_bits(isa, algorithm, dtype, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 5]), max_size=3))
    shape.append(data.draw(st.sampled_from([1, 2, 3, 4, 7, 8, 9, 16, 17, 33, 70])))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    wanted = [data.draw(st.sampled_from([size, size, (size + 1) // 2])) for size in shape]
    wanted[dim] = data.draw(st.sampled_from([1, 4, 19]))
    rng = np.random.default_rng(shape)
    # Random bits, so NaNs of every kind must come through unchanged.
    x = np.frombuffer(rng.bytes(int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(shape)
    repeat = algorithm == "rows" or data.draw(st.booleans())
    drawn = [1 if repeat and axis > dim % len(shape) else size for axis, size in enumerate(wanted)]
    ids = rng.integers(shape[dim], size=drawn).astype(data.draw(st.sampled_from(["i4", "i8"])))
    x, index = (
        LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))](a) for a in (x, np.broadcast_to(ids, wanted))
    )
    out, used = gather_and_name(x, dim, index, algorithm)
    assert (out.dtype, out.shape) == (x.dtype, index.shape)
    assert out.tobytes() == expected(x, dim, index).tobytes()
    assert algorithm in ("auto", used)


@every_algorithm
@pytest.mark.parametrize("shape", [(3, 3, 40_001), (50, 3, 333)])
def test_work_split_among_threads_joins_up(algorithm, shape):
    x = np.random.default_rng(1).random(shape, np.float32)
    index = rows_index(x, 7).copy()
    np.testing.assert_array_equal(gather(x, 1, index, algorithm=algorithm, threads=3), expected(x, 1, index))


@every_algorithm
@pytest.mark.parametrize(
    ("bad", "dtype"), [(5, "i4"), (-1, "i4"), (-(2**31), "i4"), (5, "i8"), (2**32, "i8")]
)
def test_an_index_out_of_range_is_named(isa, algorithm, bad, dtype):
    index = rows_index(X, 3, dtype).copy()
    index[1, 2] = bad
    with pytest.raises(
        InvalidRequest, match=rf"index: {bad} at position \[1, 2, 0\] .* dim 1 of x, of size 5"
    ):
        gather(X, 1, index, algorithm=algorithm)


@pytest.mark.parametrize("column", [1, 17, 39])
def test_one_break_in_a_repeating_index_is_refused_by_rows_and_handled_by_auto(isa, column):
    index = rows_index(X, 30).copy()
    index[1, 28, column] = (index[1, 28, column] + 1) % 5
    with pytest.raises(InvalidRequest, match=rf'"rows" needs .* changes at position \[1, 28, {column}\]'):
        gather(X, 1, index, algorithm="rows")
    np.testing.assert_array_equal(gather(X, 1, index), expected(X, 1, index))


def test_rows_sees_a_break_between_the_halves_of_a_long_row():
    index = np.repeat([[0, 1]], 2**15, axis=1)
    with pytest.raises(InvalidRequest, match='"rows" needs'):
        gather(np.zeros((2, 2**16)), 0, index, algorithm="rows")


def test_dense_refuses_a_huge_axis():
    with pytest.raises(InvalidRequest, match=r'"dense" .* up to 65536, but dim 0 of x has size 65537'):
        gather(np.zeros(2**16 + 1), 0, [0], algorithm="dense")


def test_auto_follows_the_shape():
    rng = np.random.default_rng(2)
    x = np.zeros((4, 100, 256), np.float32)
    assert gather_and_name(x, 1, rows_index(x, 9))[1] == "rows"
    assert gather_and_name(x, 1, rows_index(x, 9).copy())[1] == "rows"
    assert gather_and_name(x, 1, rng.integers(100, size=x.shape))[1] == "sparse"
    tiny_axis = gather_and_name(x[0, :, :2], 1, rng.integers(2, size=(100, 64)))[1]
    assert tiny_axis == ("dense" if cpu.active_isa().startswith("avx") else "sparse")


def test_the_variable_replaces_auto_but_not_a_named_algorithm(monkeypatch):
    monkeypatch.setenv("RAGBAG_GATHER_ALGORITHM", "dense")
    assert gather_and_name(X, 1, rows_index(X, 3))[1] == "dense"
    assert gather_and_name(X.tolist(), 1, rows_index(X, 3))[1] == "dense"
    assert gather_and_name(X, 1, rows_index(X, 3), "sparse")[1] == "sparse"
    monkeypatch.setenv("RAGBAG_GATHER_ALGORITHM", "rows")
    with pytest.raises(InvalidRequest, match=r'"rows" needs .* RAGBAG_GATHER_ALGORITHM unset'):
        gather(X[0], 0, np.array([[0, 1]]))
    monkeypatch.setenv("RAGBAG_GATHER_ALGORITHM", "fastest")
    with pytest.raises(InvalidRequest, match='RAGBAG_GATHER_ALGORITHM is "fastest", but must be one of'):
        gather(X, 1, rows_index(X, 3))


@pytest.mark.parametrize(
    ("x", "index"),
    [
        ([10, 20, 30], [2, 0]),
        (np.array([10, 20, 30], ">f4"), np.array([2, 0], ">i8")),
        (np.array([10, 20, 30]), np.array([2, 0], np.uint8)),
        (np.array([10, 20, 30]), np.array([2, 0], np.uint64)),
        (np.frombuffer(b"." + np.array([10.0, 20, 30]).tobytes(), "f8", offset=1), (2, 0)),
        (np.array([10, 20, 30]), np.frombuffer(b"." + np.array([2, 0]).tobytes(), "i8", offset=1)),
    ],
)
def test_other_forms_of_input(x, index):
    assert gather(x, np.int64(0), index).tolist() == [30, 10]


def test_the_result_owns_its_memory():
    out = gather(X, 1, rows_index(X, 3))
    assert out.flags.writeable
    assert out.flags.c_contiguous
    assert not np.shares_memory(out, X)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, 3, X), {}, "index must be integers, not float32"),
        ((X[0, 0], 0, [0, True]), {}, "position 1 holds a bool"),
        ((X[0, 0], 0, np.array([True])), {}, "must be integers, not bool"),
        ((X[0], 0, [[0], [0, 1]]), {}, "position 0 holds a list"),
        ((X, 3, [[[0]]]), {}, "dim must be from -3 to 2"),
        ((X, 2**70, [[[0]]]), {}, "dim must be from -3 to 2"),
        ((X, 1.0, [[[0]]]), {}, "dim must be an integer"),
        ((X, 1, np.array([[0]])), {}, "same number of axes"),
        ((X, 1, np.zeros((3, 1, 1), int)), {}, "larger only along dim 1"),
        ((np.zeros(0), 0, np.array([0])), {"algorithm": "dense"}, "out of range for dim 0 of x, of size 0"),
        ((np.array([None]), 0, np.array([0])), {}, "x must hold numbers"),
        ((np.array(["a"]), 0, np.array([0])), {}, "x must hold numbers"),
        ((None, 0, None), {}, "x must hold numbers"),
        ((np.ma.array([1]), 0, np.array([0])), {}, "would lose its mask"),
        ((X, 1, [[[0]]]), {"algorithm": "fast"}, "must be one of auto, sparse, dense, rows"),
        ((X, 1, [[[0]]]), {"threads": 0}, "threads is 0"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(InvalidRequest, match=message):
        gather(*arguments, **options)
