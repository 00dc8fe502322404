"""`ragbag inspect`"""

import dataclasses
from collections import Counter
from typing import Annotated, Any

import typer

from ragbag.cli import graph
from ragbag.cli.components import VIEWS
from ragbag.cli.keys import describe_keys, print_keys
from ragbag.cli.options import RUN_FLAGS, Source, with_load_options
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.cluster.report import PLAN_HEADER, PLAN_NUMBERS, plan_report, plan_rows
from ragbag.core.description import DTYPES
from ragbag.core.errors import listed
from ragbag.core.sizes import format_size
from ragbag.formats.blocks import table_info
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.names import assign
from ragbag.loading.graphs import skipped_entries, source_graph
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import Choices, choose_dtypes, choose_features, load_warnings, recorded_features

# More skipped entries than this with one reason share a line.
_LISTED_SKIPS = 5

Shards = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Show how N shards would divide the tables.")
]


@with_load_options(without=(*RUN_FLAGS, "threads"))
def inspect(source: Source, options: LoadOptions, shards: Shards = None, json: JsonFlag = False) -> None:
    """List a checkpoint's tables, keys, layers and graph, and what is skipped or assumed. Reads no rows."""
    checkpoint = options.read(source)
    report = {"source": str(source), **_describe(checkpoint, options.choices)}
    if shards:
        report["shards"] = plan_report(checkpoint, options.choices, shards)
    if json:
        print_json(report)
        return
    if report["graph"] and not report["graph"]["fault"]:
        # A score follows the graph, so an assumed pooling would only mislead.
        for feature in report["features"].values():
            if feature["pooling_assumed"]:
                feature |= {"pooling": "-", "pooling_assumed": False}
    revision = f", revision {report['revision']}" if report["revision"] else ""
    print(printable(f"{source}: {report['form']}{revision}"))
    _print_tables(report)
    print_keys(report["keys"])
    _print_features(report)
    for kind, view in VIEWS.items():
        view.print_sources(report[kind])
    graph.print_source(report["graph"])
    _print_skipped(report)
    _print_assumptions(report)
    for warning in report["warnings"]:
        print(printable(f"Warning: {warning}"))
    if shards:
        print()
        print_table(PLAN_HEADER, plan_rows(report["shards"]), right=PLAN_NUMBERS)


def _describe(checkpoint: Checkpoint, choices: Choices) -> dict[str, Any]:
    table_dtypes, dtypes = choose_dtypes(checkpoint, choices.dtype)
    features = choose_features(checkpoint, choices)
    padded = assign(choices.padding_id, features, "padding_id", recorded_features(checkpoint, choices))
    owners: dict[object, str] = {}
    tables = {}
    for name, table in checkpoint.tables.items():
        owner = owners.setdefault(table.tensor.identity, name)
        tables[name] = {
            "key": table.key,
            "rows": table.rows,
            "dim": table.dim,
            "stored_dtype": table.stored_dtype,
            "stored_bytes": table.nbytes,
            "dtype": table_dtypes[name],
            "bytes": {dtype: table_info(dtype, table.rows, table.dim).nbytes for dtype in DTYPES},
            "tied_to": None if owner == name else owner,
            "may_be_dense": table.may_be_dense,
        }
    components = {
        kind: {
            name: view.describe_source(source, dtypes.get(name, "fp32"))
            for name, source in checkpoint.components.get(kind, {}).items()
        }
        for kind, view in VIEWS.items()
    }
    described = {}
    for name, feature in features.items():
        is_unrecorded = not checkpoint.tables[feature.table].records_padding and feature.table not in padded
        described[name] = {
            "table": feature.table,
            "pooling": feature.pooling or "sum",
            "pooling_assumed": feature.pooling is None,
            "padding_id": feature.padding_id,
            "padding_assumed": is_unrecorded and feature.padding_id is None and name not in padded,
        }
    return {
        "form": checkpoint.form,
        "revision": checkpoint.bundle and checkpoint.bundle.revision,
        "tables": tables,
        "keys": describe_keys(checkpoint),
        "features": described,
        **components,
        "graph": graph.describe_source(source_graph(checkpoint), choices.dense, dtypes, checkpoint.keys),
        "warnings": load_warnings(checkpoint, choices),
        "skipped": [dataclasses.asdict(entry) for entry in skipped_entries(checkpoint)],
    }


def _settings(feature: dict[str, Any]) -> list[str]:
    padding = "none" if feature["padding_id"] is None else str(feature["padding_id"])
    return [feature["pooling"] + "?" * feature["pooling_assumed"], padding + "?" * feature["padding_assumed"]]


def _print_tables(report: dict[str, Any]) -> None:
    rows, totals = [], [0] * (1 + len(DTYPES))
    for name, table in report["tables"].items():
        sizes = [table["stored_bytes"], *table["bytes"].values()]
        if table["tied_to"] is None:
            totals = [total + size for total, size in zip(totals, sizes, strict=True)]
        shown = ["tied"] * len(sizes) if table["tied_to"] else [format_size(size) for size in sizes]
        shape = [f"{table['rows']:,}", table["dim"]]
        rows.append(
            [
                name + "?" * table["may_be_dense"],
                *shape,
                table["stored_dtype"],
                *shown,
                table["dtype"],
                *_settings(report["features"][name]),
            ]
        )
    if len(rows) > 1:
        rows.append(["total", "", "", "", *map(format_size, totals), "", "", ""])
    if rows:
        print()
        header = ["table", "rows", "dim", "stored", "size", *DTYPES, "loads as", "pooling", "padding"]
        print_table(header, rows, right=["rows", "dim", "size", *DTYPES])
    for name, table in report["tables"].items():
        if table["tied_to"]:
            print(printable(f"{name} is tied to {table['tied_to']}, and at one dtype they are stored once."))


def _print_features(report: dict[str, Any]) -> None:
    extra = {name: feature for name, feature in report["features"].items() if name not in report["tables"]}
    if extra:
        print()
        rows = ([name, feature["table"], *_settings(feature)] for name, feature in extra.items())
        print_table(["feature", "table", "pooling", "padding"], rows)


def _print_skipped(report: dict[str, Any]) -> None:
    counts = Counter(entry["reason"] for entry in report["skipped"])
    rows, grouped = [], set()
    for entry in report["skipped"]:
        key, reason = entry["key"], entry["reason"]
        if counts[reason] <= _LISTED_SKIPS:
            rows.append([key, " × ".join(map(str, entry["shape"] or ())), reason])
        elif reason not in grouped:
            grouped.add(reason)
            rows.append([f"{key} and {counts[reason] - 1:,} more", "", reason])
    if rows:
        print()
        print_table(["skipped", "shape", "reason"], rows)
    if grouped:
        print("--json lists every skipped entry.")


def _print_assumptions(report: dict[str, Any]) -> None:
    notes = []
    if dense := [name for name, table in report["tables"].items() if table["may_be_dense"]]:
        notes.append(
            f"? Doubtful tables, which may be dense layers without a bias: {listed(dense, 4)}. Name the real "
            "ones with --tables."
        )
    for field, assumed, flag in (
        ("pooling", "sum pooling", "--pooling mean, or --pooling NAME=mean"),
        ("padding", "no padding id", "--padding-id 0, or --padding-id NAME=0"),
    ):
        if names := [name for name, feature in report["features"].items() if feature[f"{field}_assumed"]]:
            notes.append(f"? Assumed, not recorded: {assumed} for {listed(names, 4)}. Set it with {flag}.")
    if notes:
        print("", *notes, sep="\n")
