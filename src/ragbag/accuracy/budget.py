"""Chooses each table's and recurrent layer's format under a limit on error, on size, or on both."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ragbag.accuracy import notes
from ragbag.accuracy.summary import format_error
from ragbag.accuracy.survey import Survey
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.sizes import format_size
from ragbag.formats.blocks import Progress
from ragbag.formats.bundle.header import build_header
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.components import rnns_in
from ragbag.graph.stored import GRAPHS
from ragbag.kernels.cpu import resolve_threads
from ragbag.loading.graphs import source_graph
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import Choices, choose_dtypes, plan_conversion, stated_dtypes
from ragbag.quant.budget import Choice, most_accurate_within, smallest_within


@dataclass(frozen=True)
class BudgetPlan:
    dtypes: Mapping[str, str]
    # For each table and recurrent layer, the error of every format that can hold it.
    errors: Mapping[str, Mapping[str, float]]
    file_size: int
    notes: tuple[str, ...]

    @property
    def max_error(self) -> float:
        return max(self.errors[name][dtype] for name, dtype in self.dtypes.items() if name in self.errors)


def plan_within(
    checkpoint: Checkpoint,
    options: LoadOptions,
    *,
    max_error: float | None,
    max_size: int | None,
    lstm_inputs: object = None,
    progress: Progress | None = None,
) -> BudgetPlan:
    """With `max_error`, the smallest plan within it. Otherwise the most accurate within `max_size`.

    What `options.dtype` names keeps that format.
    """
    tables, layers = choose_dtypes(checkpoint, options.choices.dtype)
    defaults = tables | layers
    pinned = {name: defaults[name] for name in stated_dtypes(checkpoint, options.choices.dtype)}
    if not checkpoint.tables and not checkpoint.weights:
        raise InvalidRequest(
            "the source has no table, LSTM or GRU to measure. Pass --requests for its graph."
        )
    if pinned.keys() >= {*checkpoint.tables, *checkpoint.weights}:
        raise InvalidRequest(
            "--dtype fixes every format, so a budget has nothing to choose. Name only the tables to fix, "
            "as in --dtype item=fp32."
        )
    survey = Survey(checkpoint, options.choices, lstm_inputs, resolve_threads(options.threads), progress)
    planner = _Planner(checkpoint, options.choices, survey, pinned)
    if max_error is None:
        plan = planner.within_size(max_size or 0)
    else:
        plan = planner.within_error(max_error)
        if plan.max_error > max_error:
            worst = max(plan.errors, key=lambda name: plan.errors[name][plan.dtypes[name]])
            raise InvalidRequest(
                f"no plan has an error within {max_error:g}. The nearest has {format_error(plan.max_error)}, "
                f"in {quoted(worst)} at {plan.dtypes[worst]}. Raise --max-error, or fix fewer with --dtype."
            )
    require_fit(plan.file_size, plan.max_error, max_error, max_size)
    return plan


def require_fit(file_size: int, error: float, max_error: float | None, max_size: int | None) -> None:
    if max_size is not None and file_size > max_size:
        within = "" if max_error is None else f" with an error within {max_error:g}"
        raise InvalidRequest(
            f"no plan{within} fits in {format_size(max_size)}. The nearest takes "
            f"{format_size(file_size)}, with an error of {format_error(error)}. Pass "
            f"--max-size {file_size} for it, or convert fewer tables with --tables."
        )


class _Planner:
    def __init__(
        self, checkpoint: Checkpoint, choices: Choices, survey: Survey, pinned: Mapping[str, str]
    ) -> None:
        self._checkpoint, self._options, self._survey, self._pinned = checkpoint, choices, survey, pinned
        self._rnns = list(checkpoint.rnns)
        # Only real requests can measure the other recurrent layers of a graph.
        self._unmeasured = {name: pinned.get(name, "fp32") for name in source_graph(checkpoint).recurrent}
        # Tied tables are stored once if they share a format, so the first of them chooses for all.
        leaders: dict[Hashable, str] = {}
        self._leader = {
            name: leaders.setdefault((table.tensor.identity, pinned.get(name)), name)
            for name, table in checkpoint.tables.items()
        }
        errors: dict[str, dict[str, float]] = {}
        for name, leader in self._leader.items():
            shared = errors.get(leader, {})
            errors[leader] = {d: max(e, shared.get(d, 0.0)) for d, e in survey.table_errors[name].items()}
        self._tables = {name: self._choices(name, errors[name]) for name in errors}

    def within_error(self, max_error: float) -> BudgetPlan:
        tables = self._table_dtypes(smallest_within(self._tables, max_error))
        return self._plan(tables, smallest_within(self._rnn_menu(tables), max_error))

    def within_size(self, max_size: int) -> BudgetPlan:
        graphs = self._survey.plans["int8"].components.get(GRAPHS, {}).values()
        room = max_size - sum(array.nbytes for graph in graphs for array in graph.arrays.values())
        menu = self._tables | self._rnn_menu({})
        while True:  # the header's size depends a little on the plan
            chosen = most_accurate_within(menu, room)
            plan = self._plan(self._table_dtypes(chosen), chosen)
            used = sum(choice.nbytes for choice in chosen.values())
            if plan.file_size <= max_size or used > room:
                return plan
            room = used - 1

    def _rnn_menu(self, tables: Mapping[str, str]) -> dict[str, list[Choice]]:
        return {name: self._choices(name, self._survey.rnn_errors(name, tables)) for name in self._rnns}

    def _choices(self, name: str, errors: Mapping[str, float]) -> list[Choice]:
        choices = []
        for dtype, error in errors.items():
            plan = self._survey.plans[dtype]
            part: Any = rnns_in(plan.components)[name] if name in self._rnns else plan.tables[name]
            if math.isfinite(error) and self._pinned.get(name, dtype) == dtype:
                choices.append(Choice(dtype, part.info.nbytes, error))
        if not choices:
            raise InvalidRequest(
                f"{self._pinned.get(name)} cannot hold {quoted(name)}. Leave its format to the budget."
            )
        return choices

    def _table_dtypes(self, chosen: Mapping[str, Choice]) -> dict[str, str]:
        return {name: chosen[leader].dtype for name, leader in self._leader.items()}

    def _plan(self, tables: Mapping[str, str], chosen: Mapping[str, Choice]) -> BudgetPlan:
        survey, rnns = self._survey, {name: chosen[name].dtype for name in self._rnns}
        errors = survey.table_errors | {name: survey.rnn_errors(name, tables) for name in rnns}
        dtypes = {**tables, **self._unmeasured, **rnns}
        stored = plan_conversion(self._checkpoint, replace(self._options, dtype=dtypes))
        return BudgetPlan(
            dtypes=dtypes,
            errors={
                name: {d: e for d, e in some.items() if math.isfinite(e)} for name, some in errors.items()
            },
            notes=(*survey.notes, *notes.on_unmeasured_outputs(self._checkpoint, self._options.dense)),
            file_size=build_header(stored).file_size,
        )
