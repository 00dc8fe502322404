import gzip
import pickle

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support.checkpoints import T, saved
from support.in_process import assert_refused, run_command

import ragbag
from ragbag import CheckpointError

SAVERS = {
    "a.pt": lambda path: torch.save({"t": T}, path),
    "legacy.pt": lambda path: torch.save({"t": T}, path, _use_new_zipfile_serialization=False),
    "a.pkl": lambda path: path.write_bytes(pickle.dumps(T)),
    "a.npy": lambda path: np.save(path, T),
    "a.npz": lambda path: np.savez(path, t=T),
    "a.ragbag": lambda path: save_file({"t": T}, path, metadata={"for": "ragbag/demo"}),
    "a.pt.gz": lambda path: path.write_bytes(gzip.compress(pickle.dumps(T))),
    "a.index.json": lambda path: path.write_text('{"weight_map": {}}'),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_checkpoint_is_never_replaced(tmp_path, name):
    source, path = saved({"t": torch.tensor(T)}, tmp_path / "source.pt"), tmp_path / name
    SAVERS[name](path)
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match="would be lost"):
        ragbag.load(source).save(path)
    for command in (["convert", "-o"], ["convert", "--max-error", "0.1", "-o"], ["check", "--html"]):
        assert_refused(run_command(*command, path, source), "would be lost")
    assert path.read_bytes() == before


@pytest.mark.parametrize("kept", [0, 5, 100, -1, None])
def test_a_bundle_is_replaced_even_if_cut_short(tmp_path, kept):
    path = tmp_path / "bundle"
    ragbag.load({"old": T}).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    ragbag.load({"new": T}).save(path)
    assert list(ragbag.load(path).tables) == ["new"]


@pytest.mark.parametrize("ending", ["/", "/."])
def test_a_folders_name_does_not_become_a_file(tmp_path, ending):
    source, folder = saved({"t": torch.tensor(T)}, tmp_path / "source.pt"), f"{tmp_path}/new{ending}"
    with pytest.raises(CheckpointError, match="names a folder"):
        ragbag.load(source).save(folder)
    assert_refused(run_command("convert", source, "-o", folder), "names a folder")
    assert_refused(run_command("check", source, "--html", folder), "names a folder")
    assert list(tmp_path.iterdir()) == [source]
