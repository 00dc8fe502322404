"""The safetensors container, which bundles use too.

The safetensors library maps its file and gives no offsets, so the header is read here.
"""

from dataclasses import dataclass
from typing import Any

from ragbag.core.errors import quoted
from ragbag.formats.extents import Damaged, Extent
from ragbag.formats.limits import MAX_AXES, PastLimit, load_json, require_few_tensors

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
LENGTH_BYTES = 8


@dataclass(frozen=True)
class Record:
    dtype: str
    shape: tuple[int, ...]
    data: Extent


@dataclass(frozen=True)
class Container:
    header: bytes
    metadata: dict[str, str]
    records: dict[str, Record]


def looks_like_container(head: bytes) -> bool:
    return head[LENGTH_BYTES:].lstrip().startswith(b"{") and head[4:LENGTH_BYTES] == bytes(4)


def read_container(file: Extent) -> Container:
    length = int.from_bytes(file.head(LENGTH_BYTES), "little")
    if length > MAX_HEADER_BYTES:
        raise Damaged(f"its header claims {length} bytes")
    header = file.part(LENGTH_BYTES, length, "its header").read()
    try:
        fields = load_json(header, _without_repeats)
    except ValueError:
        raise Damaged("its header is not valid JSON") from None
    metadata = fields.pop("__metadata__", None) or {}
    require_few_tensors(len(fields) // 2 if "ragbag.version" in metadata else len(fields))  # for its padding
    start = end = LENGTH_BYTES + length
    records = {}
    for key, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
        first, last = as_counts(field["data_offsets"])
        if start + first != end:
            raise Damaged(f"tensor {quoted(key)} does not start where the one before it ends")
        data = file.part(end, last - first, f"tensor {quoted(key)}")
        records[key] = Record(str(field["dtype"]), as_counts(field["shape"]), data)
        end += data.size
    if end != file.size:
        raise Damaged(f"{file.size - end} bytes follow its last tensor")
    return Container(header, dict(metadata), records)


def as_counts(values: Any) -> tuple[int, ...]:
    """Sizes, strides or offsets from a file."""
    if isinstance(values, list | tuple) and len(values) > MAX_AXES:
        raise PastLimit(f"has a tensor of over {MAX_AXES} axes")
    if not isinstance(values, list | tuple) or not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise Damaged("a size or offset is not a count")
    return tuple(values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise Damaged("its header names a tensor twice")
    return fields
