"""`encode` against torch's own LSTM and GRU, in fp32 and quantized."""

import warnings

import numpy as np
import pytest
from support.lstms import assert_same_bits, named, relative_error

import ragbag

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
each_cell = pytest.mark.parametrize("cell", [torch.nn.LSTM, torch.nn.GRU])


def run_torch(rnn, sequences, initial=None):
    packed = torch.nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)
    with torch.no_grad():
        steps, state = rnn(packed, initial)
    parts = state if isinstance(state, tuple) else [state]
    return [part.numpy() for part in (*parts, torch.cat(torch.nn.utils.rnn.unpack_sequence(steps)))]


def errors(rnn, sequences, initial=None, **options):
    model = ragbag.load(named("rnn", rnn.state_dict()), **options)
    state = model.encode("rnn", sequences, initial=initial, return_sequences=True)
    parts = [part for part in (state.h, state.c, state.output) if part is not None]
    pairs = list(zip(parts, run_torch(rnn, sequences, initial), strict=True))
    assert all(ours.shape == theirs.shape for ours, theirs in pairs)
    return [relative_error(*pair) for pair in pairs]


@each_cell
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"num_layers": 3},
        {"bias": False},
        {"proj_size": 9},
        {"bidirectional": True},
        {"num_layers": 3, "bidirectional": True, "proj_size": 9, "bias": False},
    ],
    ids=str,
)
def test_every_kind_of_layer_matches_torch(isa, cell, kind):
    torch.manual_seed(0)
    rnn = cell(13, 22, **{key: kind[key] for key in kind if cell is torch.nn.LSTM or key != "proj_size"})
    sequences = [torch.randn(length, 13) for length in (4, 40, 1, 9)]
    initial = None
    if not rnn.bidirectional:
        initial = tuple(torch.randn(rnn.num_layers, 4, size) for size in (rnn.proj_size or 22, 22))
        initial = initial if cell is torch.nn.LSTM else initial[0]
    assert max(errors(rnn, sequences, initial, dtype="fp32")) < 1e-6
    for reduce_range in (False, True):
        assert max(errors(rnn, sequences, initial, reduce_range=reduce_range)) < 0.025


def test_a_gru_cell_runs_as_a_loop_over_it_does():
    torch.manual_seed(0)
    cell, steps, h = torch.nn.GRUCell(5, 7).requires_grad_(False), torch.randn(3, 9, 5), None
    for step in steps.unbind(1):
        h = cell(step, h)
    state = ragbag.load(torch.nn.ModuleDict({"cell": cell}), dtype="fp32").encode("cell", steps)
    assert relative_error(state.h[0], h) < 1e-6


@each_cell
@pytest.mark.parametrize("offset", [0, 2], ids=["centred", "positive"])
def test_int8_is_closer_to_fp32_than_torchs_own(cell, offset):
    torch.manual_seed(0)
    rnn = cell(64, 128)
    sequences = [torch.randn(length, 64) + offset for length in (50, 7, 30)]
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(rnn), dtype=torch.qint8)[0]
    theirs = relative_error(run_torch(quantized, sequences)[-1], run_torch(rnn, sequences)[-1])
    for reduce_range in (False, True):
        assert errors(rnn, sequences, reduce_range=reduce_range)[-1] < 0.7 * theirs


def test_flushing_subnormals_in_the_caller_changes_no_bit():
    torch.manual_seed(0)
    model = ragbag.load(named("rnn", torch.nn.LSTM(4, 4, bias=False).state_dict()))
    steps = [np.full((2, 4), 1e-39, np.float32)]
    wanted = model.encode("rnn", steps)
    assert wanted.c.any()
    torch.set_flush_denormal(True)
    try:
        got = model.encode("rnn", steps)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(got, wanted)
