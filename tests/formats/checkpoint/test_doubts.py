"""Checkpoints whose stored matrix is not the one that the model computes with."""

import warnings

import pytest
import torch
from safetensors import safe_open
from support.checkpoints import EXAMPLE, Net, T, saved
from torch import nn
from torch.nn.utils import prune

import ragbag
from ragbag.accuracy.summary import verdict
from ragbag.formats.checkpoint import read_checkpoint

ROWS, DIM, RANK = 50, 32, 4


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def codes(*shape, dtype=torch.int8):
    return torch.ones(shape, dtype=dtype)


def load(source, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = ragbag.load(source, **options)
    return model, [str(warning.message) for warning in caught]


USER, ITEM = {"user.weight": floats(30, DIM)}, {"item.weight": floats(ROWS, DIM)}
COMPANIONS = {
    "loralib": {"item.lora_A": floats(RANK, ROWS), "item.lora_B": floats(DIM, RANK)},
    "adapter of layers": {"item.down.weight": floats(ROWS, RANK), "item.up.weight": floats(DIM, RANK)},
    "row gains": {"item.gain": floats(ROWS, 1)},
    "one gain": {"item.alpha": floats()},
    "delta": {"item.residual": floats(ROWS, DIM)},
    "projection": {"item.rotation": floats(DIM, 8)},
    "norm inside": {"item.norm.weight": floats(DIM), "item.norm.bias": floats(DIM)},
    "remapped ids": {"item.slots": codes(900, dtype=torch.int64)},
    "weight dropout": {"item.weight_raw": floats(ROWS, DIM)},
    "fake quantization": {"item.weight_fake_quant.scale": floats(ROWS)},
}


@pytest.mark.parametrize("others", COMPANIONS.values(), ids=COMPANIONS)
def test_a_table_with_companions_loads_with_a_warning_and_without_them(others):
    for options in ({}, {"tables": "*"}):
        model, (warning,) = load(USER | ITEM | others, **options)
        assert list(model.tables) == ["user", "item"]
        assert warning.startswith(f'table "item" has "{next(iter(others)).removeprefix("item.")}"')
        assert "merge any adapter" in warning
    assert load(USER | ITEM | others, tables="user")[1] == []


@pytest.mark.parametrize(
    ("inner", "others"),
    [
        (
            "base_layer",
            {"lora_embedding_A.default": floats(RANK, ROWS), "lora_embedding_B.default": floats(DIM, RANK)},
        ),
        ("base_layer", {"trainable_tokens_delta.default": floats(2, DIM)}),
        ("frozen", {"a": floats(RANK, ROWS), "b": floats(DIM, RANK)}),
        ("frozen", {"down.weight": floats(ROWS, RANK), "up.weight": floats(DIM, RANK)}),
        ("module", {"weight_raw": floats(ROWS, DIM)}),
    ],
)
def test_what_a_wrapper_adds_is_a_companion_too(inner, others):
    wrapper = {f"{inner}.weight": floats(ROWS, DIM)} | others
    model, (warning,) = load(USER | {f"item.{key}": value for key, value in wrapper.items()})
    assert list(model.tables) == ["user", f"item.{inner}".removesuffix(".module")]
    assert all(key in warning for key in others)


def test_a_second_copy_of_a_layer_is_no_companion():
    assert load(ITEM | {"module.item.weight": floats(ROWS, DIM)}, tables="module.item.weight")[1] == []


def test_a_companion_that_is_named_loads_and_is_no_longer_in_doubt():
    model, caught = load(ITEM | COMPANIONS["delta"], tables=["item", "residual"])
    assert (list(model.tables), caught) == (["item", "item.residual"], [])


@pytest.mark.parametrize(
    "layer",
    [
        {"weight": codes(ROWS, DIM), "scale": floats(ROWS, 1), "zero_point": codes(ROWS, 1)},
        {"weight": codes(ROWS, DIM, dtype=torch.uint8), "scale": floats(ROWS, 1), "bias": floats(ROWS, 1)},
        {"weight": codes(ROWS, DIM + 8, dtype=torch.uint8)},
        {"qweight": codes(ROWS, 4, dtype=torch.int32), "scales": floats(ROWS, 8)},
        {"weight_packed": codes(ROWS, 4, dtype=torch.int32), "weight_scale": floats(ROWS, 2)},
        {"q": codes(ROWS, DIM), "step": floats(ROWS, 1)},
        {"codes": codes(ROWS, 4, dtype=torch.uint8), "centroids": floats(4, 256, 8)},
    ],
    ids=lambda layer: "+".join(layer),
)
def test_a_table_of_codes_is_reported_and_its_scales_are_no_tables(layer):
    state = USER | {f"item.{key}": value for key, value in layer.items()}
    model, (warning,) = load(state)
    assert list(model.tables) == ["user"]
    assert warning.startswith('table "item" is left out')
    assert load(state, tables="user")[1] == []


ORDINARY = {
    "a linear term beside its tables": {
        "linear.weight": floats(6, 1),
        "linear.embeddings.item.weight": floats(ROWS, 1),
        "linear.embeddings.genre.weight": floats(6, 1),
    },
    "a factorization machine": {"fm.weight": floats(ROWS, 1), "fm.v": floats(ROWS, 8)},
    "a model's own weight": {"weight": floats(DIM, DIM), "item_factors": floats(ROWS, DIM), **USER},
    "positions": {"emb.weight": floats(ROWS, DIM), "emb.positions": floats(20, DIM)},
    "tables that fit like an adapter": ITEM
    | {"small.weight": floats(ROWS, 8), "genre.weight": floats(8, DIM)},
    "biases and a head": ITEM | {"item_bias.weight": floats(ROWS, 1), "out.weight": floats(1, DIM)},
    "an autoencoder": {
        "fc1.weight": floats(64, DIM),
        "fc2.weight": floats(16, 64),
        "fc3.weight": floats(DIM, 16),
    },
    "side data": {"m.factors": floats(ROWS, DIM), "m.genres": codes(ROWS, 40), "m.bias": floats(ROWS, 1)},
    "ids beside a lone weight": {"weight": floats(ROWS, DIM), "ids": codes(ROWS, dtype=torch.int64)},
    "an optimizer's step": ITEM | {"item.weight.step": floats()},
}


@pytest.mark.parametrize("state", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_neighbours_all_load_quietly(state):
    model, caught = load(state)
    assert caught == []
    assert len(model.tables) == sum(each.dim() == 2 and each.is_floating_point() for each in state.values())


@pytest.mark.parametrize(
    "head",
    [
        {"weight": floats(8, DIM), "lora_A": floats(RANK, DIM), "lora_B": floats(8, RANK)},
        {"weight": codes(8, DIM), "weight_scale": floats(8, 1)},
    ],
)
def test_the_companions_of_a_linear_cannot_matter(head):
    model, caught = load(ITEM | {f"head.{key}": value for key, value in (head | {"bias": floats(8)}).items()})
    assert (list(model.tables), caught) == (["item"], [])


def test_a_chosen_linear_whose_bias_cannot_come_along_warns():
    net = Net()
    assert load(net, tables="head")[1] == []
    prune.l1_unstructured(net.head, "bias", 0.5)
    (warning,) = load(net.state_dict(), tables="head")[1]
    assert warning.startswith('table "head" has "bias"')


@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("inner", ["rnn", "rnn.module", "rnn.inner"])
@pytest.mark.parametrize("absent", [[], ["weight_hh_l0"], ["weight_ih_l0", "weight_hh_l0"]])
def test_weight_dropout_on_a_recurrent_layer_is_reported(cell, inner, absent):
    weights = cell(3, 5, bias=len(absent) < 2).state_dict()
    state = ITEM | {f"rnn.{key}_raw": weights[key] for key in absent or ["weight_hh_l0"]}
    model, (warning,) = load(state | {f"{inner}.{k}": v for k, v in weights.items() if k not in absent})
    assert (list(model.tables), len(model.rnns)) == (["item"], 0 if absent else 1)
    assert '"weight_hh_l0_raw"' in warning
    assert ("is left out" in warning) == bool(absent)


def test_a_recurrent_layer_that_is_incomplete_or_extended_is_reported_and_a_plain_rnn_is_not():
    net = Net()
    state = net.state_dict()
    assert '"norm.weight"' in load(state | {"rnn.norm.weight": floats(5)})[1][0]
    del state["rnn.bias_hh_l0"]
    assert "lacks bias_hh_l0" in load(state)[1][0]
    net.rnn = prune.l1_unstructured(nn.GRU(6, 5), "weight_hh_l0", 0.5)
    assert "a pruned or parametrized GRU" in load(net.state_dict())[1][0]
    net.rnn = nn.RNN(6, 5)
    assert load(net)[1] == []


class Doubled(nn.Embedding):
    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight) * 2


class HomeMade(nn.Module):
    def __init__(self, rows, dim):
        super().__init__()
        self.weight = nn.Parameter(floats(rows, dim))

    def forward(self, ids):
        return self.weight[ids] * 2


class Gated(nn.GRUCell):
    def forward(self, x):
        return super().forward(x) * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [Doubled, HomeMade])
