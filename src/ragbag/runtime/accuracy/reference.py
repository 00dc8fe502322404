"""The fp32 answers. torch computes them from the source, so that no fault in our kernels can hide."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils import rnn

from ragbag.core.arrays import Floats, Ints, plain
from ragbag.core.description import Feature
from ragbag.core.errors import CheckpointError, quoted
from ragbag.core.ragged import Ragged
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.runtime.checkpoint import SourceTable

# The floats in one piece of a table, and so in one reply from a server.
PIECE_VALUES = 1 << 18


def read_pieces(name: str, table: SourceTable) -> Iterator[tuple[int, Floats]]:
    # A narrow row still takes a score for each neighbour query.
    step = max(1, PIECE_VALUES // max(table.dim, 16))
    for start in range(0, table.rows, step):
        piece = plain(table.read(start, min(start + step, table.rows)))
        if not np.isfinite(piece).all():
            row = start + int(np.argmin(np.isfinite(piece).all(axis=1)))
            raise CheckpointError(
                f"table {quoted(name)}: row {row} of the source holds NaN or infinity, so its error has no "
                "meaning. Repair the row, or use a checkpoint from before it diverged."
            )
        yield start, piece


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
        pooled = functional.embedding_bag(
            torch.from_numpy(np.searchsorted(self.ids, bags.values)),
            torch.from_numpy(self.rows),
            torch.from_numpy(np.cumsum(bags.lengths, dtype=np.int64) - bags.lengths),
            mode=feature.pooling or "sum",
            padding_idx=int(np.searchsorted(self.ids, padding or 0)) if padding in self.ids else None,
        )
        return pooled.numpy()


class Neighbours:
    """The best cosines of some rows among all the others, gathered as the pieces go by."""

    def __init__(self, ids: Ints, queries: Floats, k: int) -> None:
        self._ids = ids
        self._queries = _unit(queries)
        self._best = torch.full((len(ids), k), -torch.inf, dtype=torch.float32)

    def add(self, start: int, piece: Floats, padding_id: int | None) -> None:
        scores = self._queries @ _unit(piece).T
        inside = np.flatnonzero((self._ids >= start) & (self._ids < start + len(piece)))
        scores[inside, self._ids[inside] - start] = -torch.inf
        if padding_id is not None and start <= padding_id < start + len(piece):
            scores[:, padding_id - start] = -torch.inf
        # Late in a large table, few queries gain from a piece, and topk costs more than the product.
        gaining = scores.amax(1) > self._best[:, -1]
        joined = torch.cat([self._best[gaining], scores[gaining]], 1)
        self._best[gaining] = joined.topk(self._best.shape[1]).values

    def overlap(self, found: Floats) -> float:
        """The share of `found`, k fp32 rows a query, that are among its best k. A tie counts as a hit."""
        rows = _unit(found).reshape(*self._best.shape, -1)
        scores = (rows * self._queries[:, None]).sum(2)
        return float((scores >= self._best[:, -1:] - 1e-6).double().mean())


def run_lstm(arrays: Mapping[str, Floats], vectors: Floats, lengths: Ints) -> Floats:
    """The output at every step, sequence after sequence. No sequence may be empty."""
    info = LstmWeights(arrays).info
    lstm = torch.nn.LSTM(
        info.input_size,
        info.hidden_size,
        info.num_layers,
        bias=info.bias,
        bidirectional=info.bidirectional,
        proj_size=info.proj_size,
        device="meta",  # initializing real weights would draw on the caller's random state
    )
    lstm.load_state_dict({key: torch.tensor(array) for key, array in arrays.items()}, assign=True)
    sequences = list(torch.tensor(vectors).split(lengths.tolist()))  # type: ignore[no-untyped-call]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        output, _ = lstm(rnn.pack_sequence(sequences, enforce_sorted=False))
    return torch.cat(rnn.unpack_sequence(output)).numpy()


def _unit(rows: Floats) -> torch.Tensor:
    return functional.normalize(torch.from_numpy(rows.astype(np.float64)), eps=1e-300).float()
