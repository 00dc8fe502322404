"""What the options of `load` do to a graph, and that it survives every way of storing a model."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from support.in_process import assert_refused, run_command
from support.rankers import RANKERS, RUNNABLE, export_archive, mlp
from torch import nn

import ragbag
from ragbag import CheckpointError, InvalidRequest, NotFound
from ragbag.graph.layers import recurrent_layers
from ragbag.graph.stored import graph_in
from ragbag.loading.options import LoadOptions
from ragbag.server.shared_model import open_engine, share_model

DLRM, LSTM, UNSUPPORTED = (RANKERS[name] for name in ("dlrm", "lstm", "unsupported"))
BOTH_OPERATORS = r"(?=.*fft_fft)(?=.*mixer)(?=.*lgamma)"


def formats(model):
    return {name: layer.dtype for name, layer in model.describe().graph.dense.items()}


def recurrent(model):
    return recurrent_layers(graph_in(model._parts.components))


def version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["ragbag.version"]


def worker_of(source, **options):
    shared = share_model(source, LoadOptions(**options))
    return open_engine(os.dup(shared.descriptor), shared.recipe)


@pytest.mark.parametrize("dense", ["fp32", "int8"])
@pytest.mark.parametrize("name", RUNNABLE)
def test_a_bundle_scores_to_the_bit_as_its_archive_did(tmp_path, name, dense):
    ranker, path = RANKERS[name], tmp_path / "bundle"
    model, request = ragbag.load(ranker.archive, dense=dense), ranker.request(7, seed=1, length=4)
    model.save(path)
    assert version(path) == "2"
    for mmap in (False, True):
        loaded = ragbag.load(path, mmap=mmap)
        assert loaded.describe() == model.describe()
        np.testing.assert_equal(dict(loaded.score(request)), dict(model.score(request)))
    LoadOptions(dense=dense).convert(ranker.archive, tmp_path / "converted")
    ragbag.load(path, dense=dense).save(tmp_path / "again")
    assert (tmp_path / "converted").read_bytes() == (tmp_path / "again").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("mmap", [False, True])
def test_a_worker_has_the_graph(mmap):
    model = ragbag.load(DLRM.archive, dense="int8", mmap=mmap)
    assert worker_of(DLRM.archive, dense="int8", mmap=mmap).description == model.describe()


def test_dense_is_fp32_unless_asked_and_a_bundle_keeps_its_own(tmp_path):
    plain = ragbag.load(DLRM.archive)
    assert set(formats(plain).values()) == {"fp32"}
    mixed = ragbag.load(DLRM.archive, dense={"*": "int8", "top.2": "fp32"})
    assert (formats(mixed)["bottom.2"], formats(mixed)["top.2"]) == ("int8", "fp32")
    assert mixed.revision != plain.revision
    mixed.save(tmp_path / "bundle")
    assert formats(ragbag.load(tmp_path / "bundle")) == formats(mixed)
    changed = ragbag.load(tmp_path / "bundle", dense={"top.*": "int8"})
    assert (formats(changed)["bottom.2"], formats(changed)["top.2"]) == ("int8", "int8")
    assert formats(ragbag.load(tmp_path / "bundle", dense="fp32")) == formats(plain)


@pytest.mark.parametrize(
    ("dense", "error", "message"),
    [
        ("int4", InvalidRequest, "must be one of fp32, int8"),
        ({"tpo.0": "int8"}, NotFound, r'"tpo.0" matches nothing.*"top.0"'),
        ({"0": "int8"}, InvalidRequest, "could mean"),
    ],
)
def test_a_bad_dense_is_refused(dense, error, message):
    with pytest.raises(error, match=message):
        ragbag.load(DLRM.archive, dense=dense)


def test_dense_is_refused_without_a_graph(tmp_path):
    torch.save(DLRM.net.state_dict(), tmp_path / "model.pt")
    with pytest.raises(InvalidRequest, match="has no graph"):
        ragbag.load(tmp_path / "model.pt", dense="fp32")
    assert_refused(run_command("inspect", tmp_path / "model.pt", "--dense", "int8"), "has no graph")


def test_dtype_decides_the_recurrent_layers(tmp_path):
    assert recurrent(ragbag.load(LSTM.archive)) == {"rnn": "int8"}
    assert recurrent(ragbag.load(LSTM.archive, dtype="int4")) == {"rnn": "int8"}
    ragbag.load(LSTM.archive, dtype={"rnn": "fp32"}).save(tmp_path / "bundle")
    assert recurrent(ragbag.load(tmp_path / "bundle")) == {"rnn": "fp32"}
    assert recurrent(ragbag.load(tmp_path / "bundle", dtype="int8")) == {"rnn": "int8"}


def test_dtype_knows_a_gru_by_its_name(tmp_path):
    net = LSTM.build()
    net.rnn = nn.GRU(16, 24, batch_first=True)
    archive = export_archive(net, LSTM.example, tmp_path / "gru.pt2")
    assert recurrent(ragbag.load(archive)) == {"rnn": "int8"}
    assert recurrent(ragbag.load(archive, dtype={"rnn": "fp32"})) == {"rnn": "fp32"}
    with pytest.raises(InvalidRequest, match='"rnn" cannot be int4'):
        ragbag.load(archive, dtype={"rnn": "int4"})


def test_a_model_may_have_a_graph_and_no_table(tmp_path):
    net, x = mlp(4, 8, 2), torch.randn(3, 4)
    archive = export_archive(net, (x,), tmp_path / "mlp.pt2")
    ragbag.load(archive, dtype="fp32").save(tmp_path / "bundle")
    model = ragbag.load(tmp_path / "bundle", mmap=True)
    assert not model.tables
    assert "graph=['input'] -> ['output']" in repr(model)
    np.testing.assert_allclose(model.score({"input": x})["output"], net(x).detach(), atol=1e-6)
    assert worker_of(tmp_path / "bundle").description == model.describe()


@pytest.mark.parametrize("option", [{"pooling": {"item": "max"}}, {"padding_id": {"item": 3}}])
def test_an_option_that_contradicts_the_graph_warns_and_leaves_the_scores(option):
    with pytest.warns(UserWarning, match=r'"item" differs from the graph.*score still follows'):
        model = ragbag.load(DLRM.archive, **option)
    with pytest.warns(UserWarning, match="differs from the graph"):
        worker_of(DLRM.archive, **option)
    request = DLRM.request() | {"items": [[3, 4]] * 5}
    np.testing.assert_equal(dict(model.score(request)), dict(ragbag.load(DLRM.archive).score(request)))


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_option_that_agrees_with_the_graph_is_quiet():
    model = ragbag.load(
        DLRM.archive, pooling={"tag": "mean"}, features={"best": ragbag.Feature("item", pooling="max")}
    )
    assert model.features["best"].pooling == "max"


def test_a_graph_that_cannot_run_leaves_the_tables_and_its_reason(tmp_path):
    model = ragbag.load(UNSUPPORTED.archive, dense="int8")
    with pytest.warns(UserWarning, match=f"has no graph{BOTH_OPERATORS}"):
        model.save(tmp_path / "bundle")
    assert version(tmp_path / "bundle") == "1"
    assert model.revision == ragbag.load(UNSUPPORTED.net).revision
    assert "cannot run" in repr(model)
    for each in (model, ragbag.load(tmp_path / "bundle")):
        assert each.lookup({"item": [1]})["item"].shape == (1, 8)
        assert not each.inputs
        with pytest.raises(InvalidRequest, match=BOTH_OPERATORS):
            each.score(UNSUPPORTED.request())
    assert worker_of(UNSUPPORTED.archive).description.graph == model.describe().graph


def test_convert_says_that_a_graph_is_left_out(tmp_path):
    text = run_command("convert", UNSUPPORTED.archive, "-o", tmp_path / "bundle").stdout
    assert "has no graph" in text
    assert "lgamma" in text


def test_a_graph_that_cannot_run_and_has_no_table_is_refused(tmp_path):
    archive = export_archive(UNSUPPORTED.build().mixer, (torch.ones(2, 4),), tmp_path / "mixer.pt2")
    with pytest.raises(CheckpointError, match="fft_fft"):
        ragbag.load(archive)


@pytest.mark.parametrize("bundled", [False, True])
def test_leaving_out_a_table_that_the_graph_needs_leaves_out_the_graph(tmp_path, bundled):
    ragbag.load(DLRM.archive).save(tmp_path / "bundle")
    model = ragbag.load(tmp_path / "bundle" if bundled else DLRM.archive, tables="item")
    assert list(model.tables) == ["item"]
    with pytest.raises(InvalidRequest, match=r'(?=.*"tag")(?=.*tables)'):
        model.score(DLRM.request())


def test_an_archive_loads_and_scores_without_torch():
    code = (
        "import sys, json, ragbag; "
        "scores = ragbag.load(sys.argv[1], dtype='fp32').score(json.loads(sys.argv[2])); "
        "print(scores['output'].tolist()); "
        "assert 'torch' not in sys.modules"
    )
    request = {"user": [1], "item": [2], "history": [[3, 4]]}
    printed = subprocess.check_output([sys.executable, "-c", code, LSTM.archive, json.dumps(request)])
    np.testing.assert_allclose(json.loads(printed), LSTM.expected(request)["output"], atol=1e-4)
