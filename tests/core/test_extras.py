import re
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ragbag.core.extras import fbgemm_remedy


@pytest.mark.parametrize(
    ("installed", "remedy"),
    [
        ({}, r"\[fbgemm\] extra"),
        ({"torch": "2.14.1"}, r"keep your torch 2.14.*fbgemm-gpu-cpu==1.9.\*"),
        (
            {"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.9.0"},
            r"1.9 needs torch 2.14.*yours is 2.13.*==1.8.\*",
        ),
        ({"torch": "2.13.0", "fbgemm-gpu-cpu": "1.8.0"}, "may be damaged"),
    ],
)
def test_the_remedy_names_the_fbgemm_that_suits_the_installed_torch(monkeypatch, installed, remedy):
    def version(name):
        if name not in installed:
            raise metadata.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(metadata, "version", version)
    assert re.search(remedy, fbgemm_remedy())


def test_the_extra_allows_only_the_pair_that_is_tested():
    root = Path(__file__).parents[2]
    extra = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]["fbgemm"]
    tested = dict(re.findall(r"(?m)^([\w-]+)==(\d+\.\d+)", (root / "constraints.txt").read_text()))
    pinned = {need.name: str(need.specifier) for need in map(Requirement, extra)}
    assert pinned == {name: f"=={tested[name]}.*" for name in ("torch", "fbgemm-gpu-cpu")}
