import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support.lstms import uniform

from ragbag.core.description import DTYPES
from ragbag.core.errors import CheckpointError
from ragbag.kernels import cpu
from ragbag.kernels.table import row_bytes
from ragbag.quant.tables import quantize_rows, quantize_table

FLOAT_MAX = float(np.finfo(np.float32).max)
DIMS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 33, 64]
every_format = pytest.mark.parametrize("dtype", DTYPES)
finite_rows = arrays(
    np.float32,
    st.tuples(st.integers(1, 3), st.sampled_from(DIMS)),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
)


def pack(rows, dtype, threads=1):
    return quantize_table(np.asarray(rows, np.float32), dtype, name="t", threads=threads)


def squared_errors(rows, decoded):
    return ((np.asarray(decoded, np.float64) - np.asarray(rows, np.float32)) ** 2).sum(-1)


def int4_errors(rows):
    return squared_errors(rows, pack(rows, "int4").dequantize())


def errors_on_grid(rows, bias, scale):
    with np.errstate(divide="ignore", invalid="ignore"):
        codes = np.clip(np.rint(np.nan_to_num((rows - bias) / scale)), 0, 15)
    return squared_errors(rows, (codes * scale + bias).astype(np.float32))


def varied_rows(dim):
    """Ordinary, tiny, offset, constant and zero rows, from arithmetic that is the same everywhere."""
    x = uniform(dim, (21, dim))
    sizes = np.array([1, 3e-2, 1e3, 1e-5, 1e-8, 1e-25, 1e-42] * 3, np.float32)[:, None]
    offsets = np.array([0] * 7 + [0.7] * 7 + [-1234.5] * 7, np.float32)[:, None]
    return np.concatenate([x * x * x * sizes + offsets, x[:2] * 0, x[:2] * sizes[-1]])


@pytest.mark.parametrize(
    ("dtype", "digest"),
    [
        ("fp32", "ff5f3c2bd9c570a7"),
        ("fp16", "9931ac3048e8ef5a"),
        ("int8", "80a35449e8874c7f"),
        ("int4", "4ab3c702233306a8"),
    ],
)
def test_every_isa_writes_the_same_bytes(isa, dtype, digest):
    stored = b"".join(pack(varied_rows(dim), dtype).data.tobytes() for dim in DIMS)
    assert hashlib.sha256(stored).hexdigest()[:16] == digest


@every_format
def test_a_row_does_not_depend_on_its_neighbours_or_on_threads(dtype):
    rows = uniform(0, (700 if dtype == "int4" else 9000, 19))
    rows[::11] += 500
    whole = pack(rows, dtype).data
    np.testing.assert_array_equal(pack(rows, dtype, threads=3).data, whole)
    np.testing.assert_array_equal(pack(rows[5:42], dtype).data, whole[5:42])


@every_format
@pytest.mark.parametrize("dim", [1, 5, 17])
def test_nothing_outside_the_output_is_written(isa, dtype, dim):
    out = np.full((9, row_bytes(dtype, dim)), 0xA5, np.uint8)
    quantize_rows(uniform(1, (3, dim)), dtype, out[3:6], name="t")
    assert (out[:3] == 0xA5).all()
    assert (out[6:] == 0xA5).all()


def test_fp16_rounds_as_numpy_does(isa):
    halves = np.arange(0, 0x7BFF, 7, dtype=np.uint16)
    ties = (halves.view(np.float16).astype(np.float32) + (halves + 1).view(np.float16)) / 2
    rows = np.stack([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf)], axis=1)
    rows[0, 0] = 65519.996
    assert pack(rows, "fp16").data.tobytes() == rows.astype(np.float16).tobytes()


def assert_within_half_a_step_at_int8(rows):
    exact = np.asarray(rows, np.float32).astype(np.float64)
    step = np.ptp(exact, axis=1, keepdims=True) / 255
    rounding = np.abs(exact) * 2.0**-24 + 2.0**-149
    assert (np.abs(pack(rows, "int8").dequantize() - exact) <= step * 0.5002 + rounding).all()


@given(rows=finite_rows)
def test_int8_holds_any_finite_row_within_half_a_step(isa, rows):
    assert_within_half_a_step_at_int8(rows)
    stored = pack(rows, "int8").data
    with cpu.use_isa("scalar"):
        np.testing.assert_array_equal(pack(rows, "int8").data, stored)


@pytest.mark.parametrize(
    "row",
    [
        [-FLOAT_MAX, 0, FLOAT_MAX],
        [1e38, 2e38, FLOAT_MAX],
        [FLOAT_MAX] * 3,
        [0, 1e-45, 3e-45],
        [0, 2e-43, 4.2e-43],
        [1e-38, 1.5e-38, 2e-38],
        [1e-9, 2e-9, 4e-9],
        [1e6, 1e6 + 0.0625, 1e6 + 1],
    ],
)
@pytest.mark.parametrize("repeats", [1, 11])
def test_int8_holds_extreme_ranges(isa, row, repeats):
    assert_within_half_a_step_at_int8([row * repeats])


