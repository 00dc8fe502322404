"""The rows of a table that requests reach, read when first asked for. A table's size costs nothing here."""

from collections.abc import Callable

import numpy as np

from ragbag.accuracy.reference import require_finite_rows
from ragbag.core.arrays import Bytes, Floats, Ints
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.kernels.table import PackedTable
from ragbag.quant.tables import quantize_rows

# Rows that lie within this many values of each other are read together.
_WINDOW_VALUES = 1 << 14


def read_rows(tensor: Tensor, ids: Ints) -> Floats:
    """`ids` rise."""
    rows = np.empty((len(ids), tensor.shape[1]), np.float32)
    windows = ids // max(1, _WINDOW_VALUES // tensor.shape[1])
    starts = np.flatnonzero(np.diff(windows, prepend=-1)).tolist()
    for start, stop in zip(starts, [*starts[1:], len(ids)], strict=False):
        first = int(ids[start])
        rows[start:stop] = tensor.floats(first, int(ids[stop - 1]) + 1)[ids[start:stop] - first]
    return rows


class RequestedRows:
    """A compact copy of some rows, in any format. `read` takes rising ids, and gives their fp32 rows."""

    def __init__(self, name: str, rows: int, dim: int, read: Callable[[Ints], Floats]) -> None:
        self._name, self._dim, self._read = name, dim, read
        # 0 marks a row that was not read. The system backs only the pages that are written.
        self._places = np.zeros(rows, np.int32)
        self._count = 1
        self._exact = np.zeros((1, dim), np.float32)
        self._packed: dict[str, PackedTable] = {}
        self._packed_counts: dict[str, int] = {}

    def places(self, ids: Ints) -> Ints:
        """Where these rows lie in `packed`. Call this first, as it may read more."""
        places = self._places[ids]
        if places.all():
            return places
        new = np.unique(ids[places == 0])
        rows = self._read(new)
        require_finite_rows(self._name, rows, new)
        start, self._count = self._count, self._count + len(new)
        if self._count > len(self._exact):
            self._exact = np.pad(self._exact, ((0, self._count), (0, 0)))
        self._exact[start : self._count] = rows
        self._places[new] = np.arange(start, self._count)
        return self._places[ids]

    def exact(self, ids: Ints) -> Floats:
        places = self.places(ids)
        return self._exact[places]

    def packed(self, dtype: str) -> PackedTable:
        """Raises CheckpointError if the format cannot hold one of the rows."""
        old, done = self._packed.get(dtype), self._packed_counts.get(dtype, 0)
        if old is None or old.rows < self._count:
            self._packed[dtype] = PackedTable.empty(dtype, len(self._exact), self._dim)
            if old is not None:
                self._packed[dtype].data[:done] = old.data[:done]
        if done < self._count:
            out: Bytes = self._packed[dtype].data[done : self._count]
            quantize_rows(self._exact[done : self._count], dtype, out, name=self._name)
            self._packed_counts[dtype] = self._count
        return self._packed[dtype]
