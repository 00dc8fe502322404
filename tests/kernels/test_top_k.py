"""The search against brute force, bit for bit, above all on rows that strain the screen's error bound."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.searches import assert_same_answer, brute_force

from ragbag.core.description import DTYPES
from ragbag.core.masks import RowMask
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
        wanted = brute_force(table.dequantize(), queries, k, cosine=cosine)
        assert_same_answer(got, wanted)
        # A query or two take another screen than many do.
        alone = [
            search_table(table, [Search(query[None], k, bool(cosine))], threads)[0] for query in queries[:6]
        ]
        for part, whole in zip(zip(*alone, strict=True), wanted, strict=True):
            joined = np.concatenate(part)
            assert joined.tobytes() == whole[: len(joined)].tobytes()


@every_format
@given(
    rows=st.sampled_from([1, 3, 15, 16, 17, 31, 32, 33, 63, 64, 65, 130, 400]),
    dim=st.integers(1, 70) | st.sampled_from([64, 128, 131, 200]),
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
    rows = HARD_ROWS[kind](normal(2, 400, 131))
    queries = normal(3, 6, 131)
    queries[0], queries[1], queries[2], queries[3, 3] = rows[0], -rows[0], 1, 1e5
    check(pack(rows, dtype), queries, 5)


@every_format
def test_a_winner_decided_by_the_querys_small_entries_is_found(isa, dtype):
    # Cut to 16 bits, all entries but the first are zero, so the screen sees only ties.
    rows = np.random.default_rng(4).integers(0, 16, (600, 70)).astype(np.float32)
    rows[:, 0], rows[:, 1] = 15, 0
    check(pack(rows, dtype), [[1] + [2e-5] * 69], 3)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize("row_size", [1e-42, 1e-30, 1e-12, 1, 1e12, 1e30, 1e37, "mixed"])
def test_rows_and_queries_of_any_size(isa, dtype, row_size):
    sizes = 10.0 ** np.random.default_rng(5).uniform(-44, 37, (200, 1)) if row_size == "mixed" else row_size
    queries = normal(6, 6, 70) * np.array([[1e-43], [1e-25], [1], [1e25], [1e37], [0]])
    check(pack(normal(7, 200, 70) * sizes, dtype), queries, 4)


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


FILTERS = {
    "none": lambda rows: rows[:0],
    "two rows, one of them the last": lambda rows: rows[[-1, 70]],
    "a hundredth": lambda rows: rows[rows % 101 == 0],
    "a scattered third": lambda rows: rows[np.random.default_rng(18).random(len(rows)) < 0.3],
    "a range": lambda rows: rows[1001:3333],
    "ranges of unequal lengths": lambda rows: rows[rows % 1000 < rows // 10],
    "all": lambda rows: rows,
}


@pytest.mark.parametrize(("dtype", "dim"), [("fp32", 32), ("int8", 64)])
@pytest.mark.parametrize("kind", FILTERS)
def test_only_allowed_rows_are_searched(isa, dtype, dim, kind):
    table, queries = pack(normal(19, 8003, dim), dtype), normal(20, 4, dim)
    queries[3] = 0
    rows = FILTERS[kind](np.arange(table.rows))
    ids = np.random.default_rng(21).permutation([*rows, *rows[:1], -1, table.rows]).astype(np.int32)
    exclude = [rows[:3].tolist()] * 4
    for count, threads in ((1, 1), (1, 3), (4, 2)):
        wanted = brute_force(table.dequantize(), queries[:count], 7, exclude=exclude, allow=rows)
        for allow in (ids, RowMask.from_ids(ids, table.rows)):
            search = Search(queries[:count], 7, exclude=as_ragged(exclude[:count], "exclude"), allow=allow)
            assert_same_answer(search_table(table, [search], threads)[0], wanted)


def test_searches_with_different_filters_keep_their_bits_together(isa):
    table = pack(normal(22, 8003, 24), "int8")
    filters = [None, *(choose(np.arange(table.rows)) for choose in FILTERS.values())]
    searches = [
        Search(normal(i, 1 + i % 2, 24), 5 + i, i % 3 == 0, allow=ids) for i, ids in enumerate(filters)
    ]
    for search, got in zip(searches, search_table(table, searches, 2), strict=True):
        wanted = brute_force(
            table.dequantize(), search.queries, search.k, cosine=search.cosine, allow=search.allow
        )
        assert_same_answer(got, wanted)


HARD_BIASES = {
    "ordinary": lambda b: 5 * b,
    "far above the products": lambda b: 1e7 + b,
    "far below them": lambda b: b * 1e-7,
    "hiding most rows": lambda b: np.where(b < 2.5, -3e38, b),
    "of every size": lambda b: b * 10.0 ** np.linspace(-40, 37, len(b))[:, None],
}


@every_format
@pytest.mark.parametrize("kind", HARD_BIASES)
def test_a_bias_is_added_exactly(isa, dtype, kind):
    table, biases = pack(normal(23, 400, 128), dtype), pack(HARD_BIASES[kind](normal(24, 400, 1)), "fp32")
    queries = normal(25, 5, 128) * np.array([[1], [0], [1e-38], [1e30], [1e-3]], np.float32)
    for some, allow in ((queries, None), (queries[:2], None), (queries[2:4], np.arange(50, 150))):
        (got,) = search_table(table, [Search(some, 6, allow=allow)], biases=biases)
        assert_same_answer(
            got, brute_force(table.dequantize(), some, 6, allow=allow, biases=biases.dequantize())
        )


@every_format
def test_biases_may_have_any_format(isa, dtype):
    table, biases, queries = (
        pack(normal(26, 300, 8), "int8"),
        pack(normal(27, 300, 1), dtype),
        normal(28, 3, 8),
    )
    (got,) = search_table(table, [Search(queries, 4)], biases=biases)
    assert_same_answer(got, brute_force(table.dequantize(), queries, 4, biases=biases.dequantize()))


@every_format
@pytest.mark.parametrize(("rows", "dim"), [(1, 1), (64, 1), (64, 3), (65, 5), (128, 16), (65, 64), (129, 65)])
def test_nothing_past_the_table_is_read(isa, dtype, rows, dim):
    source = pack(normal(16, rows, dim), dtype).data
    size = -(-source.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    data = memory[size - source.nbytes : size].reshape(source.shape)
    data[:] = source
    check(PackedTable(data, dtype, dim), normal(17, 2, dim), 3)
