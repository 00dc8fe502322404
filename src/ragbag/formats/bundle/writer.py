"""Streams a model into a bundle."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.description import TableInfo
from ragbag.formats.blocks import ConversionPlan, Progress, RowSource, checksum, each_block, empty_rows
from ragbag.formats.bundle.files import replacing
from ragbag.formats.bundle.header import build_header, component_arrays, table_key
from ragbag.formats.bundle.targets import file_path
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cpu import available_threads
from ragbag.kernels.table import PackedTable


@dataclass(frozen=True)
class _LoadedRows:
    table: PackedTable

    @property
    def info(self) -> TableInfo:
        return self.table.info

    def fill(self, start: int, out: Bytes) -> None:
        out[:] = self.table.data[start : start + len(out)]


def write_bundle(parts: ModelParts, path: str | os.PathLike[str]) -> None:
    tables = {name: _LoadedRows(table) for name, table in parts.tables.items()}
    plan = ConversionPlan(tables, parts.features, parts.components)
    write_plan(plan, file_path(path), threads=available_threads())


def write_plan(plan: ConversionPlan, path: Path, *, threads: int, progress: Progress | None = None) -> None:
    with replacing(path, build_header(plan).file_size) as descriptor:
        stream_plan(plan, descriptor, threads=threads, progress=progress)


def stream_plan(
    plan: ConversionPlan, descriptor: int, *, threads: int, progress: Progress | None = None
) -> None:
    """Fills an empty file. The header goes last, so a part-written file is never taken for a bundle."""
    offsets = build_header(plan).offsets
    starts = {source: offsets[table_key(index)] for index, source in enumerate(plan.sources)}

    def write_block(source: RowSource, start: int, stop: int) -> str:
        block = empty_rows(source.info, stop - start)
        source.fill(start, block)
        offset = starts[source] + start * block.shape[1]
        _write(descriptor, block, offset)
        if hasattr(os, "posix_fadvise"):
            # This starts the write to disk, which then overlaps the next blocks instead of the final sync.
            os.posix_fadvise(descriptor, offset, block.nbytes, os.POSIX_FADV_DONTNEED)
        return checksum(block)

    for key, array in component_arrays(plan).items():
        _write(descriptor, array, offsets[key])
    checksums = each_block(plan.sources, write_block, threads=threads, progress=progress)
    _write(descriptor, np.frombuffer(build_header(plan, checksums).encoded, np.uint8), 0)


def _write(descriptor: int, array: np.ndarray, offset: int) -> None:
    data = np.ascontiguousarray(array).reshape(-1).data.cast("B")
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count
