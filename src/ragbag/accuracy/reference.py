"""The fp32 answers of tables and recurrent layers.

numpy computes them from the source, so that no fault in our kernels can hide.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from ragbag.accuracy.candidate import PIECE_VALUES
from ragbag.core.arrays import Floats, Ints, plain
from ragbag.core.description import Feature
from ragbag.core.errors import CheckpointError, quoted
from ragbag.core.ragged import Ragged
from ragbag.formats.checkpoint import SourceTable
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.quant.measures import squared_lengths
from ragbag.runtime.backends.reference import run_layers


def read_pieces(name: str, table: SourceTable) -> Iterator[tuple[int, Floats]]:
    # A narrow row still takes a score for each neighbour query.
    step = max(1, PIECE_VALUES // max(table.dim, 16))
    for start in range(0, table.rows, step):
        piece = plain(table.read(start, min(start + step, table.rows)))
        require_finite_rows(name, piece, range(start, start + step))
        yield start, piece


def require_finite_rows(table: str, rows: Floats, ids: Ints | range) -> None:
    if not np.isfinite(rows).all():
        row = ids[int(np.argmin(np.isfinite(rows).all(axis=1)))]
        raise CheckpointError(
            f"table {quoted(table)}: row {row} of the source holds NaN or infinity, so its error has no "
            "meaning. Repair the row, or use a checkpoint from before it diverged."
        )


class KeptRows:
    """The few rows of a table that the inputs name, picked up as its pieces go by."""

    def __init__(self, wanted: Iterable[Ints], dim: int) -> None:
        self.ids = np.unique(np.concatenate([np.empty(0, np.int64), *wanted]))
        self.rows = np.empty((len(self.ids), dim), np.float32)

    def keep(self, start: int, piece: Floats) -> None:
        first, last = np.searchsorted(self.ids, [start, start + len(piece)])
        self.rows[first:last] = piece[self.ids[first:last] - start]

    def __getitem__(self, ids: Ints) -> Floats:
        return self.rows[np.searchsorted(self.ids, ids)]

    def pool(self, bags: Ragged, feature: Feature) -> Floats:
        padding = feature.padding_id
        if feature.pooling == "none":
            rows = self[bags.values]
            rows[bags.values == padding] = 0
            return rows
        is_real = bags.values != padding
        owners = np.repeat(np.arange(len(bags)), bags.lengths)[is_real]
        counts, dim = np.bincount(owners, minlength=len(bags)), self.rows.shape[1]
        combine, start = (np.maximum, -np.inf) if feature.pooling == "max" else (np.add, 0)
        pooled = np.full((len(bags), dim), start, np.float32)
        places = (owners[:, None] * dim + np.arange(dim)).ravel()
        # Unlike `reduceat`, `at` adds in the order of the ids, as torch does. So fp32 shows no error at all.
        with np.errstate(over="ignore", invalid="ignore"):
            combine.at(pooled.reshape(-1), places, self[bags.values[is_real]].ravel())
        pooled[counts == 0] = 0
        if feature.pooling == "mean":
            pooled /= np.maximum(counts, 1).astype(np.float32)[:, None]
        return pooled


class Neighbours:
    """The best cosines of some rows among all the others, gathered as the pieces go by."""

    def __init__(self, ids: Ints, queries: Floats, k: int) -> None:
        self._ids = ids
        self._queries = _unit(queries)
        self._best = np.full((len(ids), k), -np.inf, np.float32)  # the worst of each query's comes first

    def add(self, start: int, piece: Floats, padding_id: int | None, is_found: NDArray[np.bool_]) -> None:
        """`is_found` marks the rows of the piece that a search can return."""
        scores = self._queries @ _unit(piece).T
        scores[:, ~is_found] = -np.inf
        inside = np.flatnonzero((self._ids >= start) & (self._ids < start + len(piece)))
        scores[inside, self._ids[inside] - start] = -np.inf
        if padding_id is not None and start <= padding_id < start + len(piece):
            scores[:, padding_id - start] = -np.inf
        # Late in a large table, few queries gain from a piece, and selecting costs more than the product.
        gaining = scores.max(1) > self._best[:, 0]
        joined = np.concatenate([self._best[gaining], scores[gaining]], 1)
        self._best[gaining] = np.partition(joined, len(piece), 1)[:, len(piece) :]

    def overlap(self, found: Floats) -> float:
        """The share of `found`, k fp32 rows a query, that are among its best k. A tie counts as a hit."""
        rows = _unit(found).reshape(*self._best.shape, -1)
        scores = (rows * self._queries[:, None]).sum(2)
        return float((scores >= self._best[:, :1] - 1e-6).mean())


def run_rnn(arrays: Mapping[str, Floats], vectors: Floats, lengths: Ints) -> Floats:
    """The output at every step, sequence after sequence. No sequence may be empty."""
    return run_layers(RnnWeights(arrays), vectors, lengths)[0].astype(np.float32)


def _unit(rows: Floats) -> Floats:
    wide = rows.astype(np.float64)
    wide /= np.maximum(np.sqrt(squared_lengths(wide)), 1e-300)[:, None]
    return wide.astype(np.float32)
