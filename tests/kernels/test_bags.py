"""The bag kernel's exact results, on every ISA. Needs only numpy, so it also runs emulated."""

import ctypes
import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.bags import ALWAYS_THREADED, T, assert_same_bits, model_of, pool_exactly

from ragbag import Feature, InvalidRequest, KeyedRagged, Ragged
from ragbag.core.description import DTYPES, POOLINGS
from ragbag.core.requests import lookup_request
from ragbag.kernels.bags import embedding_bag
from ragbag.kernels.table import PackedTable, row_bytes
from ragbag.quant.tables import quantize_table
from ragbag.runtime.backends.reference import decode_rows

# Below, at and above each vector width, and each ISA's border between narrow and wide.
DIMS = [
    *range(1, 18),
    24,
    31,
    32,
    33,
    40,
    48,
    56,
    63,
    64,
    65,
    80,
    96,
    112,
    127,
    128,
    129,
    144,
    300,
]


def random_bags(rng, rows, batch, *, weighted=False, longest=6, stray=0):
    lengths = rng.integers(0, longest + 1, batch).astype(rng.choice([np.int32, np.int64]))
    ids = rng.integers(-stray, rows + stray, lengths.sum()).astype(rng.choice([np.int32, np.int64]))
    return Ragged(ids, lengths=lengths, weights=rng.normal(size=len(ids)) if weighted else None)


def random_table(rng, dtype, rows, dim):
    return quantize_table(rng.normal(size=(rows, dim)), dtype, name="t")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_width_and_pooling_is_exact(isa, dtype):
    rng = np.random.default_rng(0)
    tables = {f"t{dim}": random_table(rng, dtype, 11, dim) for dim in DIMS}
    model = model_of(tables)
    for pooling, weighted in [("sum", False), ("mean", True), ("max", False), ("none", False)]:
        bags = random_bags(rng, 11, 4, weighted=weighted, longest=4)
        out = model.lookup(dict.fromkeys(tables, bags), pooling=pooling)
        for name, table in tables.items():
            assert_same_bits(out[name], pool_exactly(decode_rows(table, slice(None)), bags, pooling))


@given(seed=st.integers(0, 2**32), threads=st.sampled_from([1, 2, 5]), skip=st.booleans())
def test_mixed_requests_are_exact_on_any_threads(isa, seed, threads, skip):
    rng = np.random.default_rng(seed)
    tables = {
        f"t{i}": random_table(rng, rng.choice(DTYPES), rng.integers(1, 30), rng.choice(DIMS))
        for i in range(3)
    }
    features, request, batch = {}, {}, rng.integers(0, 7)
    for i in range(rng.integers(1, 6)):
        table, pooling = str(rng.choice(list(tables))), str(rng.choice(POOLINGS))
        features[f"f{i}"] = Feature(table, pooling=pooling, padding_id=0 if rng.random() < 0.5 else None)
        weighted = pooling != "max" and rng.random() < 0.5
        longest = rng.choice([1, 3, 25])
        request[f"f{i}"] = random_bags(
            rng, tables[table].rows, batch, weighted=weighted, longest=longest, stray=2 * skip
        )
    model = model_of(tables, features=features, threads=threads, costs=ALWAYS_THREADED)
    out = model.lookup(request, out_of_range="skip" if skip else "error")
    for name, feature in features.items():
        rows = decode_rows(tables[feature.table], slice(None))
        assert_same_bits(out[name], pool_exactly(rows, request[name], feature.pooling, feature.padding_id))


def test_batched_requests_have_the_bits_of_lone_ones(isa):
    rng = np.random.default_rng(1)
    tables = {dtype: random_table(rng, dtype, 50, 70) for dtype in DTYPES}
    engine = model_of(tables, threads=3, costs=ALWAYS_THREADED)._engine
    requests = [
        lookup_request(
            {str(key): random_bags(rng, 50, batch) for key in rng.permutation(DTYPES)[:3]}, pooling, "error"
        )
        for batch, pooling in zip([3, 0, 40, 1], POOLINGS, strict=True)
    ]
    for request, together in zip(requests, engine.run([engine.prepare(r) for r in requests]), strict=True):
        for key, alone in engine.execute(request).items():
            assert_same_bits(together[key], alone)


def test_ids_changed_after_validation_fail_that_request_alone(isa):
    engine = model_of({"t": T})._engine
    ids = np.array([1, 2])
    jobs = [engine.prepare(lookup_request({"t": bags}, None, "error")) for bags in (ids, [3])]
    ids[1] = 10**12
    changed, other = engine.run(jobs)
    assert isinstance(changed, InvalidRequest)
    assert other["t"].tolist() == [[4, 40]]


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_empty_bags_give_zeros(isa, pooling):
    out = embedding_bag(T, Ragged([0, 1], offsets=[0, 1, 1, 2, 2]), pooling=pooling)
    assert out.tolist() == [[1, 10], [0, 0], [2, 20], [0, 0]]


