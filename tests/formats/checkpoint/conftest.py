import json
import warnings
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from support.checkpoints import EXAMPLE, Net, T, saved
from torch import nn

import ragbag


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """A folder with a small model in every form."""
    with warnings.catch_warnings(action="ignore"):
        return save_samples(tmp_path_factory.mktemp("samples"), Net())


def save_samples(folder, net):
    arrays = {key: value.numpy() for key, value in net.state_dict().items()}
    saved({"model": net.state_dict(), "ids": np.arange(3)}, folder / "zip")
    saved(
        {"model": net.state_dict(), "ids": np.arange(3)},
        folder / "legacy",
        _use_new_zipfile_serialization=False,
    )
    saved(net, folder / "module", _use_new_zipfile_serialization=False)
    config = {
        "user": torch.ao.quantization.float_qparams_weight_only_qconfig,
        nn.LSTM: torch.ao.quantization.default_dynamic_qconfig,
    }
    saved(
        torch.ao.quantization.quantize_dynamic(net, config).state_dict(),
        folder / "ao",
        _use_new_zipfile_serialization=False,
    )
    torchrec = torch.load(Path(__file__).with_name("torchrec") / "int8_fused.pt")
    saved(torchrec, folder / "torchrec", _use_new_zipfile_serialization=False)
    torch.jit.script(net).save(folder / "script")
    with (folder / "export").open("wb") as file:
        torch.export.save(torch.export.export(net, EXAMPLE), file)
    save_file(net.state_dict(), folder / "safetensors")
    with (folder / "npy").open("wb") as file:
        np.save(file, T)
    for name, save in (("npz", np.savez), ("deflated", np.savez_compressed)):
        with (folder / name).open("wb") as file:
            save(file, **arrays)
    writer = dcp.FileSystemWriter(folder / "dcp", sync_files=False)
    dcp.save({"model": {"user.weight": net.user.weight.detach()}}, storage_writer=writer)
    joblib.dump({"user": T, "names": np.array(["a"], object), "item": T.T}, folder / "joblib")
    joblib.dump(arrays, folder / "joblib_zlib", compress=3)
    ragbag.load(folder / "export", keys={"user": list("abcdefg")}).save(folder / "bundle")
    (folder / "sharded").mkdir()
    save_file(net.state_dict(), folder / "sharded" / "part.safetensors")
    index = {"weight_map": dict.fromkeys(arrays, "part.safetensors")}
    (folder / "sharded" / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
