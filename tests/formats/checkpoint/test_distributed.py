import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.checkpoints import Net, assert_holds, reasons, saved
from torch.distributed.checkpoint.state_dict import get_state_dict

from ragbag import CheckpointError
from ragbag.formats.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    saved(Net().state_dict(), folder / "whole.pt")
    script = Path(__file__).with_name("save_ranks.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [subprocess.Popen([sys.executable, script, rank, folder], env=environment) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("name", ["dtensor", "sharded"])
def test_tables_split_by_rows_and_by_columns_are_joined(ranks, name):
    net = Net()
    tables = assert_holds(ranks / name, net).tables
    for start, stop in ((0, 2), (3, 5), (5, 7), (4, 4)):
        for table in ("user", "item"):
            np.testing.assert_array_equal(
                tables[table].read(start, stop), getattr(net, table).weight.detach()[start:stop]
            )


@pytest.mark.parametrize(
    "name",
    ["dtensor0.pt", "sharded1.pt", "dtensor/__0_0.distcp", "hf/shard-00001-model-00001-of-00001.safetensors"],
)
def test_one_ranks_share_is_refused(ranks, name):
    with pytest.raises(CheckpointError, match="only one rank's"):
        read_checkpoint(ranks / name)


def test_ranks_that_saved_without_collectives_are_joined(ranks, tmp_path):
    folder = shutil.copytree(ranks / "uncoordinated", tmp_path / "copy")
    assert_holds(folder, Net(), root="model")
    with pytest.raises(CheckpointError, match='table "count" differs from rank to rank'):
        read_checkpoint(folder)
    (folder / "__1.metadata").unlink()
    with pytest.raises(CheckpointError, match=r'lacks "__1\.metadata"'):
        read_checkpoint(folder)
    (folder / "__1_0.distcp").unlink()
    with pytest.raises(CheckpointError, match="not wholly in the saved pieces"):
        read_checkpoint(folder, root="model")


def test_a_replicated_table_is_whole_on_one_rank(ranks):
    tables = read_checkpoint(ranks / "sharded0.pt", tables="history").tables
    np.testing.assert_array_equal(tables["history"].read(), Net().history.weight.detach())


def drop_a_chunk(path):
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["model.user.weight"].chunks.pop()
    path.write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("__1_0.distcp", Path.unlink, r'shard "__1_0.distcp" of .* is missing'),
        ("__1_0.distcp", lambda path: os.truncate(path, 3000), r'__1_0.distcp" is truncated'),
        (".metadata", Path.unlink, "lacks its .metadata"),
        (".metadata", drop_a_chunk, 'table "user" is not wholly in the saved pieces'),
    ],
)
def test_an_incomplete_folder_is_refused(ranks, tmp_path, name, damage, message):
    folder = shutil.copytree(ranks / "dtensor", tmp_path / "copy")
    damage(folder / name)
    with pytest.raises(CheckpointError, match=message):
        read_checkpoint(folder)


def test_optimizer_state_under_the_tables_own_names_is_skipped(tmp_path):
    net = Net()
    weights, optimizer = get_state_dict(net, torch.optim.Adagrad(net.parameters()))
    dcp.save({"app": {"net": weights, "adagrad": optimizer}, "epoch": 3}, checkpoint_id=tmp_path / "step_1")
    checkpoint = assert_holds(tmp_path, net)
    assert reasons(checkpoint)["app.adagrad.state.user.weight.sum"] == "optimizer state"


def test_a_folder_of_many_files_needs_few_descriptors(tmp_path):
    state = {f"t{i}": torch.full((2, 2), float(i)) for i in range(60)}
    dcp.save(
        state, storage_writer=dcp.FileSystemWriter(tmp_path, single_file_per_rank=False, sync_files=False)
    )
    before = len(os.listdir("/dev/fd"))
    tables = read_checkpoint(tmp_path).tables
    assert len(os.listdir("/dev/fd")) - before < 30
    assert [tables[name].read()[0, 0] for name in state] == list(range(60))
