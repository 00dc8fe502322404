"""Reads a user's requests: JSON Lines, or a JSON array, of `{feature: ids}`."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ragbag.core.arrays import Ints, as_ints, is_array
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.core.ragged import Ragged
from ragbag.core.sizes import format_size
from ragbag.core.validation import check_ids

Requests: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MAX_FILE_BYTES = 256_000_000
_EXAMPLE = '{"item": [3, 1, 4], "user": 7}'
# Commas between records are optional, and so is a record separator or the byte order mark of a joined file.
_GAP = re.compile(r"[\s,\x1e\ufeff]*")
_DIGITS = re.compile(r"-?[0-9]{1,20}")


def read_requests(requests: Requests, model: Description) -> dict[str, Ragged]:
    """All the bags of each feature that the requests name."""
    if isinstance(requests, str | os.PathLike):
        origin = quoted(os.fspath(requests))
        records = _records(_read_text(requests, origin), origin)
    elif isinstance(requests, Iterable) and not isinstance(requests, bytes):
        origin = "requests"
        given = [requests] if isinstance(requests, Mapping) else requests
        records = ((f"requests[{position}]", record) for position, record in enumerate(given))
    else:
        raise InvalidRequest(f"requests must be a path or a list of mappings, not {type(requests).__name__}.")
    bags: dict[str, list[Ints]] = {}
    for place, record in records:
        try:
            for feature, found in _bags(record, model):
                bags.setdefault(feature, []).extend(found)
        except RagbagError as error:
            raise type(error)(f"{place}: {error}") from None
    joined = {
        feature: Ragged(np.concatenate(found), lengths=[len(bag) for bag in found])
        for feature, found in bags.items()
        if any(map(len, found))
    }
    if not joined:
        raise InvalidRequest(f"{origin} holds no ids. Give one request a line, such as {_EXAMPLE}.")
    return joined


def _read_text(path: str | os.PathLike[str], origin: str) -> str:
    try:
        with open(path, "rb") as file:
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


def _records(text: str, origin: str) -> Iterator[tuple[str, Any]]:
    """Each value at the top of the text or of an array there, with the line on which it starts."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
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
                f"A request looks like {_EXAMPLE}."
            ) from None
        except InvalidRequest as error:
            raise InvalidRequest(f"{place}: {error}") from None
        except (RecursionError, ValueError):
            raise InvalidRequest(f"{place}: a value is nested too deeply, or has too many digits.") from None
        yield place, record
    if items is not None:
        raise InvalidRequest(f"{origin}, line {line}: the array is never closed. Was the file cut short?")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise InvalidRequest(f"{quoted(key)} appears twice. Keep one.")
        record[key] = value
    return record


def _bags(record: Any, model: Description) -> Iterator[tuple[str, list[Ints]]]:
    if not isinstance(record, Mapping):
        raise InvalidRequest(f"a request must be an object such as {_EXAMPLE}, not {quoted(record)}.")
    values = {feature: _plain(value) for feature, value in record.items()}
    # As in `lookup`, a flat list beside a list of bags has one id a bag. Otherwise it is one bag.
    is_batch = any(isinstance(value, list) and list in map(type, value) for value in values.values())
    for feature, value in values.items():
        model.feature(feature)
        if value is not None:
            entries = value if is_batch and isinstance(value, list) else [value]
            found = [_ids(entry, feature) for entry in entries if entry is not None]
            if found:
                check_ids(np.concatenate(found), feature, model)
            yield feature, found


def _plain(value: Any, depth: int = 2) -> Any:
    if isinstance(value, Ragged):
        if value.weights is not None:
            raise InvalidRequest("a check takes no weights. Leave them out.")
        return [bag.tolist() for bag in np.split(value.values, np.cumsum(value.lengths))[:-1]]
    if is_array(value):
        return value.tolist()
    if depth and isinstance(value, list | tuple | range):
        return [item if type(item) is int else _plain(item, depth - 1) for item in value]
    return value


def _ids(bag: Any, feature: str) -> Ints:
    ids = [
        item if type(item) is int else _id(item, feature) for item in (bag if type(bag) is list else [bag])
    ]
    return as_ints(ids, f"the ids of {quoted(feature)}")


def _id(item: Any, feature: str) -> int:
    # pandas writes 3.0 in a column that has gaps; protobuf and BigQuery write 64-bit integers as "3".
    if (type(item) is float and item.is_integer()) or (type(item) is str and _DIGITS.fullmatch(item.strip())):
        return int(item)
    shown = json.dumps(item) if item is None or type(item) in (bool, float) else quoted(item)
    raise InvalidRequest(f"feature {quoted(feature)}: {shown} is not an id. Ids are whole row numbers.")
