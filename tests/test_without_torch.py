"""What a plain install can do. scripts/test_package.sh repeats part of it where torch is really absent."""

import json
import subprocess
import sys

import pytest
import torch
from support.rankers import RANKERS
from support.recommender import small_state

import ragbag

PROGRAM = """
import importlib, json, pkgutil, pydoc, sys
sys.modules["torch"] = None
import ragbag

def failure(action):
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"

modules = [each.name for each in pkgutil.walk_packages(ragbag.__path__, "ragbag.")]
imports = {name: failure(lambda: importlib.import_module(name)) for name in modules if "__main__" not in name}
print(json.dumps({
    "imports": {name: error for name, error in imports.items() if error},
    "help": failure(lambda: pydoc.render_doc(ragbag)),
    "attribute": failure(lambda: ragbag.torch),
    "reports": [ragbag.check(path, dtype="int4").to_dict() for path in sys.argv[1:]],
}))
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "model.pt"
    torch.save(small_state() | torch.nn.GRU(16, 8).state_dict(prefix="gru."), path)
    return path, RANKERS["lstm"].archive


@pytest.fixture(scope="module")
def plain(sources):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *sources], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_only_the_modules_for_live_models_the_reference_and_fbgemm_need_torch(plain):
    needing = {"torch", "loading.example", "accuracy.interpreter", "runtime.backends.fbgemm"}
    assert set(plain["imports"]) == {f"ragbag.{name}" for name in needing}
    assert plain["help"] is None


def test_what_a_user_can_reach_of_those_names_its_extra(plain):
    assert plain["attribute"] == plain["imports"]["ragbag.torch"]
    assert plain["attribute"].startswith("ModuleNotFoundError")
    assert "[torch] extra" in plain["attribute"]
    assert plain["imports"]["ragbag.runtime.backends.fbgemm"].startswith("InvalidRequest")


def test_a_state_dict_gets_the_same_report(plain, sources):
    assert plain["reports"][0] == ragbag.check(sources[0], dtype="int4").to_dict()
    assert plain["reports"][0]["reference"] == "numpy"


def test_a_graph_is_compared_with_our_own_fp32_and_the_report_says_so(plain, sources):
    ours, theirs = plain["reports"][1], ragbag.check(sources[1], dtype="int4").to_dict()
    assert (ours["reference"], theirs["reference"]) == ("ragbag", "torch")
    (note,) = set(ours["notes"]) - set(theirs["notes"])
    assert "ragbag's own fp32" in note
    assert "[torch] extra" in note
    errors = [report["outputs"]["output"]["error"] for report in (ours, theirs)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)
