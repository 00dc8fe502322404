"""What cannot be done right is refused, with its place and its remedy. The tables load all the same."""

import io
import subprocess
import sys
import zipfile

import pytest
import torch
from support.exported import Function, Lowered, differences, save_function
from support.rankers import RANKERS
from torch import nn
from torch.nn import functional as F

from ragbag import InvalidRequest
from ragbag.formats.checkpoint import read_checkpoint
from ragbag.graph.errors import UnsupportedGraph
from ragbag.graph.exported import lower

EXAMPLE = {"x": torch.randn(3, 4), "ids": torch.tensor([1, 5, 2])}


def fault_of(path, **options):
    with pytest.raises(UnsupportedGraph) as caught:
        lower(read_checkpoint(path, **options))
    return str(caught.value)


def test_every_unsupported_operator_is_named_with_its_module():
    path = RANKERS["unsupported"].archive
    assert 'aten.fft_fft in "mixer"; aten.lgamma in "forward".' in fault_of(path)
    assert list(read_checkpoint(path).tables) == ["user", "item"]


def test_table_that_was_left_out_is_named():
    assert 'looks up "item.weight", which is not among the tables' in fault_of(
        RANKERS["din"].archive, tables="user"
    )


@pytest.mark.parametrize("decomposed", [False, True])
def test_training_mode_and_chance_are_refused_with_the_remedy(tmp_path, decomposed):
    def function(m, x, ids):
        return m.drop(x), m.norm(x), x + torch.randn_like(x)

    net = Function(function, drop=nn.Dropout(), norm=nn.BatchNorm1d(4))
    fault = fault_of(save_function(tmp_path / "m.pt2", net, EXAMPLE, decomposed=decomposed))
    for module in ("drop", "norm"):
        assert f'in "{module}" (it was exported in training mode)' in fault
    assert 'aten.randn_like in "forward" (it draws random numbers)' in fault
    assert '"norm.num_batches_tracked" in place' in fault
    assert "Call .eval()" in fault


def test_writes_that_cannot_be_followed_and_sizes_that_values_decide_are_refused(tmp_path):
    def function(m, x, ids):
        whole, square = x + 1, x[:, None] * x[..., None]
        maybe_copy = whole.T.reshape(2, 2, -1)
        whole.mul_(2)
        square.diagonal(0, 1, 2).unfold(1, 2, 2).zero_()
        x.clamp_(min=0)
        return maybe_copy.exp(), square, whole[ids > 1]

    inputs = {name: value.clone() for name, value in EXAMPLE.items()}
    fault = fault_of(save_function(tmp_path / "m.pt2", Function(function), inputs))
    assert 'aten.exp in "forward" (it reads a tensor that may share memory' in fault
    assert 'aten.zero_ in "forward" (it writes to a view whose elements' in fault
    assert 'aten.clamp_ in "forward" (it changes the input "x" in place)' in fault
    assert "a mask's values decide its size" in fault


def test_max_norm_runs_unless_the_table_is_also_a_matrix(tmp_path):
    table = nn.Embedding(9, 4, max_norm=0.5)
    net = Function(lambda m, x, ids: {"rows": m.table(ids)}, table=table)
    lowered = Lowered(save_function(tmp_path / "alone.pt2", net, EXAMPLE))
    assert differences(lowered(EXAMPLE), net(EXAMPLE)) == []
    tied = Function(lambda m, x, ids: m.table(ids) @ m.table.weight.T, table=table)
    assert "max_norm changes" in fault_of(save_function(tmp_path / "tied.pt2", tied, EXAMPLE))


def test_index_out_of_range_on_one_axis_does_not_read_a_neighbour(tmp_path):
    def function(m, x, ids):
        return m.cube[ids // 10, ids % 10], F.one_hot(ids // 100, 2)

    lowered = Lowered(
        save_function(tmp_path / "m.pt2", Function(function, cube=torch.randn(200, 6, 2)), EXAMPLE)
    )
    for bad in (6, 200):
        with pytest.raises(InvalidRequest, match="out of range"):
            lowered(EXAMPLE | {"ids": torch.tensor([1, bad, 2])})


def test_what_the_graph_reads_is_a_table_only_if_it_is_looked_up(tmp_path):
    def function(m, x, ids):
        with torch.no_grad():
            hidden = m.hidden(ids)
        return (
            m.dense(x) @ m.matrix
            + hidden
            + F.embedding_bag(ids[:, None], m.constant, mode="max", padding_idx=2)
        )

    parts = {"hidden": nn.Embedding(9, 4), "unused": nn.Embedding(9, 4), "dense": nn.Linear(4, 4, bias=False)}
    net = Function(function, **parts, matrix=nn.Parameter(torch.randn(4, 4)), constant=torch.randn(9, 4))
    path = save_function(tmp_path / "m.pt2", net, EXAMPLE)
    lowered = Lowered(path)
    tables = {name: (table.pooling, table.padding_id) for name, table in lowered.checkpoint.tables.items()}
    assert tables == {"hidden": (None, None), "unused": (None, None), "constant": ("max", 2)}
    assert {skipped.key: skipped.reason for skipped in lowered.checkpoint.skipped} == {
        "matrix": "the graph does not look it up",
        "dense.weight": "weight of a Linear",
    }
    assert differences(lowered(EXAMPLE), {"output": net(EXAMPLE)}) == []
    assert list(read_checkpoint(path, tables=["matrix"]).tables) == ["matrix"]


def test_tied_tables_keep_their_own_names(tmp_path):
    net = Function(
        lambda m, x, ids: m.first(ids) * m.second(ids), first=nn.Embedding(9, 4), second=nn.Embedding(9, 4)
    )
    net.second.weight = net.first.weight
    graph = Lowered(save_function(tmp_path / "m.pt2", net, EXAMPLE)).graph
    assert [node.attrs["table"] for node in graph.nodes if node.op == "lookup"] == ["first", "second"]


def test_archive_in_the_layout_of_before_torch_2_8_runs(tmp_path):
    net = Function(lambda m, x, ids: {"y": m.dense(x) * m.scale}, dense=nn.Linear(4, 2), scale=torch.randn(2))
    with zipfile.ZipFile(save_function(tmp_path / "new.pt2", net, EXAMPLE)) as new:
        graph = new.read("new/models/model.json")
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        old.writestr("serialized_exported_program.json", graph)
        for name, tensors in (("state_dict", net.state_dict()), ("constants", {"scale": net.scale})):
            torch.save(tensors, data := io.BytesIO())
            old.writestr(f"serialized_{name}.pt", data.getvalue())
    lowered = Lowered(tmp_path / "old.pt2")
    assert not lowered.checkpoint.tables
    assert differences(lowered(EXAMPLE), net(EXAMPLE)) == []


def test_lowering_imports_no_torch():
    code = (
        "import sys; from ragbag.formats.checkpoint import read_checkpoint;"
        "from ragbag.graph.exported import lower;"
        "print(list(lower(read_checkpoint(sys.argv[1])).outputs), {'torch', 'sympy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, RANKERS["din"].archive], text=True)
    assert output == "['output'] set()\n"
