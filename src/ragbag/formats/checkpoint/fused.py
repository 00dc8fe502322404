"""Tables stored as bytes: TorchRec's fused and split rows, and the rows of torch's prepack operators."""

import dataclasses
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from ragbag.core.arrays import Bytes
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.formats.checkpoint.drop_ins import Rows
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.packed import FLOAT_ROWS, Packed, join_rows
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable
from ragbag.kernels.table import row_bytes

LAYOUTS = ("int8", "int4", "fp16", "fp32", "int8_prepack", "int4_prepack")

# FBGEMM's SparseType codes.
_TYPE_CODES = {0: "fp32", 1: "fp16", 2: "int8", 3: "int4"}
_ALIGNMENT = 16
_COLLECTION = re.compile(r"(.*\.|)(?:embedding_bags|embeddings)\.[^.]+\.weight", re.DOTALL)
_KERNEL = re.compile(r"(.*\.|)tbes\.(\d+)\.D_offsets", re.DOTALL)
_REMAPPING = re.compile(r"(.*\.|)tbes\.\d+\.index_remapping(s_array|_hash_table)", re.DOTALL)
_NEEDS_LAYOUT = 'Give each one\'s type and dim, as in layout={"NAME": "int8:16"} or --layout NAME=int8:16.'


@dataclass(frozen=True)
class Layout:
    kind: str
    dim: int

    @classmethod
    def parse(cls, text: object) -> "Layout":
        match = re.fullmatch(r"(\w+):([1-9][0-9]{0,8})", text) if isinstance(text, str) else None
        if not match or match[1] not in LAYOUTS:
            raise InvalidRequest(
                f"layout is {quoted(text)}, but must be TYPE:DIM, such as int8:16. "
                f"The types are {', '.join(LAYOUTS)}. "
                "For an LSTM or a GRU, it is unidirectional or bidirectional."
            )
        return cls(match[1], int(match[2]))

    @property
    def format(self) -> str:
        return self.kind.removesuffix("_prepack")

    @property
    def code_bytes(self) -> int:
        return {"int8": self.dim, "int4": (self.dim + 1) // 2}.get(self.format) or row_bytes(
            self.format, self.dim
        )

    def fits(self, width: int) -> bool:
        if self.kind != self.format:
            return width == row_bytes(self.format, self.dim)
        used = self.code_bytes + (0 if self.kind in FLOAT_ROWS else 4)
        return width in (used, -(-used // _ALIGNMENT) * _ALIGNMENT)


class Fused(Packed):
    def __init__(self, data: Tensor, layout: Layout, scales: tuple[Tensor, Tensor] | None = None) -> None:
        self._data, self._layout, self._scales = data, layout, scales
        self.shape, self.format = (data.shape[0], layout.dim), layout.format
        self.dtype = f"{layout.format}_split" if scales else f"{layout.format}_fused"

    @property
    def identity(self) -> Hashable:
        return self._data.identity, self._layout, *(tensor.identity for tensor in self._scales or ())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self._data, *(self._scales or ())))

    def fill(self, start: int, out: Bytes) -> None:
        stop, used = start + len(out), self._layout.code_bytes
        rows = self._data.raw(start, stop)
        if self._layout.kind not in ("int8", "int4"):
            out[:] = rows[:, : out.shape[1]]
        elif self._scales:
            scale, bias = (_halves(tensor, start, stop) for tensor in self._scales)
            join_rows(out, self.format, rows[:, :used], scale, bias)
        else:
            head = rows[:, :4].copy().view("<f2")
            join_rows(out, self.format, rows[:, 4 : 4 + used], head[:, 0], head[:, 1])
        if self.format == "int4" and self._layout.dim % 2:
            out[:, used - 1] &= 15


def _halves(tensor: Tensor, start: int, stop: int) -> Bytes:
    rows = tensor.raw(start, stop)
    return rows.copy().view("<f2") if tensor.dtype == "uint8" else rows


def is_byte_matrix(entry: Entry) -> bool:
    value = entry.value
    return (
        isinstance(value, Tensor)
        and value.dtype == "uint8"
        and len(value.shape) == 2
        and 0 not in value.shape
    )


