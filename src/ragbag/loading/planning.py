"""Applies `load`'s options to a checkpoint: which dtype each table gets, and which features there are."""

import dataclasses
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes, Floats, as_int, plain
from ragbag.core.description import COMPONENT_DTYPES, DTYPES, POOLINGS, Feature, TableInfo, with_valid_padding
from ragbag.core.errors import CheckpointError, InvalidRequest, one_of, quoted
from ragbag.formats.blocks import ConversionPlan, RowSource, table_info
from ragbag.formats.checkpoint import Checkpoint, SourceTable
from ragbag.formats.checkpoint.biases import BiasColumn
from ragbag.formats.checkpoint.doubts import doubt_components, doubt_messages
from ragbag.formats.checkpoint.elements import widen
from ragbag.formats.checkpoint.packed import (
    FLOAT_ROWS,
    Bundled,
    Packed,
    join_rows,
    scales_and_biases,
    split_rows,
)
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.formats.components import KINDS
from ragbag.formats.names import EVERY, Names, assign, find_one, no_match, per_name, select_one
from ragbag.graph.stored import GRAPH_KINDS
from ragbag.kernels.table import PackedTable
from ragbag.loading.graphs import graph_warnings, source_graph
from ragbag.quant.tables import quantize_rows

# Floats are read this much at a time, so that they are still in cache when they are quantized.
_STEP_BYTES = 1 << 20


@dataclass(frozen=True)
class Choices:
    """The options that change what is stored. All but `features` are {pattern: value}."""

    dtype: Mapping[str, str]
    features: Mapping[str, Feature]
    pooling: Mapping[str, str]
    padding_id: Mapping[str, int | None]
    dense: Mapping[str, str]

    @classmethod
    def of(
        cls,
        *,
        dtype: Any = None,
        features: Any = None,
        pooling: Any = None,
        padding_id: Any = None,
        dense: Any = None,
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
            {
                glob: one_of("dense", value, COMPONENT_DTYPES)
                for glob, value in per_name(dense, "dense").items()
            },
        )


def assign_dtypes(dtype: Mapping[str, str], nouns: Mapping[str, str]) -> dict[str, str]:
    """A glob may give a component a format that only tables have, and it is then int8. Its name may not."""
    later = [name for name, noun in nouns.items() if noun not in ("table", "LSTM")]
    names = Names(nouns)
    asked = assign(dtype, names, "dtype", later)
    for pattern, value in dtype.items():
        named = select_one(pattern, names, "dtype", later)
        if named is not None and nouns[named] != "table" and value not in COMPONENT_DTYPES:
            raise InvalidRequest(
                f"dtype: {nouns[named]} {quoted(named)} cannot be {value}. Give it fp32 or int8."
            )
    return asked


def stated_dtypes(checkpoint: Checkpoint, dtype: Mapping[str, str]) -> dict[str, str]:
    """What the option says of each table, component and recurrent layer that it selects."""
    weights, graph = checkpoint.weights, source_graph(checkpoint)
    nouns = dict.fromkeys(checkpoint.tables, "table")
    for kind, named in checkpoint.components.items():
        nouns |= {name: KINDS[kind].noun for name in named if name in weights and name not in nouns}
    nouns |= {name: "recurrent layer" for name in graph.recurrent if name not in nouns}
    # A graph may have nothing that dtype applies to.
    is_idle = not nouns and set(dtype) == {EVERY} and (graph.graph or graph.fault)
    if is_idle:
        return {}
    # A glob that suits a Linear's weight would only round its bias, or make it larger.
    biases = {name for name, table in checkpoint.tables.items() if isinstance(table.tensor, BiasColumn)}
    asked = assign_dtypes(dtype, nouns)
    indexed = Names(biases)
    unnamed = biases - {name for each in dtype.keys() - {EVERY} for name in (each, *indexed.ending_in(each))}
    return {name: value for name, value in asked.items() if name not in unnamed}


