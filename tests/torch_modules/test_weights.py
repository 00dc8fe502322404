"""Code that reads a quantized module's weights, or holds them somewhere else."""

import copy
import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ragbag import InvalidRequest
from ragbag.kernels.table import PackedTable
from ragbag.torch import quantize

pytestmark = pytest.mark.filterwarnings("error")

IDS = torch.tensor([[1, 2, 0], [3, 0, 0]])
ROWS = 2000
DUPLICATES = [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


class Asking(nn.Module):
    """Has no parameter that stays in PyTorch, and asks for one in each of the usual ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tables = nn.ModuleDict({"item": nn.Embedding(ROWS, 8)})
        self.rnn = nn.GRU(8, 4, batch_first=True)

    def forward(self, ids):
        ids = ids.to(next(self.parameters()).device).to(next(self.tables.parameters()).device)
        h = next(self.parameters()).new(1, len(ids), 4).zero_()
        h = h + self.tables["item"].weight.new_ones(4) + torch.ones(4).type_as(next(self.parameters()))
        h = h.to(next(self.rnn.parameters())).to(self.rnn.weight_ih_l0.dtype)
        return self.rnn(self.tables["item"](ids), h)[0]


@pytest.fixture
def decoded_rows(monkeypatch):
    counts, dequantize = [], PackedTable.dequantize
    monkeypatch.setattr(
        PackedTable, "dequantize", lambda table: counts.append(table.rows) or dequantize(table)
    )
    return counts


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_asking_for_a_device_or_a_type_works_and_decodes_nothing(duplicate, decoded_rows):
    model = Asking()
    ours = duplicate(quantize(model, dtype="fp32"))
    torch.testing.assert_close(ours(IDS), model(IDS))
    assert {weight.dtype for weight in ours.double().parameters()} == {torch.float64}
    assert ours(IDS).dtype == torch.float64
    assert decoded_rows == []


def test_a_model_with_no_parameter_left_lists_its_weights_and_saves_only_codes():
    model = Asking()
    ours = quantize(model, dtype="fp32")
    listed = {name: weight.detach() for name, weight in ours.named_parameters()}
    assert list(listed) == list(model.state_dict())
    torch.testing.assert_close(listed, dict(model.state_dict()))
    assert ours.get_parameter("tables.item.weight") is ours.tables["item"].weight
    assert not any(weight.requires_grad for weight in ours.requires_grad_().parameters())
    assert {tensor.dtype for tensor in ours.state_dict().values()} == {torch.uint8}
    ours.head = nn.Linear(4, 1)
    assert [name for name, weight in ours.named_parameters() if weight.requires_grad] == [
        "head.weight",
        "head.bias",
    ]


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 0), ("int8", 0.01)])
@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(5, 7, 2, bidirectional=True, proj_size=3), lambda: nn.GRUCell(5, 7, bias=False)]
)
def test_recurrent_weights_read_under_torchs_names(make, dtype, error):
    rnn = make()
    ours = quantize(rnn, dtype=dtype)
    assert [name for name, _ in ours.named_parameters()] == list(rnn.state_dict())
    for name, weight in rnn.state_dict().items():
        torch.testing.assert_close(getattr(ours, name).detach(), weight, rtol=0, atol=error)
    if isinstance(rnn, nn.LSTM):
        got = [[weight.detach() for weight in cell] for cell in ours.all_weights]
        torch.testing.assert_close(got, rnn.all_weights, rtol=0, atol=error)


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
@pytest.mark.parametrize(
    "read",
    [
        lambda weight: weight[IDS],
        lambda weight: weight[-1],
        lambda weight: weight[5:11:2],
        lambda weight: weight[IDS[0, :0]],
        lambda weight: weight[torch.arange(ROWS) < 3],
        lambda weight: weight.index_select(0, IDS[0]),
        lambda weight: nn.functional.embedding(IDS, weight),
    ],
)
def test_reading_some_rows_decodes_only_those(read, dtype, decoded_rows):
    weight = quantize(nn.Embedding(ROWS, 7), dtype=dtype).weight
    some = read(weight)
    assert sum(decoded_rows) <= IDS.numel()
    assert torch.equal(some, read(weight.detach()))


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: weight[:, 2],
        lambda weight: weight[:, IDS[0]],
        lambda weight: weight[IDS[0], IDS[1]],
        lambda weight: weight[weight > 1],
        lambda weight: weight.index_select(1, IDS[0]),
        lambda weight: torch.cat([weight, weight]),
    ],
)
def test_other_reads_see_the_whole_table(read):
    weight = quantize(nn.Embedding(20, 7)).weight
    assert torch.equal(read(weight), read(weight.detach()))


@pytest.mark.parametrize(
    "write",
    [
        lambda table: table.weight.zero_(),
        lambda table: table.weight.__setitem__(0, 1.0),
        lambda table: torch._foreach_zero_([table.weight]),
        lambda table: torch.ones(20, 7, out=table.weight),
        lambda table: setattr(table.weight, "data", torch.ones(20, 7)),
        lambda table: setattr(table, "weight", nn.Parameter(torch.ones(20, 7))),
    ],
)
def test_a_write_is_refused_and_not_lost(write):
    with pytest.raises(InvalidRequest, match="cannot be changed"):
        write(quantize(nn.Embedding(20, 7)))


@pytest.mark.parametrize("plain", [torch.Tensor.detach, lambda weight: weight.data])
def test_detach_and_data_give_a_plain_copy(plain):
    table = quantize(nn.Embedding(20, 7))
    assert torch.equal(nn.Embedding.from_pretrained(plain(table.weight))(IDS), table(IDS))


def test_a_functional_call_takes_the_listed_weights_and_export_is_refused():
    ours = quantize(Asking())
    state = dict(ours.named_parameters()) | dict(ours.named_buffers())
    assert torch.equal(torch.func.functional_call(ours, state, IDS), ours(IDS))
    with pytest.raises(InvalidRequest, match=r"or exported\. Use the original"):
        torch.export.export(ours, (IDS,))


def test_a_later_layer_trains_against_the_weight():
    with torch.inference_mode():
        table = quantize(nn.Embedding(20, 7))
    query = torch.ones(7, requires_grad=True)
    (table.weight @ query).sum().backward()
    torch.testing.assert_close(query.grad, table.weight.sum(0))


@pytest.mark.parametrize("duplicate", DUPLICATES)
@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (lambda weight: [weight], lambda held: held[0]),
        (lambda weight: [([("weight", weight)], 0.1)], lambda held: held[0][0][0][1]),
        (lambda weight: {"a": weight.detach()}, lambda held: held["a"]),
        (lambda weight: SimpleNamespace(a=weight.data), lambda held: held.a),
        (lambda weight: weight.data, lambda held: held),
    ],
)
def test_whatever_else_held_a_weight_holds_its_stand_in(hold, find, duplicate):
    model = Asking()
    model.held = model.rnn.held = hold(model.tables["item"].weight)
    model.recurrent = list(model.rnn.parameters())
    ours = duplicate(quantize(model))
    assert find(ours.held) is find(ours.rnn.held) is ours.tables["item"].weight
    assert ours.recurrent[0] is ours.rnn.weight_ih_l0
    assert len(pickle.dumps(ours)) < 4 * 8 * ROWS
    nn.init.ones_(model.tables["item"].weight)
    ours.load_state_dict(quantize(model).state_dict())
    assert torch.equal(find(ours.half().held).detach(), torch.ones(ROWS, 8, dtype=torch.half))


def tied_head(weight):
    head = nn.Linear(8, ROWS, bias=False)
    head.weight = weight
    return head


@pytest.mark.parametrize(
    ("hold", "message"),
    [
        (lambda weight: [weight.detach()[1:]], '"held" keeps a float copy'),
        (lambda weight: {"a": weight.detach().numpy()}, '"held" keeps a float copy'),
        (lambda weight: weight, '"held" keeps a float copy'),
        (tied_head, '"held.weight" keeps a float copy'),
        (lambda weight: lambda ids: weight[ids], '"held" holds a function that refers to the original'),
    ],
)
def test_a_holder_that_must_keep_floats_is_named(hold, message):
    model = Asking()
    model.held = hold(model.tables["item"].weight)
    with pytest.warns(UserWarning, match=f'{message}.* module "tables.item"') as caught:
        quantize(model)
    assert [notice.filename for notice in caught] == [__file__]
    quantize(model, skip="item")


def test_a_tied_layer_keeps_its_floats_though_a_list_holds_them_too():
    model = Asking()
    weight = model.tables["item"].weight
    model.before, model.head, model.rnn.after = [weight], tied_head(weight), [weight]
    with pytest.warns(UserWarning, match='"head.weight" keeps'):
        ours = quantize(model)
    assert type(ours.head.weight) is nn.Parameter
    assert ours.before[0] is ours.rnn.after[0] is ours.head.weight


def test_tables_cut_from_one_block_are_told_apart():
    halves = torch.randn(20, 8).split(4, dim=1)
    model = nn.ModuleList(nn.Embedding.from_pretrained(half) for half in halves)
    model.held = list(halves)
    ours = quantize(model)
    assert [held is table.weight for held, table in zip(ours.held, ours, strict=True)] == [True, True]


def test_a_dropped_model_frees_its_tables_without_the_cycle_collector():
    gc.disable()
    try:
        model = Asking()
        model.held = list(model.parameters())
        ours = quantize(model)
        ours(IDS)
        floats, codes = weakref.ref(model.held[0]), weakref.ref(ours.tables["item"].rows_int8)
        del model
        assert floats() is None
        del ours
        assert codes() is None
    finally:
        gc.enable()
