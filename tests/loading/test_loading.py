import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.checkpoints import Net, T, rows_of, saved

import ragbag
from ragbag import Feature, InvalidRequest, NotFound
from ragbag.loading.options import LoadOptions

NESTED = {"tower.user.emb.weight": T, "tower.item.emb.weight": T + 1, "tower.item_tags.weight": T + 2}


def dtypes(model):
    return {name: info.dtype for name, info in {**model.tables, **model.lstms}.items()}


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (None, "int8 int8 int8 int8"),
        ("fp32", "fp32 fp32 fp32 fp32"),
        ("fp16", "fp16 fp16 fp16 int8"),
        ({"item": "int4"}, "int8 int4 int8 int8"),
        ({"*": "fp16", "h*": "int4", "rnn": "fp32"}, "fp16 fp16 int4 fp32"),
        ({"rnn": "fp32", "h*": "int4", "*": "fp16"}, "fp16 fp16 int4 fp32"),
    ],
)
def test_the_most_specific_pattern_sets_a_dtype(dtype, expected):
    model = ragbag.load(Net().state_dict(), dtype=dtype)
    assert dtypes(model) == dict(zip(["user", "item", "history", "rnn"], expected.split(), strict=True))


def test_options_take_a_unique_dotted_suffix_and_requests_do_not():
    model = ragbag.load(
        NESTED, dtype={"user.emb": "fp32", "item_t*": "fp16"}, features={"seen": Feature("item.emb")}
    )
    assert list(dtypes(model).values()) == ["fp32", "int8", "fp16"]
    assert model.features["seen"].table == "tower.item.emb"
    with pytest.raises(NotFound):
        model.lookup({"user.emb": [0]})


def test_a_name_with_glob_characters_selects_only_itself():
    model = ragbag.load({"t[0]": T, "t0": T, "t*": T}, dtype={"t[0]": "fp32", "t*": "fp16"})
    assert dtypes(model) == {"t[0]": "fp32", "t0": "int8", "t*": "fp16"}


def test_a_table_named_like_the_catch_all_does_not_take_a_plain_option_for_itself():
    assert dtypes(ragbag.load({"*": T, "item": T}, dtype="fp16")) == {"*": "fp16", "item": "fp16"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dtype": {"movie*": "int4"}}, NotFound, r'dtype: "movie\*" matches nothing.*"tower.user.emb"'),
        ({"pooling": {"movie": "mean"}}, NotFound, "pooling: .* matches nothing"),
        ({"padding_id": {"movie": 0}}, NotFound, "padding_id: .* matches nothing"),
        ({"layout": "int8:16"}, NotFound, "layout: .* matches nothing"),
        ({"features": {"seen": Feature("movie")}}, NotFound, 'feature "seen": "movie" matches nothing'),
        ({"dtype": {"emb": "int4"}}, InvalidRequest, 'could mean "tower.user.emb", "tower.item.emb"'),
        ({"dtype": {"*user*": "int4", "*.emb": "fp16"}}, InvalidRequest, "different values"),
        ({"padding_id": 4}, InvalidRequest, r"padding_id 4 is out of range \(rows: 4\)"),
        ({"padding_id": -5}, InvalidRequest, "out of range"),
        ({"features": {"tower.user.emb": Feature("item.emb")}}, InvalidRequest, "name of another table"),
        (
            {"features": {"a": Feature("item.emb", pooling="max")}, "pooling": {"a": "mean"}},
            InvalidRequest,
            "once",
        ),
    ],
)
def test_options_that_do_not_fit_the_checkpoint_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        ragbag.load(NESTED, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int2"},
        {"dtype": {3: "int8"}},
        {"dtype": torch.float16},
        {"tables": 3},
        {"features": {"seen": "item"}},
        {"pooling": "average"},
        {"padding_id": 0.5},
        {"padding_id": True},
        {"root": 0},
        {"layout": "int8"},
        {"mmap": "yes"},
        {"threads": 0},
        {"reduce_range": "auto"},
        {"backend": "gpu"},
        {"costs": {"nothing": {"flops": 1}}},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_the_file_is_opened(options):
    with pytest.raises(InvalidRequest):
        ragbag.load("no such file", **options)


@pytest.mark.parametrize("source", [None, 3, b"model.pt", [T]])
def test_a_source_of_the_wrong_type_is_refused(source):
    with pytest.raises(InvalidRequest, match="must be a path"):
        ragbag.load(source)


def test_a_module_answers_as_it_does_in_torch():
    net, bags = Net(), [[2, 3, 4], [2], [10, 0]]
    expected = net.history(torch.tensor([2, 3, 4, 2, 10, 0]), torch.tensor([0, 3, 4])).detach()
    model = ragbag.load(net, dtype="fp32")
    np.testing.assert_allclose(model.lookup({"history": bags})["history"], expected, atol=1e-6)
    assert model.describe().assumed_pooling == {"user", "item"}


def test_a_padding_row_that_is_not_zero_is_returned_by_an_embedding_but_not_by_a_bag():
    weight, ids = torch.tensor(T), torch.arange(4)
    layers = {
        "plain": torch.nn.Embedding.from_pretrained(weight, padding_idx=1),
        "bag": torch.nn.EmbeddingBag.from_pretrained(weight, padding_idx=1),
    }
    model = ragbag.load(torch.nn.ModuleDict(layers), dtype="fp32")
    np.testing.assert_array_equal(rows_of(model, "plain"), layers["plain"](ids))
    np.testing.assert_array_equal(rows_of(model, "bag"), layers["bag"](ids, ids))


def test_options_override_the_file_and_a_features_own_settings_override_globs():
    features = {"last": Feature("item", pooling="max"), "user": Feature("user", padding_id=3)}
    model = ragbag.load(Net(), pooling="sum", padding_id={"item": None, "last": 1}, features=features)
    assert dict(model.features) == {
        "user": Feature("user", pooling="sum", padding_id=3),
        "item": Feature("item", pooling="sum"),
        "history": Feature("history", pooling="sum", padding_id=2),
        "last": Feature("item", pooling="max", padding_id=1),
    }


def test_a_model_does_not_change_with_its_source():
    net = Net()
    model = ragbag.load(net, dtype="fp32")
    before = rows_of(model, "user"), model._parts.rnns["rnn"].arrays["weight_ih_l0"].copy()
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.zero_()
    np.testing.assert_array_equal(rows_of(model, "user"), before[0])
    np.testing.assert_array_equal(model._parts.rnns["rnn"].arrays["weight_ih_l0"], before[1])


@pytest.mark.parametrize("is_live", [False, True])
def test_tied_tables_are_stored_once_for_each_dtype(tmp_path, is_live):
    weight = torch.tensor(T)
    state = {"a": weight, "b": weight.detach(), "c": weight, "transposed": weight.t(), "half": weight[:2]}
    tables = ragbag.load(
        state if is_live else saved(state, tmp_path / "model.pt"), dtype={"c": "fp16"}
    )._parts.tables
    assert tables["a"] is tables["b"]
    assert len({id(table) for table in tables.values()}) == 4


def test_the_revision_follows_the_content_alone(tmp_path):
    large = np.random.default_rng(0).normal(size=(200_000, 8)).astype(np.float32)
    state = {key: value.numpy() for key, value in Net().state_dict().items()} | {
        "large": large,
        "tied": large,
    }
    revision = ragbag.load(state).revision
    np.savez(tmp_path / "model.npz", **dict(reversed(state.items())))
    assert ragbag.load(tmp_path / "model.npz", threads=1, reduce_range=False).revision == revision
    assert LoadOptions().convert(state, tmp_path / "bundle").revision == revision
    assert ragbag.load(tmp_path / "bundle").revision == revision
    changed = large.copy()
    changed[-1, -1] += 1
    others = [
        ragbag.load(state | {"large": changed}),
        ragbag.load(state | {"rnn.bias_hh_l0": state["rnn.bias_hh_l0"] + 1}),
        ragbag.load(state, dtype={"user": "fp16"}),
        ragbag.load(state, pooling={"user": "mean"}),
        ragbag.load(state, padding_id={"user": 0}),
        ragbag.load(state, features={"seen": Feature("item")}),
    ]
    assert len({revision, *(model.revision for model in others)}) == 7


def test_pickled_options_load_the_same_model():
    options = LoadOptions(
        dtype={"item": "int4"}, features={"seen": Feature("item", pooling="max")}, threads=1
    )
    assert pickle.loads(pickle.dumps(options)).load(Net()).revision == options.load(Net()).revision


def test_neither_a_checkpoint_nor_a_bundle_imports_torch(tmp_path):
    script = (
        "import sys, ragbag; ragbag.load(sys.argv[1]).save(sys.argv[2]);"
        "ragbag.load(sys.argv[2]).lookup({'item': [1]}); sys.exit('torch' in sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", script, saved(Net(), tmp_path / "model.pt"), tmp_path / "bundle"], check=True
    )


