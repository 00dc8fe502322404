"""A report as titled tables of text, which the terminal and the web page both show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ragbag.accuracy.report import Report, RnnReport, RnnRun, TableReport
from ragbag.core.errors import listed, quoted
from ragbag.core.sizes import format_size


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
    if not errors:
        return limit is None, "Nothing was measured." if limit is None else "FAILED: nothing was measured."
    kind, name = max(errors, key=errors.__getitem__)
    largest = f"largest error is {format_error(report.max_error)}, in {kind} {quoted(name)}"
    caveats = "" if report.source_has_fp32 else " The source has no fp32 to compare with."
    if report.assumed:
        caveats += " The assumed pooling or padding went unchecked."
    if report.doubted:
        caveats += f" The source's model may differ from what was compared, in {listed(report.doubted, 4)}."
    if limit is None:
        return True, f"The {largest}.{caveats}"
    if report.max_error <= limit:
        return True, f"Passed: the {largest}, within the limit of {limit:g}.{caveats}"
    count = sum(error > limit for error in errors.values())
    return (
        False,
        f"FAILED: {count} of {len(errors)} errors exceed the limit of {limit:g}. The {largest}.{caveats}",
    )


def reference(report: Report) -> str:
    outputs = f", and {report.reference} for the outputs" if report.outputs else ""
    return f"Reference: numpy for tables and recurrent layers{outputs}."


def memory(report: Report) -> str:
    parts: list[TableReport | RnnReport] = [*report.tables.values(), *report.rnns.values()]
    before, after = sum(part.fp32_bytes for part in parts), sum(part.nbytes for part in parts)
    before += sum(4 * layer.inputs * layer.outputs for layer in report.dense.values())
    after += sum(layer.nbytes for layer in report.dense.values())
    if not before:
        return ""
    change = f"{1 - after / before:.0%} saved" if after <= before else f"{after / before - 1:.0%} more"
    return f"Memory: {format_size(before)} at fp32, {format_size(after)} as stored ({change})."


def sections(report: Report) -> list[Section]:
    every = (section(report) for section in (_tables, _features, _rnns, _dense, _outputs))
    return [section for section in every if section.rows]


def _outputs(report: Report) -> Section:
    rows = [
        (
            name,
            output.inputs,
            f"{output.requests:,}",
            f"{output.rows:,}",
            format_error(output.error),
            format_error(output.largest_difference),
            _share(output.top_overlap),
        )
        for name, output in report.outputs.items()
    ]
    numeric = ("requests", "rows", "error", "largest difference", "top-10 overlap")
    return Section("Outputs", ("output", "inputs", *numeric), numeric, rows)


def _dense(report: Report) -> Section:
    rows = [
        (name, layer.dtype, str(layer.inputs), str(layer.outputs), format_size(layer.nbytes))
        for name, layer in report.dense.items()
    ]
    numeric = ("inputs", "outputs", "size")
    return Section("Dense layers", ("layer", "format", *numeric), numeric, rows)


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _tables(report: Report) -> Section:
    dense = set(report.may_be_dense)
    numeric = ("rows", "dim", "size", "saved", "error", "lowest cosine", "top-10 overlap")
    rows = [
        (
            name + "?" * (name in dense),
            table.dtype,
            f"{table.rows:,}",
            str(table.dim),
            format_size(table.nbytes),
            format_size(table.bytes_saved),
            format_error(table.error),
            f"{table.lowest_cosine:.6f}",
            _share(table.neighbour_overlap),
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


def _rnns(report: Report) -> Section:
    rows = [
        (
            name,
            rnn.dtype,
            f"{'normal vectors' if rnn.fed_by is None else rnn.fed_by} ({rnn.inputs})",
            run_label(run),
            format_error(run.error),
            format_error(run.error_by_step[0]),
            _at_step(run, run.error_by_step.index(max(run.error_by_step))),
            _at_step(run, len(run.error_by_step) - 1),
        )
        for name, rnn in report.rnns.items()
        for run in rnn.runs
    ]
    numeric = ("error", "first step", "worst step", "last step")
    return Section(
        "Recurrent layers, by step", ("layer", "format", "fed by", "reduce_range", *numeric), numeric, rows
    )


def run_label(run: RnnRun) -> str:
    return f"{run.reduce_range}{' (in use)' if run.in_use else ''}"


def _at_step(run: RnnRun, index: int) -> str:
    return f"{format_error(run.error_by_step[index])} at {index + 1}"
