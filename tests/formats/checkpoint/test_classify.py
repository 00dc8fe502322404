import types

import numpy as np
import pytest
import torch
from support.checkpoints import Net, T, assert_holds, reasons, saved
from torch import nn

from ragbag import CheckpointError, InvalidRequest, NotFound
from ragbag.formats.checkpoint import read_checkpoint


@pytest.mark.parametrize(
    ("layer", "key", "reason"),
    [
        (nn.Linear(4, 4), "weight", "Linear"),
        (
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            "weight",
            "Linear",
        ),
        (nn.RNN(3, 4), "weight_hh_l0", "a plain RNN"),
        (nn.MultiheadAttention(4, 2), "in_proj_weight", "MultiheadAttention"),
        (nn.Conv1d(2, 2, 2), "weight", "3-D"),
        (nn.Embedding(0, 4), "weight", "empty"),
    ],
)
def test_other_layers_are_skipped_with_the_reason(layer, key, reason):
    checkpoint = read_checkpoint(nn.ModuleDict({"item": nn.Embedding(4, 2), "other": layer}).state_dict())
    assert (list(checkpoint.tables), list(checkpoint.lstms)) == (["item"], [])
    assert reason in reasons(checkpoint)[f"other.{key}"]


@pytest.mark.parametrize(
    "key", ["email_opt.weight", "optimal.weight", "opt.weight", "opt.item.weight", "item_weight"]
)
def test_a_table_is_not_skipped_for_a_likeness_of_name(key):
    assert list(read_checkpoint({key: T, "item_bias": T[:, 0]}).tables) == [key.removesuffix(".weight")]


@pytest.mark.parametrize(
    "key", ["optimizer.state.0.sum", "optim/item/slot", "item.weight.exp_avg", "item.momentum1"]
)
def test_flattened_optimizer_state_is_skipped(key):
    assert reasons(read_checkpoint({"item.weight": T, key: T})) == {key: "optimizer state"}


@pytest.mark.parametrize(
    "options",
    [{"num_layers": 3}, {"bidirectional": True, "num_layers": 2}, {"bias": False}, {"proj_size": 2}],
)
def test_an_lstm_is_described_without_reading_it(options):
    lstm = nn.LSTM(3, 5, **options)
    info = read_checkpoint(lstm.state_dict()).lstms["lstm"].info("fp32")
    for field in ("input_size", "hidden_size", "num_layers", "bidirectional", "bias", "proj_size"):
        assert getattr(info, field) == getattr(lstm, field)
    assert info.nbytes == sum(weight.nbytes for weight in lstm.parameters())


def test_an_lstm_cell_is_one_layer():
    cell = nn.LSTMCell(3, 5)
    arrays = read_checkpoint({f"cell.{k}": v for k, v in cell.state_dict().items()}).lstms["cell"].arrays
    np.testing.assert_array_equal(arrays["weight_hh_l0"], cell.weight_hh.detach())


def test_an_incomplete_lstm_is_skipped_and_its_matrices_are_no_tables():
    state = Net().state_dict()
    del state["rnn.bias_hh_l0"]
    checkpoint = read_checkpoint(state)
    assert (set(checkpoint.tables), checkpoint.lstms) == ({"user", "item", "history"}, {})
    assert reasons(checkpoint)["rnn.weight_ih_l0"] == "part of an LSTM that lacks bias_hh_l0"


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ("item", ["item"]),
        (["head", "user.weight"], ["user", "head", "head.bias"]),
        ("h*", ["history", "head", "head.bias"]),
        ([], []),
    ],
)
def test_tables_overrides_the_choice(tables, expected):
    checkpoint = read_checkpoint(Net().state_dict(), tables=tables)
    assert (list(checkpoint.tables), list(checkpoint.lstms)) == (expected, ["rnn"])


def test_tables_refuses_what_is_missing_or_no_matrix():
    with pytest.raises(NotFound, match=r'"items" matches nothing.*"item"'):
        read_checkpoint(Net().state_dict(), tables="items")
    with pytest.raises(InvalidRequest, match="1-D"):
        read_checkpoint({"item.weight": T, "norm.bias": T[0]}, tables="norm.bias")


def test_two_keys_with_one_name_are_refused_naming_both():
    state = {"module.item.weight": T, "item.weight": T}
    with pytest.raises(
        CheckpointError, match=r'"module.item.weight" and "item.weight" would both be named "item"'
    ):
        read_checkpoint(state)
    assert read_checkpoint(state, tables="module.item.weight").tables["item"].key == "module.item.weight"


def test_root_chooses_among_several_models(tmp_path):
    net, average = Net(0), Net(1)
    path = saved({"model": net.state_dict(), "ema": {"net": average.state_dict()}}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r'"model.user.weight" and "ema.net.user.weight".*root="model"'):
        read_checkpoint(path)
    assert_holds(path, net, root="model")
    assert_holds(path, average, root="ema.net")
    assert list(read_checkpoint(path, root=".").lstms) == ["model.rnn", "ema.net.rnn"]
    with pytest.raises(NotFound, match=r'"best" matches nothing.*"model", "ema.net"'):
        read_checkpoint(path, root="best")


def test_a_matrix_inside_an_unknown_object_loads_when_asked_for(tmp_path):
    path = saved(types.SimpleNamespace(item_factors=T, names=["a"]), tmp_path / "als.pt")
    with pytest.raises(
        CheckpointError, match=r'"item_factors": part of an object of class types.SimpleNamespace'
    ):
        read_checkpoint(path)
    np.testing.assert_array_equal(
        read_checkpoint(path, tables="item_factors").tables["item_factors"].read(), T
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_live", [False, True])
def test_a_graph_models_sparse_matrix_is_skipped(tmp_path, is_live):
    state = {
        "item.weight": torch.tensor(T),
        "adjacency": torch.eye(4).to_sparse(),
        "sessions": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    }
    checkpoint = read_checkpoint(state if is_live else saved(state, tmp_path / "model.pt"))
    assert list(checkpoint.tables) == ["item"]
    assert "sparse" in reasons(checkpoint)["adjacency"]


def test_a_name_that_is_not_unicode_becomes_text():
    assert list(read_checkpoint({"caf\udce9": torch.tensor(T)}).tables) == ["caf\\udce9"]
