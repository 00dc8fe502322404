"""A Linear that `tables=` names brings its bias, and tables of width 1 stay small."""

import warnings

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from support.exported import FREE, Function, save
from support.next_item import DIM, EXAMPLE, ITEMS, TABLES, archive, net

import ragbag
from ragbag.formats.checkpoint import read_checkpoint

QUERY = np.ones(DIM)


def biases_of(model, name="head.bias"):
    return model.lookup({name: np.arange(model.tables[name].rows)})[name][:, 0]


@pytest.mark.parametrize("form", ["state", "file", "module", "example", "archive", "bundle"])
def test_every_form_brings_the_bias_exactly(form, tmp_path):
    source = {"state": net().state_dict(), "archive": archive()}.get(form, net())
    if form == "file":
        torch.save({"model": net().state_dict()}, source := tmp_path / "m.pt")
    if form == "bundle":
        ragbag.load(net(), tables=TABLES).save(source := tmp_path / "m.ragbag")
    model = ragbag.load(source, tables=TABLES, example=EXAMPLE if form == "example" else None)
    assert set(model.tables) == {*TABLES, "head.bias"}
    assert (model.tables["head"].dtype, model.tables["head.bias"].nbytes) == ("int8", 4 * ITEMS)
    np.testing.assert_array_equal(biases_of(model), net().head.bias)


def test_a_graph_that_runs_the_linear_still_scores(tmp_path):
    module, inputs = Function(lambda self, x: self.head(x), head=net().head), {"x": torch.ones(2, DIM)}
    model = ragbag.load(
        save(tmp_path / "m.pt2", module, (inputs,), ({"x": {0: FREE}},)), tables="head", dtype="fp32"
    )
    best = model.top_k("head", QUERY, bias="head.bias")
    np.testing.assert_allclose(best.scores, np.sort(model.score(inputs)["output"][0])[::-1][:10], rtol=1e-5)


def test_only_a_named_linear_brings_it():
    assert set(ragbag.load(net()).tables) == {"user", "seen"}
    skipped = {entry.key for entry in read_checkpoint(net(), tables="head").skipped}
    assert "mix.bias" in skipped
    assert "head.bias" not in skipped
    for tables in ("head.weight", "h*", ["head", "head.bias"]):
        assert set(ragbag.load(net(), tables=tables).tables) == {"head", "head.bias"}


def test_a_bias_of_another_length_is_not_brought():
    transposed = {"head.weight": np.ones((4, 9), np.float32), "head.bias": np.ones(9, np.float32)}
    with pytest.warns(UserWarning, match='table "head" has "bias"'):
        assert set(ragbag.load(transposed, tables="head").tables) == {"head"}


def test_only_its_own_name_sets_the_biases_format():
    for dtype, wanted in (("int4", "fp32"), ({"head*": "int4"}, "fp32"), ({"head.bias": "fp16"}, "fp16")):
        assert ragbag.load(net(), tables="head", dtype=dtype).tables["head.bias"].dtype == wanted


def test_the_bias_takes_the_keys_of_its_layer(tmp_path):
    def bias_of(model, key):
        return model.lookup({"head.bias": [key]}).matrix.item()

    biases, keys = net().head.bias.tolist(), {"head": np.arange(ITEMS) + 5}
    model = ragbag.load(net(), tables=TABLES, keys=keys, unknown_id={"head": 9})
    assert (bias_of(model, 7), bias_of(model, -1)) == (biases[2], biases[9])
    model.save(bundle := tmp_path / "m.ragbag")
    assert bias_of(ragbag.load(bundle), 7) == biases[2]
    assert bias_of(ragbag.load(bundle, keys={"head": np.arange(ITEMS) + 6}), 7) == biases[1]
    for named in ("head", "head.bias"):
        assert bias_of(ragbag.load(bundle, keys={named: None}), 7) == biases[7]


def test_a_bias_of_minus_infinity_ranks_last():
    state = {"head.weight": torch.ones(3, DIM), "head.bias": torch.tensor([-torch.inf, 1, 2]).bfloat16()}
    best = ragbag.load(state, tables="head", dtype="int4").top_k("head", QUERY, bias="head.bias")
    assert (best.ids.tolist(), best.scores[:2].tolist()) == ([2, 1, 0], [DIM + 2, DIM + 1])


def test_a_search_that_leaves_the_bias_out_warns_once():
    model = ragbag.load(net(), tables=TABLES)
    with warnings.catch_warnings(record=True, action="default") as caught:
        model.top_k("head", QUERY, bias="head.bias")
        model.top_k("head", QUERY, metric="cosine")
        model.top_k("seen", QUERY)
        assert not caught
        model.top_k("head", QUERY)
        model.top_k("head", QUERY, k=3)
    (warning,) = caught
    assert 'Pass bias="head.bias"' in str(warning.message)


def test_a_table_of_width_one_is_fp32_unless_asked():
    source = {"first_order.weight": np.linspace(0, 1, 50, dtype=np.float32)[:, None]}
    assert ragbag.load(source).tables["first_order"].nbytes == 50 * 4
    assert ragbag.load(source, dtype="int8").tables["first_order"].dtype == "int8"
