"""A report as titled tables of text, which the terminal and the web page both show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ragbag.core.errors import quoted
from ragbag.core.sizes import format_size
from ragbag.runtime.accuracy.report import LstmReport, LstmRun, Report, TableReport


@dataclass(frozen=True)
class Section:
    title: str
    header: Sequence[str]
    numeric: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_error(error: float) -> str:
    if math.isinf(error):
        return "infinite"
    return f"{error:.5f}" if error >= 1e-4 else f"{error:.1e}" if error else "0"


def verdict(report: Report, limit: float | None) -> tuple[bool, str]:
    """Whether the check passes, and one sentence that says why."""
    if report.mismatches:
        return False, "FAILED: this is another model than the source."
    errors = report._errors()
    kind, name = max(errors, key=errors.__getitem__)
    largest = f"largest error is {format_error(report.max_error)}, in {kind} {quoted(name)}"
    against = "" if report.source_has_fp32 else " The source has no fp32 to compare with."
    if limit is None:
        return True, f"The {largest}.{against}"
    if report.max_error <= limit:
        return True, f"Passed: the {largest}, within the limit of {limit:g}.{against}"
    count = sum(error > limit for error in errors.values())
    return (
        False,
        f"FAILED: {count} of {len(errors)} outputs exceed the limit of {limit:g}. The {largest}.{against}",
    )


def memory(report: Report) -> str:
    parts: list[TableReport | LstmReport] = [*report.tables.values(), *report.lstms.values()]
    before, after = sum(part.fp32_bytes for part in parts), sum(part.nbytes for part in parts)
    if not before:
        return ""
    change = f"{1 - after / before:.0%} saved" if after <= before else f"{after / before - 1:.0%} more"
    return f"Memory: {format_size(before)} at fp32, {format_size(after)} as stored ({change})."


def sections(report: Report) -> list[Section]:
    return [section for section in (_tables(report), _features(report), _lstms(report)) if section.rows]


def _tables(report: Report) -> Section:
    numeric = ("rows", "dim", "size", "saved", "error", "lowest cosine", "top-10 overlap")
    rows = [
        (
            name,
            table.dtype,
            f"{table.rows:,}",
            str(table.dim),
            format_size(table.nbytes),
            format_size(table.bytes_saved),
            format_error(table.error),
            f"{table.lowest_cosine:.6f}",
            "-" if table.neighbour_overlap is None else f"{table.neighbour_overlap:.1%}",
            ", ".join(f"{row.row} ({row.error:.2g})" for row in table.worst_rows[:3]) or "-",
        )
        for name, table in report.tables.items()
    ]
    return Section(
        "Tables, over all rows", ("table", "format", *numeric, "worst rows (error)"), numeric, rows
    )


def _features(report: Report) -> Section:
    rows = [
        (
            name,
            feature.table,
            feature.pooling,
            feature.inputs,
            f"{feature.bags:,}",
            format_error(feature.error),
        )
        for name, feature in report.features.items()
    ]
    numeric = ("bags", "error")
    return Section("Pooled bags", ("feature", "table", "pooling", "inputs", *numeric), numeric, rows)


def _lstms(report: Report) -> Section:
    rows = [
        (
            name,
            lstm.dtype,
            f"{'normal vectors' if lstm.fed_by is None else lstm.fed_by} ({lstm.inputs})",
            run_label(run),
            format_error(run.error),
            format_error(run.error_by_step[0]),
            _at_step(run, run.error_by_step.index(max(run.error_by_step))),
            _at_step(run, len(run.error_by_step) - 1),
        )
        for name, lstm in report.lstms.items()
        for run in lstm.runs
    ]
    numeric = ("error", "first step", "worst step", "last step")
    return Section("LSTMs, by step", ("LSTM", "format", "fed by", "reduce_range", *numeric), numeric, rows)


def run_label(run: LstmRun) -> str:
    return f"{run.reduce_range}{' (in use)' if run.in_use else ''}"


def _at_step(run: LstmRun, index: int) -> str:
    return f"{format_error(run.error_by_step[index])} at {index + 1}"
