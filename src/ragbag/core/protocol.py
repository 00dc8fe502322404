"""The one interface of a local model, a client and a router."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

from ragbag.core.description import Description, Feature, LstmInfo, TableInfo
from ragbag.core.errors import RagbagError
from ragbag.core.requests import Pooling, Request, encode_request, lookup_request, top_k_request
from ragbag.core.results import LookupResult, Result, State, TopK


class Recommender(ABC):
    """What callers see. A subclass supplies `describe` and `_execute`."""

    @abstractmethod
    def describe(self) -> Description:
        """The tables, features and LSTMs, with the revision, ISA and `reduce_range` in use."""

    @abstractmethod
    def _execute(self, request: Request) -> Result: ...

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        return self.describe().tables

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.describe().features

    @property
    def lstms(self) -> Mapping[str, LstmInfo]:
        return self.describe().lstms

    @property
    def revision(self) -> str:
        return self.describe().revision

    @property
    def reduce_range(self) -> bool:
        return self.describe().reduce_range

    def lookup(self, features: Any, *, pooling: Pooling = None, out_of_range: str = "error") -> LookupResult:
        """Pools a batch of bags for each feature.

        `features` maps feature names to bags, or is a `KeyedRagged` or a `KeyedJaggedTensor`. `pooling` is
        "sum", "mean", "max" or "none", for all features or as `{feature: mode}`. With
        `out_of_range="skip"`, an id that is not a row counts as padding.
        """
        return cast(LookupResult, self._execute(lookup_request(features, pooling, out_of_range)))

    def encode(
        self,
        lstm: str,
        sequences: Any,
        *,
        table: str | None = None,
        initial: Any = None,
        return_sequences: bool = False,
    ) -> State:
        """Runs an LSTM over sequences of ids in `table`, or without it, over (steps, input) arrays.

        `initial` is an earlier state, or a pair (h, c), to continue from.
        """
        return cast(State, self._execute(encode_request(lstm, sequences, table, initial, return_sequences)))

    def top_k(
        self, table: str, queries: Any, *, k: int = 10, metric: str = "dot", exclude: Any = None
    ) -> TopK:
        """Finds each query's `k` best rows by "dot" or "cosine", leaving out its ids in `exclude`."""
        return cast(TopK, self._execute(top_k_request(table, queries, k, metric, exclude)))


class Job(Protocol):
    """A request that has passed validation. Its result is not allocated until it runs."""

    @property
    def request(self) -> Request: ...

    @property
    def cost(self) -> float:
        """Estimated seconds on one thread."""

    @property
    def reply_bytes(self) -> int: ...


class Engine(Protocol):
    """What a batcher sees: one revision of a model, which never changes."""

    @property
    def description(self) -> Description: ...

    def prepare(self, request: Request) -> Job:
        """Validates, raising for a bad request. Safe to call while `run` runs on another thread."""

    def run(self, jobs: Sequence[Any]) -> list[Result | RagbagError]:
        """Answers this engine's jobs, of any kinds, in order. An error belongs to its job alone."""
