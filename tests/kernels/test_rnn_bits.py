"""The same bits on every ISA, with any threads and any neighbours. Needs only numpy.

After a deliberate change of arithmetic, store new outputs by running this file with `tests` on PYTHONPATH.
"""

import itertools
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.lstms import (
    CELLS,
    MODES,
    assert_same_bits,
    lstm_arrays,
    named,
    packed,
    random_state,
    reference,
    relative_error,
    rnn_arrays,
    uniform,
)

import ragbag
from ragbag.core.description import DTYPES
from ragbag.kernels import cpu
from ragbag.kernels.rnn import RnnInput
from ragbag.quant.tables import quantize_table

STORED_HISTORIES = [[3, 1, 4, 1, 5, 9, 2, 6], [], [5], [3, 5, 8, 9, 7], [0, 0, 2]]

each_mode = pytest.mark.parametrize("mode", MODES)
each_cell = pytest.mark.parametrize("cell", CELLS)


def request(lengths, width, seed=1):
    return RnnInput(np.array(lengths, np.int64), uniform(seed, (sum(lengths), width), 3), None, None, True)


def stored_file(cell, name):
    return Path(__file__).with_name(f"stored_{cell}") / f"{name}.npz"


def encode_stored_model(cell, mode):
    dtype, reduce_range = MODES[mode]
    path = stored_file(cell, "model")
    model = ragbag.load(path, dtype={"item": "fp32", "rnn": dtype}, reduce_range=reduce_range)
    state = model.encode("rnn", STORED_HISTORIES, table="item", return_sequences=True)
    return {f"{mode}_{part}": getattr(state, part) for part in ("h", "c", "output")}


@each_cell
@each_mode
def test_the_stored_model_gives_the_stored_outputs(isa, cell, mode):
    got = encode_stored_model(cell, mode)
    with np.load(stored_file(cell, "outputs")) as stored:
        assert_same_bits(got.values(), map(stored.get, got))


@each_cell
def test_the_stored_outputs_are_right_and_each_mode_has_its_own(cell):
    with np.load(stored_file(cell, "model")) as model, np.load(stored_file(cell, "outputs")) as stored:
        arrays = {key.removeprefix("rnn."): model[key] for key in model if key.startswith("rnn.")}
        vectors = model["item.weight"][list(itertools.chain(*STORED_HISTORIES))]
        wanted = reference(arrays, vectors, list(map(len, STORED_HISTORIES)))[2]
        errors = {mode: relative_error(stored[f"{mode}_output"], wanted) for mode in MODES}
    assert errors["fp32"] < 1e-6 < errors["full"] < errors["reduced"] < 0.015


@each_cell
@each_mode
@given(
    inputs=st.integers(1, 140),
    hidden=st.integers(1, 70),
    projection=st.sampled_from([0, 0, 5, 33]),
    bidirectional=st.booleans(),
    lengths=st.lists(st.integers(0, 3), min_size=1, max_size=7),
)
def test_every_isa_gives_the_same_bits(cell, mode, inputs, hidden, projection, bidirectional, lengths):
    arrays = rnn_arrays(cell, inputs, hidden, layers=2, projection=projection, bidirectional=bidirectional)
    results = []
    for name in cpu.supported_isas():
        with cpu.use_isa(name):
            results.append(packed(arrays, mode).encode(request(lengths, inputs), 1))
        assert_same_bits(results[-1], results[0])


@pytest.mark.parametrize("mode", ["reduced", "full"])
@pytest.mark.parametrize("width", [4, 5, 64])
def test_no_row_of_activations_saturates_against_the_largest_weights(isa, mode, width):
    arrays = lstm_arrays(width, 2)
    arrays["weight_ih_l0"][:] = np.float32([0.1, -0.1] * 4)[:, None] / width
    # Few distinct values, off centre, put many pairs on the edge of their range.
    rows = (
        np.rint(uniform(1, (3000, width), 2.4)) + uniform(2, (3000, 1), 2) + uniform(3, (3000, width), 0.02)
    )
    sequences = RnnInput(np.ones(len(rows), np.int64), rows)
    with cpu.use_isa("scalar"):
        wanted = packed(arrays, mode).encode(sequences, 1)
    assert_same_bits(packed(arrays, mode).encode(sequences, 1), wanted)


