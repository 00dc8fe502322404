"""What a check finds. Every error is a relative L2 error: |ragbag - fp32| / |fp32|."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ragbag.core.description import DenseInfo
from ragbag.formats.components import KINDS


@dataclass(frozen=True)
class RowError:
    row: int
    error: float
    cosine: float


@dataclass(frozen=True)
class TableReport:
    """Measured over all rows, but for `neighbour_overlap`, which is None at dim 1 or with few rows."""

    rows: int
    dim: int
    dtype: str
    fp32_bytes: int
    nbytes: int
    bytes_saved: int
    error: float
    lowest_cosine: float
    neighbour_overlap: float | None
    worst_rows: tuple[RowError, ...]
    # (upper edge, count) for each occupied bin of the rows' errors. An edge of 0 counts the exact rows.
    histogram: tuple[tuple[float, int], ...]


@dataclass(frozen=True)
class FeatureReport:
    table: str
    pooling: str
    inputs: str  # "samples" or "requests"
    bags: int
    error: float


@dataclass(frozen=True)
class RnnRun:
    reduce_range: bool
    in_use: bool  # whether the model itself answered; the other run is made here from the source
    error: float
    error_by_step: tuple[float, ...]


@dataclass(frozen=True)
class RnnReport:
    dtype: str
    fp32_bytes: int
    nbytes: int
    fed_by: str | None  # a feature, or None for normal vectors
    inputs: str
    sequences: int
    error: float
    runs: tuple[RnnRun, ...]


@dataclass(frozen=True)
class OutputReport:
    """`top_overlap` is that of the best ten candidates. It is None where no request has more than ten."""

    inputs: str  # "requests" or "made up"
    requests: int
    rows: int
    error: float
    largest_difference: float
    top_overlap: float | None


@dataclass(frozen=True)
class Report:
    """`mismatches` says how the model differs from the source by more than quantizing explains."""

    source: str
    revision: str
    source_has_fp32: bool
    tables: Mapping[str, TableReport]
    features: Mapping[str, FeatureReport]
    lstms: Mapping[str, RnnReport]
    mismatches: tuple[str, ...]
    notes: tuple[str, ...]
    outputs: Mapping[str, OutputReport] = field(default_factory=dict)
    dense: Mapping[str, DenseInfo] = field(default_factory=dict)
    # numpy computes fp32 for tables and recurrent layers. With outputs, this is what computed those:
    # "torch", or "ragbag" without torch or for a bundle.
    reference: str = "numpy"
    grus: Mapping[str, RnnReport] = field(default_factory=dict)
    # The features whose pooling or padding both sides only assumed.
    assumed: tuple[str, ...] = ()
    # The tables and layers that the source's model may compute otherwise, or that could not be loaded.
    doubted: tuple[str, ...] = ()
    # The tables that may be dense layers. They and their features do not count toward `max_error`.
    may_be_dense: tuple[str, ...] = ()

    @property
    def rnns(self) -> Mapping[str, RnnReport]:
        return {**self.lstms, **self.grus}

    @property
    def max_error(self) -> float:
        """The largest error of any output, table, feature or layer. It is infinite for another model.

        With requests for `score` only the outputs count, as they show what the other errors come to.
        """
        return math.inf if self.mismatches else max(self._errors().values(), default=0.0)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values, with None for an infinite error."""
        return dict(_as_json({"max_error": self.max_error, **asdict(self)}))

    def _errors(self) -> dict[tuple[str, str], float]:
        nouns = {"outputs": "output"}
        if not any(output.inputs == "requests" for output in self.outputs.values()):
            nouns |= {"tables": "table", "features": "feature"} | {key: k.noun for key, k in KINDS.items()}
        dense = set(self.may_be_dense)
        uncounted = {("table", name) for name in dense}
        uncounted |= {("feature", name) for name, feature in self.features.items() if feature.table in dense}
        return {
            (noun, name): part.error
            for key, noun in nouns.items()
            for name, part in vars(self).get(key, {}).items()
            if (noun, name) not in uncounted
        }


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
