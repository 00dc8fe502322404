import numpy as np
import pytest
from support.lstms import CELLS, dequantize_rnn, lstm_arrays, relative_error, rnn_arrays, uniform

from ragbag.core.errors import CheckpointError
from ragbag.kernels.rnn_weights import MAX_WIDTH
from ragbag.quant.rnn import quantize_rnn


def round_trip(matrix):
    arrays = lstm_arrays(matrix.shape[1], len(matrix) // 4) | {"weight_ih_l0": matrix}
    return dequantize_rnn(quantize_rnn(arrays, "int8", name="rnn"))["weight_ih_l0"]


def test_int8_stores_codes_with_a_scale_a_row_and_keeps_biases():
    arrays = lstm_arrays(5, 6, layers=2, bidirectional=True, projection=3)
    weights = quantize_rnn(arrays, "int8", name="rnn")
    info = weights.info
    assert (info.input_size, info.hidden_size, info.num_layers, info.proj_size) == (5, 6, 2, 3)
    assert (info.bidirectional, info.dtype) == (True, "int8")
    assert weights.arrays["weight_hr_l1_reverse"].dtype == np.int8
    assert weights.arrays["weight_hr_l1_reverse_scale"].shape == (3,)
    assert np.array_equal(weights.arrays["bias_hh_l1"], arrays["bias_hh_l1"])


def test_an_lstm_projected_to_a_third_of_its_gates_is_no_gru():
    assert quantize_rnn(lstm_arrays(5, 3, projection=4), "int8", name="rnn").info.cell == "lstm"


def test_fp32_is_a_copy():
    arrays = lstm_arrays(3, 2)
    for key, array in quantize_rnn(arrays, "fp32", name="rnn").arrays.items():
        assert np.array_equal(array, arrays[key])
        assert not np.shares_memory(array, arrays[key])


def test_every_row_is_at_least_as_close_as_with_the_usual_scale():
    matrix = uniform(1, (64, 40)) * np.float32(10.0) ** np.linspace(-30, 10, 64, dtype=np.float32)[:, None]
    scales = np.abs(matrix).max(axis=1, keepdims=True) / 127
    for row, ours, usual in zip(matrix, round_trip(matrix), np.rint(matrix / scales) * scales, strict=True):
        assert relative_error(ours, row) <= relative_error(usual, row) * 1.001


def test_zero_and_subnormal_rows_survive():
    matrix = np.array([[0, 0], [1e-45, 0], [1e-40, -1e-40], [1, 0]], np.float32)
    np.testing.assert_allclose(round_trip(matrix), matrix, rtol=0.01)


@pytest.mark.parametrize("axis", [None, 1], ids=["per_tensor", "per_channel"])
@pytest.mark.parametrize("top", [127, 63])
def test_weights_that_were_int8_before_lose_nothing(axis, top):
    matrix = uniform(2, (48, 20)) ** 3
    # As torch.ao's symmetric observers do it.
    scales = np.abs(matrix).max(axis=axis, keepdims=True) / np.float32(top + 0.5)
    before = np.rint(matrix / scales).clip(-top - 1, top) * scales
    np.testing.assert_allclose(round_trip(before), before, rtol=3e-7)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.parametrize("key", ["weight_hh_l1", "bias_ih_l0"])
@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e30, r"1e\+30")])
def test_diverged_weights_are_refused(cell, dtype, key, value, shown):
    arrays = rnn_arrays(cell, 3, 2, layers=2)
    arrays[key][5] = value
    with pytest.raises(CheckpointError, match=f'{cell.upper()} "rnn": {key} holds {shown} in row 5'):
        quantize_rnn(arrays, dtype, name="rnn")


@pytest.mark.parametrize(
    ("key", "shape", "message"),
    [
        ("weight_ih_l0", None, "lacks weight_ih_l0"),
        ("bias_hh_l0", None, 'lacks "bias_hh_l0"'),
        ("weight_ih_l0", (6, 3), "not 4 gates"),
        ("weight_ih_l0", (8, 0), "not a matrix"),
        ("weight_hr_l0", (), "not a matrix"),
        ("weight_hh_l0", (8, 3), r"weight_hh_l0 has shape \(8, 3\), but the other arrays imply \(8, 2\)"),
        ("weight_ih_l2", (8, 2), 'has "weight_ih_l2"'),
        ("weight_ih_l0", (8, MAX_WIDTH + 1), "the limit is 131072"),
    ],
)
def test_inconsistent_shapes_are_refused(key, shape, message):
    arrays = lstm_arrays(3, 2) | {key: np.zeros(shape or (), np.float32)}
    if shape is None:
        del arrays[key]
    with pytest.raises(CheckpointError, match=message):
        quantize_rnn(arrays, "int8", name="rnn")
