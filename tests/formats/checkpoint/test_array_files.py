"""safetensors, numpy's files, and folders."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from support.checkpoints import Net, T, assert_holds, reasons, saved

from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint


def save_sharded(net, folder, save=save_file, suffix="safetensors"):
    items = list(net.state_dict().items())
    homes = {}
    for number in (1, 2):
        name = f"model-0000{number}-of-00002.{suffix}"
        save(dict(items[number - 1 :: 2]), folder / name)
        homes |= dict.fromkeys(dict(items[number - 1 :: 2]), name)
    index = folder / f"model.{suffix}.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    return index


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2],
)
def test_safetensors_load_under_any_name(tmp_path, dtype):
    net = Net().to(dtype)
    save_file(net.state_dict(), tmp_path / "model.pt")
    assert assert_holds(tmp_path / "model.pt", net).form == "safetensors"


def test_a_tied_name_that_safetensors_dropped_is_restored(tmp_path):
    net = torch.nn.ModuleDict({"item": torch.nn.Embedding(4, 2), "head": torch.nn.Linear(2, 4)})
    net["head"].weight = net["item"].weight
    save_model(net, tmp_path / "model.safetensors")
    tables = read_checkpoint(tmp_path / "model.safetensors").tables
    assert list(tables) == ["item"]
    np.testing.assert_array_equal(tables["item"].read(), net["item"].weight.detach())


@pytest.mark.parametrize(("save", "suffix"), [(save_file, "safetensors"), (torch.save, "bin")])
def test_shards_load_from_their_index_their_folder_or_any_one(tmp_path, save, suffix):
    net = Net()
    index = save_sharded(net, tmp_path, save, suffix)
    for source in (index, tmp_path, tmp_path / f"model-00002-of-00002.{suffix}"):
        assert_holds(source, net)
    index.unlink()
    assert_holds(tmp_path, net)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_loads(tmp_path, encoding):
    net = Net()
    index = save_sharded(net, tmp_path)
    index.write_text("\n" + index.read_text(), encoding=encoding, newline="\r\n")
    assert_holds(index, net)


def test_the_order_of_an_index_does_not_matter_and_a_comment_in_it_is_named(tmp_path):
    index = save_sharded(Net(), tmp_path)
    before = list(read_checkpoint(index).tables)
    index.write_text(json.dumps(json.loads(index.read_text()), sort_keys=True))
    assert list(read_checkpoint(index).tables) == before
    index.write_text("// shards\n" + index.read_text())
    with pytest.raises(CheckpointError, match=r"not valid JSON .*line 1"):
        read_checkpoint(index)


def test_a_missing_shard_is_named(tmp_path):
    index = save_sharded(Net(), tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    for source in (index, tmp_path / "model-00001-of-00002.safetensors"):
        with pytest.raises(
            CheckpointError, match=r'shard "model-00002-of-00002.safetensors" of .* is missing'
        ):
            read_checkpoint(source)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"item": "../model.safetensors"}}, "outside its folder"),
        ({"weight_map": {"other": "model-00001-of-00002.safetensors"}}, 'lacks "other"'),
        ({"hidden_size": 8}, 'without a "weight_map"'),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, index, message):
    path = save_sharded(Net(), tmp_path)
    path.write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(path)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8", np.longdouble])
@pytest.mark.parametrize("order", "CF")
def test_npy_loads_in_any_type_and_order(tmp_path, dtype, order):
    np.save(tmp_path / "item.npy", T.astype(dtype, order=order))
    np.testing.assert_array_equal(read_checkpoint(tmp_path / "item.npy").tables["item"].read(1, 4), T[1:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_loads_its_matrices_of_floats(tmp_path, save):
    large = np.asfortranarray(np.arange(400_000, dtype=np.float32).reshape(-1, 8))
    save(
        tmp_path / "factors.npz",
        item=T,
        user=large,
        ids=np.arange(4),
        counts=np.eye(2, dtype=int),
        names=["a"],
    )
    checkpoint = read_checkpoint(tmp_path / "factors.npz")
    np.testing.assert_array_equal(checkpoint.tables["item"].read(), T)
    np.testing.assert_array_equal(checkpoint.tables["user"].read(40_000, 40_100), large[40_000:40_100])
    assert reasons(checkpoint).keys() == {"ids", "counts", "names"}


def test_a_trainers_folder_gives_its_model(tmp_path):
    net = Net()
    save_file(net.state_dict(), tmp_path / "model.safetensors")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        saved({}, tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "README.md").write_text("# A model")
    assert_holds(tmp_path, net)


def test_a_folder_of_several_checkpoints_or_none_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("nothing")
    with pytest.raises(CheckpointError, match=r'holds no checkpoint.*"notes.txt"'):
        read_checkpoint(tmp_path)
    for name in ("epoch1.pt", "epoch2.pt"):
        saved({"item": torch.tensor(T)}, tmp_path / name)
    with pytest.raises(CheckpointError, match=r'several checkpoints: "epoch1.pt", "epoch2.pt"'):
        read_checkpoint(tmp_path)
