"""Chooses each table's and LSTM's format under a limit on error, on the bundle's size, or on both."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.sizes import format_size
from ragbag.kernels.cpu import resolve_threads
from ragbag.quant.budget import Choice, most_accurate_within, smallest_within
from ragbag.runtime.accuracy.summary import format_error
from ragbag.runtime.accuracy.survey import Survey
from ragbag.runtime.blocks import Plan, Progress
from ragbag.runtime.bundle.header import build_header
from ragbag.runtime.checkpoint import Checkpoint
from ragbag.runtime.loading import LoadOptions
from ragbag.runtime.names import assign
from ragbag.runtime.planning import choose_dtypes


@dataclass(frozen=True)
class BudgetPlan:
    dtypes: Mapping[str, str]
    # For each table and LSTM, the error of every format that can hold it.
    errors: Mapping[str, Mapping[str, float]]
    file_size: int
    notes: tuple[str, ...]

    @property
    def max_error(self) -> float:
        return max(self.errors[name][dtype] for name, dtype in self.dtypes.items())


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
    names = dict.fromkeys([*checkpoint.tables, *checkpoint.lstms])
    choose_dtypes(checkpoint, options.choices.dtype)  # refuses a format that an LSTM cannot have
    pinned = assign(options.choices.dtype, names, "dtype")
    if len(pinned) == len(names):
        raise InvalidRequest(
            "--dtype fixes every format, so a budget has nothing to choose. Name only the tables to fix, "
            "as in --dtype item=fp32."
        )
    survey = Survey(checkpoint, options.choices, lstm_inputs, resolve_threads(options.threads), progress)
    planner = _Planner(checkpoint, survey, pinned)
    if max_error is None:
        plan = planner.within_size(max_size or 0)
    else:
        plan = planner.within_error(max_error)
        if plan.max_error > max_error:
            worst = max(plan.dtypes, key=lambda name: plan.errors[name][plan.dtypes[name]])
            raise InvalidRequest(
                f"no plan has an error within {max_error:g}. The nearest has {format_error(plan.max_error)}, "
                f"in {quoted(worst)} at {plan.dtypes[worst]}. Raise --max-error, or fix fewer with --dtype."
            )
    if max_size is not None and plan.file_size > max_size:
        within = "" if max_error is None else f" with an error within {max_error:g}"
        raise InvalidRequest(
            f"no plan{within} fits in {format_size(max_size)}. The nearest takes "
            f"{format_size(plan.file_size)}, with an error of {format_error(plan.max_error)}. Pass "
            f"--max-size {plan.file_size} for it, or convert fewer tables with --tables."
        )
    return plan


class _Planner:
    def __init__(self, checkpoint: Checkpoint, survey: Survey, pinned: Mapping[str, str]) -> None:
        self._survey = survey
        self._lstms = list(checkpoint.lstms)
        self._pinned = {
            name: "int8" if name in checkpoint.lstms and dtype != "fp32" else dtype
            for name, dtype in pinned.items()
        }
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
        return self._plan(tables, smallest_within(self._lstm_menu(tables), max_error))

    def within_size(self, max_size: int) -> BudgetPlan:
        menu, room = self._tables | self._lstm_menu({}), max_size
        while True:  # the header's size depends a little on the plan
            chosen = most_accurate_within(menu, room)
            plan = self._plan(self._table_dtypes(chosen), chosen)
            used = sum(choice.nbytes for choice in chosen.values())
            if plan.file_size <= max_size or used > room:
                return plan
            room = used - 1

    def _lstm_menu(self, tables: Mapping[str, str]) -> dict[str, list[Choice]]:
        return {name: self._choices(name, self._survey.lstm_errors(name, tables)) for name in self._lstms}

    def _choices(self, name: str, errors: Mapping[str, float]) -> list[Choice]:
        choices = []
        for dtype, error in errors.items():
            plan = self._survey.plans[dtype]
            part = plan.lstms[name] if name in self._lstms else plan.tables[name]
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
        survey, lstms = self._survey, {name: chosen[name].dtype for name in self._lstms}
        errors = survey.table_errors | {name: survey.lstm_errors(name, tables) for name in lstms}
        stored = Plan(
            {name: survey.plans[dtype].tables[name] for name, dtype in tables.items()},
            survey.plans["fp32"].features,
            {name: survey.plans[dtype].lstms[name] for name, dtype in lstms.items()},
        )
        return BudgetPlan(
            dtypes={**tables, **lstms},
            errors={
                name: {d: e for d, e in some.items() if math.isfinite(e)} for name, some in errors.items()
            },
            notes=survey.notes,
            file_size=build_header(stored).file_size,
        )
