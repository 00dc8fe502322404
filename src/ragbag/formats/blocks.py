"""Packed tables are made, checksummed and read in blocks of rows, on all cores."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
import xxhash

from ragbag.core.arrays import Bytes
from ragbag.core.description import Feature, TableInfo
from ragbag.formats.components import KINDS, Component, Components, stored_kinds
from ragbag.kernels.table import row_bytes

# Part of the bundle format, and of every revision.
BLOCK_BYTES = 1 << 20

# Called with the packed bytes done so far, and their total.
Progress = Callable[[int, int], None]

_Source = TypeVar("_Source", bound="RowSource")


class RowSource(Protocol):
    @property
    def info(self) -> TableInfo: ...

    def fill(self, start: int, out: Bytes) -> None:
        """Writes packed rows, from row `start`, to all of `out`."""


@dataclass(frozen=True)
class ConversionPlan:
    """A model whose tables are yet to be packed. Tied tables are one source under several names."""

    tables: Mapping[str, RowSource]
    features: Mapping[str, Feature]
    components: Components

    @property
    def sources(self) -> list[RowSource]:
        return list(dict.fromkeys(self.tables.values()))

    @property
    def nbytes(self) -> int:
        arrays = [a for named in self.components.values() for c in named.values() for a in c.arrays.values()]
        sizes = {id(array): array.nbytes for array in arrays}  # tied tables share their keys
        return sum(source.info.nbytes for source in self.sources) + sum(sizes.values())

    def revision(self, checksums: Mapping[RowSource, Sequence[str]]) -> str:
        """Depends on all that decides an answer, and not on the order of names or on ties."""
        tables = {
            name: [source.info.dtype, source.info.rows, source.info.dim, checksums[source]]
            for name, source in self.tables.items()
        }
        features = {name: [f.table, f.pooling, f.padding_id] for name, f in self.features.items()}
        identity: list[object] = [tables, features]
        for kind, named in stored_kinds(self.components).items():
            entries = {name: _identity(component) for name, component in named.items()}
            if not KINDS[kind].is_note:
                identity.append(entries if KINDS[kind].version == 1 else [kind, entries])
        return checksum(json.dumps(identity, sort_keys=True).encode())


def _identity(component: Component) -> object:
    arrays = {
        key: [array.dtype.name, array.shape, checksum(array)] for key, array in component.arrays.items()
    }
    return arrays if component.settings is None else [arrays, component.settings]


def checksum(data: np.ndarray | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data if isinstance(data, bytes) else np.ascontiguousarray(data).data)


def table_info(dtype: str, rows: int, dim: int) -> TableInfo:
    return TableInfo(rows, dim, dtype, rows * row_bytes(dtype, dim))


def block_starts(info: TableInfo) -> range:
    return range(0, info.rows, max(1, BLOCK_BYTES // row_bytes(info.dtype, info.dim)))


def empty_rows(info: TableInfo, rows: int) -> Bytes:
    return np.empty((rows, row_bytes(info.dtype, info.dim)), np.uint8)


def each_block(
    sources: Sequence[_Source],
    work: Callable[[_Source, int, int], str],
    *,
    threads: int,
    progress: Progress | None = None,
) -> dict[_Source, list[str]]:
    """Gathers `work(source, start, stop)` for every block. Of several failures, the earliest is raised."""
    jobs = [
        (source, start, min(start + starts.step, starts.stop))
        for source in sources
        for starts in [block_starts(source.info)]
        for start in starts
    ]
    total = sum(source.info.nbytes for source in sources)
    done = 0
    lock = threading.Lock()

    def run(index: int) -> str:
        nonlocal done
        source, start, stop = jobs[index]
        result = work(source, start, stop)
        if progress:
            with lock:
                done += (stop - start) * (source.info.nbytes // source.info.rows)
                progress(done, total)
        return result

    gathered: dict[_Source, list[str]] = {source: [] for source in sources}
    for (source, _, _), result in zip(jobs, run_jobs(run, len(jobs), threads), strict=True):
        gathered[source].append(result)
    return gathered


def run_jobs(run: Callable[[int], str], count: int, threads: int) -> list[str]:
    """No thread outlives this call, so the caller may fork. An executor would hold a future for each job."""
    results = [""] * count
    failures: dict[int, BaseException] = {}
    indices = iter(range(count))
    lock = threading.Lock()

    def drain() -> None:
        while not failures:
            with lock:
                index = next(indices, count)
            if index == count:
                return
            try:
                results[index] = run(index)
            except BaseException as error:
                failures[index if isinstance(error, Exception) else -1] = error

    helpers = [threading.Thread(target=drain, name="ragbag-load") for _ in range(min(threads, count) - 1)]
    for helper in helpers:
        helper.start()
    try:
        drain()
    except BaseException as interrupt:
        failures[-1] = interrupt
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[min(failures)]
    return results
