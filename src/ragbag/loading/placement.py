"""Decides where a model's tables and keys live, and puts them there."""

import os
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Any

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError
from ragbag.formats.blocks import ConversionPlan, Progress, RowSource, checksum, each_block
from ragbag.formats.bundle import Bundle, open_bundle
from ragbag.formats.bundle.files import private_file
from ragbag.formats.bundle.header import build_header
from ragbag.formats.bundle.reader import StoredTable
from ragbag.formats.bundle.writer import stream_plan
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.components import Component, Components
from ragbag.formats.parts import ModelParts
from ragbag.kernels.keys import KeyMap
from ragbag.kernels.table import PackedTable
from ragbag.loading.memory import available_memory, claim_memory, fits_in_memory
from ragbag.loading.shared_memory import create_shared_memory, map_shared_memory


class Placement(Enum):
    PRIVATE_MEMORY = auto()
    SHARED_MEMORY = auto()
    MAPPED_FILE = auto()

    @property
    def label(self) -> str:
        """What a Description calls it."""
        return "disk" if self is Placement.MAPPED_FILE else "memory"


def choose_placement(plan: ConversionPlan, mmap: bool | None, *, for_workers: bool) -> Placement:
    size = build_header(plan).file_size if for_workers else plan.nbytes
    fits = not mmap and claim_memory(size)
    in_memory = fits if mmap is None else not mmap
    if not for_workers:
        return Placement.PRIVATE_MEMORY if in_memory or not plan.tables else Placement.MAPPED_FILE
    if in_memory and not fits:  # shared memory has no allocation that could fail and say so
        raise CheckpointError(f"the model's {size} bytes do not fit in memory. Pass --mmap to use the disk.")
    return Placement.SHARED_MEMORY if in_memory and hasattr(os, "memfd_create") else Placement.MAPPED_FILE


def place(
    plan: ConversionPlan,
    checkpoint: Checkpoint,
    mmap: bool | None,
    *,
    threads: int,
    may_be_overwritten: bool,
    progress: Progress | None,
) -> ModelParts:
    """For this process. With `may_be_overwritten`, a mapping is of a private copy, not of the user's file."""
    placement = choose_placement(plan, mmap, for_workers=False)
    if placement is Placement.PRIVATE_MEMORY:
        return _in_memory(plan, threads, progress)
    read_ahead = fits_in_memory(plan.nbytes)
    stored: dict[str, Any] = dict(plan.tables)
    bundle = None if may_be_overwritten else checkpoint.bundle
    if bundle and all(isinstance(source, StoredTable) for source in stored.values()):
        sources: list[Any] = plan.sources
        checksums: dict[Any, list[str]] = bundle.verify(sources, threads=threads, progress=progress)
        revision = plan.revision(checksums)
    else:
        beside = checkpoint.files[0] if checkpoint.files else None
        descriptor = write_copy(plan, placement, beside, threads, progress)
        bundle = open_bundle("the private copy", descriptor=descriptor)
        stored, revision = bundle.stored, bundle.revision
    mapping = bundle.map(read_ahead=read_ahead)
    components = _with_mapped_keys(plan.components, bundle, mapping)
    return ModelParts(_tables_in(mapping, stored), plan.features, components, revision, placement.label)


def _with_mapped_keys(components: Components, bundle: Bundle, mapping: Bytes) -> Components:
    """Keys that replace those of a mapped bundle are not in it, and stay in private memory."""
    if not components.get("keys"):
        return components
    keys = dict(components["keys"])
    for name, mapped in bundle.read_components(["keys"], mapping).get("keys", {}).items():
        if name in keys and _checksums(keys[name]) == _checksums(mapped):
            keys[name] = KeyMap.restore(mapped.arrays, keys[name].settings) or keys[name]
    return {**components, "keys": keys}


def _checksums(component: Component) -> dict[str, str]:
    return {name: checksum(array) for name, array in component.arrays.items()}


def write_copy(
    plan: ConversionPlan, placement: Placement, beside: Path | None, threads: int, progress: Progress | None
) -> int:
    """Streams the model into a bundle that has no name. The caller owns the descriptor."""
    size = build_header(plan).file_size
    in_memory = placement is Placement.SHARED_MEMORY
    with create_shared_memory(size) if in_memory else private_file(beside, size) as descriptor:
        stream_plan(plan, descriptor, threads=threads, progress=progress)
        return os.dup(descriptor)


def map_copy(descriptor: int, placement: Placement) -> ModelParts:
    """A worker's view of what `write_copy` wrote. Closes `descriptor`."""
    bundle = open_bundle("the shared model", descriptor=descriptor)
    if placement is Placement.SHARED_MEMORY:
        memory = map_shared_memory(descriptor, bundle.nbytes)
    else:
        memory = bundle.map(read_ahead=bundle.nbytes <= available_memory())
    tables = _tables_in(memory, bundle.stored)
    components = bundle.read_components(mapping=memory)
    return ModelParts(tables, bundle.features, components, bundle.revision, placement.label)


def _tables_in(mapping: Bytes, stored: Mapping[str, StoredTable]) -> dict[str, PackedTable]:
    views = {table: table.view(mapping) for table in stored.values()}  # tied names share one
    return {name: views[table] for name, table in stored.items()}


def _in_memory(plan: ConversionPlan, threads: int, progress: Progress | None) -> ModelParts:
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
    return ModelParts(tables, plan.features, plan.components, plan.revision(checksums))