@each_cell
@each_mode
@pytest.mark.parametrize("bidirectional", [False, True])
def test_threads_and_neighbours_change_no_bit(isa, cell, mode, bidirectional):
    rnn = packed(rnn_arrays(cell, 9, 11, layers=2, bidirectional=bidirectional, projection=6), mode)
    table = quantize_table(uniform(2, (20, 9), 100), "int4", name="t")
    requests = [
        request([40], 9),
        request([i % 5 for i in range(70)], 9, seed=3)._replace(return_sequences=False),
        RnnInput(np.array([2, 0, 3], np.int32), np.array([7, 19, 0, 7, 1], np.int32), table, None, True),
        request([], 9),
        request([3, 0], 9)._replace(initial=random_state(rnn.info, 2, 30)),
    ]
    alone = [rnn.encode(one, 1) for one in requests]
    for threads in (1, 2, 5):
        for one, got, wanted in zip(requests, rnn.run(requests, threads), alone, strict=True):
            assert_same_bits(got, wanted)
            assert_same_bits(rnn.encode(one, threads), wanted)


@each_cell
@each_mode
def test_threads_that_share_the_columns_of_a_large_matrix_change_no_bit(isa, cell, mode):
    rnn = packed(rnn_arrays(cell, 8, 450), mode)
    assert_same_bits(rnn.encode(request([3], 8), 3), rnn.encode(request([3], 8), 1))


@each_mode
def test_a_small_step_is_the_same_beside_a_large_one(isa, mode):
    lstm = packed(lstm_arrays(2, 4), mode)
    steps = np.float32([[0.01, -0.02], [100, -100]])
    alone = lstm.encode(RnnInput(np.array([1]), steps[:1]), 1)
    beside = lstm.encode(RnnInput(np.array([1, 1]), steps), 1)
    assert_same_bits((beside.h[:, :1], beside.c[:, :1]), alone[:2])


@each_cell
@each_mode
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("cut", [0, 1, 32, 45])
def test_a_history_in_two_parts_gives_the_bits_of_the_whole(isa, cell, mode, bias, cut):
    rnn = packed(rnn_arrays(cell, 7, 10, layers=2, projection=3, bias=bias), mode)
    whole = request([45], 7)
    whole.steps[0] = -0.0
    first = rnn.encode(whole._replace(lengths=np.array([cut]), steps=whole.steps[:cut]), 1)
    rest = whole._replace(lengths=np.array([45 - cut]), steps=whole.steps[cut:], initial=(first.h, first.c))
    second = rnn.encode(rest, 1)
    assert_same_bits((second.h, second.c, np.vstack([first.output, second.output])), rnn.encode(whole, 1))


@each_cell
@each_mode
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [1, 16, 19])
def test_ids_give_the_bits_of_their_dequantized_rows(isa, cell, mode, dtype, dim):
    rnn = packed(rnn_arrays(cell, dim, 5, bidirectional=True), mode)
    table = quantize_table(uniform(1, (6, dim)), dtype, name="t")
    lengths, ids = np.array([3, 0, 2]), np.array([5, 0, 3, 3, 5])
    by_vector = rnn.encode(RnnInput(lengths, table.dequantize()[ids], None, None, True), 1)
    assert_same_bits(rnn.encode(RnnInput(lengths, ids, table, None, True), 1), by_vector)


if __name__ == "__main__":
    for cell in CELLS:
        stored_file(cell, "model").parent.mkdir(exist_ok=True)
        arrays = rnn_arrays(cell, 21, 18, layers=2, bidirectional=True, projection=7)
        np.savez(
            stored_file(cell, "model"), **{"item.weight": uniform(9, (10, 21), 2)}, **named("rnn", arrays)
        )
        outputs = [item for mode in MODES for item in encode_stored_model(cell, mode).items()]
        np.savez(stored_file(cell, "outputs"), **{key: array for key, array in outputs if array is not None})
