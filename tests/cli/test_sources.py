"""How `ragbag serve` tells NAME=SOURCE from a path."""

from pathlib import Path

import pytest

from ragbag.cli.sources import parse_sources


@pytest.mark.parametrize(
    ("arguments", "paths", "is_labelled"),
    [
        (["m.pt"], {"m": "m.pt"}, False),
        (["lr=0.1.pt"], {"lr=0.1": "lr=0.1.pt"}, False),
        (["runs/lr=3/m.pt"], {"m": "runs/lr=3/m.pt"}, False),
        (["epoch=3/m.pt"], {"m": "epoch=3/m.pt"}, False),
        (["a=m.pt"], {"a": "m.pt"}, True),
        (["a=lr=0.1.pt", "b=~/m.pt", "m.pt"], {"a": "lr=0.1.pt", "b": "/home/m.pt", "m": "m.pt"}, True),
    ],
)
def test_a_path_that_exists_is_never_cut_at_its_equals_sign(
    tmp_path, monkeypatch, arguments, paths, is_labelled
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home")
    Path("epoch=3").mkdir()
    for name in ("lr=0.1.pt", "0.1.pt", "epoch=3/m.pt"):
        Path(name).touch()
    parsed = parse_sources(arguments, None)
    assert ({name: str(path) for name, path in parsed.paths.items()}, parsed.is_labelled) == (
        paths,
        is_labelled,
    )
