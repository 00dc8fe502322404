"""Parses JSON from anyone. A native scanner first bounds what the parser would build."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from ragbag.accuracy.records import without_repeats
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.kernels import _native
from ragbag.server.http.errors import TooLarge
from ragbag.wire.limits import MAX_REPEATS, Limits

MAX_DEPTH = 32
# Any float32, written out in full, is shorter.
_LONGEST_NUMBER = 400
# Open Inference takes four or five for each input.
_MAX_MEMBERS = 4 * MAX_REPEATS
_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "an integer"}


class Body(NamedTuple):
    data: bytes
    # The JSON comes first. Triton's raw tensors may follow it.
    text_size: int
    values: int
    has_negative_zero: bool

    def parse(self) -> Any:
        # Some writers spell a float's negative zero so, and as an integer it would lose its sign.
        decoder = _SIGNED_DECODER if self.has_negative_zero else _DECODER
        try:
            return decoder.decode(self.data[: self.text_size].decode().removeprefix("\ufeff"))
        except UnicodeDecodeError as error:
            fault = f"is not UTF-8 ({error.reason} at byte {error.start})"
        except json.JSONDecodeError as error:
            fault = f"is not valid JSON ({error.msg}: line {error.lineno}, column {error.colno})"
        raise InvalidRequest(f"the body {fault}. Send one JSON object, in UTF-8.")


_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_SIGNED_DECODER = json.JSONDecoder(
    object_pairs_hook=without_repeats, parse_int=lambda text: -0.0 if text == "-0" else int(text)
)


def measured(data: bytes, text_size: int | None, limits: Limits) -> Body:
    """It lets other threads run meanwhile."""
    if text_size is None:
        text_size = len(data)
    elif text_size > len(data):
        raise InvalidRequest(
            f"Inference-Header-Content-Length is {text_size}, but the body has {len(data)} bytes."
        )
    if not text_size:
        raise InvalidRequest("the body is empty. Send one JSON object.")
    if data.startswith(b"\x1f\x8b"):
        raise InvalidRequest('the body is compressed. Add the header "Content-Encoding: gzip".')
    if json.detect_encoding(data[:4]) not in ("utf-8", "utf-8-sig"):
        raise InvalidRequest("the body is not UTF-8, and looks like UTF-16 or UTF-32. Send it in UTF-8.")
    values, members, depth, longest, has_negative_zero = _native.measure_json(
        data, text_size, limits.max_keys, MAX_DEPTH
    )
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"the body is nested more than {MAX_DEPTH} deep, which no request needs.")
    if values > limits.max_keys:
        raise TooLarge(f"the body holds more than {limits.max_keys} values. Split it, or raise --max-ids.")
    if members > _MAX_MEMBERS:
        raise TooLarge(f"the body holds more than {_MAX_MEMBERS} names. Split it.")
    if longest > _LONGEST_NUMBER:
        raise InvalidRequest(
            f"the body is not JSON, or has a number of more than {_LONGEST_NUMBER} characters. "
            "Send one JSON object, with shorter numbers."
        )
    return Body(data, text_size, values + members, has_negative_zero)


def fields_of(value: Any, what: str, required: Collection[str], optional: Collection[str]) -> dict[str, Any]:
    """An object's fields. Null stands for one that is left out, and an unknown one is never ignored."""
    fields = {name: item for name, item in typed(value, what, dict).items() if item is not None}
    for name in fields:
        if name not in required and name not in optional:
            raise InvalidRequest(
                f"{what} has no field {quoted(name)}. It takes {listed([*required, *optional])}."
            )
    for name in required:
        if name not in fields:
            raise InvalidRequest(f"{what} lacks the field {quoted(name)}.")
    return fields


def typed(value: Any, what: str, kind: type) -> Any:
    if type(value) is not kind:
        given = _KINDS[type(value)] if type(value) in (dict, list, str) else json.dumps(value)
        raise InvalidRequest(f"{what} must be {_KINDS[kind]}, not {given}.")
    return value
