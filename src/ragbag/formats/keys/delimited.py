"""Splits a text file into cells: as CSV with any usual delimiter, or one key a line."""

import csv
import io
import re
from array import array
from collections import Counter
from itertools import islice

from ragbag.core.errors import InvalidRequest
from ragbag.formats.keys.columns import ROW, from_columns
from ragbag.formats.keys.lines import from_lines
from ragbag.formats.keys.listing import KeyListing

_DELIMITERS = "\t;,| "
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 200, 1 << 16
_EXCEL_HINT = re.compile(r"sep=.\n")


def from_text(text: str, table_rows: int, *, is_csv: bool) -> KeyListing:
    """`is_csv` is what the file's name says. Other files are tables only if they have a column of numbers."""
    skipped = int(bool(_EXCEL_HINT.match(text)))
    text = text[len("sep=;\n") * skipped :]
    delimiter = _delimiter(text[:_SAMPLE_CHARACTERS], is_csv)
    if delimiter is None:
        lines = list(map(str.strip, text.split("\n")))
        # A vocabulary may have a quotation mark for a key, so only a CSV file's are taken as quoting.
        if '"' in text and (is_csv or all(line[0] == line[-1] == '"' for line in lines if line)):
            lines = list(map(_unquoted, lines))
        return from_lines(lines, lambda at: f"line {at + skipped + 1}", table_rows)
    columns, numbers = _columns(text, delimiter, skipped)
    if len(columns) == 1:
        return from_lines(columns[0], lambda at: f"line {numbers[at]}", table_rows)
    return from_columns(columns, lambda at: f"line {numbers[at]}", table_rows)


def _unquoted(line: str) -> str:
    return line[1:-1].replace('""', '"') if len(line) > 1 and line[0] == line[-1] == '"' else line


def _sample(text: str, delimiter: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS]), delimiter=delimiter, skipinitialspace=True)
    records = ([cell.strip() for cell in record] for record in reader)
    return list(islice(filter(any, records), _SAMPLE_LINES))


def _usual_width(records: list[list[str]]) -> int:
    widths = Counter(map(len, records))
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _delimiter(text: str, is_csv: bool) -> str | None:
    fallback = None
    for delimiter in _DELIMITERS:
        records = _sample(text, delimiter)
        if (width := _usual_width(records)) == 1:
            continue
        columns = list(zip(*(record for record in records if len(record) == width), strict=True))
        has_numbers = any(
            2 * sum(bool(re.fullmatch(ROW, cell)) for cell in column) >= len(column) for column in columns
        )
        if delimiter in "| ":
            # Keys such as "Rocky 2" and "store|12" hold these too, and then a part repeats.
            is_table = all(len(record) == width for record in records) and all(
                len(set(column)) == len(column) for column in columns
            )
            has_numbers = has_numbers and is_table and (width == 2 or delimiter == "|")
        elif is_csv or delimiter == "\t":
            fallback = fallback or delimiter
        if has_numbers:
            return delimiter
    return fallback


def _columns(text: str, delimiter: str, skipped: int) -> tuple[list[list[str]], "array[int]"]:
    """The columns that are not empty, and the line of each record. Titles and empty lines are dropped."""
    width = _usual_width(_sample(text, delimiter))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=False)
    cells: list[str] = []
    numbers = array("q")
    line = skipped + 1
    try:
        for record in reader:
            if len(record) == width and any(record):
                cells += record
                numbers.append(line)
            elif any(map(str.strip, record)) and (cells or _could_be_data(record)):
                if len(record) < width or any(map(str.strip, record[width:])):
                    raise InvalidRequest(
                        f"line {line} has {len(record)} fields, but most lines have {width}. Each line needs "
                        "a key and its row, and a key that holds the delimiter needs quotation marks."
                    )
                cells += record[:width]
                numbers.append(line)
            line = reader.line_num + skipped + 1
    except csv.Error as error:
        raise InvalidRequest(f"line {line} is not valid CSV ({error}). Close its quotation marks.") from None
    columns = [list(map(str.strip, cells[at::width])) for at in range(width)]
    columns = [column for column in columns if any(column)]
    titles = _titles(columns)
    return [column[titles:] for column in columns] if titles else columns, numbers[titles:]


def _could_be_data(record: list[str]) -> bool:
    """Of a line above the table, which is otherwise a title or a comment."""
    return len(record) > 1 and any(re.fullmatch(ROW, cell.strip()) for cell in record)


def _titles(columns: list[list[str]]) -> int:
    """How many lines a spreadsheet has above the header, each with text in its first cell alone."""
    if len(columns) < 2:
        return 0
    count = next(at for at, rest in enumerate(zip(*columns[1:], strict=True)) if any(rest))
    return 0 if _could_be_data([column[count] for column in columns]) else count
