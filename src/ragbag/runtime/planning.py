"""Applies `load`'s options to a checkpoint: which dtype each table gets, and which features there are."""

import dataclasses
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes, Floats, as_int, plain
from ragbag.core.description import DTYPES, POOLINGS, Feature, TableInfo
from ragbag.core.errors import CheckpointError, InvalidRequest, one_of, quoted
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.kernels.table import PackedTable
from ragbag.quant.lstm import quantize_lstm
from ragbag.quant.tables import quantize_rows
from ragbag.runtime.blocks import Plan, RowSource, table_info
from ragbag.runtime.checkpoint import Checkpoint, SourceLstm, SourceTable
from ragbag.runtime.checkpoint.elements import widen
from ragbag.runtime.checkpoint.packed import (
    FLOAT_ROWS,
    Bundled,
    Packed,
    join_rows,
    scales_and_biases,
    split_rows,
)
from ragbag.runtime.checkpoint.tensors import Tensor
from ragbag.runtime.names import assign, find_one, no_match, per_name

# Floats are read this much at a time, so that they are still in cache when they are quantized.
_STEP_BYTES = 1 << 20


@dataclass(frozen=True)
class Choices:
    """The options that change what is stored. All but `features` are {pattern: value}."""

    dtype: Mapping[str, str]
    features: Mapping[str, Feature]
    pooling: Mapping[str, str]
    padding_id: Mapping[str, int | None]

    @classmethod
    def of(
        cls, *, dtype: Any = None, features: Any = None, pooling: Any = None, padding_id: Any = None
    ) -> "Choices":
        """Checks all that can be checked without the checkpoint."""
        features = {} if features is None else features
        if not isinstance(features, Mapping) or not all(
            isinstance(name, str) and name and isinstance(feature, Feature)
            for name, feature in features.items()
        ):
            raise InvalidRequest(
                'features must map names to features, as in {"clicked": ragbag.Feature("item")}.'
            )
        return cls(
            {glob: one_of("dtype", value, DTYPES) for glob, value in per_name(dtype, "dtype").items()},
            features,
            {
                glob: one_of("pooling", value, POOLINGS)
                for glob, value in per_name(pooling, "pooling").items()
            },
            {
                glob: None if value is None else as_int(value, "padding_id")
                for glob, value in per_name(padding_id, "padding_id").items()
            },
        )


def check_lstm_dtypes(dtype: Mapping[str, str], names: Collection[str], tables: Collection[str]) -> None:
    """A glob may give an LSTM a format that only tables have, and it is then int8. Its own name may not."""
    for pattern, value in dtype.items():
        named = find_one(pattern, names, "dtype")
        if named is not None and named not in tables and value not in ("fp32", "int8"):
            raise InvalidRequest(f"dtype: LSTM {quoted(named)} cannot be {value}. Give it fp32 or int8.")


