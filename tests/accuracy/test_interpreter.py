import dataclasses

import numpy as np
import pytest
import torch
from support.rankers import FREE, RANKERS, RUNNABLE, export_archive
from torch import nn

import ragbag
from ragbag import CheckpointError, InvalidRequest, Ragged
from ragbag.accuracy.interpreter import Interpreter, _permute_keys
from ragbag.accuracy.outputs import expected_outputs
from ragbag.accuracy.trials import Trials
from ragbag.core.requests import score_request
from ragbag.formats.checkpoint import read_checkpoint
from ragbag.formats.checkpoint.program import Call
from ragbag.formats.checkpoint.tensors import Strided
from ragbag.loading.graphs import source_graph


def reference(archive, inputs):
    source = read_checkpoint(archive)
    trials = Trials(source, source_graph(source).graph)
    return next(expected_outputs(source, trials, {"here": score_request(inputs, None)}))


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("name", RUNNABLE)
def test_the_reference_is_what_the_module_returns(name, rows):
    ranker = RANKERS[name]
    request = ranker.request(rows, seed=3, length=4)
    found, expected = reference(ranker.archive, request), ranker.expected(request)
    assert found.keys() == expected.keys()
    for key in found:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-6, atol=1e-7, strict=True)


class Awkward(nn.Module):
    """Bags that share offsets, with weights and padding; rows by index; a write through a view; squeeze()."""

    def __init__(self):
        super().__init__()
        self.first = nn.EmbeddingBag(9, 4, mode="sum", include_last_offset=True)
        self.second = nn.EmbeddingBag(9, 4, mode="mean", include_last_offset=True, padding_idx=7)
        self.rows = nn.Parameter(torch.randn(9, 4))
        self.head = nn.Parameter(torch.randn(4, 4).t())

    def forward(self, a, b, offsets, weights, item):
        x = self.first(a, offsets, weights) + self.second(b, offsets) + self.rows[item]
        x[:, 1].mul_(2)
        x.double().zero_()  # a copy
        return (x[:, None] * self.head.t().view(-1)[:4]).squeeze().softmax(1).half().float().sum(1) + x[:, 1]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    net, ids = Awkward(), torch.tensor([1, 7, 3, 8])
    example = ids, ids.flip(0), torch.tensor([0, 3, 4]), torch.tensor([0.5, 2, 1, 3]), torch.tensor([2, 5])
    return net, example, export_archive(net, example, tmp_path_factory.mktemp("awkward") / "m.pt2")


def test_inputs_reach_the_placeholders_that_they_came_from(awkward):
    net, example, archive = awkward
    a = Ragged(example[0], lengths=[3, 1], weights=example[3])
    expected = net(*example).detach().numpy()
    found = reference(archive, {"a": a, "b": [[8, 3, 7], [1]], "item": [2, 5]})["output"]
    np.testing.assert_allclose(found, expected, atol=2e-3)
    alone = {"a": Ragged([8], lengths=[1], weights=[3.0]), "b": [[1]], "item": [5]}
    np.testing.assert_allclose(reference(archive, alone)["output"], found[1:], atol=1e-6, strict=True)
    assert ragbag.check(archive, dtype="fp32").max_error < 1e-3
    with pytest.raises(InvalidRequest, match=r"here: .*offsets of another input"):
        reference(archive, {"a": a, "b": [[8, 3], [7, 1]], "item": [2, 5]})


def test_only_the_requested_rows_of_a_large_table_are_read(tmp_path, monkeypatch):
    net = nn.Sequential(nn.Embedding(200_000, 8), nn.Linear(8, 1))
    archive = export_archive(net, (torch.tensor([1, 2]),), tmp_path / "m.pt2", ({0: FREE},))
    counts, raw = [], Strided.raw
    monkeypatch.setattr(Strided, "raw", lambda self, a, b: counts.append(b - a) or raw(self, a, b))
    found = reference(archive, {"input": [199_999, 5, 100_000, 5]})["output"]
    assert sum(counts) < 100
    np.testing.assert_allclose(found, net(torch.tensor([199_999, 5, 100_000, 5])).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "target",
    [
        "aten.from_file.default",
        "aten.add.__class__",
        "aten.add.op",
        "os.system",
        "_operator.getitem",
        "aten.add",
    ],
)
def test_a_call_that_ragbag_does_not_lower_is_never_made(target):
    source = read_checkpoint(RANKERS["listwise"].archive)
    *calls, last = source.program.calls
    program = dataclasses.replace(source.program, calls=[*calls, Call(target, last.arguments, last.results)])
    with pytest.raises(CheckpointError, match="the reference cannot call"):
        Interpreter(source, program, None)


@pytest.mark.parametrize("weights", [None, torch.arange(7.0)])
def test_keys_are_permuted_as_fbgemm_does(weights):
    pytest.importorskip("fbgemm_gpu")
    order, lengths = torch.tensor([2, 0, 2]).int(), torch.tensor([[1, 2], [0, 1], [3, 0]])
    arguments = order, lengths, torch.arange(7), weights, 9
    torch.testing.assert_close(
        _permute_keys(*arguments), list(torch.ops.fbgemm.permute_2D_sparse_data(*arguments))
    )
