"""A JSON list of keys, or a JSON object of keys and rows."""

import json
import re
from functools import partial
from typing import Any

from ragbag.core.errors import InvalidRequest
from ragbag.formats.keys.listing import KeyListing
from ragbag.formats.keys.spelling import are_integers, keys_from_text
from ragbag.formats.keys.values import checked_text, from_list, typed_rows

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[,\[\]{}]')
_SPACE = re.compile(r"\s*")


class JsonObject:
    """Keeps a key that appears twice, which a dict would hide."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        self.pairs = pairs

    def __repr__(self) -> str:
        return "{...}"


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=JsonObject)
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}). Save one list "
            "of keys, or one object of keys and rows, with json.dump."
        ) from None
    except (RecursionError, ValueError):
        raise InvalidRequest(
            "a value is nested too deeply, or has too many digits. Save a flat list of keys."
        ) from None


def from_json(value: Any, text: str) -> KeyListing:
    place = partial(_place, text)
    if isinstance(value, list):
        return from_list(value, place, "null")
    if not isinstance(value, JsonObject):
        raise InvalidRequest("it holds one value. Save a list of keys, or an object of keys and rows.")
    keys, rows = [key for key, _ in value.pairs], [row for _, row in value.pairs]
    # Beside keys that are numbers too, quoted numbers could as well be the keys of an inverted map.
    if set(map(type, rows)) == {str} and are_integers(rows) and not are_integers(keys):
        rows = list(map(int, rows))
    numbers = typed_rows(keys, rows, place)
    return KeyListing(keys_from_text(checked_text(keys, place), place), numbers, place)


def _place(text: str, index: int) -> str:
    """Finds an item of the outermost value again. Only an error needs this."""
    depth, commas, start = 0, -1, 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "[{") - (token[0] in "]}")
        commas += depth == 1 and (token[0] == "," or commas < 0)
        if commas == index:
            start = (_SPACE.match(text, token.end()) or token).end()
            break
    line = text.count("\n", 0, start) + 1
    return f"line {line} (entry {index + 1})"
