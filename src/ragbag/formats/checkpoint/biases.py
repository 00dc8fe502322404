"""The bias of a Linear that `tables=` names, as a table of width 1."""

import re
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ragbag.core.arrays import Floats
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable

_MATRIX = re.compile(r"(.*?\.)??(weight[^.]*|kernel)", re.DOTALL)


class BiasColumn(Tensor):
    def __init__(self, vector: Tensor) -> None:
        self._vector, self.shape, self.dtype = vector, (*vector.shape, 1), "float32"

    @property
    def identity(self) -> Hashable:
        return self._vector.identity, "column"

    def raw(self, start: int, stop: int) -> Floats:
        # Models hide an item with a bias of minus infinity, and a table holds only finite numbers.
        return np.maximum(self._vector.floats(start, stop), np.finfo(np.float32).min)[:, None]


def bias_key(key: str) -> str | None:
    """Where the bias would be, if `key` is that of a dense layer's matrix."""
    matrix = _MATRIX.fullmatch(key)
    return matrix and f"{matrix[1] or ''}bias"


def biases_by_weight(entries: Sequence[Entry]) -> Mapping[str, Entry]:
    """For the path of each matrix that has one, its readable bias with one float a row."""
    by_key = {(entry.root, entry.key): entry for entry in entries}
    found = {}
    for entry in entries:
        if entry.key.rpartition(".")[2] != "weight" or len(entry.shape or ()) != 2:
            continue
        bias = by_key.get((entry.root, entry.key.removesuffix("weight") + "bias"))
        if bias is None or bias.shape != entry.value.shape[:1] or isinstance(bias.value, Unreadable):
            continue
        if bias.value.is_float:
            found[entry.path] = bias
    return found
