"""`load(module, example=...)`: exports a live module, and compares the result with it. Imports torch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from ragbag.core.description import BATCH
from ragbag.core.errors import CheckpointError, InvalidRequest
from ragbag.formats.checkpoint import Checkpoint
from ragbag.loading.example.batches import Batch
from ragbag.loading.example.comparison import Comparison
from ragbag.loading.example.exporting import borrowed, export, failure, has_lengths, remedy_for, with_method
from ragbag.loading.example.sizes import turning_points, where_frozen
from ragbag.loading.graphs import source_graph

# torch takes a size of 0 or 1 for a constant, and an example of one row may hold just one id.
_ENLARGED_ROWS = 3


def read_module(
    module: nn.Module, example: Any, method: str | None, read: Callable[[ExportedProgram], Checkpoint]
) -> Checkpoint:
    """The result has a graph that runs, and that gave the module's answers."""
    if not isinstance(example, tuple | list):
        raise InvalidRequest(
            f"example is a {type(example).__name__}, but must be a tuple of the module's positional "
            "arguments. For one argument, write example=(batch,)."
        )
    with borrowed(module):
        target, batch = with_method(module, method), Batch(tuple(example))
        try:
            batch.run(target)
        except Exception as error:
            raise InvalidRequest(
                f"the module fails on the example{failure(error)}. Give example the positional arguments "
                f"of {method or 'forward'}."
            ) from error
        if not batch.rows:
            raise InvalidRequest("the example has no tensor with rows. Give it a batch of one row or more.")
        traced = _enlarged(target, batch)
        try:
            program, checkpoint = _exported(target, traced, read, free_lengths=True)
        except CheckpointError as error:
            if not has_lengths(traced):
                raise
            program, checkpoint = _exported(target, traced, read, free_lengths=False)
            warning = f"all sizes but the batch are frozen at the example's. With free lengths, {error}"
            checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
        Comparison(target, batch, checkpoint).require_same(turning_points(program))
    return checkpoint


def _enlarged(module: nn.Module, batch: Batch) -> Batch:
    if batch.rows > 1 and batch.fewest_ids > 1:
        return batch
    enlarged = batch.resized(batch.rows * _ENLARGED_ROWS)
    try:
        enlarged.run(module)
    except Exception as error:
        raise CheckpointError(
            f"the module fails when the example's rows are repeated{failure(error)}. Give an example of "
            "two rows or more, since torch freezes a size of 1."
        ) from error
    if not enlarged.fewest_ids:
        raise InvalidRequest("all bags of one of the example's inputs are empty. Put an id in one.")
    return enlarged


def _exported(
    module: nn.Module, batch: Batch, read: Callable[[ExportedProgram], Checkpoint], *, free_lengths: bool
) -> tuple[ExportedProgram, Checkpoint]:
    program = export(module, batch, free_lengths=free_lengths)
    checkpoint = read(program)
    source = source_graph(checkpoint)
    if source.graph is None:
        parts = (source.fault, remedy_for(str(source.fault)), "Without example=, the tables still load.")
        raise CheckpointError(" ".join(filter(None, parts)))
    shapes = [info.shape for info in source.graph.inputs.values()]
    # A first axis may equal the batch by chance, and the module then takes no other size for it.
    if not any(BATCH in shape for shape in shapes) or (
        any(shape[:1] == (batch.rows,) for shape in shapes) and _takes_more_rows(module, batch)
    ):
        raise CheckpointError(
            f"the module freezes the batch size at the example's{where_frozen(program, batch.rows)}. Use "
            "x.shape[0] instead of len(x), int(...) or a number, give it only to torch, and do not loop over "
            "rows."
        )
    return program, checkpoint


def _takes_more_rows(module: nn.Module, batch: Batch) -> bool:
    try:
        batch.resized(batch.rows + 1).run(module)
    except Exception:
        return False
    return True
