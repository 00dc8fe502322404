"""Reads a bundle: its description at once, its weights on demand, and nothing unverified."""

import mmap
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.description import DTYPES, POOLINGS, Feature, TableInfo
from ragbag.core.errors import CheckpointError, InvalidRequest, not_found, quoted
from ragbag.formats.blocks import (
    Progress,
    block_starts,
    checksum,
    each_block,
    empty_rows,
    run_jobs,
    table_info,
)
from ragbag.formats.bundle import header
from ragbag.formats.components import KINDS, Component, Components
from ragbag.formats.container import Container, Record, as_counts, looks_like_container, read_container
from ragbag.formats.extents import Damaged, File, reading
from ragbag.formats.limits import require_few_tensors
from ragbag.kernels.cpu import available_threads
from ragbag.kernels.table import PackedTable, allocate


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

    def view(self, mapping: Bytes) -> PackedTable:
        """Its rows in a mapping of the whole file, unverified."""
        info, start = self.info, self.data.start
        return PackedTable(mapping[start : start + info.nbytes].reshape(info.rows, -1), info.dtype, info.dim)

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
        require_few_tensors(max(len(manifest.get(field, ())) for field in ("tables", *KINDS)))
        for entry in manifest["tables"]:
            name, index = entry["name"], entry["storage"]
            if (owner := owners.setdefault(index, name)) != name:
                self.ties[name], self.stored[name] = owner, self.stored[owner]
            else:
                record = records[header.table_key(index)]
                self.stored[name] = StoredTable(name, manifest["storages"][index], record, file.path)
        self.tables: dict[str, TableInfo] = {name: table.info for name, table in self.stored.items()}
        self.features = {entry["name"]: _feature(entry, self.tables) for entry in manifest["features"]}
        if self.tables.keys() - self.features:
            raise Damaged("its features do not match its tables")
        version = int(container.metadata["ragbag.version"])
        if any(kind in manifest and KINDS[kind].version > version for kind in KINDS):
            raise Damaged(f"it holds more than format version {version} has")
        self._manifest, self._records = manifest, records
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

    def map(self, *, read_ahead: bool) -> Bytes:
        """The whole file, which must not be changed in place while the mapping lives."""
        with reading(self.path):
            mapping = mmap.mmap(self._file.descriptor, self.nbytes, access=mmap.ACCESS_READ)
        if not read_ahead:
            mapping.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapping, np.uint8)

    def read_components(self, kinds: Iterable[str] = KINDS, mapping: Bytes | None = None) -> Components:
        """Verified. Large ones lie in `mapping`, of the whole file, and all else in private memory."""
        read: dict[tuple[str, str], Any] = {}
        with reading(self.path):
            components = {
                kind: {
                    entry["name"]: self._read_component(kind, index, mapping, read)
                    for index, entry in enumerate(self._manifest[kind])
                }
                for kind in kinds
                if kind in self._manifest or KINDS[kind].is_always_listed
            }
            for name, keys in components.get("keys", {}).items():
                if name not in self.tables or keys.settings["table_rows"] != self.tables[name].rows:
                    raise Damaged(f"the keys of table {quoted(name)} do not match its tables")
        return components

    def _read_component(
        self, kind: str, index: int, mapping: Bytes | None, read: dict[tuple[str, str], Any]
    ) -> Component:
        """`read` has the arrays so far, by their tensor and checksum."""
        entry, arrays = self._manifest[kind][index], {}
        what = f"{KINDS[kind].noun} {quoted(entry['name'])}"
        for name, expected in entry["checksums"].items():
            key = header.array_key(kind, entry.get("arrays_of", index), name)
            if (key, expected) not in read:
                record = self._records[key]
                data = (
                    _large_bytes(record, mapping)
                    if KINDS[kind].is_large
                    else record.data.array(0, record.data.size)
                )
                if checksum(data) != expected:
                    raise Damaged(f"{name} of {what} fails its checksum")
                read[key, expected] = data.view(header.ARRAY_TYPES[record.dtype]).reshape(record.shape)
            arrays[name] = read[key, expected]
        if "arrays_of" in entry and not KINDS[kind].is_large:  # each would be packed again for the kernels
            raise Damaged(f"{what} has another's arrays")
        component = KINDS[kind].restore(arrays, entry.get("settings"))
        if component is None:
            raise Damaged(f"the arrays of {what} do not fit together")
        return component


def _feature(entry: Mapping[str, Any], tables: Mapping[str, TableInfo]) -> Feature:
    table, pooling, padding_id = entry["table"], entry["pooling"], entry["padding_id"]
    if (
        not isinstance(entry["name"], str)
        or table not in tables
        or pooling not in (None, *POOLINGS)
        or not (padding_id is None or (type(padding_id) is int and 0 <= padding_id < tables[table].rows))
    ):
        raise Damaged("its features do not match its tables")
    return Feature(table, pooling=pooling, padding_id=padding_id)


def _large_bytes(record: Record, mapping: Bytes | None) -> Bytes:
    start, size = record.data.start, record.data.size
    if mapping is not None:
        return mapping[start : start + size]
    data = allocate(size)
    record.data.store.fill(data, start)
    return data


def open_bundle(path: str | os.PathLike[str], *, descriptor: int | None = None) -> Bundle:
    """Reads the header, and no weights. A `descriptor` is read instead of `path`, and closed."""
    with reading(path):
        file = File(Path(path), descriptor=descriptor)
        if looks_like_container(file.whole().head(64)):
            container = read_container(file.whole())
            if header.is_bundle(container):
                return Bundle(file, container)
    raise CheckpointError(f"{quoted(path)} is not a bundle. Make one with `ragbag convert`.")