@given(rows=finite_rows, shrink=st.sampled_from([1, 1e-20, 1e-34, 1e-38]))
def test_int4_gives_finite_rows_or_refuses_only_what_it_cannot_hold(isa, rows, shrink):
    rows = rows * np.float32(shrink)
    try:
        decoded = pack(rows, "int4").dequantize()
    except CheckpointError:
        assert np.abs(rows).max() > 65504
    else:
        assert np.isfinite(decoded).all()


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize("value", [5, 0, -65504])
def test_a_constant_row_is_exact(isa, dtype, value):
    assert pack([[value] * 4], dtype).dequantize().tolist() == [[value] * 4]


@pytest.mark.parametrize("dim", [1, 3, 17, 33])
def test_rows_on_a_grid_stay_exact_at_int4(isa, dim):
    rows = np.array([np.resize(row, dim) for row in ([0, 7, 15], [15, 8, 0], [-2, 1.75, -0.5])])
    table = pack(rows, "int4")
    np.testing.assert_array_equal(table.dequantize(), rows)
    assert not (table.data[:, dim // 2] >> 4).any()


@pytest.mark.parametrize("dim", DIMS)
def test_int4_is_never_worse_than_min_max(dim):
    rows = varied_rows(dim)
    bias = rows.min(1, keepdims=True).astype(np.float16).astype(np.float64)
    scale = ((rows.max(1, keepdims=True) - bias) / 15).astype(np.float16).astype(np.float64)
    assert (int4_errors(rows) <= errors_on_grid(rows, bias, scale) * (1 + 1e-5)).all()


@pytest.mark.parametrize(
    ("centre", "spread"),
    [
        (1000.4, 0.05),
        (1000.1, 0.05),
        (1000.25, 0.02),
        (1000, 0.01),
        (-999.99, 0.012),
        (1.0003, 1e-3),
        (0, 1e-6),
    ],
)
def test_a_narrow_row_comes_near_the_best_that_int4_can_store(centre, spread):
    row = (centre + spread * uniform(2, (1, 32))).astype(np.float32)
    sizes = np.arange(0x3000, dtype=np.uint16).view(np.float16).astype(np.float64)
    scales = np.concatenate([sizes, -sizes])[:, None]
    ends = np.array([row.min(), row.max()], np.float16).view(np.int16)
    biases = np.unique(ends[:, None] + np.arange(-2, 3, dtype=np.int16)).view(np.float16)
    best = min(errors_on_grid(row, np.float64(bias), scales).min() for bias in biases)
    assert np.sqrt(int4_errors(row)[0] / best) <= 1.1


@pytest.mark.parametrize("dim", [8, 64, 256])
@pytest.mark.parametrize("degrees_of_freedom", [3, 1000])
def test_no_int4_row_is_worse_than_after_torchs_greedy_search(dim, degrees_of_freedom):
    torch = pytest.importorskip("torch")
    rows = np.random.default_rng(dim).standard_t(degrees_of_freedom, (200, dim)).astype(np.float32)
    packed = torch.ops.quantized.embedding_bag_4bit_prepack(torch.from_numpy(rows), True, 200, 0.16)
    theirs = squared_errors(rows, torch.ops.quantized.embedding_bag_4bit_unpack(packed))
    assert (int4_errors(rows) <= theirs * (1 + 1e-5)).all()
    assert int4_errors(rows).sum() < 0.995 * theirs.sum()


@pytest.mark.parametrize(("dtype", "unpack"), [("int8", "byte"), ("int4", "4bit")])
def test_torch_decodes_our_rows(dtype, unpack):
    torch = pytest.importorskip("torch")
    table = pack(varied_rows(16)[:4], dtype)
    theirs = getattr(torch.ops.quantized, f"embedding_bag_{unpack}_unpack")(torch.from_numpy(table.data))
    np.testing.assert_allclose(table.dequantize(), theirs, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize(
    ("dtype", "row"),
    [
        ("fp16", [0, 70000]),
        ("fp16", [-65520, 0]),
        ("int4", [0, 1e6]),
        ("int4", [-1e5, 1e5]),
        ("int4", [1e6, 1e6]),
    ],
)
def test_a_row_out_of_range_is_refused_with_a_format_that_holds_it(isa, dtype, row):
    with pytest.raises(CheckpointError, match=rf'table "t": row 2 .* {dtype} cannot hold\. Use int8 or fp32'):
        pack([[0, 1], [0, 1], row, row], dtype)


def test_int4_reaches_past_fp16_from_either_end(isa):
    rows = [[0, 900000], [-900000, 0]]
    np.testing.assert_array_equal(pack(rows, "int4").dequantize(), rows)


@every_format
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")])
@pytest.mark.parametrize("dim", [1, 3, 19])
def test_a_value_that_is_not_finite_is_refused_in_any_column(isa, dtype, value, word, dim):
    for column in range(dim):
        rows = uniform(3, (20, dim))
        rows[column, column] = value
        with pytest.raises(CheckpointError, match=f"row {column} holds {word}"):
            pack(rows, dtype)


@every_format
def test_the_first_bad_row_is_named_on_any_number_of_threads(dtype):
    rows = np.zeros((1100 if dtype == "int4" else 20000, 16), np.float32)
    first = len(rows) // 2
    rows[first:] = np.nan
    with pytest.raises(CheckpointError, match=f"row {first} holds"):
        pack(rows, dtype, threads=4)
