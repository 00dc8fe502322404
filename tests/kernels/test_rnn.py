"""The LSTM and GRU kernels against a float64 reference. Needs only numpy, so that it runs under emulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.lstms import (
    CELLS,
    MODES,
    dequantize_rnn,
    gru_arrays,
    lstm_arrays,
    packed,
    random_state,
    reference,
    relative_error,
    rnn_arrays,
    uniform,
)

from ragbag.core.errors import InvalidRequest
from ragbag.kernels import rnn as rnn_module
from ragbag.kernels.rnn import PackedRnn, RnnInput
from ragbag.kernels.rnn_weights import MAX_INPUT, MAX_WEIGHT, MAX_WIDTH, RnnWeights
from ragbag.quant.rnn import quantize_rnn
from ragbag.quant.tables import quantize_table

TOLERANCE = {"fp32": 2e-6, "full": 0.01, "reduced": 0.015}
each_mode = pytest.mark.parametrize("mode", MODES)
each_cell = pytest.mark.parametrize("cell", CELLS)


def assert_right(arrays, mode, vectors, lengths, initial=None, floor=0):
    """The reference gets the dequantized weights, so only the kernel's error is left.

    Results are judged as if their values were at least `floor` in size, since a few may all be near zero.
    """
    sequences = RnnInput(np.array(lengths, np.int64), vectors, None, initial, True)
    got = packed(arrays, mode).encode(sequences, 1)
    exact = dequantize_rnn(quantize_rnn(arrays, MODES[mode][0], name="rnn"))
    for ours, wanted in zip(got, reference(exact, vectors, lengths, initial), strict=True):
        if wanted is None:
            assert ours is None
            continue
        assert ours.shape == wanted.shape
        size = max(np.linalg.norm(wanted), floor * np.sqrt(wanted.size))
        assert np.linalg.norm(ours - wanted) <= TOLERANCE[mode] * size


@each_cell
@each_mode
@given(
    sizes=st.tuples(*[st.sampled_from([1, 3, 4, 7, 8, 9, 15, 16, 17, 33, 65])] * 2),
    layers=st.integers(1, 3),
    bidirectional=st.booleans(),
    projection=st.sampled_from([0, 0, 2, 17, 65]),
    bias=st.booleans(),
    continued=st.booleans(),
    lengths=st.lists(st.integers(0, 5), max_size=6),
)
def test_every_kind_of_layer_matches_the_reference(
    isa, cell, mode, sizes, layers, bidirectional, projection, bias, continued, lengths
):
    arrays = rnn_arrays(
        cell, *sizes, layers=layers, bidirectional=bidirectional, projection=projection, bias=bias
    )
    arrays = {key: array * min(1, (sizes[1] / array.shape[-1]) ** 0.5) for key, array in arrays.items()}
    lengths = [*lengths, 4, 2]
    initial = random_state(RnnWeights(arrays).info, len(lengths))
    vectors = uniform(1, (sum(lengths), sizes[0]), 2)
    assert_right(arrays, mode, vectors, lengths, initial if continued else None, floor=0.5)


@each_cell
@each_mode
def test_more_sequences_and_steps_than_a_chunk_holds(isa, cell, mode):
    lengths = [70, 0, *(i % 4 for i in range(68)), 33]
    for bidirectional in (False, True):
        arrays = rnn_arrays(cell, 6, 5, layers=2, bidirectional=bidirectional)
        assert_right(arrays, mode, uniform(1, (sum(lengths), 6)), lengths)


def test_gates_keep_their_relative_precision_at_every_size(isa):
    sizes = np.concatenate([np.geomspace(1e-30, 80, 400), np.linspace(0.1, 12, 400)])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[:, None]
    ones = np.ones((1, len(x), 1), np.float32)

    def new_cell(weights, biases):
        arrays = {key: array * 0 for key, array in lstm_arrays(1, 1).items()}
        arrays["weight_ih_l0"][:, 0], arrays["bias_ih_l0"][:] = weights, biases
        sequences = RnnInput(np.ones(len(x), np.int64), x, None, (ones, ones))
        return packed(arrays, "fp32").encode(sequences, 1).c[0]

    wide = x.astype(np.float64)
    np.testing.assert_allclose(new_cell([0, 0, 1, 0], [1e3, -1e3, 0, 0]), np.tanh(wide), rtol=4e-7)
    sigmoid = 1 / (1 + np.exp(-wide))
    assert np.all(np.abs(new_cell([0, 1, 0, 0], [-1e3, 0, 0, 0]) / sigmoid - 1) < 2e-7 + 2e-8 * np.abs(x))


@each_mode
def test_a_grus_reset_gate_also_holds_back_the_recurrent_bias(isa, mode):
    arrays = {key: array * 0 for key, array in gru_arrays(1, 1).items()}
    # The input opens or shuts the reset gate, and nothing of the old state is kept.
    arrays["weight_ih_l0"][0], arrays["bias_ih_l0"][1], arrays["bias_hh_l0"][2] = 1e3, -1e3, 0.5
    got = packed(arrays, mode).encode(RnnInput(np.array([1, 1]), np.float32([[1], [-1]])), 1)
    np.testing.assert_allclose(got.h.ravel(), [np.tanh(0.5), 0], atol=1e-7)


@pytest.mark.parametrize("reduce_range", [True, False])
@pytest.mark.parametrize("width", [8, 64, 1000, MAX_WIDTH])
def test_extreme_codes_give_the_exact_sum(isa, reduce_range, width):
    codes = np.array([127, -127, -128, 1], np.int8)
    signs = np.where(np.arange(width) % 2, 1, -1)
    # Each unit's cell gate is so small that tanh is the identity, and its input gate is wide open.
    weights = np.tile(np.concatenate([np.outer(codes, signs**0), np.outer(codes[:2], signs)]), (4, 1))
    scale = np.float32(2.0**-50)
    arrays = {
        "weight_ih_l0": weights.astype(np.int8),
        "weight_ih_l0_scale": np.full(24, scale),
        "weight_hh_l0": np.zeros((24, 6), np.int8),
        "weight_hh_l0_scale": np.ones(24, np.float32),
        "bias_ih_l0": np.repeat(np.float32([100, 0, 0, 0]), 6),
        "bias_hh_l0": np.zeros(24, np.float32),
    }
    lstm = PackedRnn(RnnWeights(arrays), reduce_range=reduce_range)
    for row in (signs**0, -(signs**0), signs):
        got = lstm.encode(RnnInput(np.array([1]), row[None].astype(np.float32)), 1).c[0, 0] / scale
        np.testing.assert_allclose(got, weights[:6] @ row, rtol=1e-6)


@each_cell
@each_mode
@pytest.mark.parametrize("size", [0, 1e-30, 1e-8, 1e8, MAX_INPUT])
@pytest.mark.parametrize("bias", [False, True])
def test_inputs_of_any_accepted_size_are_right(isa, cell, mode, size, bias):
    # Rounding can flip a gate whose huge terms nearly cancel, so here they share a sign.
    vectors = np.abs(uniform(1, (6, 20), size)) * np.float32([1, -1, 1, 1, -1, 1])[:, None]
    arrays = rnn_arrays(cell, 20, 9, bias=bias)
    arrays["weight_ih_l0"] = np.abs(arrays["weight_ih_l0"]) * np.sign(arrays["weight_ih_l0"][:, :1])
    assert_right(arrays, mode, vectors, [4, 2])


@each_cell
@each_mode
def test_subnormal_inputs_are_right(isa, cell, mode):
    assert_right(rnn_arrays(cell, 20, 9), mode, uniform(1, (6, 20), 1e-40), [4, 2])
    arrays, vectors = rnn_arrays(cell, 20, 9, bias=False), uniform(1, (6, 20), 1e-40)
    got = packed(arrays, mode).encode(RnnInput(np.array([4, 2]), vectors), 1)
    assert relative_error(got.h, reference(arrays, vectors, [4, 2])[0]) < 0.02


@each_cell
@each_mode
def test_the_largest_weights_inputs_and_states_stay_finite(isa, cell, mode):
    arrays = rnn_arrays(cell, 40, 9, layers=2, projection=5)
    arrays = {key: np.sign(array) * np.float32(MAX_WEIGHT) for key, array in arrays.items()}
    rnn = packed(arrays, mode)
    h, c, x = (
        None if part is None else np.sign(part) * np.float32(MAX_INPUT)
        for part in (*random_state(rnn.info, 2), uniform(1, (6, 40)))
    )
    for part in rnn.encode(RnnInput(np.array([4, 2]), x, None, (h, c), True), 1):
        assert part is None or np.isfinite(part).all()


@each_mode
@pytest.mark.parametrize(("value", "fault"), [(np.nan, "finite"), (-np.inf, "finite"), (1e38, "limit of 1e")])
@pytest.mark.parametrize(
    ("cell", "where"), [("lstm", "input"), ("lstm", "initial h"), ("lstm", "initial c"), ("gru", "initial h")]
)
def test_a_bad_value_refuses_its_request_alone(isa, mode, value, fault, cell, where):
    rnn = packed(rnn_arrays(cell, 19, 19), mode)
    good = RnnInput(np.array([3, 1]), uniform(1, (4, 19)))
    h, c = random_state(rnn.info, 2)
    parts = {"input": uniform(2, (4, 19)), "initial h": h, "initial c": c}
    parts[where].flat[-1] = value
    bad = RnnInput(np.array([4, 0]), parts["input"], None, (h, c))
    assert rnn.accepts(good)
    assert not rnn.accepts(bad)
    first, refused, last = rnn.run([good, bad, good], 2)
    assert refused is None
    assert first.h.tobytes() == last.h.tobytes() == rnn.encode(good, 1).h.tobytes()
    with pytest.raises(InvalidRequest, match=f"{where}.*{fault}"):
        rnn.encode(bad, 1)


@pytest.mark.parametrize(
    ("lengths", "ids", "message"),
    [
        ([2, 2], [0, 1, 2], "add up to 4"),
        ([1], [0, 1], "add up to 1"),
        ([3, -1], [0, 1], "negative"),
        ([2**63 - 1, 2**63 - 1, 4], [0, 1], "add up to"),
        ([2], [0, 4], "id 4 is out of range"),
        ([2], [-1, 0], "id -1 is out of range"),
    ],
)
def test_bad_lengths_and_ids_are_refused(lengths, ids, message):
    lstm = packed(lstm_arrays(3, 2), "full")
    sequences = RnnInput(
        np.array(lengths), np.array(ids), quantize_table(uniform(1, (4, 3)), "int8", name="t")
    )
    assert not lstm.accepts(sequences)
    with pytest.raises(InvalidRequest, match=message):
        lstm.encode(sequences, 1)


def test_a_table_row_past_the_limit_is_refused_only_when_it_is_read():
    table = quantize_table(np.float32([[1, 2], [1e38, 0]]), "fp32", name="t")
    lstm = packed(lstm_arrays(2, 2), "full")
    assert np.isfinite(lstm.encode(RnnInput(np.array([1]), np.array([0]), table), 1).h).all()
    with pytest.raises(InvalidRequest, match=r"row of id 1: 1e\+38"):
        lstm.encode(RnnInput(np.array([2]), np.array([0, 1]), table), 1)


def test_stacked_bidirectional_layers_refuse_a_sequence_too_long_to_keep(monkeypatch):
    monkeypatch.setattr(rnn_module, "MAX_KEPT_BYTES", 10 * 2 * 3 * 4)
    lstm = packed(lstm_arrays(2, 3, layers=2, bidirectional=True), "full")
    fits, too_long = (RnnInput(np.array(lengths), uniform(1, (20, 2))) for lengths in ([10, 10], [9, 11]))
    assert (lstm.accepts(fits), lstm.accepts(too_long)) == (True, False)
    assert [result is None for result in lstm.run([too_long, fits], 1)] == [True, False]
    with pytest.raises(InvalidRequest, match="may have 10 steps, not 11"):
        lstm.encode(too_long, 1)
