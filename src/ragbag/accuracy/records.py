"""The records of a request file, JSON Lines or a JSON array, each with the place that errors name."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from ragbag.core.errors import InvalidRequest, NotFound, quoted
from ragbag.core.sizes import format_size
from ragbag.formats.names import patterns_of


@dataclass(frozen=True)
class _Ignoring:
    requests: "Requests"
    fields: frozenset[str]


Requests: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]] | _Ignoring

MAX_FILE_BYTES = 256_000_000
# Commas between records are optional, and so is a record separator or the byte order mark of a joined file.
_GAP = re.compile(r"[\s,\x1e\ufeff]*")


class Records(NamedTuple):
    origin: str
    # Each record after its place, such as a file's name and a line.
    placed: Iterable[tuple[str, Any]]


def ignoring(requests: Requests | None, fields: object) -> Requests | None:
    """The same requests, to be read without those fields."""
    if not (names := patterns_of(fields, "ignore_fields")):
        return requests
    if requests is None:
        raise InvalidRequest("ignore_fields= (--ignore-fields) means nothing without requests. Leave it out.")
    return _Ignoring(requests, frozenset(names))


def read_records(requests: Requests | Records, example: str) -> Records:
    """A file is parsed as its records are taken. `example` is a record to show after a syntax error."""
    if isinstance(requests, Records):
        return requests
    if isinstance(requests, _Ignoring):
        origin, placed = read_records(requests.requests, example)
        return Records(origin, ((place, _without(record, requests.fields)) for place, record in placed))
    if isinstance(requests, str | os.PathLike):
        origin = quoted(os.fspath(requests))
        return Records(origin, _records(_read_text(requests, origin), origin, example))
    if isinstance(requests, Iterable) and not isinstance(requests, bytes):
        given = [requests] if isinstance(requests, Mapping) else requests
        return Records("requests", ((f"requests[{at}]", record) for at, record in enumerate(given)))
    raise InvalidRequest(f"requests must be a path or a list of mappings, not {type(requests).__name__}.")


def read_standard_input(example: str) -> Records:
    origin = "standard input"
    return Records(origin, _records(_read_text(0, origin), origin, example))


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts a request's place before its refusal."""
    try:
        yield
    except (InvalidRequest, NotFound) as error:
        raise type(error)(f"{place}: {error}") from None


def _without(record: Any, fields: frozenset[str], parts: tuple[str, ...] = ("inputs", "shared")) -> Any:
    if not isinstance(record, Mapping):
        return record
    return {
        name: _without(value, fields, ()) if name in parts else value
        for name, value in record.items()
        if name not in fields
    }


def _read_text(path: str | os.PathLike[str] | int, origin: str) -> str:
    try:
        with open(path, "rb", closefd=not isinstance(path, int)) as file:
            if file.peek(2)[:2] == b"\x1f\x8b":
                with gzip.open(file) as unpacked:
                    data = unpacked.read(MAX_FILE_BYTES + 1)
            else:
                data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidRequest(f"cannot read {origin}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequest(f"{origin} is over {format_size(MAX_FILE_BYTES)}. Give a sample of its lines.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8":
            raise InvalidRequest(
                f"{origin} is not valid {encoding} ({error.reason}). Save it as UTF-8."
            ) from None
        # Only names can hold such bytes, and a name that is misread matches no feature.
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def _records(text: str, origin: str, example: str) -> Iterator[tuple[str, Any]]:
    """Each value at the top of the text or of an array there, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=without_repeats)
    position, counted, line = 0, 0, 1
    items: int | None = None  # how many the open array has had
    while True:
        gap = _GAP.match(text, position)
        position = gap.end() if gap else position
        line += text.count("\n", counted, position)
        counted = position
        if position == len(text):
            break
        if text[position] == ("[" if items is None else "]"):
            items = 0 if items is None else None
            position += 1
            continue
        place = f"{origin}, line {line}"
        if items is not None:
            items += 1
            place += f" (request {items})"
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise InvalidRequest(
                f"{place}: this is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno}). "
                f"A request looks like {example}."
            ) from None
        except InvalidRequest as error:
            raise InvalidRequest(f"{place}: {error}") from None
        except (RecursionError, ValueError):
            raise InvalidRequest(f"{place}: a value is nested too deeply, or has too many digits.") from None
        yield place, record
    if items is not None:
        raise InvalidRequest(f"{origin}, line {line}: the array is never closed. Was the file cut short?")


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise InvalidRequest(f"{quoted(key)} appears twice. Keep one.")
        record[key] = value
    return record
