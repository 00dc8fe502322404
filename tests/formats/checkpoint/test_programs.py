"""TorchScript and torch.export archives."""

import io
import zipfile

import numpy as np
import pytest
import torch
from support.checkpoints import EXAMPLE, Net, T, assert_holds, reasons, rows_of
from torch import nn

import ragbag
from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


def save_scripted(net, example, path):
    torch.jit.script(net).save(path)


def save_traced(net, example, path):
    torch.jit.trace(net, example).save(path)


def save_exported(net, example, path):
    torch.export.save(torch.export.export(net, example), path)


every_program = pytest.mark.parametrize("save", [save_scripted, save_traced, save_exported])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding.from_pretrained(torch.tensor(T).t().contiguous().t())
        self.seen = nn.EmbeddingBag(4, 2, mode="sum")
        self.out = nn.Linear(2, 4, bias=False)
        self.out.weight = self.seen.weight = self.item.weight
        self.clipped = nn.Embedding.from_pretrained(torch.tensor(T), max_norm=25.0)

    def forward(self, ids):
        return self.out(self.item(ids) + self.clipped(ids) + self.seen(ids, torch.arange(2)))


@every_program
def test_a_program_gives_its_weights_pooling_and_padding(tmp_path, save):
    net = Net()
    save(net, EXAMPLE, tmp_path / "model.pt2")
    checkpoint = assert_holds((tmp_path / "model.pt2").rename(tmp_path / "model"), net)
    settings = {name: (table.pooling, table.padding_id) for name, table in checkpoint.tables.items()}
    assert settings == {"user": (None, None), "item": (None, 0), "history": ("mean", 2)}


@every_program
def test_a_program_keeps_ties_and_max_norm_and_knows_a_linear(tmp_path, save):
    net = Tied()
    save(net, (torch.tensor([0, 1]),), tmp_path / "model.pt2")
    checkpoint = read_checkpoint(tmp_path / "model.pt2")
    tables = checkpoint.tables
    assert set(tables) == {"item", "seen", "clipped"}
    assert tables["item"].tensor.identity == tables["seen"].tensor.identity
    assert (tables["item"].pooling, tables["seen"].pooling) == (None, "sum")
    np.testing.assert_array_equal(tables["seen"].read(), T)
    np.testing.assert_allclose(tables["clipped"].read(), net.clipped(torch.arange(4)), rtol=1e-6)
    assert reasons(checkpoint)["out.weight"] == "weight of a Linear"


def test_an_archives_constants_are_listed_and_can_be_chosen(tmp_path):
    class Retrieval(nn.Module):
        def __init__(self):
            super().__init__()
            self.user, self.items = nn.Embedding(3, 2), torch.tensor(T)

        def forward(self, ids):
            return self.user(ids) @ self.items.T

    save_exported(Retrieval(), (torch.tensor([0, 1]),), tmp_path / "model.pt2")
    assert "a constant" in reasons(read_checkpoint(tmp_path / "model.pt2"))["items"]
    model = ragbag.load(tmp_path / "model.pt2", tables=["user", "items"], dtype="fp32")
    np.testing.assert_array_equal(rows_of(model, "items"), T)
    np.testing.assert_allclose(
        model.score({"ids": [0, 1]})["output"], rows_of(model, "user")[:2] @ T.T, rtol=1e-5
    )


def test_a_frozen_module_offers_its_nameless_constants(tmp_path):
    embedding = nn.Embedding.from_pretrained(torch.tensor(T)).eval()
    torch.jit.freeze(torch.jit.script(embedding)).save(tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match=r'"constants.0": a constant of a frozen.*tables='):
        read_checkpoint(tmp_path / "model.pt")
    checkpoint = read_checkpoint(tmp_path / "model.pt", tables="constants.0")
    np.testing.assert_array_equal(checkpoint.tables["constants.0"].read(), T)


@pytest.mark.parametrize(
    ("graph_name", "weights_name", "marker"),
    [
        ("serialized_exported_program.json", "serialized_state_dict.pt", "version"),
        ("model/models/model.json", "model/data/weights/model.pt", "model/archive_format"),
    ],
)
def test_older_export_archives_load(tmp_path, graph_name, weights_name, marker):
    net, weights = Net(), io.BytesIO()
    save_exported(net, EXAMPLE, tmp_path / "model.pt2")
    torch.save(net.state_dict(), weights)
    with zipfile.ZipFile(tmp_path / "model.pt2") as new, zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        old.writestr(graph_name, new.read("model/models/model.json"))
        old.writestr(weights_name, weights.getvalue())
        old.writestr(marker, "pt2")
    assert assert_holds(tmp_path / "old.pt2", net).tables["history"].pooling == "mean"
