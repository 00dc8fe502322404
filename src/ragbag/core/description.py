"""What a model holds, without its weights."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace

from ragbag.core.arrays import as_int
from ragbag.core.errors import InvalidRequest, not_found, one_of, quoted

DTYPES = ("fp32", "fp16", "int8", "int4")
POOLINGS = ("sum", "mean", "max", "none")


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
            f"feature {quoted(name)}: padding id {feature.padding_id} is out of range (rows: {rows})."
        )
    return replace(feature, padding_id=feature.padding_id % rows)


@dataclass(frozen=True)
class TableInfo:
    rows: int
    dim: int
    dtype: str
    nbytes: int


@dataclass(frozen=True)
class LstmInfo:
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    proj_size: int
    bias: bool
    dtype: str
    nbytes: int

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def output_size(self) -> int:
        """The width of h in one direction."""
        return self.proj_size or self.hidden_size


@dataclass(frozen=True)
class Description:
    """Every feature here has a pooling; `assumed_pooling` names those for which nobody stated it."""

    tables: Mapping[str, TableInfo]
    features: Mapping[str, Feature]
    lstms: Mapping[str, LstmInfo]
    assumed_pooling: frozenset[str]
    revision: str
    isa: str
    reduce_range: bool

    def feature(self, name: str) -> Feature:
        if name not in self.features:
            raise not_found("feature", name, self.features)
        return self.features[name]

    def lstm(self, name: str) -> LstmInfo:
        if name not in self.lstms:
            raise not_found("LSTM", name, self.lstms)
        return self.lstms[name]
