"""`ragbag convert`"""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ragbag.accuracy.summary import format_error
from ragbag.cli.components import VIEWS
from ragbag.cli.keys import describe_keys, print_keys
from ragbag.cli.measuring import (
    IgnoreFields,
    LstmInputs,
    max_error_option,
    parse_lstm_inputs,
    parse_requests,
    require_output_path,
)
from ragbag.cli.options import RUN_FLAGS, Source, progress_bar, with_load_options
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.core.description import DTYPES
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.sizes import format_size, parse_size
from ragbag.formats.bundle import Bundle
from ragbag.formats.bundle.targets import file_path, require_no_checkpoint
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.components import KINDS
from ragbag.graph.layers import dense_layers, recurrent_layers
from ragbag.graph.stored import fault_in, graph_in, left_out
from ragbag.loading.graphs import skipped_entries, source_graph
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import load_warnings

if TYPE_CHECKING:
    from ragbag.accuracy.budget import BudgetPlan
    from ragbag.accuracy.output_budget import OutputPlan

Output = Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")]


@with_load_options(without=RUN_FLAGS)
def convert(
    source: Source,
    output: Output,
    options: LoadOptions,
    max_error: Annotated[
        float | None, max_error_option("Choose the smallest formats within this relative L2 error.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Give the lowest error that fits a file of this size.", metavar="SIZE")
    ] = None,
    requests: Annotated[
        Path | None,
        typer.Option(help="Apply the budget to the outputs, on these inputs of score.", metavar="FILE"),
    ] = None,
    ignore_fields: IgnoreFields = None,
    lstm_inputs: LstmInputs = None,
    json: JsonFlag = False,
) -> None:
    """Quantize a checkpoint into a bundle. It streams, so the checkpoint need not fit in memory."""
    start, target = time.perf_counter(), file_path(output)
    size_limit = None if max_size is None else parse_size(max_size, "--max-size")
    has_budget = max_error is not None or size_limit is not None
    for flag, value in (("--requests", requests), ("--lstm-inputs", lstm_inputs)):
        if value and not has_budget:
            raise InvalidRequest(f"{flag} means nothing without --max-error or --max-size. Leave it out.")
    if requests and lstm_inputs:
        raise InvalidRequest(
            "--lstm-inputs means nothing with --requests: the graph feeds them. Leave it out."
        )
    given = parse_requests(requests, ignore_fields)
    checkpoint = options.read(source)
    plan: BudgetPlan | OutputPlan | None = None
    if has_budget:
        require_output_path(
            target, [requests, *options.key_files, *(() if checkpoint.bundle else checkpoint.files)]
        )
        require_no_checkpoint(target)
    if given:
        from ragbag.accuracy.output_budget import plan_for_outputs

        plan = plan_for_outputs(checkpoint, options, given, max_error=max_error, max_size=size_limit)
        options = dataclasses.replace(options, dtype=plan.dtypes, dense=plan.dense)
        if not json:
            _print_output_plan(plan)
    elif has_budget:
        from ragbag.accuracy.budget import plan_within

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
    with progress_bar("converting") as progress:
        bundle = options.convert(checkpoint, target, progress=progress)
    report = _describe(checkpoint, bundle) | {"seconds": round(time.perf_counter() - start, 3)}
    report["warnings"] = load_warnings(checkpoint, options.choices)
    if plan is not None:
        report["plan"] = {"max_error": plan.max_error, **dataclasses.asdict(plan)}
    if json:
        print_json(report)
    else:
        _print(report)