def test_a_foreign_class_warns_in_every_form_that_records_it(tmp_path, layer):
    net, ids = nn.Sequential(layer(4, 2)), torch.tensor([0, 1])
    torch.jit.script(net).save(tmp_path / "script.pt")
    torch.jit.trace(net, ids).save(tmp_path / "trace.pt")
    files = [saved(net, tmp_path / "whole.pt"), tmp_path / "script.pt", tmp_path / "trace.pt"]
    for source in (net, torch.jit.script(net), *files):
        (warning,) = load(source)[1]
        assert layer.__name__ in warning
        assert "Fold any change into the weights" in warning
    assert load(net.state_dict())[1] == []


def test_saved_hooks_and_cells_warn_and_layers_of_one_class_share_a_warning(tmp_path):
    net = nn.ModuleDict({"a": Doubled(4, 2), "b": Doubled(5, 2), "c": nn.Embedding(4, 2), "d": Gated(2, 2)})
    net["c"].register_forward_hook(max)
    tables, hooked, cell = load(saved(net, tmp_path / "whole.pt"))[1]
    assert tables.startswith('each of the tables "a", "b" has a class that is not torch\'s')
    assert hooked.startswith('table "c" has forward hooks')
    assert cell.startswith('GRU "d" has a class')


@pytest.mark.filterwarnings("ignore")
def test_a_graph_applies_companions_only_in_score():
    net = Net()
    assert load(torch.export.export(net, EXAMPLE))[1] == []
    net.item.register_buffer("gain", floats(11, 1))
    (warning,) = load(torch.export.export(net, EXAMPLE))[1]
    assert "Only score does" in warning