def test_max_of_negative_rows_is_negative(isa):
    assert embedding_bag(-T, [[1, 2]], pooling="max").tolist() == [[-2, -20]]


def test_padding_id_is_left_out_of_the_mean(isa):
    assert embedding_bag(T, [[0, 1, 3]], pooling="mean", padding_id=0).tolist() == [[3, 30]]
    out = embedding_bag(T, [[2], [0, 1, 3], [0, 0]], pooling="mean", padding_id=0)
    assert out.tolist() == [[3, 30], [3, 30], [0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_scale_rows_in_every_format(isa, dtype):
    out = model_of({"t": T}, dtype).lookup({"t": Ragged([0, 2], lengths=[2], weights=[2, 0.5])})
    np.testing.assert_allclose(out["t"], [[3.5, 35]], rtol=1e-3 if dtype == "int4" else 1e-6)


@pytest.mark.parametrize("bad", [4, -1, 2**32, -(2**63), 2**63 - 1])
def test_an_id_out_of_range_is_refused_or_skipped(isa, bad):
    model = model_of({"item": T}, "int8")
    message = rf'table "item": id {bad} at position 1 is out of range \(rows: 4\)'
    with pytest.raises(InvalidRequest, match=message):
        model.lookup({"item": [[0, bad]]})
    with pytest.raises(InvalidRequest, match=message):
        model._engine.prepare(lookup_request({"item": [[0, bad]]}, None, "error"))
    assert model.lookup({"item": [[0, bad]]}, pooling="mean", out_of_range="skip")["item"].tolist() == [
        [1, 10]
    ]


@pytest.mark.parametrize("width", [np.int32, np.int64])
@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([3, -1], "length -1 at position 1"),
        ([1, 0], "add up to 1"),
        ([2, 1], "add up to 3"),
        ([2**31 - 1] * 2, "add up"),
    ],
)
def test_lengths_must_cover_the_ids(isa, width, lengths, message):
    with pytest.raises(InvalidRequest, match=message):
        model_of({"t": T}).lookup(KeyedRagged(["t"], [0, 1], lengths=np.array(lengths, width)))


def test_lengths_that_wrap_around_are_refused(isa):
    with pytest.raises(InvalidRequest, match="add up"):
        model_of({"t": T}).lookup(KeyedRagged(["t"], [0, 1], lengths=[2**63 - 1, 2**63 - 1, 4]))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1e39])
def test_weights_must_be_finite(isa, bad):
    with pytest.raises(InvalidRequest, match=r"weights.*position 1"):
        embedding_bag(T, Ragged([0, 1], lengths=[2], weights=[1, bad]))


@pytest.mark.parametrize("dim", [1, 3, 17, 33])
def test_no_spare_nibble_shows(isa, dim):
    rows = np.array([np.resize([0, 7, 15], dim), np.resize([15, 8, 0], dim)], np.float32)
    out = model_of({"a": rows, "b": -rows}, "int4").lookup({"a": [[0, 1]], "b": [[]]})
    assert out.matrix.tolist() == [[15] * dim + [0] * dim]


@pytest.mark.parametrize("dtype", DTYPES)
def test_nothing_past_the_last_row_is_read(isa, dtype):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), page, 0) == 0
    for dim in DIMS:
        data = memory[page - row_bytes(dtype, dim) : page].reshape(1, -1)
        data[:] = quantize_table(np.full((1, dim), 2.0), dtype, name="t").data
        table = PackedTable(data, dtype, dim)
        assert model_of({"t": table}).lookup({"t": [[0, 0]]})["t"].tolist() == [[4] * dim]
        assert table.dequantize().tolist() == [[2] * dim]


@pytest.mark.parametrize(("dtype", "dim", "rows"), [("int8", 64, 70_000_000), ("fp16", 1, 2**32 + 5)])
def test_rows_past_4_gib_are_reached(isa, tmp_path, dtype, dim, rows):
    data = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(rows, row_bytes(dtype, dim)))
    data[-1] = quantize_table(np.full((1, dim), 7.0), dtype, name="t").data
    out = model_of({"t": PackedTable(np.asarray(data), dtype, dim)}).lookup({"t": [rows - 1, 4]})
    assert out["t"].tolist() == [[7] * dim, [0] * dim]


def test_embedding_bag_reads_any_float_array():
    for table in (
        T.astype(np.float16),
        T.astype(np.float64),
        np.asfortranarray(T),
        T.astype(">f4"),
        T.tolist(),
    ):
        assert embedding_bag(table, [[0, 3]]).tolist() == [[5, 50]]
    with pytest.raises(InvalidRequest, match="float array"):
        embedding_bag(T.astype(np.uint8), [0])


def test_a_large_result_is_not_reused_while_a_view_of_it_lives():
    model = model_of({"t": np.repeat(np.arange(8.0)[:, None], 256, axis=1)})
    views = []
    for row in range(8):
        model.lookup({"t": np.zeros(300, int)})
        views.append(model.lookup({"t": np.full(300, row)})["t"][10:])
    assert [np.unique(view).tolist() for view in views] == [[row] for row in range(8)]