def choose_dtypes(checkpoint: Checkpoint, dtype: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The dtype of each table, and of each LSTM."""
    names = dict.fromkeys([*checkpoint.tables, *checkpoint.lstms])
    asked = assign(dtype, names, "dtype")
    check_lstm_dtypes(dtype, names, checkpoint.tables)
    tables = {
        name: asked.get(name) or table.kept_dtype or "int8" for name, table in checkpoint.tables.items()
    }
    lstms = {
        name: "fp32" if asked.get(name, lstm.bundled and lstm.stored_dtype) == "fp32" else "int8"
        for name, lstm in checkpoint.lstms.items()
    }
    return tables, lstms


def choose_features(checkpoint: Checkpoint, choices: Choices) -> dict[str, Feature]:
    tables = checkpoint.tables
    features = {name: Feature(name, pooling=t.pooling, padding_id=t.padding_id) for name, t in tables.items()}
    features |= checkpoint.features
    for name, feature in choices.features.items():
        table = find_one(feature.table, tables, f"feature {quoted(name)}")
        if table is None:
            raise no_match(feature.table, tables, f"feature {quoted(name)}")
        if name in tables and name != table:
            raise InvalidRequest(
                f"feature {quoted(name)} has the name of another table. Give it a name of its own."
            )
        stated: dict[str, Any] = {field: value for field, value in vars(feature).items() if value is not None}
        stated["table"] = table
        features[name] = (
            dataclasses.replace(features[name], **stated) if name in tables else Feature(**stated)
        )
    settings: dict[str, Mapping[str, Any]] = {"pooling": choices.pooling, "padding_id": choices.padding_id}
    for field, values in settings.items():
        assigned = assign(values, features, field)
        for name, value in assigned.items():
            own = getattr(choices.features.get(name), field, None)
            if own is None:
                features[name] = dataclasses.replace(features[name], **{field: value})
            elif own != value and name in values:
                raise InvalidRequest(
                    f"feature {quoted(name)} is given {field} {own} and {value}. Give it once."
                )
        for name, feature in choices.features.items():
            if getattr(feature, field) is None and name not in assigned:
                inherited = getattr(features[features[name].table], field)
                features[name] = dataclasses.replace(features[name], **{field: inherited})
    for name, feature in features.items():
        rows = tables[feature.table].rows
        if feature.padding_id is not None and not 0 <= feature.padding_id < rows:
            raise InvalidRequest(
                f"feature {quoted(name)}: padding_id {feature.padding_id} is out of range (rows: {rows}). "
                'To ignore ids outside a table, pass out_of_range="skip" with the request.'
            )
    return features


def make_plan(checkpoint: Checkpoint, choices: Choices) -> Plan:
    table_dtypes, lstm_dtypes = choose_dtypes(checkpoint, choices.dtype)
    features = choose_features(checkpoint, choices)
    shared: dict[Hashable, RowSource] = {}
    tables = {
        name: shared.setdefault(
            (table.tensor.identity, table_dtypes[name]), _source(name, table, table_dtypes[name])
        )
        for name, table in checkpoint.tables.items()
    }
    lstms = {name: _lstm(name, lstm, lstm_dtypes[name]) for name, lstm in checkpoint.lstms.items()}
    return Plan(tables, features, lstms)


def _lstm(name: str, lstm: SourceLstm, dtype: str) -> LstmWeights:
    if lstm.bundled and lstm.stored_dtype == dtype:
        return lstm.bundled
    return quantize_lstm(lstm.arrays, dtype, name=name)


def _source(name: str, table: SourceTable, dtype: str) -> RowSource:
    tensor, info = table.tensor, table_info(dtype, table.rows, table.dim)
    if isinstance(tensor, Bundled) and tensor.format == dtype:
        return tensor.stored
    if isinstance(tensor, Packed) and (tensor.format == dtype or (tensor.format, dtype) == ("int4", "int8")):
        return _Kept(name, info, tensor)
    return _Quantized(name, info, tensor)


@dataclass(frozen=True, eq=False)
class _Quantized:
    name: str
    info: TableInfo
    tensor: Tensor

    def fill(self, start: int, out: Bytes) -> None:
        step = max(1, _STEP_BYTES // (4 * self.info.dim))
        for offset in range(0, len(out), step):
            rows, first = out[offset : offset + step], start + offset
            quantize_rows(
                self._floats(first, first + len(rows)),
                self.info.dtype,
                rows,
                name=self.name,
                first_row=first,
            )

    def _floats(self, start: int, stop: int) -> Floats:
        if self.tensor.dtype != "float16":
            return self.tensor.floats(start, stop)
        rows = self.tensor.raw(start, stop)
        if rows.dtype != np.float16:
            return widen(rows, "float16")
        # numpy widens halves one at a time, which would take longer than quantizing them.
        return PackedTable(plain(rows).view(np.uint8), "fp16", self.info.dim).dequantize()


@dataclass(frozen=True, eq=False)
class _Kept:
    name: str
    info: TableInfo
    tensor: Packed

    def fill(self, start: int, out: Bytes) -> None:
        dtype = self.info.dtype
        if dtype == self.tensor.format:
            self.tensor.fill(start, out)
        else:
            join_rows(
                out, dtype, *split_rows(self.tensor.raw(start, start + len(out)), "int4", self.info.dim)
            )
        if dtype in FLOAT_ROWS:
            finite = np.isfinite(out.view(FLOAT_ROWS[dtype])).all(axis=1)
        else:
            scale, bias = scales_and_biases(out, dtype).astype(np.float32).T
            with np.errstate(all="ignore"):
                finite = np.isfinite(scale * (255 if dtype == "int8" else 15) + bias)
        if not finite.all():
            raise CheckpointError(
                f"table {quoted(self.name)}: quantized row {start + int(np.argmin(finite))} decodes to NaN "
                "or infinity. Load the float checkpoint that it was made from."
            )
