"""The weights of `ragbag.torch`'s modules: bytes in ragbag's own layout, with the format in each key."""

import dataclasses
import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.packed import Affine, split_rows
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable

_TABLE = re.compile(r"(.*\.|)rows_(fp32|fp16|int8|int4)", re.DOTALL)
_RECURRENT = re.compile(
    r"((?:.*\.)?(weight|bias)_(?:ih|hh|hr)_l\d+(?:_reverse)?)(_scale)?_(fp32|int8)", re.DOTALL
)
_SAMPLED_ROWS = 4096


class Rows(Tensor):
    """A table's bytes, which `fused` decodes. `dim` is None where they do not settle it."""

    def __init__(self, data: Tensor, format: str, dim: int | None) -> None:
        self._data, self.format, self.dim = data, format, dim
        self.shape, self.dtype = data.shape, data.dtype

    @property
    def identity(self) -> Hashable:
        return self._data.identity

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        return self._data.raw(start, stop)


class ExactCodes(Affine):
    """A recurrent layer's int8 matrix, which is stored again as it is."""


class Viewed(Tensor):
    """A recurrent layer's bytes, as the numbers that they are."""

    def __init__(self, data: Tensor, dtype: str, carrier: str) -> None:
        self._data, self.dtype, self._carrier = data, dtype, np.dtype(carrier)
        self.shape = (*data.shape[:-1], data.shape[-1] // self._carrier.itemsize)

    @property
    def identity(self) -> Hashable:
        return self._data.identity, self.dtype

    def raw(self, start: int, stop: int) -> NDArray[Any]:
        return np.ascontiguousarray(self._data.all_raw()).view(self._carrier)[start:stop]


def restore(entries: Sequence[Entry], patterns: Collection[str]) -> list[Entry]:
    """Gives them torch's names. A table keeps its key if one of `patterns` names it that way."""
    named = {pattern.rpartition(".")[2] for pattern in patterns}
    stored = {(e.root, e.key): e.value for e in entries if _is_bytes(e.value) and not e.skip_reason}
    keys = {(entry.root, entry.key) for entry in entries}
    restored = []
    for entry in entries:
        data = stored.get((entry.root, entry.key))
        if data and len(data.shape) == 2 and (match := _TABLE.fullmatch(entry.key)):
            if (entry.root, f"{match[1]}weight") not in keys:
                key = entry.key if f"rows_{match[2]}" in named else f"{match[1]}weight"
                entry = _table(entry, key, match[2])
        elif data and (match := _RECURRENT.fullmatch(entry.key)):
            if match[3]:
                continue
            value = _recurrent(
                data,
                match[2] == "weight" and match[4] == "int8",
                stored.get((entry.root, f"{match[1]}_scale_int8")),
            )
            entry = dataclasses.replace(entry, key=match[1], value=value)
        restored.append(entry)
    return restored


def _is_bytes(value: Any) -> bool:
    is_readable = isinstance(value, Tensor) and not isinstance(value, Unreadable)
    return is_readable and value.dtype == "uint8" and bool(value.shape) and 0 not in value.shape


def _table(entry: Entry, key: str, format: str) -> Entry:
    width, layer = entry.value.shape[1], entry.layer
    dim = {"fp32": width // 4, "fp16": width // 2, "int8": width - 8}.get(format)
    if dim is None:
        dim = layer.dim if layer and layer.dim else _int4_dim(entry.value)
    # The rows were shortened to max_norm before they were quantized.
    layer = layer and dataclasses.replace(layer, max_norm=None)
    return dataclasses.replace(entry, key=key, value=Rows(entry.value, format, dim), layer=layer)


def _int4_dim(data: Tensor) -> int | None:
    """An odd dim leaves the last code of each row zero. So does a last column that is every row's least,
    but then the other codes seldom reach as low.
    """
    even = 2 * (data.shape[1] - 4)
    if even <= 0:
        return None
    codes, scale, bias = split_rows(np.array(data.raw(0, min(data.shape[0], _SAMPLED_ROWS))), "int4", even)
    if codes[:, -1].any():
        return even
    if not codes.any():
        return None
    # The codes of a lone value span only what its bias lost to rounding.
    if even == 2 and (np.abs(scale) <= np.abs(bias).astype(np.float32) / 8192 + 2**-24).all():
        return 1
    share = (codes[codes.any(axis=1), :-1].min(axis=1) <= 2).mean()
    if share < 0.5:
        return even
    # Where code 0 stands for zero in every row, the last column may be a dead one.
    return even - 1 if share > 0.9 and (np.abs(bias) > scale).any() else None


def _recurrent(data: Tensor, is_coded: bool, scales: Tensor | None) -> Tensor:
    if not is_coded:
        return data if data.shape[-1] % 4 else Viewed(data, "float32", "<f4")
    if len(data.shape) != 2 or scales is None or scales.shape != (4 * data.shape[0],):
        return data  # as bytes, it fits no layer
    return ExactCodes(Viewed(data, "qint8", "i1"), data.shape[1], Viewed(scales, "float32", "<f4"), 0.0)
