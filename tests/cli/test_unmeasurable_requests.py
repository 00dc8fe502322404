"""Requests on which every format looks exact must not pass a check, or choose a plan."""

import json

import pytest

pytest.importorskip("torch")

import torch
from support.in_process import assert_refused, run_command


class Taste(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.item = torch.nn.Embedding.from_pretrained(torch.linspace(1, 2, 80).reshape(10, 8))

    def forward(self, item, history):
        return {"match": (self.item(item) * self.item(history).mean(1)).sum(1), "item": self.item(item)}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path, free = tmp_path_factory.mktemp("taste") / "taste.pt2", torch.export.Dim.AUTO
    example = torch.tensor([1, 2]), torch.tensor([[1, 2, 3], [4, 5, 6]])
    shapes = {0: free}, {0: free, 1: free}
    torch.export.save(torch.export.export(Taste(), example, dynamic_shapes=shapes), path)
    return path


@pytest.mark.parametrize("command", [["check"], ["convert", "-o", "taste.ragbag"]])
@pytest.mark.parametrize(
    ("blank", "message"),
    [
        ({"item": [1], "history": [[]]}, 'only NaN for output "match"'),
        ({"item": [], "history": []}, "the requests have no rows"),
    ],
)
def test_they_are_refused_unless_others_give_numbers(archive, command, blank, message, tmp_path, monkeypatch):
    def run(*requests):
        (tmp_path / "requests.json").write_text(json.dumps(requests))
        return run_command(*command, archive, "--requests", "requests.json", "--max-error", 0.1)

    monkeypatch.chdir(tmp_path)
    assert_refused(run(blank), message)
    assert run(blank, {"item": [1], "history": [[2, 3]]}).status == 0
