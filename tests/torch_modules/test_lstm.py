import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from ragbag import InvalidRequest
from ragbag.torch import quantize

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

SHAPES = [
    {},
    {"batch_first": True},
    {"bias": False},
    {"num_layers": 2, "dropout": 0.5},
    {"bidirectional": True},
    {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True},
]


@pytest.fixture(params=SHAPES, ids=lambda shape: "-".join(shape) or "plain")
def lstm(request):
    torch.manual_seed(0)
    return nn.LSTM(5, 7, **request.param).eval()


def state(lstm, fill, *batch):
    cells = lstm.num_layers * (1 + lstm.bidirectional)
    return fill and (fill(cells, *batch, lstm.proj_size or 7), fill(cells, *batch, 7))


@pytest.mark.parametrize("fill", [None, torch.zeros, torch.randn])
def test_batched_and_unbatched_input_match_torch(lstm, fill):
    ours = quantize(lstm, dtype="fp32")
    batched = torch.randn((4, 6, 5) if lstm.batch_first else (6, 4, 5)), state(lstm, fill, 4)
    for args in (batched, (torch.randn(6, 5), state(lstm, fill))):
        torch.testing.assert_close(ours(*args), lstm(*args))


@pytest.mark.parametrize("fill", [None, torch.randn])
@pytest.mark.parametrize("lengths", [(6, 3, 3, 1), (2, 6, 1, 3)])
def test_packed_sequences_match_torch(lstm, fill, lengths):
    packed = pack_sequence([torch.randn(length, 5) for length in lengths], enforce_sorted=lengths[0] == 6)
    hx = state(lstm, fill, 4)
    actual, expected = quantize(lstm, dtype="fp32")(packed, hx=hx), lstm(packed, hx=hx)
    assert type(actual[0]) is type(expected[0])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("fill", [None, torch.randn])
def test_int8_is_near_torch_and_reduce_range_changes_it(lstm, fill):
    args = torch.randn(6, 6, 5), state(lstm, fill, 6)
    expected = lstm(*args)[0]
    narrow, wide = (quantize(lstm, reduce_range=setting)(*args)[0] for setting in (True, False))
    assert not torch.equal(narrow, wide)
    for actual in (narrow, wide):
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.03


def test_dropout_in_training_mode_is_refused():
    with pytest.raises(InvalidRequest, match=r"Call \.eval"):
        quantize(nn.LSTM(5, 7, 2, dropout=0.5)).train()(torch.randn(6, 5))


def test_input_or_state_of_the_wrong_shape_is_refused():
    with pytest.raises(InvalidRequest, match="inputs of size 5, not 4"):
        quantize(nn.LSTM(5, 7))(torch.randn(6, 5, 4))
    with pytest.raises(InvalidRequest, match="h_0 and c_0 have shapes"):
        quantize(nn.LSTM(5, 7))(torch.randn(6, 4, 5), (torch.zeros(1, 3, 7), torch.zeros(1, 3, 7)))


def test_backward_fails_instead_of_dropping_a_gradient():
    output, _ = quantize(nn.LSTM(5, 7))(nn.Linear(5, 5)(torch.randn(6, 5)))
    with pytest.raises(InvalidRequest, match="no gradient passes"):
        output.sum().backward()