def _describe(checkpoint: Checkpoint, bundle: Bundle) -> dict[str, Any]:
    stored = {table.tensor.identity: table.nbytes for table in checkpoint.tables.values()}
    sources = [source for named in checkpoint.components.values() for source in named.values()]
    # A bundle's graph is one of its components.
    original = source_graph(checkpoint).graph if checkpoint.program else None
    program_bytes = sum(layer.nbytes for layer in dense_layers(original).values()) if original else 0
    written = bundle.read_components(kind for kind in KINDS if kind != "keys")
    components = {
        kind: {name: view.describe_stored(component) for name, component in written.get(kind, {}).items()}
        for kind, view in VIEWS.items()
    }
    graph = graph_in(written)
    return {
        "output": str(bundle.path),
        "revision": bundle.revision,
        "bytes": bundle.nbytes,
        "source_bytes": sum(stored.values()) + sum(source.nbytes for source in sources) + program_bytes,
        "tables": {
            name: dataclasses.asdict(info) | {"tied_to": bundle.ties.get(name)}
            for name, info in bundle.tables.items()
        },
        "keys": describe_keys(checkpoint),
        "features": {name: dataclasses.asdict(feature) for name, feature in bundle.features.items()},
        **components,
        "dense": {name: dataclasses.asdict(each) for name, each in dense_layers(graph).items()}
        if graph
        else {},
        "recurrent": recurrent_layers(graph) if graph else {},
        "can_score": graph is not None,
        "graph_fault": fault_in(written),
        "assumed_pooling": [name for name, feature in bundle.features.items() if feature.pooling is None],
        "widened": _widened(checkpoint, bundle, components),
        "skipped": [dataclasses.asdict(entry) for entry in skipped_entries(checkpoint)],
    }


def _widened(checkpoint: Checkpoint, bundle: Bundle, components: dict[str, Any]) -> list[str]:
    """What was already rounded, and now has a wider format."""
    tables = [
        name
        for name, table in checkpoint.tables.items()
        if table.kept_dtype and DTYPES.index(bundle.tables[name].dtype) < DTYPES.index(table.kept_dtype)
    ]
    rounded = {name for name, source in checkpoint.weights.items() if source.quantized}
    entries = [item for named in components.values() for item in named.items()]
    return tables + [name for name, entry in entries if name in rounded and entry["dtype"] == "fp32"]


def _print_plan(plan: "BudgetPlan") -> None:
    print("The plan, and the relative L2 error of each format")
    _print_errors([(name, plan.dtypes[name], errors) for name, errors in plan.errors.items()])
    print(f"\nThe largest error is {format_error(plan.max_error)}.", *map(printable, plan.notes), sep="\n")
    print(flush=True)


def _print_output_plan(plan: "OutputPlan") -> None:
    print("The plan, and the relative L2 error of the outputs when one part alone has each format")
    _print_errors(
        [(name, plan.dtypes[name], errors) for name, errors in plan.errors.items()]
        + [(name, plan.dense[name], errors) for name, errors in plan.dense_errors.items()]
    )
    errors = ", ".join(f"{format_error(error)} in {quoted(name)}" for name, error in plan.outputs.items())
    print(f"\nThe whole plan's error is {errors}.", *map(printable, plan.notes), sep="\n")
    print(flush=True)


def _print_errors(parts: Sequence[tuple[str, str, Mapping[str, float]]]) -> None:
    formats = DTYPES[::-1]
    rows = [
        [name, chosen, *(format_error(errors[d]) if d in errors else "-" for d in formats)]
        for name, chosen, errors in parts
    ]
    print_table(["name", "chosen", *formats], rows, right=formats)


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
        [name, view.format_shape(entry), entry["dtype"], format_size(entry["nbytes"])]
        for kind, view in VIEWS.items()
        for name, entry in report[kind].items()
    ]
    rows += [
        [name, "recurrent", dtype, "-"]
        for name, dtype in report["recurrent"].items()
        if name not in report["lstms"] | report["grus"]
    ]
    rows += [
        [name, f"dense, {d['inputs']} to {d['outputs']}", d["dtype"], format_size(d["nbytes"])]
        for name, d in report["dense"].items()
    ]
    print_table(["name", "shape", "dtype", "size"], rows, right=["size"])
    print_keys(report["keys"])
    print(
        f"\nWrote {printable(report['output'])} in {report['seconds']:.1f} s: "
        f"{format_size(report['bytes'])}, from {format_size(report['source_bytes'])} of weights. "
        f"Revision {report['revision']}."
    )
    if report["graph_fault"]:
        print(printable(f"Warning: {left_out(report['graph_fault'])}"))
    for warning in report["warnings"]:
        print(printable(f"Warning: {warning}"))
    if report["assumed_pooling"] and not report["can_score"]:
        print(f"Sum pooling is assumed for {listed(report['assumed_pooling'], 4)}. Set it with --pooling.")
    if report["widened"]:
        print(
            f"Widening restores nothing: the source had already rounded {listed(report['widened'], 4)}. "
            "For more accuracy, convert the float checkpoint."
        )
    if report["skipped"]:
        print(f"Entries skipped: {len(report['skipped'])}. `ragbag inspect` lists them.")
