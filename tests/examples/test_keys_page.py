"""Runs the blocks of docs/keys.md."""

import numpy as np
import pytest

pytest.importorskip("torch")

from support.pages import run_page


def test_the_page_reads_the_rows_of_its_keys_in_process_and_from_a_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_page("keys.md", names := {})
    weights = names["net"].state_dict()
    wanted = [weights["item.weight"][[0, 2]].sum(0).numpy(), weights["user.weight"][1].numpy()]
    np.testing.assert_allclose(names["out"].matrix.reshape(2, -1), wanted, atol=0.03)
    assert set(names["best"].ids) == {"tt0113497", "NA"}
    assert names["model"].revision in printed["serve"]
    served = [line.split() for line in printed["lookup"].splitlines() if line.startswith("  ")]
    np.testing.assert_array_equal(np.float32(served).reshape(1, -1), names["out"].matrix)
