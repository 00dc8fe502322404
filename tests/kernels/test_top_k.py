"""The search against brute force, bit for bit, above all on rows that strain the screen's error bound."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.searches import assert_same_answer, brute_force

from ragbag.core.description import DTYPES
from ragbag.core.ragged import as_ragged
from ragbag.kernels.table import PackedTable
from ragbag.kernels.top_k import Search, search_table
from ragbag.quant.tables import quantize_table

every_format = pytest.mark.parametrize("dtype", DTYPES)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def pack(rows, dtype):
    return quantize_table(rows, dtype, name="t")


def check(table, queries, k, threads=1):
    queries = np.asarray(queries, np.float32)
    found = search_table(table, [Search(queries, k), Search(queries, k, cosine=True)], threads)
    for cosine, got in enumerate(found):
        assert_same_answer(got, brute_force(table.dequantize(), queries, k, cosine=cosine))


@every_format
@given(
    rows=st.sampled_from([1, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 400]),
    dim=st.integers(1, 70),
    count=st.integers(1, 9),
    k=st.sampled_from([1, 2, 10, 64, 1000]),
    seed=st.integers(0, 1000),
)
def test_any_shape_matches_brute_force(isa, dtype, rows, dim, count, k, seed):
    check(pack(normal(seed, rows, dim), dtype), normal(seed + 1, count, dim), k)


HARD_ROWS = {
    "near copies": lambda x: x[0] + x * 1e-6,
    "near copies at every size": lambda x: x[0] * np.abs(x[:, :1]),
    "copies": lambda x: x[np.arange(len(x)) % 7],
    "a large offset": lambda x: 100 + x * 1e-3,
    "one loud column": lambda x: np.where(np.arange(x.shape[1]) == 3, 500, x * 0.01),
    "mostly zero rows": lambda x: -np.abs(x) * (x[:, :1] > 1),
    "few values": lambda x: np.sign(x),
    "rising": lambda x: x[0] * np.linspace(0.999, 1, len(x))[:, None],
    "tiny": lambda x: x * 1e-5,
}


@every_format
@pytest.mark.parametrize("kind", HARD_ROWS)
def test_close_scores_are_ranked_exactly(isa, dtype, kind):
    rows = HARD_ROWS[kind](normal(2, 500, 37))
    queries = normal(3, 6, 37)
    queries[0], queries[1], queries[2], queries[3, 3] = rows[0], -rows[0], 1, 1e5
    check(pack(rows, dtype), queries, 5)


@every_format
def test_a_winner_decided_by_the_querys_small_entries_is_found(isa, dtype):
    # Cut to 16 bits, all entries but the first are zero, so the screen sees only ties.
    rows = np.random.default_rng(4).integers(0, 16, (600, 40)).astype(np.float32)
    rows[:, 0], rows[:, 1] = 15, 0
    check(pack(rows, dtype), [[1] + [2e-5] * 39], 3)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize("row_size", [1e-42, 1e-30, 1e-12, 1, 1e12, 1e30, 1e37, "mixed"])
def test_rows_and_queries_of_any_size(isa, dtype, row_size):
    sizes = 10.0 ** np.random.default_rng(5).uniform(-44, 37, (200, 1)) if row_size == "mixed" else row_size
    queries = normal(6, 6, 20) * np.array([[1e-43], [1e-25], [1], [1e25], [1e37], [0]])
    check(pack(normal(7, 200, 20) * sizes, dtype), queries, 4)


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_negative_scales_from_other_tools(isa, dtype):
    table = pack(normal(8, 300, 16), dtype)
    table.data[::2, -5 if dtype == "int8" else -3] ^= 0x80
    check(table, normal(9, 5, 16), 5)


@every_format
@pytest.mark.parametrize("dim", [1000, 16384, 16385])
def test_wide_rows_of_top_codes_do_not_wrap(isa, dtype, dim):
    rows = np.ones((70, dim), np.float32) * np.linspace(1, 2, 70)[:, None]
    rows[:, 0] = 0
    check(pack(rows, dtype), [np.ones(dim), -np.ones(dim)], 2)


@pytest.mark.parametrize(("count", "threads"), [(2, 2), (2, 5), (70, 2)])
def test_threads_change_nothing(isa, count, threads):
    table = pack(normal(10, 3000, 128)[np.arange(9000) % 3000], "int8")
    search = Search(normal(11, count, 128), 4)
    assert_same_answer(search_table(table, [search], threads)[0], search_table(table, [search])[0])
    check(table, search.queries[:1], 4, threads)


def test_many_queries_are_shared_among_threads(isa):
    check(pack(normal(12, 100, 8), "int4"), normal(13, 300, 8), 3, threads=2)


@every_format
def test_exclusions_and_the_padding_id_are_left_out(isa, dtype):
    table, queries = pack(normal(14, 90, 12), dtype), normal(15, 4, 12)
    best = brute_force(table.dequantize(), queries, 3)[0].reshape(4, 3).tolist()
    exclude = [best[0] * 2, [], list(range(88, 0, -1)), list(range(90))]
    padding = best[1][0]
    (got,) = search_table(table, [Search(queries, 5, False, as_ragged(exclude, "exclude"), padding)])
    wanted = brute_force(table.dequantize(), queries, 5, exclude=[[*ids, padding] for ids in exclude])
    assert_same_answer(got, wanted)
    assert got.lengths.tolist() == [5, 5, 2, 0]


@every_format
@pytest.mark.parametrize(("rows", "dim"), [(1, 1), (64, 1), (64, 3), (65, 5), (128, 16)])
def test_nothing_past_the_table_is_read(isa, dtype, rows, dim):
    source = pack(normal(16, rows, dim), dtype).data
    size = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    data = memory[size - source.nbytes : size].reshape(source.shape)
    data[:] = source
    check(PackedTable(data, dtype, dim), normal(17, 2, dim), 3)
