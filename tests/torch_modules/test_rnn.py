import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import ragbag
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


@pytest.fixture(params=[nn.LSTM, nn.GRU])
def cell(request):
    return request.param


@pytest.fixture(params=SHAPES, ids=lambda shape: "-".join(shape) or "plain")
def rnn(request, cell):
    torch.manual_seed(0)
    shape = {key: value for key, value in request.param.items() if cell is nn.LSTM or key != "proj_size"}
    return cell(5, 7, **shape).eval()


def state(rnn, fill, *batch):
    cells = rnn.num_layers * (1 + rnn.bidirectional)
    h = fill and fill(cells, *batch, rnn.proj_size or 7)
    return (h, fill(cells, *batch, 7)) if fill and rnn.mode == "LSTM" else h


@pytest.mark.parametrize("fill", [None, torch.zeros, torch.randn])
def test_batched_and_unbatched_input_match_torch(rnn, fill):
    ours = quantize(rnn, dtype="fp32")
    batched = torch.randn((4, 6, 5) if rnn.batch_first else (6, 4, 5)), state(rnn, fill, 4)
    for args in (batched, (torch.randn(6, 5), state(rnn, fill))):
        torch.testing.assert_close(ours(*args), rnn(*args))


@pytest.mark.parametrize("fill", [None, torch.randn])
@pytest.mark.parametrize("lengths", [(6, 3, 3, 1), (2, 6, 1, 3)])
def test_packed_sequences_match_torch(rnn, fill, lengths):
    packed = pack_sequence([torch.randn(length, 5) for length in lengths], enforce_sorted=lengths[0] == 6)
    hx = state(rnn, fill, 4)
    actual, expected = quantize(rnn, dtype="fp32")(packed, hx=hx), rnn(packed, hx=hx)
    assert type(actual[0]) is type(expected[0])
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("fill", [None, torch.randn])
def test_int8_is_near_torch_and_reduce_range_changes_it(rnn, fill):
    args = torch.randn(6, 6, 5), state(rnn, fill, 6)
    expected = rnn(*args)[0]
    narrow, wide = (quantize(rnn, reduce_range=setting)(*args)[0] for setting in (True, False))
    assert not torch.equal(narrow, wide)
    for actual in (narrow, wide):
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.03


def test_dropout_in_training_mode_is_refused(cell):
    with pytest.raises(InvalidRequest, match=r"Call \.eval"):
        quantize(cell(5, 7, 2, dropout=0.5)).train()(torch.randn(6, 5))


def test_input_or_state_of_the_wrong_shape_is_refused():
    with pytest.raises(InvalidRequest, match="inputs of size 5, not 4"):
        quantize(nn.LSTM(5, 7))(torch.randn(6, 5, 4))
    with pytest.raises(InvalidRequest, match="h_0 has shape"):
        quantize(nn.LSTM(5, 7))(torch.randn(6, 4, 5), (torch.zeros(1, 3, 7), torch.zeros(1, 3, 7)))


def test_the_other_cells_state_is_refused():
    steps, h = torch.randn(6, 2, 5), torch.zeros(1, 2, 7)
    with pytest.raises(InvalidRequest, match="hx must be a tensor"):
        quantize(nn.GRU(5, 7))(steps, (h, h))
    with pytest.raises(InvalidRequest, match="hx must be a pair"):
        quantize(nn.LSTM(5, 7))(steps, h)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch", [(), (3,), (0,)])
def test_a_gru_cell_matches_torch_step_after_step(bias, batch):
    torch.manual_seed(0)
    theirs = nn.GRUCell(5, 7, bias)
    ours, got, wanted = quantize(theirs, dtype="fp32"), None, None
    assert not isinstance(ours, nn.GRUCell)
    for step in torch.randn(4, *batch, 5):
        got, wanted = ours(step, got), theirs(step, wanted)
        torch.testing.assert_close(got, wanted)


def test_a_drop_in_has_the_bits_of_encode_and_keeps_them_in_its_state_dict(cell):
    torch.manual_seed(0)
    net, steps = nn.ModuleDict({"rnn": cell(5, 7, 2)}), torch.randn(6, 5)
    restored = quantize(nn.ModuleDict({"rnn": cell(5, 7, 2)}))
    restored.load_state_dict(quantize(net).state_dict())
    wanted = ragbag.load(net).encode("rnn", [steps], return_sequences=True).output
    assert restored["rnn"](steps)[0].numpy().tobytes() == wanted.tobytes()


def test_a_gru_that_cannot_be_swapped_stays_in_torch_with_a_warning():
    net = nn.ModuleDict({"item": nn.Embedding(3, 5), "hooked": nn.GRU(5, 7), "diverged": nn.GRU(5, 7)})
    net["hooked"].register_forward_hook(lambda *_: None)
    net["diverged"].weight_hh_l0.data[0, 0] = torch.nan
    with pytest.warns(UserWarning, match="stays in PyTorch") as caught:
        ours = quantize(net)
    assert ["hooks" in str(caught[0].message), "NaN" in str(caught[1].message)] == [True, True]
    assert [type(ours[name]) is type(net[name]) for name in net] == [False, True, True]


def test_backward_fails_instead_of_dropping_a_gradient(cell):
    output, _ = quantize(cell(5, 7))(nn.Linear(5, 5)(torch.randn(6, 5)))
    with pytest.raises(InvalidRequest, match="no gradient passes"):
        output.sum().backward()
