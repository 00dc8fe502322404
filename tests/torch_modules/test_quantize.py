import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import ragbag
from ragbag import InvalidRequest, NotFound
from ragbag.torch import quantize

IDS = torch.tensor([[1, 2, 0], [3, 0, 0]])


class Whole(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.item = nn.Embedding(20, 8)
        self.bags = nn.ModuleDict({"seen": nn.EmbeddingBag(20, 8, mode="mean", padding_idx=0)})
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.head = nn.Linear(8, 8)

    def forward(self, ids):
        self.rnn.flatten_parameters()
        _, (h, _) = self.rnn(self.item(ids))
        return self.head(h[-1] + self.bags["seen"](ids)) @ self.item.weight.T


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class OwnStart(nn.Embedding):
    def __init__(self):
        super().__init__(20, 8)
        self.vocabulary = ["a", "b"]

    def reset_parameters(self):
        nn.init.ones_(self.weight)


def changed(change):
    table = nn.Embedding(20, 8)
    change(table)
    return table


def test_the_copy_answers_like_the_original_and_leaves_it_alone():
    model = Whole()
    before = model(IDS)
    ours = quantize(model)
    assert 0 < (ours(IDS) - before).norm() / before.norm() < 0.02
    assert [name for name, _ in ours.named_parameters()] == ["head.weight", "head.bias"]
    assert (model.training, ours.training) == (True, False)
    nn.init.zeros_(ours.head.weight)
    assert torch.equal(model(IDS), before)


def test_an_fp32_copy_shares_no_memory_with_the_original():
    model = Whole()
    ours = quantize(model, dtype="fp32")
    before = ours(IDS)
    model.load_state_dict(Whole(seed=1).state_dict())
    assert torch.equal(copy.deepcopy(ours)(IDS), before)


def test_dtype_and_skip_take_names_and_globs():
    ours = quantize(Whole(), dtype={"bags.*": "int4"}, skip="rnn")
    assert {"item.rows_int8", "bags.seen.rows_int4", "rnn.weight_ih_l0"} <= ours.state_dict().keys()
    for option in ({"dtype": {"user*": "int4"}}, {"skip": ["user"]}):
        with pytest.raises(NotFound, match="matches nothing"):
            quantize(Whole(), **option)
    with pytest.raises(InvalidRequest, match="must be one of"):
        quantize(Whole(), dtype="int3")


def test_shared_modules_and_tied_weights_stay_shared():
    model = Whole()
    model.again = model.item
    model.bags["seen"].weight = model.item.weight
    ours = quantize(model)
    assert ours.again is ours.item
    assert ours.item.rows_int8.data_ptr() == ours.bags["seen"].rows_int8.data_ptr()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_the_copy_can_be_copied_and_pickled(duplicate):
    ours = quantize(Whole())
    assert torch.equal(duplicate(ours)(IDS), ours(IDS))


def test_the_copy_survives_a_move_to_shared_memory():
    ours = quantize(Whole())
    before = ours(IDS)
    assert torch.equal(ours.share_memory()(IDS), before)


def test_torch_compile_runs_around_the_quantized_modules():
    ours = quantize(Whole())
    torch.testing.assert_close(torch.compile(ours, backend="aot_eager")(IDS), ours(IDS))


def test_a_state_dict_loads_into_a_copy_of_the_same_format_only():
    first, second = quantize(Whole()), quantize(Whole(seed=1))
    assert not torch.equal(second(IDS), first(IDS))
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(IDS), first(IDS))
    with pytest.raises(RuntimeError, match="rows_fp16"):  # at dim 8 both take 16 bytes a row
        quantize(Whole(), dtype="fp16").load_state_dict(first.state_dict())


def test_a_subclass_that_only_initializes_is_kept_with_its_attributes():
    ours = quantize(OwnStart())
    assert ours.vocabulary == ["a", "b"]
    assert torch.equal(ours(IDS), torch.ones(2, 3, 8))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Scaled(20, 8), 'adds "forward"'),
        (lambda: changed(lambda table: setattr(table, "forward", torch.ones_like)), 'adds "forward"'),
        (lambda: changed(lambda table: table.register_forward_hook(print)), "forward hooks"),
        (lambda: changed(lambda table: prune.l1_unstructured(table, "weight", 0.5)), "forward hooks"),
        (lambda: changed(parametrizations.weight_norm), "parametrized"),
        (lambda: changed(lambda table: table.register_buffer("counts", torch.ones(20))), 'holds "counts"'),
        (lambda: nn.Embedding(20, 8, device="meta"), "device meta"),
        (lambda: changed(lambda table: table.weight.untyped_storage().resize_(0)), "has been freed"),
        (lambda: nn.Embedding(20, 8, dtype=torch.complex64), "must hold floats"),
        (lambda: torch.jit.script(nn.Embedding(20, 8)), "TorchScript"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(make, message):
    model = nn.ModuleDict({"fine": nn.Embedding(20, 8), "odd": make()})
    with pytest.raises(InvalidRequest, match=f'"odd" cannot be quantized: .*{message}'):
        quantize(model)


def test_a_module_with_nothing_to_quantize_is_refused():
    with pytest.raises(InvalidRequest, match="left to quantize"):
        quantize(nn.Linear(2, 2))


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused():
    with pytest.raises(InvalidRequest, match="as a constant"):
        torch.jit.trace(quantize(nn.Embedding(20, 8)), IDS)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 0, -17])
def test_load_takes_pooling_and_padding_from_live_modules(mode, padding_idx):
    bag = nn.EmbeddingBag.from_pretrained(torch.randn(20, 8), mode=mode, padding_idx=padding_idx)
    model = ragbag.load(nn.ModuleDict({"seen": bag}), dtype="fp32")
    assert model.features["seen"] == ragbag.Feature("seen", pooling=mode, padding_id=bag.padding_idx)
    assert not model.describe().assumed_pooling
    np.testing.assert_allclose(model.lookup({"seen": IDS})["seen"], bag(IDS), atol=1e-6)


def test_an_lstm_named_outright_cannot_be_int4():
    with pytest.raises(InvalidRequest, match='LSTM "rnn" cannot be int4'):
        quantize(Whole(), dtype={"rnn": "int4"})
