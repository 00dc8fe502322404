"""Validates and runs requests on one revision of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ragbag.core.description import Description, GraphInfo, RnnInfo, TableInfo, with_valid_padding
from ragbag.core.errors import InvalidRequest, RagbagError, not_found
from ragbag.core.protocol import Job
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.formats.parts import ModelParts
from ragbag.graph.describe import describe_graph
from ragbag.graph.id_limits import id_limits
from ragbag.graph.keyed_inputs import with_keyed_inputs
from ragbag.graph.skipping import Skipper, padding_ids
from ragbag.graph.stored import fault_in, graph_in, require_tables
from ragbag.kernels import cpu
from ragbag.kernels.cost import CostModel
from ragbag.runtime.backends import build_operators
from ragbag.runtime.keys import KeyedEngine
from ragbag.runtime.operators.base import OperatorContext
from ragbag.runtime.options import RunOptions


class LocalEngine(KeyedEngine):
    def __init__(self, parts: ModelParts, options: RunOptions) -> None:
        tables = {name: table.info for name, table in parts.tables.items()}
        description = describe_model(parts, tables, options.reduce_range)
        threads = cpu.resolve_threads(options.threads)
        super().__init__(description, key_maps(parts), threads)
        context = OperatorContext(parts, description, threads, CostModel(options.costs))
        self._operators = build_operators(options.backend, context)

    def _prepare_rows(self, request: Request) -> Job:
        return self._operators[type(request)].prepare(request)

    def _execute_rows(self, request: Request) -> Result:
        return self._operators[type(request)].execute(request)

    def _run_rows(self, jobs: Sequence[Any]) -> list[Result | RagbagError]:
        kinds = [type(job.request) for job in jobs]
        if len(set(kinds)) == 1:
            return list(self._operators[kinds[0]].run(jobs))
        answers = {
            kind: iter(self._operators[kind].run([j for j, k in zip(jobs, kinds, strict=True) if k is kind]))
            for kind in dict.fromkeys(kinds)
        }
        return [next(answers[kind]) for kind in kinds]


def key_maps(parts: ModelParts) -> Any:
    return parts.components.get("keys", {})


def check_run_options(options: RunOptions) -> None:
    """Refuses bad options before the slow work of loading, by trying them on a model of nothing."""
    LocalEngine(ModelParts({}, {}, {}, ""), options)


def describe_model(
    parts: ModelParts, tables: Mapping[str, TableInfo], reduce_range: bool | None
) -> Description:
    """`tables` is given apart from `parts`, because a router holds none of its own."""
    if reduce_range not in (None, True, False):
        raise InvalidRequest("reduce_range must be True, False or None.")
    features = {}
    for name, feature in parts.features.items():
        if feature.table not in tables:
            raise not_found("table", feature.table, tables)
        stated = replace(feature, pooling=feature.pooling or "sum")
        features[name] = with_valid_padding(name, stated, tables[feature.table].rows)
    model = Description(
        tables=MappingProxyType(tables),
        features=MappingProxyType(features),
        lstms=_describe_rnns(parts, "lstm"),
        grus=_describe_rnns(parts, "gru"),
        keys=MappingProxyType({name: keys.info for name, keys in key_maps(parts).items()}),
        assumed_pooling=frozenset(
            name for name, feature in parts.features.items() if feature.pooling is None
        ),
        revision=parts.revision,
        placement=parts.placement,
        isa=cpu.active_isa(),
        reduce_range=cpu.default_reduce_range() if reduce_range is None else bool(reduce_range),
    )
    return replace(model, graph=_describe_graph(parts, model))


def _describe_rnns(parts: ModelParts, cell: str) -> Mapping[str, RnnInfo]:
    return MappingProxyType({name: rnn.info for name, rnn in parts.rnns.items() if rnn.info.cell == cell})


def _describe_graph(parts: ModelParts, model: Description) -> GraphInfo | None:
    graph, tables = graph_in(parts.components), model.tables
    if graph is None:
        fault = fault_in(parts.components)
        return GraphInfo({}, {}, {}, fault=fault) if fault else None
    require_tables(graph, tables)
    info = replace(describe_graph(graph), id_limits=id_limits(graph, tables))
    if not model.keys:
        return info
    return with_keyed_inputs(info, graph, key_maps(parts), Skipper(graph, tables, padding_ids(model)))
