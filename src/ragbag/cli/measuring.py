"""What `check` and `convert` share, as both measure error."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ragbag.accuracy.records import Requests, ignoring
from ragbag.cli.options import parse_per_name
from ragbag.core.errors import InvalidRequest, quoted

LstmInputs = Annotated[
    list[str] | None,
    typer.Option(
        help="What feeds the LSTMs and GRUs, as FEATURE or LAYER=FEATURE. Default: one whose width fits.",
        metavar="FEATURE",
    ),
]
IgnoreFields = Annotated[
    list[str] | None,
    typer.Option(help="Fields of the requests that are no inputs, such as ts,label.", metavar="NAMES"),
]


def parse_requests(path: Path | None, ignore_fields: list[str] | None) -> Requests | None:
    if not ignore_fields:
        return path
    return ignoring(path, [name.strip() for text in ignore_fields for name in text.split(",")])


def parse_lstm_inputs(texts: list[str] | None) -> object:
    return parse_per_name("--lstm-inputs", texts) if texts else None


def max_error_option(help_text: str) -> Any:
    return typer.Option(help=help_text, metavar="E", callback=_error_limit)


def require_output_path(output: Path, inputs: Iterable[Path | None]) -> None:
    """Fails before the slow work, and before an input is lost."""
    if os.path.isdir(output) or not os.path.isdir(output.parent):
        raise InvalidRequest(f"cannot write {quoted(output)}. Give a file's name, in a folder that exists.")
    existing = [path for path in inputs if path and os.path.exists(path)]
    if os.path.exists(output) and any(map(output.samefile, existing)):
        raise InvalidRequest(f"{quoted(output)} is an input, which would be lost. Write to another file.")


def _error_limit(value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise InvalidRequest(f"--max-error is {value}, but must be 0 or more. For 1%, give 0.01.")
    return value
