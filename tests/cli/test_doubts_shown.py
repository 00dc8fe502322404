"""Every command that reads a checkpoint says when its weights are in doubt."""

import numpy as np
import pytest
from support.bags import T
from support.in_process import run_command
from support.server import ServerProcess

WARNING = 'table "item" has "gain" beside its weights'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("doubts") / "model.npz"
    np.savez(path, **{"item.weight": T, "item.gain": T[:, :1], "mixer.weight": T[:2]})
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("command", ["inspect", "check"])
def test_a_report_has_the_warning_and_marks_the_doubtful_table(checkpoint, command):
    text = run_command(command, checkpoint).stdout
    assert f"Warning: {WARNING}" in text
    assert "\nmixer? " in text
    assert 'may be dense layers without a bias: "mixer"' in text


def test_convert_warns_and_so_does_the_server_of_its_bundle(checkpoint, tmp_path):
    assert WARNING in run_command("convert", checkpoint, "-o", tmp_path / "model.ragbag").stdout
    with ServerProcess(tmp_path / "model.ragbag") as server:
        assert WARNING in server.output
