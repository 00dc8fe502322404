"""What a check finds. Every error is a relative L2 error: |ragbag - fp32| / |fp32|."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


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
class LstmRun:
    reduce_range: bool
    in_use: bool  # whether the model itself answered; the other run is made here from the source
    error: float
    error_by_step: tuple[float, ...]


@dataclass(frozen=True)
class LstmReport:
    dtype: str
    fp32_bytes: int
    nbytes: int
    fed_by: str | None  # a feature, or None for normal vectors
    inputs: str
    sequences: int
    error: float
    runs: tuple[LstmRun, ...]


@dataclass(frozen=True)
class Report:
    """`mismatches` says how the model differs from the source by more than quantizing explains."""

    source: str
    revision: str
    source_has_fp32: bool
    tables: Mapping[str, TableReport]
    features: Mapping[str, FeatureReport]
    lstms: Mapping[str, LstmReport]
    mismatches: tuple[str, ...]
    notes: tuple[str, ...]

    @property
    def max_error(self) -> float:
        """The largest error of any table, feature or LSTM. It is infinite for another model."""
        return math.inf if self.mismatches else max(self._errors().values(), default=0.0)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values, with None for an infinite error."""
        return dict(_as_json({"max_error": self.max_error, **asdict(self)}))

    def _errors(self) -> dict[tuple[str, str], float]:
        return {
            **{("table", name): table.error for name, table in self.tables.items()},
            **{("feature", name): feature.error for name, feature in self.features.items()},
            **{("LSTM", name): lstm.error for name, lstm in self.lstms.items()},
        }


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
