"""How much structure a file may have. A few kilobytes can describe more than any machine holds or visits.

docs/checkpoints.md states these limits.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

MAX_DEPTH = 5_000
MAX_JSON_DEPTH = 200
MAX_OBJECTS = 5_000_000
MAX_JSON_VALUES = 10_000_000
MAX_TENSORS = 250_000
# The tensors of any rank, and the containers and objects that are searched for them.
MAX_SEARCHED = 1_000_000
MAX_AXES = 64
MAX_KEY_LENGTH = 4_096
# Each of these is what any source gets, and what each unit of its size adds.
_STEPS, _STEPS_A_BYTE = 3_000_000, 10
_VISITS, _VISITS_A_STEP = 500_000, 2
_UNPACKED_BYTES, _UNPACKED_A_BYTE = 1 << 28, 1_100
_TABLE_BYTES, _TABLE_BYTES_A_BYTE = 1 << 28, 16

_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'[]{},"'))


class PastLimit(Exception):
    """What a source does too much of, as a verb phrase. `reading` adds its name and the remedy."""


def too_deep(limit: int = MAX_DEPTH) -> PastLimit:
    return PastLimit(f"nests its values over {limit:,} deep")


def require_few_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise PastLimit(f"has over {MAX_TENSORS:,} tensors or records")


class Allowance:
    """The work that one source may cause, over all of its files and records.

    Parsing is bounded by the bytes on disk, since compressed or overlapping records could multiply it.
    Visiting is bounded by the parsing, since shared containers could multiply that.
    """

    def __init__(self, *, is_limited: bool = True) -> None:
        self._slack = 0 if is_limited else math.inf
        self._stored = self._unpacked = self._steps = self._objects = self._visits = 0

    def add_file(self, size: int) -> None:
        self._stored += size

    def parse(self, steps: int, objects: int = 0) -> None:
        self._steps += steps
        self._objects += objects
        if self._objects > MAX_OBJECTS + self._slack:
            raise PastLimit(f"has over {MAX_OBJECTS:,} containers and objects")
        if self._steps > (limit := _STEPS + _STEPS_A_BYTE * self._stored + self._slack):
            raise PastLimit(f"takes over {limit:,} steps to parse, which is too many for its size")

    def visit(self, count: int = 1) -> None:
        self._visits += count
        if self._visits > _VISITS + _VISITS_A_STEP * self._steps + self._slack:
            raise PastLimit(f"repeats its shared values over {_VISITS:,} times")

    def unpack(self, size: int) -> None:
        self._unpacked += size
        if self._unpacked > (limit := _UNPACKED_BYTES + _UNPACKED_A_BYTE * self._stored + self._slack):
            raise PastLimit(f"unpacks to over {limit:,} bytes, which is too many for its size")

    def require_stored(self, size: int) -> None:
        """`size` is that of the weights to load. Views can show the same bytes any number of times."""
        held = self._stored + self._unpacked
        if size > _TABLE_BYTES + _TABLE_BYTES_A_BYTE * held + self._slack:
            raise PastLimit(f"repeats its {held:,} bytes as {size:,} bytes of weights")


_allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


@contextmanager
def limited() -> Iterator[Allowance]:
    token = _allowance.set(fresh := Allowance())
    try:
        yield fresh
    finally:
        _allowance.reset(token)


def allowance() -> Allowance:
    """That of the checkpoint which this thread is reading. What is already in memory has no limit."""
    return _allowance.get() or Allowance(is_limited=False)


def load_json(text: bytes | str, pairs: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
    """Counts before it parses, since two bytes of JSON can take sixty in memory."""
    text = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "surrogatepass")
    unescaped = text.encode(errors="surrogatepass").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_PUNCTUATION), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opens, closes = ((marks == ord(a)) | (marks == ord(b)) for a, b in ("[{", "]}"))
    objects = int(np.count_nonzero(opens))
    values = objects + int(np.count_nonzero(marks == ord(",")))
    if values > MAX_JSON_VALUES:
        raise PastLimit(f"has over {MAX_JSON_VALUES:,} values in one piece of JSON")
    # An int16 passes the limit before it can wrap upward, and JSON that closes too often does not parse.
    if np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int16).max(initial=0) > MAX_JSON_DEPTH:
        raise too_deep(MAX_JSON_DEPTH)
    allowance().parse(values + len(text) // 100, objects)
    return json.loads(text, object_pairs_hook=pairs)
