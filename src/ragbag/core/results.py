"""What `lookup`, `encode`, `top_k` and `score` return."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.errors import InvalidRequest


class LookupLayout:
    """Where each feature lies in a lookup's flat result. It does not depend on the ids, so it is reused.

    First comes a (batch, width) matrix of the pooled features, in request order. Each feature with
    pooling "none" follows as an (ids, dim) block.
    """

    __slots__ = ("columns", "dims", "keys", "pooled", "unpooled", "unpooled_positions", "width")

    def __init__(self, keys: Sequence[str], dims: Sequence[int], pooled: Sequence[bool]) -> None:
        self.keys, self.dims, self.pooled = tuple(keys), tuple(dims), tuple(pooled)
        features = list(zip(keys, dims, pooled, strict=True))
        starts = list(accumulate((dim * is_pooled for _, dim, is_pooled in features), initial=0))
        self.width = starts[-1]
        self.columns = {key: slice(starts[i], starts[i + 1]) for i, key in enumerate(keys) if pooled[i]}
        self.unpooled = {key: dim for key, dim, is_pooled in features if not is_pooled}
        self.unpooled_positions = [i for i, is_pooled in enumerate(pooled) if not is_pooled]


class LookupResult(Mapping[str, Floats]):
    """Maps each feature to a float32 (batch, dim) array, or (ids, dim) for pooling "none"."""

    __slots__ = ("_batch_size", "_flat", "_layout", "_unpooled_rows", "_unpooled_spans", "revision")

    def __init__(
        self, layout: LookupLayout, flat: Floats, batch_size: int, unpooled_rows: Sequence[int], revision: str
    ) -> None:
        self._layout = layout
        self._flat = flat
        self._batch_size = batch_size
        self._unpooled_rows = unpooled_rows  # one count for each of layout.unpooled
        self._unpooled_spans: dict[str, slice] | None = None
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
        if self._unpooled_spans is None:
            spans = {}
            for (name, dim), rows in zip(layout.unpooled.items(), self._unpooled_rows, strict=True):
                spans[name] = slice(start, start + rows * dim)
                start += rows * dim
            self._unpooled_spans = spans
        return self._flat[self._unpooled_spans[key]].reshape(-1, layout.unpooled[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.keys)

    def __len__(self) -> int:
        return len(self._layout.keys)

    def __repr__(self) -> str:
        return f"LookupResult({ {key: value.shape for key, value in self.items()} })"


@dataclass(frozen=True, eq=False)
class State:
    """A recurrent layer's state after each sequence. `h` and `c` are (layers * directions, batch, size).

    A GRU has no `c`. With `return_sequences`, `output` has one row a step, sequence after sequence.
    """

    h: Floats
    c: Floats | None
    output: Floats | None = None
    revision: str = ""
    reduce_range: bool = False


@dataclass(frozen=True, eq=False)
class TopK:
    """The best rows of each query, best first, in flat arrays with one length a query.

    The `ids` of a table with keys are its keys: int64, uint64, or objects of str.
    """

    ids: NDArray[Any]
    scores: Floats
    lengths: Ints
    revision: str = ""


class Scores(Mapping[str, NDArray[Any]]):
    """Maps each output of the graph to an array: float32, int64 or bool."""

    __slots__ = ("_outputs", "revision")

    def __init__(self, outputs: dict[str, NDArray[Any]], revision: str) -> None:
        self._outputs = outputs
        self.revision = revision

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)

    def __repr__(self) -> str:
        return f"Scores({ {name: value.shape for name, value in self.items()} })"


Result: TypeAlias = LookupResult | State | TopK | Scores
