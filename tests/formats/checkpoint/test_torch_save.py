import argparse
import collections
import dataclasses
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import Net, T, assert_holds, reasons, saved
from torch import nn

import ragbag
from ragbag.formats.checkpoint import read_checkpoint

both_forms = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])
FLOAT_TYPES = sorted(
    {
        t
        for t in vars(torch).values()
        if isinstance(t, torch.dtype) and t.is_floating_point and "x2" not in str(t)
    },
    key=str,
)


@dataclasses.dataclass
class TrainState:
    weights: object
    class_weights: object = None


class Scored(nn.EmbeddingBag):
    pass


def trained_optimizer(net):
    optimizer = torch.optim.Adam(net.parameters(), lr=0)
    sum(parameter.sum() for parameter in net.parameters()).backward()
    optimizer.step()
    return optimizer


@both_forms
@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: dict(net.named_parameters()),
        lambda net: nn.DataParallel(net).state_dict(),
        lambda net: {f"module._orig_mod.{key}": value for key, value in net.state_dict().items()},
        lambda net: {
            "state_dict": net.state_dict(),
            "optimizer_states": [trained_optimizer(net).state_dict()],
        },
        lambda net: {"a": {"b": [{"c": net.state_dict()}]}, "adam": trained_optimizer(net).state_dict()},
        lambda net: (net.state_dict(), trained_optimizer(net), 3),
        lambda net: {"model": net, "state_dict": net.state_dict()},
        lambda net: TrainState(net.state_dict(), [torch.eye(3)]),
        lambda net: collections.defaultdict(list, net.state_dict()),
        lambda net: collections.UserDict(net.state_dict()),
        lambda net: {key: value.numpy() for key, value in net.state_dict().items()},
        lambda net: nn.DataParallel(net),
        lambda net: net,
    ],
)
def test_state_is_found_however_it_was_wrapped(tmp_path, is_zip, wrap):
    net = Net()
    assert_holds(saved(wrap(net), tmp_path / "model.xyz", _use_new_zipfile_serialization=is_zip), net)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_and_plain_pickles_load(tmp_path, protocol):
    net = Net()
    state = {key: value.numpy() if "user" in key else value for key, value in net.state_dict().items()}
    assert_holds(saved(state, tmp_path / "model.pt", pickle_protocol=protocol), net)
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(state, protocol))
    assert_holds(tmp_path / "model.pkl", net)


def test_config_objects_are_listed_beside_the_table(tmp_path):
    contents = {
        "item.weight": torch.tensor(T),
        "auc": np.float64(0.8),
        "args": argparse.Namespace(lr=0.1),
        "ids": {f"user {i}": [i, i + 1] for i in range(2000)},
        "genres": np.array(["drama", None]),
        "epoch": 3,
    }
    contents["itself"] = contents
    checkpoint = read_checkpoint(saved(contents, tmp_path / "model.pt"))
    np.testing.assert_array_equal(checkpoint.tables["item"].read(), T)
    assert reasons(checkpoint).keys() == {"auc", "args", "ids", "genres", "epoch"}
    assert reasons(checkpoint)["args"] == "not a tensor (argparse.Namespace)"
    assert reasons(checkpoint)["auc"] == "not a tensor (numpy scalar)"


