"""Compares a graph with the module that it came from. All is fp32, so a difference is not quantization."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ragbag.core.arrays import plain
from ragbag.core.description import BATCH
from ragbag.core.errors import CheckpointError, InvalidRequest, quoted
from ragbag.core.ragged import Ragged
from ragbag.core.requests import score_request
from ragbag.formats.checkpoint import Checkpoint, SourceTable
from ragbag.formats.checkpoint.program import Program
from ragbag.graph.describe import tables_in
from ragbag.graph.executor import Executor
from ragbag.graph.exported.signature import input_names
from ragbag.kernels.table import PackedTable
from ragbag.loading.example.batches import Batch, is_jagged
from ragbag.loading.graphs import source_graph

# As a share of the answer's size. A module in half precision rounds after every step, and the graph does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_SMALLEST_SIZE = 1e-2
_FEW_ROWS, _MANY_ROWS = 5, 37


class Comparison:
    def __init__(self, module: nn.Module, example: Batch, checkpoint: Checkpoint) -> None:
        graph = source_graph(checkpoint).graph
        assert graph
        assert checkpoint.program
        self._module, self._example, self._inputs = module, example, graph.inputs
        self._positions = _positions(example, checkpoint.program)
        tables = {name: _as_fp32(checkpoint.tables[name]) for name in tables_in(graph)}
        self._executor = Executor(graph, tables, reduce_range=False)
        is_half = any(each.dtype in (torch.float16, torch.bfloat16) for each in module.parameters())
        self._tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE

    def require_same(self, sizes: Sequence[int]) -> None:
        """On the example, and on batches made from it. `sizes` are tried as the batch and as each length."""
        example = self._example
        self._compare(example, example.run(self._module), "on the example", may_refuse=False)
        usual = {_FEW_ROWS, min(example.rows + 4, _MANY_ROWS)}
        trials = [
            (example.resized(rows), f"at a batch size of {rows}", rows not in usual)
            for rows in sorted({1, *usual, *sizes} - {example.rows})
        ]
        trials += [(batch, occasion, True) for batch, occasion in self._at_other_lengths(sizes)]
        for batch, occasion, may_refuse in trials:
            try:
                expected = batch.run(self._module)
            except Exception:  # then the module has no answer for the graph to contradict
                continue
            self._compare(batch, expected, occasion, may_refuse=may_refuse)

    def _at_other_lengths(self, sizes: Sequence[int]) -> Iterator[tuple[Batch, str]]:
        example = self._example
        axes: dict[str, list[tuple[int, int]]] = {}
        for name, index in self._positions.items():
            for axis, size in enumerate(self._inputs[name].shape if name in self._inputs else ()):
                if isinstance(size, str) and size != BATCH:
                    axes.setdefault(size, []).append((index, axis))
        for symbol, places in axes.items():
            own = example.leaves[places[0][0]].shape[places[0][1]]
            for length in sorted({max(own - 1, 1), own + 1, *sizes} - {own}):
                leaves: dict[int, Tensor] = {}
                for index, axis in places:
                    leaf = leaves.get(index, example.leaves[index])
                    leaves[index] = leaf.index_select(axis, torch.arange(length) % own)
                yield example.replaced(leaves), f"where {quoted(symbol)} is {length}"

    def _request(self, batch: Batch) -> dict[str, Any]:
        """Valid once the batch has run."""
        request, bags = {}, {each.ids: each for each in batch.bags}
        for name, index in self._positions.items():
            leaf, info = batch.leaves[index], self._inputs.get(name)
            if info and info.ragged and index in bags:
                weights = bags[index].weights if info.weighted else None
                offsets = bags[index].boundaries
                request[name] = Ragged(
                    leaf, offsets=offsets, weights=None if weights is None else batch.leaves[weights]
                )
            elif info or is_jagged(leaf):
                request[name] = leaf
        return request

    def _compare(self, batch: Batch, expected: Any, occasion: str, *, may_refuse: bool) -> None:
        """A refusal is no wrong answer, and is allowed at unusual sizes."""
        try:
            answers = self._executor.execute(score_request(self._request(batch), None), 1)
        except InvalidRequest as error:
            if may_refuse:
                return
            raise CheckpointError(f"the module answers {occasion}, but its graph refuses: {error}") from None
        tensors = [leaf for leaf in pytree.tree_leaves(expected) if isinstance(leaf, Tensor)]
        difference = (
            None if len(tensors) == len(answers) else f"it has {len(answers)} outputs, not {len(tensors)}"
        )
        for (name, answer), tensor in zip(answers.items(), tensors, strict=False):
            wanted = tensor.detach().cpu().double().numpy()
            difference = difference or _difference(f"its {quoted(name)}", answer, wanted, self._tolerance)
        if difference:
            raise CheckpointError(
                f"the exported graph does not answer as the module does {occasion}: {difference}. Remove "
                "randomness, state kept between calls, and branches on sizes from the module. If it has "
                "none, the fault is ragbag's: please report it."
            )


def _positions(example: Batch, program: Program) -> dict[str, int]:
    """For each of the graph's names for an argument, its position among the example's leaves."""
    tensors, jagged = input_names(program)
    names = tensors | {group.values: group.name for group in jagged}
    # torch's own leaves include each part of a KeyedJaggedTensor.
    parts = [(index, leaf) for index, each in enumerate(example.leaves) for leaf in pytree.tree_leaves(each)]
    return {
        names[value]: index for value, (index, _) in zip(program.inputs, parts, strict=True) if value in names
    }


def _as_fp32(table: SourceTable) -> PackedTable:
    """The module's own memory, if the table is contiguous fp32 or fp16."""
    if table.stored_dtype == "float16" and (rows := table.tensor.raw(0, table.rows)).dtype == np.float16:
        return PackedTable(plain(rows).view(np.uint8), "fp16", table.dim)
    return PackedTable(plain(table.read()).view(np.uint8), "fp32", table.dim)


def _difference(what: str, answer: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> str | None:
    # A bare squeeze() drops the axis of a single row, which the graph keeps.
    if answer.squeeze().shape != wanted.squeeze().shape:
        return f"{what} has the shape {answer.shape}, not {wanted.shape}"
    got, wanted = answer.astype(np.float64).ravel(), wanted.ravel()
    # A median, since masked scores are often -1e9.
    sizes = np.abs(wanted[np.isfinite(wanted) & (np.abs(wanted) < 1e8)])
    slack = tolerance * max(float(np.median(sizes)) if sizes.size else 0, _SMALLEST_SIZE)
    is_exact = answer.dtype.kind != "f"
    close = got == wanted if is_exact else np.isclose(got, wanted, tolerance, slack, equal_nan=True)
    if close.all():
        return None
    first = int(np.argmin(close))
    return f"{what} has {got[first]:.6g} where the module gives {wanted[first]:.6g}"