def test_a_bundle_keeps_the_doubt_but_not_in_its_version_or_revision(tmp_path):
    model, caught = load(USER | ITEM | COMPANIONS["loralib"])
    model.save(tmp_path / "first.ragbag")
    again, repeated = load(tmp_path / "first.ragbag")
    again.save(tmp_path / "second.ragbag")
    assert caught == repeated == load(tmp_path / "second.ragbag", dtype="int4")[1]
    assert again.revision == ragbag.load(USER | ITEM).revision
    assert load(tmp_path / "first.ragbag", tables="user")[1] == []
    with safe_open(tmp_path / "first.ragbag", "np") as file:
        assert file.metadata()["ragbag.version"] == "1"


@pytest.mark.filterwarnings("ignore")
def test_check_says_that_it_compared_only_what_is_stored():
    report = ragbag.check(USER | ITEM | COMPANIONS["loralib"])
    assert report.doubted == ("item",)
    assert any("merge any adapter" in note for note in report.notes)
    assert 'may differ from what was compared, in "item"' in verdict(report, 0.1)[1]


class Interactions(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({"item": nn.Embedding(ROWS, 8), "weekday": nn.Embedding(8, 8)})
        self.genre = nn.Embedding(5, 8)
        self.query, self.out = nn.Linear(8, 8, bias=False), nn.Linear(24, 3, bias=False)
        self.cross = nn.ParameterList([floats(24, RANK), floats(RANK, 24)])


def test_dense_weights_without_a_bias_are_marked_and_stay_out_of_the_headline():
    state = Interactions().state_dict()
    dense = {"query", "out", "cross.0", "cross.1"}
    assert {name for name, table in read_checkpoint(state).tables.items() if table.may_be_dense} == dense
    state = {key: value if key.startswith("query") else value * 0 for key, value in state.items()}
    report = ragbag.check(state, dtype="int4")
    assert set(report.may_be_dense) == dense
    assert report.max_error == 0 < report.tables["query"].error
    assert ragbag.check(state, dtype="int4", tables="*").max_error >= report.tables["query"].error


def test_a_lone_square_table_is_not_marked():
    checkpoint = read_checkpoint({"item": T[:2]})
    assert not checkpoint.tables["item"].may_be_dense
