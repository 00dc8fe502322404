"""`ragbag convert`"""

import dataclasses
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ragbag.cli.options import RUN_FLAGS, Source, progress_bar, with_load_options
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.core.errors import listed
from ragbag.core.sizes import format_size
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.checkpoint import Checkpoint
from ragbag.runtime.loading import LoadOptions

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The bundle to write.")]


@with_load_options(without=RUN_FLAGS)
def convert(source: Source, output: Output, options: LoadOptions, json: JsonFlag = False) -> None:
    """Quantize a checkpoint into a bundle. It streams, so the checkpoint need not fit in memory."""
    start = time.perf_counter()
    checkpoint = options.read(source)
    with progress_bar("converting") as progress:
        bundle = options.convert(checkpoint, output, progress=progress)
    report = _describe(checkpoint, bundle) | {"seconds": round(time.perf_counter() - start, 3)}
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
        "skipped": [dataclasses.asdict(entry) for entry in checkpoint.skipped],
    }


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
    if report["skipped"]:
        print(f"Entries skipped: {len(report['skipped'])}. `ragbag inspect` lists them.")