def choose_dtypes(checkpoint: Checkpoint, dtype: Mapping[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """The dtype of each table, and of each component and recurrent layer that takes one."""
    weights, graph, asked = checkpoint.weights, source_graph(checkpoint), stated_dtypes(checkpoint, dtype)
    tables = {
        # At width 1, int8's scale and offset would take more than the float.
        name: asked.get(name) or table.kept_dtype or ("fp32" if table.dim == 1 else "int8")
        for name, table in checkpoint.tables.items()
    }
    # Only a bundle or a drop-in has a format under ragbag's name, which somebody chose.
    stored = {name: kept if checkpoint.bundle else None for name, kept in graph.recurrent.items()}
    stored |= {name: source.stored_dtype for name, source in weights.items()}
    return tables, {
        name: "fp32" if asked.get(name, kept) == "fp32" else "int8" for name, kept in stored.items()
    }


def recorded_features(checkpoint: Checkpoint, choices: Choices) -> dict[str, Feature]:
    """Those that a module names. Unlike a bundle's, they follow their tables' settings."""
    named = {} if checkpoint.bundle else checkpoint.features
    return {name: feature for name, feature in named.items() if name not in choices.features}


def choose_features(checkpoint: Checkpoint, choices: Choices) -> dict[str, Feature]:
    tables = checkpoint.tables
    features = {name: Feature(name, pooling=t.pooling, padding_id=t.padding_id) for name, t in tables.items()}
    features |= checkpoint.features
    table_names = Names(tables)
    for name, feature in choices.features.items():
        table = find_one(feature.table, table_names, f"feature {quoted(name)}")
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
    recorded = recorded_features(checkpoint, choices)
    settings: dict[str, Mapping[str, Any]] = {"pooling": choices.pooling, "padding_id": choices.padding_id}
    for field, values in settings.items():
        assigned = assign(values, features, field, recorded)
        for name, value in assigned.items():
            own = getattr(choices.features.get(name), field, None)
            if own is None:
                features[name] = dataclasses.replace(features[name], **{field: value})
            elif own != value and name in values:
                raise InvalidRequest(
                    f"feature {quoted(name)} is given {field} {own} and {value}. Give it once."
                )
        for name, feature in (recorded | dict(choices.features)).items():
            if getattr(feature, field) is None and name not in assigned:
                inherited = getattr(features[features[name].table], field)
                features[name] = dataclasses.replace(features[name], **{field: inherited})
    return {name: with_valid_padding(name, each, tables[each.table].rows) for name, each in features.items()}


def plan_conversion(checkpoint: Checkpoint, choices: Choices) -> ConversionPlan:
    table_dtypes, dtypes = choose_dtypes(checkpoint, choices.dtype)
    features = choose_features(checkpoint, choices)
    shared: dict[Hashable, RowSource] = {}
    tables = {
        name: shared.setdefault(
            (table.tensor.identity, table_dtypes[name]), _source(name, table, table_dtypes[name])
        )
        for name, table in checkpoint.tables.items()
    }
    components = {
        kind: {name: source.build(name, dtypes.get(name, "fp32")) for name, source in named.items()}
        for kind, named in checkpoint.components.items()
        if kind not in GRAPH_KINDS
    }
    graph = source_graph(checkpoint)
    if graph.fault and not tables and not any(components.values()):
        raise CheckpointError(f"the source has no table to load, and {graph.fault}")
    notes = doubt_components(checkpoint.doubts)
    return ConversionPlan(tables, features, {**components, **graph.build(choices.dense, dtypes), **notes})


def load_warnings(checkpoint: Checkpoint, choices: Choices) -> list[str]:
    features = choose_features(checkpoint, choices)
    return [*doubt_messages(checkpoint.doubts), *checkpoint.warnings, *graph_warnings(checkpoint, features)]


def _source(name: str, table: SourceTable, dtype: str) -> RowSource:
    tensor, info = table.tensor, table_info(dtype, table.rows, table.dim)
    if isinstance(tensor, Bundled) and tensor.format == dtype:
        return tensor.stored
    if isinstance(tensor, Packed) and (tensor.format == dtype or (tensor.format, dtype) == ("int4", "int8")):
        return _CopiedRows(name, info, tensor)
    return _QuantizedRows(name, info, tensor)


@dataclass(frozen=True, eq=False)
class _QuantizedRows:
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
class _CopiedRows:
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
