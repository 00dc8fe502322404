"""Runs the blocks of the README, and of docs/scoring.md and the pages that use its files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from support.pages import run_page


def torch_scores(ranker, candidates, user):
    rows = len(candidates["item"])
    inputs = candidates | {name: [value] * rows for name, value in user.items()}
    return ranker(**{name: torch.tensor(value) for name, value in inputs.items()}).detach().numpy()


def test_the_pages_lead_to_served_scores_that_are_torchs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, scores = {}, []

    def keep_scores():
        scores.extend([names.pop("scores")] if "scores" in names else [])

    printed = run_page("scoring.md", names, keep_scores)

    wanted = torch_scores(names["ranker"], names["candidates"], names["user"])
    np.testing.assert_allclose(scores, [wanted, wanted], atol=0.02)
    request = json.loads(Path("requests.jsonl").read_text())
    wanted = torch_scores(names["ranker"], request["inputs"], request["shared"])
    np.testing.assert_allclose(json.loads(printed["score"])["outputs"]["output"], wanted, atol=0.02)
    assert "Requests can merge" in printed["inspect"]
    assert re.search(r"errors +none", printed["bench"])
    # A score follows the graph, so no command should ask for a pooling.
    assert not re.search(r"assumed|sum\?", "".join(printed.values()), re.IGNORECASE)

    assert "top.0" in run_page("quantization.md", {})["convert"]
    run_page("accuracy.md", checked := {})
    assert 0 < checked["report"].max_error < 0.01
    assert Path("small.ragbag").stat().st_size <= 100_000
    run_page("bundle.md", bundled := {})
    assert bundled["model"].revision == names["model"].revision


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_readme_leads_to_served_scores_that_are_torchs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reply = json.loads(run_page("../README.md", names := {})["curl"])
    wanted = torch_scores(names["ranker"], {"item": [1, 2]}, {"user": 7})
    np.testing.assert_allclose(reply["outputs"]["output"], wanted, atol=0.02)
