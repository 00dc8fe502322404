import numpy as np
import pytest

from ragbag.core.description import DTYPES
from ragbag.quant.measures import RelativeError, cosines, explainable_error, relative_error
from ragbag.quant.tables import quantize_table


def floats(*rows):
    return np.array(rows, np.float32)


def distances(first, second):
    return np.linalg.norm(first.astype(np.float64) - second, axis=1)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_relative_error_neither_overflows_nor_underflows(scale):
    assert relative_error(floats([3, 4]) * scale, floats([3, 3]) * scale) == pytest.approx(0.2)


def test_zero_and_nan_have_definite_errors():
    assert relative_error(floats([0, 0]), floats([0, 0])) == 0
    assert relative_error(floats([0, 0]), floats([0, 1])) == np.inf
    assert relative_error(floats([1, 1]), floats([1, np.nan])) == np.inf


def test_cosines_of_equal_turned_opposite_and_zero_rows():
    expected = floats([1, 2], [1, 0], [1, 1], [0, 0], [1, 0])
    actual = floats([2, 4], [1, 1], [-1, -1], [0, 0], [0, 0])
    assert cosines(*RelativeError().add(expected, actual), actual) == pytest.approx([1, 0.5**0.5, -1, 1, 0])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 2, 3, 17, 64])
def test_no_row_is_quantized_worse_than_its_format_explains(dtype, dim):
    random = np.random.default_rng(dim)
    scales = 10 ** random.uniform(-12, 2, (6000, 1))
    shifts = random.choice([0, 0, 1, 100], (6000, 1))
    rows = ((random.standard_t(3, (6000, dim)).clip(-50, 50) + shifts) * scales).astype(np.float32)
    stored = quantize_table(rows, dtype, name="t").dequantize()
    assert (distances(rows, stored) <= explainable_error(rows, dtype)).all()


@pytest.mark.parametrize(("dtype", "operator"), [("int8", "byte"), ("int4", "4bit")])
def test_rows_that_torch_quantized_are_explained_too(dtype, operator):
    torch = pytest.importorskip("torch")
    rows = torch.randn(2000, 32, generator=torch.Generator().manual_seed(0))
    packed = getattr(torch.ops.quantized, f"embedding_bag_{operator}_prepack")(rows)
    stored = getattr(torch.ops.quantized, f"embedding_bag_{operator}_unpack")(packed).numpy()
    assert (distances(rows.numpy(), stored) <= explainable_error(rows.numpy(), dtype)).all()


@pytest.mark.parametrize(("dtype", "drift"), [("fp32", 1e-5), ("fp16", 3e-3), ("int8", 0.02), ("int4", 0.15)])
def test_rows_that_drifted_are_not_explained(dtype, drift):
    rows, noise = np.random.default_rng(0).standard_normal((2, 500, 64), np.float32)
    stored = quantize_table(rows + drift * noise, dtype, name="t").dequantize()
    assert (distances(rows, stored) > explainable_error(rows, dtype)).mean() > 0.95
