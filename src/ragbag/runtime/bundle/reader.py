"""Reads a bundle: its description at once, its rows on demand, and nothing unverified."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.description import DTYPES, Feature, TableInfo
from ragbag.core.errors import CheckpointError, InvalidRequest, not_found, quoted
from ragbag.kernels.cpu import available_threads
from ragbag.kernels.lstm_weights import LstmWeights, expected_shapes
from ragbag.kernels.table import PackedTable
from ragbag.runtime.blocks import (
    Progress,
    block_starts,
    checksum,
    each_block,
    empty_rows,
    run_jobs,
    table_info,
)
from ragbag.runtime.bundle import header
from ragbag.runtime.container import Container, Record, as_counts, looks_like_container, read_container
from ragbag.runtime.extents import Damaged, File, reading


class StoredTable:
    """One stored table. Tied names share it."""

    def __init__(self, name: str, entry: Mapping[str, Any], record: Record, path: Path) -> None:
        rows, dim = as_counts([entry["rows"], entry["dim"]])
        if entry["dtype"] not in DTYPES or not rows or not dim:
            raise Damaged(f"table {quoted(name)} has no valid type and shape")
        self.info = table_info(entry["dtype"], rows, dim)
        self.data = record.data
        self._name, self._path, self._checksums = name, path, entry["checksums"]
        self._starts = block_starts(self.info)
        if record.data.size != self.info.nbytes or len(self._checksums) != 16 * len(self._starts):
            raise Damaged(f"table {quoted(name)} is not of the size that the manifest gives")

    def fill(self, start: int, out: Bytes) -> None:
        stop, step = start + len(out), self._starts.step
        for first in range(start - start % step, stop, step):
            last = min(first + step, self.info.rows)
            if start <= first and last <= stop:
                self._read_block(first, out[first - start : last - start])
            else:
                block = empty_rows(self.info, last - first)
                self._read_block(first, block)
                low, high = max(start, first), min(stop, last)
                out[low - start : high - start] = block[low - first : high - first]

    def _read_block(self, first: int, out: Bytes) -> None:
        self.data.store.fill(out.reshape(-1), self.data.start + first * out.shape[1])
        position = 16 * (first // self._starts.step)
        if checksum(out) != self._checksums[position : position + 16]:
            with reading(self._path):
                rows = f"rows {first} to {first + len(out) - 1}"
                raise Damaged(f"{rows} of table {quoted(self._name)} fail their checksum")


class Bundle:
    """An open bundle. It goes on reading the file that it opened, even once another has taken its name."""

    def __init__(self, file: File, container: Container) -> None:
        self._file = file
        self.path = file.path
        self.nbytes = file.size
        manifest = header.read_manifest(container, file.path)
        records = container.records
        self.revision = str(manifest["revision"])
        self.stored: dict[str, StoredTable] = {}
        # For each later name of a tied table, its first name.
        self.ties: dict[str, str] = {}
        owners: dict[int, str] = {}
        for entry in manifest["tables"]:
            name, index = entry["name"], entry["storage"]
            if (owner := owners.setdefault(index, name)) != name:
                self.ties[name], self.stored[name] = owner, self.stored[owner]
            else:
                record = records[header.table_key(index)]
                self.stored[name] = StoredTable(name, manifest["storages"][index], record, file.path)
        self.tables: dict[str, TableInfo] = {name: table.info for name, table in self.stored.items()}
        self.features = {
            entry["name"]: Feature(entry["table"], pooling=entry["pooling"], padding_id=entry["padding_id"])
            for entry in manifest["features"]
        }
        if (
            any(f.table not in self.tables for f in self.features.values())
            or self.tables.keys() - self.features
        ):
            raise Damaged("its features do not match its tables")
        self.lstms = {
            entry["name"]: _read_lstm(index, entry, records) for index, entry in enumerate(manifest["lstms"])
        }
        if any(any(record.data.read()) for key, record in records.items() if key.startswith(header.PADDING)):
            raise Damaged("the padding between its tensors is not zero")

    def read_table(
        self, name: str, start: int = 0, stop: int | None = None, *, threads: int | None = None
    ) -> PackedTable:
        """Rows `start` to `stop`, verified, in private memory."""
        if name not in self.stored:
            raise not_found("table", name, self.stored)
        stored = self.stored[name]
        info, step = stored.info, block_starts(stored.info).step
        end = info.rows if stop is None else stop
        if not 0 <= start <= end <= info.rows:
            raise InvalidRequest(f"table {quoted(name)} has {info.rows} rows, so none from {start} to {end}.")
        table = PackedTable.empty(info.dtype, end - start, info.dim)
        edges = [start, *range(start - start % step + step, end, step), end]

        def read(index: int) -> str:
            stored.fill(edges[index], table.data[edges[index] - start : edges[index + 1] - start])
            return ""

        run_jobs(read, len(edges) - 1, threads or available_threads())
        return table

    def verify(
        self, tables: list[StoredTable], *, threads: int, progress: Progress | None = None
    ) -> dict[StoredTable, list[str]]:
        def verify_block(table: StoredTable, start: int, stop: int) -> str:
            block = empty_rows(table.info, stop - start)
            table.fill(start, block)
            return checksum(block)

        return each_block(tables, verify_block, threads=threads, progress=progress)

    def map_tables(self, *, read_ahead: bool) -> dict[StoredTable, PackedTable]:
        """Unverified views of the file, which must not be changed in place while they live."""
        with reading(self.path):
            mapping = mmap.mmap(self._file.descriptor, self.nbytes, access=mmap.ACCESS_READ)
        if not read_ahead:
            mapping.madvise(mmap.MADV_RANDOM)
        memory = np.frombuffer(mapping, np.uint8)
        tables = {}
        for stored in self.stored.values():
            info, start = stored.info, stored.data.start
            rows = memory[start : start + info.nbytes].reshape(info.rows, -1)
            tables[stored] = PackedTable(rows, info.dtype, info.dim)
        return tables


def _read_lstm(index: int, entry: Mapping[str, Any], records: Mapping[str, Record]) -> LstmWeights:
    arrays = {}
    for name, expected in entry["checksums"].items():
        record = records[header.lstm_key(index, name)]
        data = record.data.array(0, record.data.size)
        if checksum(data) != expected:
            raise Damaged(f"{name} of LSTM {quoted(entry['name'])} fails its checksum")
        arrays[name] = data.view(header.LSTM_TYPES[record.dtype]).reshape(record.shape)
    weights = LstmWeights(arrays)
    layout = {name: (shape, "float32") for name, shape in expected_shapes(weights.info).items()}
    if weights.info.dtype == "int8":
        for name, (shape, _) in [item for item in layout.items() if item[0].startswith("weight")]:
            layout |= {name: (shape, "int8"), f"{name}_scale": (shape[:1], "float32")}
    if layout != {name: (array.shape, array.dtype.name) for name, array in arrays.items()}:
        raise Damaged(f"the arrays of LSTM {quoted(entry['name'])} do not fit together")
    return weights


def open_bundle(path: str | os.PathLike[str], *, descriptor: int | None = None) -> Bundle:
    """Reads the header and the LSTMs, and no table. A `descriptor` is read instead of `path`, and closed."""
    with reading(path):
        file = File(Path(path), descriptor=descriptor)
        if looks_like_container(file.whole().head(64)):
            container = read_container(file.whole())
            if header.is_bundle(container):
                return Bundle(file, container)
    raise CheckpointError(f"{quoted(path)} is not a bundle. Make one with `ragbag convert`.")