@pytest.mark.parametrize(
    ("feature", "options", "expected"),
    [
        (Feature("history"), {}, ("mean", 2)),
        (Feature("history", pooling="max"), {}, ("max", 2)),
        (Feature("history", padding_id=0), {}, ("mean", 0)),
        (Feature("history"), {"pooling": {"h": "sum"}, "padding_id": {"h": None}}, ("sum", None)),
        (Feature("user"), {"pooling": {"user": "max"}, "padding_id": {"user": 1}}, ("max", 1)),
    ],
)
def test_a_feature_inherits_what_it_does_not_state(tmp_path, feature, options, expected):
    model = ragbag.load(Net(), features={"h": feature}, **options)
    assert (model.features["h"].pooling, model.features["h"].padding_id) == expected
    model.save(tmp_path / "bundle")
    assert ragbag.load(tmp_path / "bundle").features == model.features


@pytest.mark.parametrize("dtype", ["fp16", "int4"])
def test_an_lstm_named_outright_must_get_a_format_that_it_has(dtype):
    net = torch.nn.ModuleDict({"tower": Net()})
    for name in ("rnn", "tower.rnn"):
        with pytest.raises(InvalidRequest, match=f'LSTM "tower.rnn" cannot be {dtype}'):
            ragbag.load(net, dtype={name: dtype})
    assert ragbag.load(net, dtype={"tower.*": dtype}).lstms["tower.rnn"].dtype == "int8"


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"t": T}, {"root": "nope"}, "no part that it could name. Leave it out"),
        ({"tower.t.weight": T}, {"root": "nope"}, 'The names are: "tower"'),
        ({"t": T}, {"layout": {"t": "int8:2"}}, r"no quantized \(uint8\) rows. Leave it out"),
        ({"t": T}, {"layout": "bidirectional"}, "no quantized LSTM"),
        ({"t": [[1.0, 2.0]]}, {}, r'"t": not a tensor \(list\).*numpy.array'),
    ],
)
def test_a_refusal_says_what_the_source_lacks(source, options, message):
    with pytest.raises(ragbag.RagbagError, match=message):
        ragbag.load(source, **options)


def test_a_model_is_its_own_copy_and_says_what_to_do_instead_of_pickling():
    model = ragbag.load({"t": T})
    assert copy.copy(model) is copy.deepcopy(model) is model
    with pytest.raises(TypeError, match="Save a bundle"):
        pickle.dumps(model)
