"""Validates and runs requests on one revision of a model."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from ragbag.core.description import Description, with_valid_padding
from ragbag.core.errors import InvalidRequest, RagbagError, not_found
from ragbag.core.protocol import Job
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.kernels import cpu
from ragbag.kernels.cost import CostModel
from ragbag.runtime.backends import build_operators
from ragbag.runtime.operator import OperatorContext
from ragbag.runtime.parts import ModelParts, RunOptions


class LocalEngine:
    def __init__(self, parts: ModelParts, options: RunOptions) -> None:
        self.description = _describe(parts, options.reduce_range)
        context = OperatorContext(
            parts, self.description, cpu.resolve_threads(options.threads), CostModel(options.costs)
        )
        self._operators = build_operators(options.backend, context)

    def prepare(self, request: Request) -> Job:
        return self._operators[type(request)].prepare(request)

    def execute(self, request: Request) -> Result:
        return self._operators[type(request)].execute(request)

    def run(self, jobs: Sequence[Any]) -> list[Result | RagbagError]:
        kinds = [type(job.request) for job in jobs]
        answers = {
            kind: iter(self._operators[kind].run([j for j, k in zip(jobs, kinds, strict=True) if k is kind]))
            for kind in dict.fromkeys(kinds)
        }
        return [next(answers[kind]) for kind in kinds]


def check_run_options(options: RunOptions) -> None:
    """Refuses bad options before the slow work of loading, by trying them on a model of nothing."""
    LocalEngine(ModelParts({}, {}, {}, ""), options)


def _describe(parts: ModelParts, reduce_range: bool | None) -> Description:
    if reduce_range not in (None, True, False):
        raise InvalidRequest("reduce_range must be True, False or None.")
    features = {}
    for name, feature in parts.features.items():
        if feature.table not in parts.tables:
            raise not_found("table", feature.table, parts.tables)
        stated = replace(feature, pooling=feature.pooling or "sum")
        features[name] = with_valid_padding(name, stated, parts.tables[feature.table].rows)
    return Description(
        tables=MappingProxyType({name: table.info for name, table in parts.tables.items()}),
        features=MappingProxyType(features),
        lstms=MappingProxyType({name: lstm.info for name, lstm in parts.lstms.items()}),
        assumed_pooling=frozenset(
            name for name, feature in parts.features.items() if feature.pooling is None
        ),
        revision=parts.revision,
        isa=cpu.active_isa(),
        reduce_range=cpu.default_reduce_range() if reduce_range is None else bool(reduce_range),
    )
