"""`encode` against torch's own LSTM, in fp32 and quantized."""

import warnings

import numpy as np
import pytest
from support.lstms import assert_same_bits, named, relative_error

import ragbag

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def run_torch(lstm, sequences, initial=None):
    packed = torch.nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)
    with torch.no_grad():
        steps, (h, c) = lstm(packed, initial)
    return h.numpy(), c.numpy(), torch.cat(torch.nn.utils.rnn.unpack_sequence(steps)).numpy()


def errors(lstm, sequences, initial=None, **options):
    model = ragbag.load(named("rnn", lstm.state_dict()), **options)
    state = model.encode("rnn", sequences, initial=initial, return_sequences=True)
    pairs = list(zip((state.h, state.c, state.output), run_torch(lstm, sequences, initial), strict=True))
    assert all(ours.shape == theirs.shape for ours, theirs in pairs)
    return [relative_error(*pair) for pair in pairs]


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
def test_every_kind_of_lstm_matches_torch(isa, kind):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(13, 22, **kind)
    sequences = [torch.randn(length, 13) for length in (4, 40, 1, 9)]
    initial = None
    if not lstm.bidirectional:
        initial = tuple(torch.randn(lstm.num_layers, 4, size) for size in (lstm.proj_size or 22, 22))
    assert max(errors(lstm, sequences, initial, dtype="fp32")) < 1e-6
    for reduce_range in (False, True):
        assert max(errors(lstm, sequences, initial, reduce_range=reduce_range)) < 0.025


@pytest.mark.parametrize("offset", [0, 2], ids=["centred", "positive"])
def test_int8_is_closer_to_fp32_than_torchs_own(offset):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(64, 128)
    sequences = [torch.randn(length, 64) + offset for length in (50, 7, 30)]
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(lstm), dtype=torch.qint8)[0]
    theirs = relative_error(run_torch(quantized, sequences)[2], run_torch(lstm, sequences)[2])
    for reduce_range in (False, True):
        assert errors(lstm, sequences, reduce_range=reduce_range)[2] < 0.7 * theirs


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
