"""`ragbag convert`"""

import dataclasses
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ragbag.cli.measuring import LstmInputs, max_error_option, parse_lstm_inputs, require_output_path
from ragbag.cli.options import RUN_FLAGS, Source, progress_bar, with_load_options
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.core.description import DTYPES
from ragbag.core.errors import InvalidRequest, listed
from ragbag.core.sizes import format_size, parse_size
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.bundle.targets import file_path, require_no_checkpoint
from ragbag.runtime.checkpoint import Checkpoint
from ragbag.runtime.loading import LoadOptions

if TYPE_CHECKING:
    from ragbag.runtime.accuracy.budget import BudgetPlan

Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")]


@with_load_options(without=RUN_FLAGS)
def convert(
    source: Source,
    output: Output,
    options: LoadOptions,
    max_error: Annotated[
        float | None, max_error_option("Give each table the smallest format within this relative L2 error.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Give the lowest error that fits a file of this size.", metavar="SIZE")
    ] = None,
    lstm_inputs: LstmInputs = None,
    json: JsonFlag = False,
) -> None:
    """Quantize a checkpoint into a bundle. It streams, so the checkpoint need not fit in memory."""
    start, target = time.perf_counter(), file_path(output)
    size_limit = None if max_size is None else parse_size(max_size, "--max-size")
    checkpoint, plan = options.read(source), None
    if max_error is not None or size_limit is not None:
        from ragbag.runtime.accuracy.budget import plan_within  # imports torch

        require_output_path(target, () if checkpoint.bundle else checkpoint.files)
        require_no_checkpoint(target)
        with progress_bar("measuring") as progress:
            plan = plan_within(
                checkpoint,
                options,
                max_error=max_error,
                max_size=size_limit,
                lstm_inputs=parse_lstm_inputs(lstm_inputs),
                progress=progress,
            )
        options = dataclasses.replace(options, dtype=plan.dtypes)
        if not json:
            _print_plan(plan)
    elif lstm_inputs:
        raise InvalidRequest("--lstm-inputs means nothing without --max-error or --max-size. Leave it out.")
    with progress_bar("converting") as progress:
        bundle = options.convert(checkpoint, target, progress=progress)
    report = _describe(checkpoint, bundle) | {"seconds": round(time.perf_counter() - start, 3)}
    if plan is not None:
        report["plan"] = {"max_error": plan.max_error, **dataclasses.asdict(plan)}
    if json:
        print_json(report)
    else:
        _print(report)


def _describe(checkpoint: Checkpoint, bundle: Bundle) -> dict[str, Any]:
    stored = {table.tensor.identity: table.nbytes for table in checkpoint.tables.values()}
    return {
        "output": str(bundle.path),
        "revision": bundle.revision,
        "bytes": bundle.nbytes,
        "source_bytes": sum(stored.values()) + sum(lstm.nbytes for lstm in checkpoint.lstms.values()),
        "tables": {
            name: dataclasses.asdict(info) | {"tied_to": bundle.ties.get(name)}
            for name, info in bundle.tables.items()
        },
        "features": {name: dataclasses.asdict(feature) for name, feature in bundle.features.items()},
        "lstms": {name: dataclasses.asdict(lstm.info) for name, lstm in bundle.lstms.items()},
        "assumed_pooling": [name for name, feature in bundle.features.items() if feature.pooling is None],
        "widened": _widened(checkpoint, bundle),
        "skipped": [dataclasses.asdict(entry) for entry in checkpoint.skipped],
    }


def _widened(checkpoint: Checkpoint, bundle: Bundle) -> list[str]:
    """What was already rounded, and now has a wider format."""
    tables = [
        name
        for name, table in checkpoint.tables.items()
        if table.kept_dtype and DTYPES.index(bundle.tables[name].dtype) < DTYPES.index(table.kept_dtype)
    ]
    lstms = checkpoint.lstms
    return tables + [
        name for name in lstms if lstms[name].quantized and bundle.lstms[name].info.dtype == "fp32"
    ]


def _print_plan(plan: "BudgetPlan") -> None:
    from ragbag.runtime.accuracy.summary import format_error

    formats = DTYPES[::-1]
    rows = [
        [name, plan.dtypes[name], *(format_error(errors[d]) if d in errors else "-" for d in formats)]
        for name, errors in plan.errors.items()
    ]
    print("The plan, and the relative L2 error of each format")
    print_table(["name", "chosen", *formats], rows, right=formats)
    print(f"\nThe largest error is {format_error(plan.max_error)}.", *map(printable, plan.notes), sep="\n")
    print(flush=True)


def _print(report: dict[str, Any]) -> None:
    rows = [
        [
            name,
            f"{t['rows']:,} × {t['dim']}",
            t["dtype"],
            "tied" if t["tied_to"] else format_size(t["nbytes"]),
        ]
        for name, t in report["tables"].items()
    ] + [
        [
            name,
            f"LSTM {lstm['input_size']} to {lstm['hidden_size']}",
            lstm["dtype"],
            format_size(lstm["nbytes"]),
        ]
        for name, lstm in report["lstms"].items()
    ]
    print_table(["name", "shape", "dtype", "size"], rows, right=["size"])
    print(
        f"\nWrote {printable(report['output'])} in {report['seconds']:.1f} s: "
        f"{format_size(report['bytes'])}, from {format_size(report['source_bytes'])} of weights. "
        f"Revision {report['revision']}."
    )
    if report["assumed_pooling"]:
        print(f"Sum pooling is assumed for {listed(report['assumed_pooling'], 4)}. Set it with --pooling.")
    if report["widened"]:
        print(
            f"Widening restores nothing: the source had already rounded {listed(report['widened'], 4)}. "
            "For more accuracy, convert the float checkpoint."
        )
    if report["skipped"]:
        print(f"Entries skipped: {len(report['skipped'])}. `ragbag inspect` lists them.")
