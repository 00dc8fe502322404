"""Compares one table, and the features on it, in a single pass over its rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ragbag.accuracy.candidate import Candidate
from ragbag.accuracy.reference import KeptRows, Neighbours, read_pieces
from ragbag.accuracy.report import FeatureReport, RowError, TableReport
from ragbag.accuracy.samples import Inputs
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import TableInfo
from ragbag.formats.checkpoint import SourceTable
from ragbag.quant.measures import RelativeError, cosines, explainable_error, root_ratio

NEIGHBOURS = 10
BINS_A_DECADE = 10
_WORST_ROWS = 5
# Upper edges. The first bin holds the exact rows, and the last all that are worse than the one before.
_BIN_EDGES = np.concatenate([[0], np.logspace(-8, 1, 9 * BINS_A_DECADE + 1)])


@dataclass(frozen=True)
class TableFindings:
    table: TableReport
    features: Mapping[str, FeatureReport]
    kept: KeptRows
    # The rows that are further from the source than their format explains.
    foreign_rows: int
    first_foreign_row: int | None


def compare_table(
    name: str, source: SourceTable, candidate: Candidate, inputs: Inputs, also_keep: Iterable[Ints]
) -> TableFindings:
    info = candidate.description.tables[name]
    reader, through = candidate.reader(name)
    padding = through.padding_id
    keyed, every = candidate.keyed.get(name), np.broadcast_to(True, info.rows)
    has_key, is_reached = (keyed.has_key, keyed.is_reached) if keyed else (every, every)
    bags = inputs.bags_on(name)
    wanted = [*also_keep, *(some.values for some in bags.values())]

    neighbours, found = None, np.empty(0, np.int64)
    queries = inputs.neighbour_queries(name)
    queries = queries[queries != padding]
    if len(queries) and info.dim > 1 and np.count_nonzero(has_key) > NEIGHBOURS + 1 + (padding is not None):
        exact = np.concatenate([source.read(row, row + 1) for row in queries.tolist()])
        neighbours = Neighbours(queries, exact, NEIGHBOURS)
        found = candidate.neighbours(reader, queries, NEIGHBOURS)

    kept, tally = KeptRows([*wanted, found], info.dim), _RowTally(info)
    for start, expected in read_pieces(name, source):
        kept.keep(start, expected)
        ids = np.arange(start, start + len(expected))
        if neighbours is not None:
            neighbours.add(start, expected, padding, has_key[ids])
        if padding is not None and start <= padding <= ids[-1]:
            expected = np.where((ids == padding)[:, None], np.float32(0), expected)
        if keyed:
            ids, expected = ids[is_reached[ids]], expected[is_reached[ids]]
        if len(ids):
            tally.add(ids, expected, candidate.rows(reader, ids))

    features = {}
    for key, some in bags.items():
        feature, error = inputs.features[key], RelativeError()
        for piece, actual in candidate.pooled(key, some):
            error.add(kept.pool(piece, feature), actual)
        features[key] = FeatureReport(
            name, feature.pooling or "sum", inputs.origin(key), len(some), error.value
        )
    table = tally.report(None if neighbours is None else neighbours.overlap(kept[found]))
    return TableFindings(table, features, kept, tally.foreign_rows, tally.first_foreign_row)


class _RowTally:
    def __init__(self, info: TableInfo) -> None:
        self._info = info
        self._error = RelativeError()
        self._lowest_cosine = 1.0
        self._worst: list[RowError] = []
        self._counts = np.zeros(len(_BIN_EDGES), np.int64)
        self.foreign_rows = 0
        self.first_foreign_row: int | None = None

    def add(self, ids: Ints, expected: Floats, actual: Floats) -> None:
        wrong, whole = self._error.add(expected, actual)
        errors, cosine = root_ratio(wrong, whole), cosines(wrong, whole, actual)
        self._lowest_cosine = min(self._lowest_cosine, float(cosine.min()))
        self._counts += np.bincount(np.searchsorted(_BIN_EDGES[:-1], errors), minlength=len(_BIN_EDGES))

        floor = self._worst[-1].error if len(self._worst) == _WORST_ROWS else 0.0
        worse = np.flatnonzero(errors > floor)
        for row in worse[np.argsort(-errors[worse], kind="stable")[:_WORST_ROWS]].tolist():
            self._worst.append(RowError(int(ids[row]), float(errors[row]), float(cosine[row])))
        self._worst = sorted(self._worst, key=lambda row: -row.error)[:_WORST_ROWS]

        foreign = np.flatnonzero(~(np.sqrt(wrong) <= explainable_error(expected, self._info.dtype)))
        if len(foreign) and self.first_foreign_row is None:
            self.first_foreign_row = int(ids[foreign[0]])
        self.foreign_rows += len(foreign)

    def report(self, neighbour_overlap: float | None) -> TableReport:
        info = self._info
        fp32_bytes = 4 * info.rows * info.dim
        bins = zip(_BIN_EDGES.tolist(), self._counts.tolist(), strict=True)
        return TableReport(
            rows=info.rows,
            dim=info.dim,
            dtype=info.dtype,
            fp32_bytes=fp32_bytes,
            nbytes=info.nbytes,
            bytes_saved=fp32_bytes - info.nbytes,
            error=self._error.value,
            lowest_cosine=self._lowest_cosine,
            neighbour_overlap=neighbour_overlap,
            worst_rows=tuple(self._worst),
            histogram=tuple((edge, count) for edge, count in bins if count),
        )
