"""Carries out a plan: into memory, into a mapping, or into a bundle."""

import os
from typing import Any

from ragbag.core.errors import CheckpointError, quoted
from ragbag.kernels.table import PackedTable
from ragbag.runtime.blocks import Plan, Progress, RowSource, checksum, each_block
from ragbag.runtime.bundle import Bundle, open_bundle
from ragbag.runtime.bundle.files import private_file
from ragbag.runtime.bundle.header import build_header
from ragbag.runtime.bundle.reader import StoredTable
from ragbag.runtime.bundle.targets import file_path
from ragbag.runtime.bundle.writer import stream_plan, write_plan
from ragbag.runtime.checkpoint import Checkpoint
from ragbag.runtime.memory import fits_in_memory
from ragbag.runtime.parts import ModelParts
from ragbag.runtime.planning import Choices, make_plan


def write_checkpoint(
    checkpoint: Checkpoint,
    choices: Choices,
    path: str | os.PathLike[str],
    *,
    threads: int,
    progress: Progress | None = None,
) -> Bundle:
    target = file_path(path)
    if checkpoint.bundle is None and os.path.exists(target) and any(map(target.samefile, checkpoint.files)):
        raise CheckpointError(
            f"{quoted(target)} is the checkpoint itself, which would be lost. Write to another file."
        )
    write_plan(make_plan(checkpoint, choices), target, threads=threads, progress=progress)
    return open_bundle(target)


def build_parts(
    checkpoint: Checkpoint,
    choices: Choices,
    *,
    threads: int,
    mmap: bool | None = None,
    may_be_overwritten: bool = False,
    progress: Progress | None = None,
) -> ModelParts:
    """With `may_be_overwritten`, a mapping is of a private copy, never of the user's own file."""
    plan = make_plan(checkpoint, choices)
    fits = fits_in_memory(plan.nbytes)
    if mmap is False or (mmap is None and fits) or not plan.tables:
        return _in_memory(plan, threads, progress)
    stored = [source for source in plan.sources if isinstance(source, StoredTable)]
    if checkpoint.bundle and len(stored) == len(plan.sources) and not may_be_overwritten:
        checksums: dict[Any, list[str]] = checkpoint.bundle.verify(stored, threads=threads, progress=progress)
        mapped: dict[Any, PackedTable] = checkpoint.bundle.map_tables(read_ahead=fits)
        tables = {name: mapped[source] for name, source in plan.tables.items()}
        return ModelParts(tables, plan.features, plan.lstms, plan.revision(checksums))
    with private_file(
        checkpoint.files[0] if checkpoint.files else None, build_header(plan).file_size
    ) as descriptor:
        stream_plan(plan, descriptor, threads=threads, progress=progress)
        copy = open_bundle("the private copy", descriptor=os.dup(descriptor))
    mapped = copy.map_tables(read_ahead=fits)
    return ModelParts(
        {name: mapped[table] for name, table in copy.stored.items()}, plan.features, plan.lstms, copy.revision
    )


def _in_memory(plan: Plan, threads: int, progress: Progress | None) -> ModelParts:
    try:
        packed = {s: PackedTable.empty(s.info.dtype, s.info.rows, s.info.dim) for s in plan.sources}
    except (MemoryError, OSError) as error:
        raise CheckpointError(
            f"the model's {plan.nbytes} bytes do not fit in memory. Pass mmap=True (--mmap) to use the disk."
        ) from error

    def pack_block(source: RowSource, start: int, stop: int) -> str:
        block = packed[source].data[start:stop]
        source.fill(start, block)
        return checksum(block)

    checksums = each_block(plan.sources, pack_block, threads=threads, progress=progress)
    tables = {name: packed[source] for name, source in plan.tables.items()}
    return ModelParts(tables, plan.features, plan.lstms, plan.revision(checksums))