class WritesMarker:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@both_forms
def test_no_code_from_the_file_runs(tmp_path, is_zip):
    marker = tmp_path / "marker"
    contents = {"item.weight": torch.tensor(T), "config": WritesMarker(marker)}
    path = saved(contents, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    assert list(ragbag.load(path).tables) == ["item"]
    assert not marker.exists()
    torch.load(path, weights_only=False)
    assert marker.exists()


def test_no_code_from_an_object_array_runs(tmp_path):
    marker = tmp_path / "marker"
    np.savez(tmp_path / "model.npz", item=T, config=np.array([WritesMarker(marker)]))
    assert list(ragbag.load(tmp_path / "model.npz").tables) == ["item"]
    assert not marker.exists()
    np.load(tmp_path / "model.npz", allow_pickle=True)["config"]
    assert marker.exists()


@pytest.mark.parametrize(
    ("contents", "name"),
    [
        (torch.tensor(T), "movies"),
        (nn.Parameter(torch.tensor(T)), "movies"),
        ({"weight": torch.tensor(T)}, "movies"),
        ({"state_dict": {"module.weight": torch.tensor(T)}}, "movies"),
        ({"item": {"weight": torch.tensor(T)}}, "item"),
        ({"tables": [torch.tensor(T)]}, "tables.0"),
        (nn.Embedding.from_pretrained(torch.tensor(T)), "movies"),
    ],
)
def test_a_lone_array_is_named_after_what_holds_it(tmp_path, contents, name):
    assert list(read_checkpoint(saved(contents, tmp_path / "movies.pth.tar")).tables) == [name]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_every_float_type_widens_as_torch_does(tmp_path, dtype):
    if dtype.itemsize == 1:
        table = torch.arange(256, dtype=torch.uint8).view(dtype).reshape(16, 16)
    else:
        table = torch.randn(16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    for source in (saved({"item": table}, tmp_path / "model.pt"), {"item": table}):
        np.testing.assert_array_equal(read_checkpoint(source).tables["item"].read(), table.float())


@given(st.data())
def test_any_view_of_a_storage_reads_as_torch_sees_it(tmp_path, data):
    storage = torch.arange(300_000, dtype=torch.float32)
    shape = data.draw(st.tuples(st.integers(1, 40), st.integers(1, 40)))
    strides = data.draw(st.tuples(*[st.sampled_from([0, 1, 2, 41, 700, 3500])] * 2))
    view = storage.as_strided(shape, strides, data.draw(st.integers(0, 1000)))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, shape[0])] * 2)))
    table = read_checkpoint(saved({"item": view}, tmp_path / "model.pt")).tables["item"]
    np.testing.assert_array_equal(table.read(start, stop), view[start:stop])


@pytest.mark.parametrize("is_live", [False, True])
def test_a_module_tells_pooling_padding_and_which_layers_are_linear(tmp_path, is_live):
    net = Net()
    net.tags = Scored(5, 3, mode="max")
    net.projection = nn.Linear(4, 9, bias=False)
    checkpoint = read_checkpoint(net if is_live else saved(net, tmp_path / "model.pt"))
    settings = {name: (table.pooling, table.padding_id) for name, table in checkpoint.tables.items()}
    assert settings == {
        "user": (None, None),
        "item": (None, 0),
        "history": ("mean", 2),
        "tags": ("max", None),
    }
    assert reasons(checkpoint)["projection.weight"] == "weight of a Linear"


def test_max_norm_is_applied_as_a_lookup_would(tmp_path):
    embedding = nn.Embedding.from_pretrained(torch.tensor(T), max_norm=25.0)
    rows = read_checkpoint(saved(embedding, tmp_path / "item.pt")).tables["item"].read()
    np.testing.assert_allclose(rows, embedding(torch.arange(4)), rtol=1e-6)
    assert not np.allclose(rows, T)


def rezipped(path, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    copy = path.with_name("copy")
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(copy, "w", compression) as archive:
        for name in original.namelist():
            archive.writestr(name, change(name, original.read(name)))
    return copy


def test_a_checkpoint_that_was_zipped_again_loads(tmp_path):
    net = Net()
    assert_holds(
        rezipped(saved(net.state_dict(), tmp_path / "model.pt"), compression=zipfile.ZIP_DEFLATED), net
    )


def test_a_checkpoint_from_a_big_endian_machine_loads(tmp_path):
    def swap(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "<f4").astype(">f4").tobytes() if "/data/" in name else data

    net = Net()
    path = rezipped(saved(net.state_dict(), tmp_path / "model.pt"), swap)
    assert torch.equal(torch.load(path)["user.weight"], net.user.weight)
    assert_holds(path, net)


def test_a_checkpoint_saved_without_crcs_loads(tmp_path):
    net = Net()
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = saved(net.state_dict(), tmp_path / "model.pt")
    assert_holds(path, net)
