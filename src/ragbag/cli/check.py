"""`ragbag check`: what quantizing costs, against fp32 from the original checkpoint."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import ragbag
from ragbag.cli.connection import ModelName, Revision, Timeout, Tls, TlsCa, TlsCert, TlsKey
from ragbag.cli.measuring import (
    IgnoreFields,
    LstmInputs,
    max_error_option,
    parse_lstm_inputs,
    parse_requests,
    require_output_path,
)
from ragbag.cli.options import Source, with_load_options
from ragbag.cli.output import JsonFlag, print_json, print_table, printable
from ragbag.core.errors import InvalidRequest
from ragbag.formats.bundle.files import replacing
from ragbag.formats.bundle.targets import file_path, require_no_checkpoint
from ragbag.loading.options import LoadOptions

if TYPE_CHECKING:
    from ragbag.accuracy.report import Report

# The load flags that say how to read the source. The others say how to build a model.
_READING_FLAGS = ("tables", "root", "layout", "keys", "unknown_id")


@with_load_options()
def check(
    context: typer.Context,
    source: Source,
    options: LoadOptions,
    bundle: Annotated[Path | None, typer.Option(help="Check this bundle.", metavar="FILE")] = None,
    server: Annotated[str | None, typer.Option(help="Check the server there.", metavar="ADDRESS")] = None,
    max_error: Annotated[float | None, max_error_option("Exit 1 if any relative L2 error exceeds E.")] = None,
    requests: Annotated[
        Path | None,
        typer.Option(help="Real inputs as JSON Lines: those of score, or {feature: ids}.", metavar="FILE"),
    ] = None,
    ignore_fields: IgnoreFields = None,
    lstm_inputs: LstmInputs = None,
    seed: Annotated[int, typer.Option(help="Chooses the sampled inputs.", metavar="N")] = 0,
    html: Annotated[str | None, typer.Option(help="Also write a page with plots.", metavar="FILE")] = None,
    as_json: JsonFlag = False,
    model: ModelName = "",
    revision: Revision = None,
    timeout: Timeout = 30.0,
    tls: Tls = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Compare a dtype, a bundle or a live server with fp32. Exits 1 past --max-error or for another model."""
    from ragbag.accuracy import compare, page, summary

    feeders = parse_lstm_inputs(lstm_inputs)
    given = parse_requests(requests, ignore_fields)
    connection: dict[str, Any] = {"model": model, "revision": revision, "timeout": timeout, "tls": tls}
    connection |= {"tls_ca": tls_ca, "tls_cert": tls_cert, "tls_key": tls_key}
    if server is not None:
        building = [field.name for field in dataclasses.fields(options) if field.name not in _READING_FLAGS]
        _refuse(context, ["bundle", *building], "with --server, which has made that choice")
    else:
        _refuse(context, connection, "without --server")
    if bundle is not None:
        _refuse(context, ["dtype", "dense"], "with --bundle, whose formats are already chosen")
        options = dataclasses.replace(options, dtype=None, dense=None)
    page_path = None if html is None else file_path(html)
    if page_path is not None:
        require_output_path(page_path, [*options.read(source).files, *options.key_files, bundle, requests])
        require_no_checkpoint(page_path)

    with contextlib.ExitStack() as stack:
        target = bundle if server is None else stack.enter_context(ragbag.Client(server, **connection))
        report = compare.check_with(options, source, target, requests=given, lstm_inputs=feeders, seed=seed)

    passed, sentence = summary.verdict(report, max_error)
    if as_json:
        print_json({"passed": passed, "error_limit": max_error, **report.to_dict()})
    else:
        _print_report(report, sentence)
    if page_path is not None:
        content = page.render(report, max_error).encode()
        with replacing(page_path, len(content)) as descriptor, open(descriptor, "wb", closefd=False) as file:
            file.write(content)
    if not passed:
        raise typer.Exit(1)


def _refuse(context: typer.Context, flags: Iterable[str], reason: str) -> None:
    """Only what was typed is refused: a RAGBAG_* variable may be there for the server's sake."""
    for flag in flags:
        origin = context.get_parameter_source(flag)
        if origin is not None and origin.name == "COMMANDLINE":
            raise InvalidRequest(f"--{flag.replace('_', '-')} means nothing {reason}. Leave it out.")


def _print_report(report: "Report", sentence: str) -> None:
    from ragbag.accuracy import summary

    for section in summary.sections(report):
        print(section.title)
        print_table(section.header, section.rows, right=section.numeric)
        print()
    mismatches = [f"Mismatch: {mismatch}" for mismatch in report.mismatches]
    facts = summary.reference(report), summary.memory(report)
    for line in filter(None, (*report.notes, *facts, *mismatches, sentence)):
        print(printable(line))
