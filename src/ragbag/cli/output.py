"""Printing shared by the commands. Users' names are never read as markup or terminal codes."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from numpy.typing import NDArray
from rich.cells import cell_len

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def json_numbers(values: NDArray[Any]) -> Any:
    """Nested lists, with each float32's shortest decimals. JSON has no infinity or NaN, so those are text."""
    if values.dtype.kind != "f":
        return values.tolist()
    if values.ndim:
        return [json_numbers(item) for item in values]
    return float(str(values)) if math.isfinite(values) else str(values)


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()
) -> None:
    """Prints aligned columns, never cutting a cell. `right` names the columns of numbers."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for name, cell, width in zip(header, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if name in right else cell + padding)
        print("  ".join(cells).rstrip())
