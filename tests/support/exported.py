"""Exports a function of tensors, lowers the archive, and runs the graph beside torch."""

import warnings

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from ragbag.core.requests import score_request
from ragbag.formats.checkpoint import read_checkpoint
from ragbag.graph.describe import describe_graph
from ragbag.graph.executor import Executor
from ragbag.graph.exported import lower
from ragbag.graph.ir import Graph
from ragbag.graph.simplify import simplify
from ragbag.quant.tables import quantize_table

FREE = Dim.AUTO


class Function(nn.Module):
    """`function` takes this module, which holds `parts`, and then the tensors of one dict by name."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return self.function(self, **inputs)


def save(path, net, example, shapes, *, keywords=None, decomposed=False):
    with warnings.catch_warnings(action="ignore"):
        program = torch.export.export(net, example, keywords, dynamic_shapes=shapes)
        torch.export.save(program.run_decompositions() if decomposed else program, path)
    return path


def save_function(path, net, inputs, *, lengths=(), decomposed=False):
    """Frees every first axis, and the second of the inputs that `lengths` names."""
    shapes = {name: {0: FREE, 1: FREE} if name in lengths else {0: FREE} for name in inputs}
    return save(path, net, (inputs,), (shapes,), decomposed=decomposed)


class Lowered:
    def __init__(self, path, **options):
        self.checkpoint = read_checkpoint(path, **options)
        self.graph = lower(self.checkpoint)
        tables = {
            name: quantize_table(table.read(), "fp32", name=name)
            for name, table in self.checkpoint.tables.items()
        }
        self._executor = Executor(simplify(self.graph), tables, reduce_range=False)

    def __call__(self, inputs):
        return self._executor.execute(score_request(inputs, None), 1)

    def runs_alone(self, *outputs):
        graph = self.graph
        kept = {name: graph.outputs[name] for name in outputs or graph.outputs}
        return describe_graph(simplify(Graph(graph.inputs, kept, graph.conditions))).runs_alone


def differences(got, expected):
    """The names of the outputs that are not torch's."""
    assert got.keys() == expected.keys()

    def matches(ours, theirs):
        theirs = theirs.detach().numpy()
        if ours.shape != theirs.shape or ours.dtype.kind != theirs.dtype.kind.replace("u", "i"):
            return False
        if ours.dtype.kind != "f":
            return np.array_equal(ours, theirs)
        return np.allclose(ours, theirs, rtol=2e-4, atol=2e-5, equal_nan=True)

    return [name for name in got if not matches(got[name], expected[name])]
