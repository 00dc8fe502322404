"""What `lookup`, `encode` and `top_k` return."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import LstmInfo
from ragbag.core.errors import InvalidRequest


class LookupLayout:
    """Where each feature lies in a lookup's flat result. It does not depend on the ids, so it is reused.

    First comes a (batch, width) matrix of the pooled features, in request order. Each feature with
    pooling "none" follows as an (ids, dim) block.
    """

    __slots__ = ("columns", "dims", "keys", "pooled", "unpooled", "width")

    def __init__(self, keys: Sequence[str], dims: Sequence[int], pooled: Sequence[bool]) -> None:
        self.keys, self.dims, self.pooled = tuple(keys), tuple(dims), tuple(pooled)
        features = list(zip(keys, dims, pooled, strict=True))
        starts = list(accumulate((dim * is_pooled for _, dim, is_pooled in features), initial=0))
        self.width = starts[-1]
        self.columns = {key: slice(starts[i], starts[i + 1]) for i, key in enumerate(keys) if pooled[i]}
        self.unpooled = {key: dim for key, dim, is_pooled in features if not is_pooled}


class LookupResult(Mapping[str, Floats]):
    """Maps each feature to a float32 (batch, dim) array, or (ids, dim) for pooling "none"."""

    __slots__ = ("_batch_size", "_flat", "_layout", "_unpooled_rows", "revision")

    def __init__(
        self, layout: LookupLayout, flat: Floats, batch_size: int, unpooled_rows: Sequence[int], revision: str
    ) -> None:
        self._layout = layout
        self._flat = flat
        self._batch_size = batch_size
        self._unpooled_rows = unpooled_rows  # one count for each of layout.unpooled
        self.revision = revision

    @property
    def matrix(self) -> Floats:
        """All features side by side, in request order. It shares memory with `result[feature]`."""
        if self._layout.unpooled:
            raise InvalidRequest(
                'pooling "none" gives one row an id, so there is no matrix. Use result[feature].'
            )
        return self._flat.reshape(self._batch_size, self._layout.width)

    def __getitem__(self, key: str) -> Floats:
        layout = self._layout
        start = self._batch_size * layout.width
        if key in layout.columns:
            return self._flat[:start].reshape(self._batch_size, layout.width)[:, layout.columns[key]]
        for (name, dim), rows in zip(layout.unpooled.items(), self._unpooled_rows, strict=True):
            if name == key:
                return self._flat[start : start + rows * dim].reshape(rows, dim)
            start += rows * dim
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.keys)

    def __len__(self) -> int:
        return len(self._layout.keys)

    def __repr__(self) -> str:
        return f"LookupResult({ {key: value.shape for key, value in self.items()} })"


@dataclass(frozen=True, eq=False)
class State:
    """An LSTM's state after each sequence. `h` and `c` are (layers * directions, batch, size).

    `output` has one row a step, sequence after sequence, if `return_sequences` asked for it.
    """

    h: Floats
    c: Floats
    output: Floats | None = None
    revision: str = ""
    reduce_range: bool = False


@dataclass(frozen=True, eq=False)
class TopK:
    """The best rows of each query, best first, in flat arrays with one length a query."""

    ids: Ints
    scores: Floats
    lengths: Ints
    revision: str = ""


def state_bytes(lstm: LstmInfo, *, batch: int, steps: int, return_sequences: bool) -> int:
    """The size of a State's arrays. `steps` counts those of all sequences."""
    final = lstm.num_layers * batch * (lstm.output_size + lstm.hidden_size)
    return 4 * lstm.directions * (final + return_sequences * steps * lstm.output_size)


def top_k_bytes(queries: int, k: int) -> int:
    """The most that a TopK's arrays take: an int64 and a float32 a hit, and an int64 a query."""
    return queries * (12 * k + 8)


Result: TypeAlias = LookupResult | State | TopK
