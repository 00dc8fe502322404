"""The one interface of a local model, a client and a router."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, cast

from ragbag.core.description import Description, Feature, RnnInfo, TableInfo, TensorInfo
from ragbag.core.errors import RagbagError, quoted
from ragbag.core.requests import (
    Pooling,
    Request,
    encode_request,
    lookup_request,
    score_request,
    top_k_request,
)
from ragbag.core.results import LookupResult, Result, Scores, State, TopK


class Recommender(ABC):
    """What callers see. A subclass supplies `describe` and `_execute`."""

    @abstractmethod
    def describe(self) -> Description:
        """The tables, features and recurrent layers, with the revision, ISA and `reduce_range` in use."""

    @abstractmethod
    def _execute(self, request: Request) -> Result: ...

    @property
    def tables(self) -> Mapping[str, TableInfo]:
        return self.describe().tables

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.describe().features

    @property
    def rnns(self) -> Mapping[str, RnnInfo]:
        """The LSTMs and GRUs that `encode` runs."""
        return self.describe().rnns

    @property
    def lstms(self) -> Mapping[str, RnnInfo]:
        return self.describe().lstms

    @property
    def inputs(self) -> Mapping[str, TensorInfo]:
        """What `score` takes. It is empty if the model cannot score."""
        graph = self.describe().graph
        return graph.inputs if graph else {}

    @property
    def outputs(self) -> Mapping[str, TensorInfo]:
        graph = self.describe().graph
        return graph.outputs if graph else {}

    @property
    def revision(self) -> str:
        return self.describe().revision

    @property
    def reduce_range(self) -> bool:
        return self.describe().reduce_range

    def score(self, inputs: Any, *, shared: Any = None, out_of_range: str = "error") -> Scores:
        """Runs the model's graph on a batch, and returns what its `forward` would, by name.

        `inputs` maps names to lists, arrays or bags, with one row a candidate. `shared` gives inputs that are
        the same for all rows, once and without the batch axis. With `out_of_range="skip"`, an id that is not
        a row is dropped from its bag, or else becomes its table's padding id.
        """
        return cast(Scores, self._execute(score_request(inputs, shared, out_of_range)))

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
        out_of_range: str = "error",
    ) -> State:
        """Runs an LSTM or a GRU over sequences of ids in `table`, or without it, over (steps, input) arrays.

        `initial` is what to continue from: an earlier state, an LSTM's pair (h, c), or a GRU's h. With
        `out_of_range="skip"`, a step whose id is not a row is dropped, and has no row in `output`.
        """
        request = encode_request(lstm, sequences, table, initial, return_sequences, out_of_range)
        state = cast(State, self._execute(request))
        warn_of_stale_state(initial, state)
        return state

    def top_k(
        self,
        table: str,
        queries: Any,
        *,
        k: int = 10,
        metric: str = "dot",
        exclude: Any = None,
        allow: Any = None,
        bias: str | None = None,
        out_of_range: str = "error",
    ) -> TopK:
        """Finds each query's `k` best rows by "dot" or "cosine", leaving out its ids in `exclude`.

        `queries` are vectors, or a mapping of the graph's inputs, for which its one output is the queries.
        `allow` limits all queries to those ids, or to the rows of a boolean mask. `bias` names a table of
        width 1 to add to each dot product. With `out_of_range="skip"`, an id in `exclude` or `allow` that is
        not a row is ignored, and one among the graph's inputs is treated as `score` treats it.
        """
        request = top_k_request(table, queries, k, metric, exclude, allow, bias, out_of_range)
        return cast(TopK, self._execute(request))


def warn_of_stale_state(initial: Any, state: State) -> None:
    """Only the answer shows which revision ran. A state of bare arrays has none, and passes."""
    if isinstance(initial, State) and initial.revision not in ("", state.revision):
        warnings.warn(
            f"initial= is a state of revision {quoted(initial.revision)}, but revision "
            f"{quoted(state.revision)} continued it, so the result may mean nothing. "
            "Encode the whole history again.",
            stacklevel=3,
        )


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
