"""What a model holds, without its weights."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

from ragbag.core.arrays import as_int
from ragbag.core.errors import InvalidRequest, KnownNames, one_of, quoted

DTYPES = ("fp32", "fp16", "int8", "int4")
# The formats of weights other than tables.
COMPONENT_DTYPES = ("fp32", "int8")
POOLINGS = ("sum", "mean", "max", "none")
PLACEMENTS = ("memory", "disk", "shards")
KEY_KINDS = ("int64", "uint64", "string")
# In the shape of a graph's input or output, the number of rows in a request.
BATCH = "batch"
# The number of gates in each kind of recurrent cell.
GATES = {"lstm": 4, "gru": 3}


@dataclass(frozen=True)
class Feature:
    """A named way to look up a table. What it does not state, it takes from the table's own feature."""

    table: str
    _: KW_ONLY
    pooling: str | None = None
    padding_id: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.table, str):
            raise InvalidRequest(f"a feature names its table by a string, not {type(self.table).__name__}.")
        if self.pooling is not None:
            one_of("pooling", self.pooling, POOLINGS)
        if self.padding_id is not None:
            object.__setattr__(self, "padding_id", as_int(self.padding_id, "padding_id"))


def with_valid_padding(name: str, feature: Feature, rows: int) -> Feature:
    """Counts a negative padding id from the end, as torch does, and refuses one that is no row."""
    if feature.padding_id is None:
        return feature
    if not -rows <= feature.padding_id < rows:
        raise InvalidRequest(
            f"feature {quoted(name)}: padding_id {feature.padding_id} is out of range (rows: {rows}). "
            'To ignore ids outside a table, pass out_of_range="skip" with the request.'
        )
    if feature.padding_id < 0:
        # Without the feature's name, so that it is shown once and not for each table.
        warnings.warn(
            f"padding_id {feature.padding_id} counts from the end, as in torch, so that row is left out. If "
            f'your bags are padded with {feature.padding_id}, drop padding_id and pass out_of_range="skip" '
            "with the request. Otherwise give the row's own number.",
            stacklevel=1,
        )
    return replace(feature, padding_id=feature.padding_id % rows)


def bias_name(table: str) -> str:
    """The table in which a Linear's bias is loaded."""
    return f"{table}.bias"


def has_bias(table: str, tables: Mapping[str, Any]) -> bool:
    """`tables` has the `rows` and `dim` of each, whether loaded or still in a checkpoint."""
    biases = tables.get(bias_name(table))
    return biases is not None and (biases.rows, biases.dim) == (tables[table].rows, 1)


@dataclass(frozen=True)
class TableInfo:
    rows: int
    dim: int
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class KeysInfo:
    kind: str  # one of KEY_KINDS
    count: int
    # The row that an unknown key reads. Without one, such a key is out of range.
    unknown_id: int | None
    nbytes: int


@dataclass(frozen=True)
class RnnInfo:
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    proj_size: int
    bias: bool
    dtype: str
    nbytes: int
    cell: str = "lstm"  # or "gru"

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        """The width of h in one direction."""
        return self.proj_size or self.hidden_size

    @property
    def state_sizes(self) -> dict[str, int]:
        """The width of each part of the state."""
        return (
            {"h": self.output_size} if self.cell == "gru" else {"h": self.output_size, "c": self.hidden_size}
        )


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a graph. A size that is free has a name, and sizes of one name are equal."""

    dtype: str  # float32, int64 or bool
    shape: tuple[int | str, ...]
    # A bag of ids for each row. Its shape is then (BATCH,).
    ragged: bool = False
    weighted: bool = False
    # The KeyedJaggedTensor argument that this is a key of.
    group: str | None = None
    # The tables whose keys this input takes. Without any, its ids are rows.
    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class DenseInfo:
    inputs: int
    outputs: int
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class KeyColumns:
    """How an input takes keys, column by column. `shape` is the input's, with 1 where all are alike."""

    shape: tuple[int, ...]
    # None for a column of rows or numbers.
    tables: tuple[str | None, ...]
    # Why an unknown key cannot be skipped, or None if it can.
    skip_obstacles: tuple[str | None, ...]


@dataclass(frozen=True)
class GraphInfo:
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    dense: Mapping[str, DenseInfo]
    # Why requests cannot merge, or None if they can.
    runs_alone: str | None = None
    # Why the graph cannot run at all, with the remedy. The rest is then empty.
    fault: str | None = None
    # For the inputs that are known to index a table: ids below this number are in range.
    id_limits: Mapping[str, int] = field(default_factory=dict, compare=False)
    # For the inputs that take keys. It is not sent to clients.
    key_columns: Mapping[str, KeyColumns] = field(default_factory=dict, compare=False, repr=False)


# Each field of a Description that names components other than tables, and the class of its entries.
COMPONENT_INFOS: dict[str, type] = {"lstms": RnnInfo, "grus": RnnInfo}


@dataclass(frozen=True)
class Description:
    """Every feature here has a pooling; `assumed_pooling` names those for which nobody stated it."""

    tables: Mapping[str, TableInfo]
    features: Mapping[str, Feature]
    lstms: Mapping[str, RnnInfo]
    assumed_pooling: frozenset[str]
    revision: str
    isa: str
    reduce_range: bool
    graph: GraphInfo | None = None
    grus: Mapping[str, RnnInfo] = field(default_factory=dict)
    # By table, for those that have keys.
    keys: Mapping[str, KeysInfo] = field(default_factory=dict)
    # Where the tables are: one of PLACEMENTS, or empty if a server does not say. It changes no result.
    placement: str = field(default="", compare=False)

    @property
    def rnns(self) -> Mapping[str, RnnInfo]:
        """The LSTMs and the GRUs, which never share a name."""
        return {**self.lstms, **self.grus}

    @property
    def can_score(self) -> bool:
        return self.graph is not None and not self.graph.fault

    @cached_property
    def _feature_names(self) -> KnownNames:
        return KnownNames(self.features)

    @cached_property
    def _rnn_names(self) -> KnownNames:
        return KnownNames(self.rnns)

    @cached_property
    def _feature_and_rnn_names(self) -> KnownNames:
        return KnownNames([*self.features, *self.rnns])

    def feature(self, name: str) -> Feature:
        if name not in self.features:
            raise self._feature_names.not_found("feature", name)
        return self.features[name]

    def rnn(self, name: str) -> RnnInfo:
        info = self.lstms.get(name) or self.grus.get(name)
        if info is None:
            raise self._rnn_names.not_found("recurrent layer", name)
        return info

    def runnable_graph(self) -> GraphInfo:
        if self.graph is None:
            raise InvalidRequest(
                "this model has no graph, so it cannot score. Load a torch.export archive, or a module with "
                "example=."
            )
        if self.graph.fault:
            raise InvalidRequest(self.graph.fault)
        return self.graph