def decode(entries: Sequence[Entry], given: Mapping[str, Layout]) -> list[Entry]:
    """Turns byte matrices into tables. `given` holds the layouts that the user stated, by path."""
    tensors = {(entry.root, entry.key): entry.value for entry in entries if isinstance(entry.value, Tensor)}
    recorded = _recorded_layouts(entries, tensors)
    pruned = {
        (root, match[1])
        for (root, key), t in tensors.items()
        if (match := _REMAPPING.fullmatch(key)) and t.nbytes
    }
    decoded = []
    absorbed: set[tuple[tuple[str, ...], str]] = set()
    for entry in entries:
        if is_byte_matrix(entry) and not entry.skip_reason:
            keys = [(entry.root, f"{entry.key}_q{part}") for part in ("scale", "bias")]
            scales = (tensors[keys[0]], tensors[keys[1]]) if all(key in tensors for key in keys) else None
            absorbed.update(keys if scales else ())
            layout = given.get(entry.path) or recorded.get(entry.path)
            collection = _COLLECTION.fullmatch(entry.key)
            if collection and (entry.root, collection[1]) in pruned:
                fault = "is in a pruned collection, whose ids are not row numbers"
                entry = dataclasses.replace(
                    entry, value=Unreadable(entry.value.shape, "float32", fault, "Save it unpruned.")
                )
            elif isinstance(entry.value, Rows):
                entry = dataclasses.replace(entry, value=_decode_own(entry.value, layout))
            elif layout or scales or collection:
                entry = dataclasses.replace(entry, value=_decode(entry.value, layout, scales))
        decoded.append(entry)
    return [entry for entry in decoded if (entry.root, entry.key) not in absorbed]


def _decode_own(rows: Rows, stated: Layout | None) -> Tensor:
    """ragbag's rows are laid out as those of torch's prepack operators."""
    dim = stated.dim if stated else rows.dim
    if stated and stated.format != rows.format:
        fault = f"holds {rows.format} rows, not {stated.format}"
        return Unreadable(rows.shape, "float32", fault, "Leave layout out.")
    kind = rows.format if rows.format in FLOAT_ROWS else f"{rows.format}_prepack"
    return _decode(rows, Layout(kind, dim) if dim and dim > 0 else None, None)


def _decode(data: Tensor, layout: Layout | None, scales: tuple[Tensor, Tensor] | None) -> Tensor:
    rows, width = data.shape
    if isinstance(data, Unreadable):
        return Unreadable(data.shape, "float32", data.fault, data.remedy)
    if layout is None:
        fault = "holds quantized rows whose type and dim the file does not record"
    elif scales:
        is_valid = all(
            s.shape[:1] == (rows,) and s.nbytes == 2 * rows and s.dtype in ("float16", "uint8")
            for s in scales
        )
        if is_valid and layout.kind in ("int8", "int4") and layout.code_bytes == width:
            return Fused(data, layout, scales)
        fault = (
            f"has {width} bytes of codes a row and separate scales, which is not {layout.kind}:{layout.dim}"
        )
    elif layout.fits(width):
        return Fused(data, layout)
    else:
        fault = f"has {width} bytes a row, which is not {layout.kind}:{layout.dim}"
    return Unreadable(data.shape, "float32", fault, _NEEDS_LAYOUT)


def _recorded_layouts(
    entries: Sequence[Entry], tensors: Mapping[tuple[tuple[str, ...], str], Tensor]
) -> dict[str, Layout]:
    """TorchRec's kernels list rows, type and dim for each feature, but no names.

    A table takes a layout only if it is the one listed layout that fits its shape.
    """
    listed: dict[tuple[tuple[str, ...], str], set[tuple[int, Layout]]] = {}
    for (root, key), offsets in tensors.items():
        if match := _KERNEL.fullmatch(key):
            rows, types = (
                tensors.get((root, key.replace("D_offsets", n))) for n in ("rows_per_table", "weights_tys")
            )
            if (
                rows is None
                or types is None
                or any(isinstance(t, Unreadable) for t in (offsets, rows, types))
            ):
                continue
            edges = offsets.all_raw().tolist()
            for count, code, left, right in zip(
                rows.all_raw().tolist(), types.all_raw().tolist(), edges, edges[1:], strict=False
            ):
                if code in _TYPE_CODES and right > left:
                    listed.setdefault((root, match[1]), set()).add(
                        (count, Layout(_TYPE_CODES[code], int(right - left)))
                    )
    layouts = {}
    for entry in filter(is_byte_matrix, entries):
        if match := _COLLECTION.fullmatch(entry.key):
            rows_stored, width = entry.value.shape
            is_split = (entry.root, f"{entry.key}_qscale") in tensors
            fitting = [
                layout
                for count, layout in listed.get((entry.root, match[1]), ())
                if count == rows_stored and (layout.code_bytes == width if is_split else layout.fits(width))
            ]
            if len(fitting) == 1:
                layouts[entry.path] = fitting[0]
    return layouts
