"""Quantizes rows of an embedding table, or refuses and names the row."""

from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes, Floats, as_floats, plain, to_numpy
from ragbag.core.description import DTYPES
from ragbag.core.errors import CheckpointError, one_of, quoted
from ragbag.kernels import _native
from ragbag.kernels.cpu import resolve_threads
from ragbag.kernels.table import PackedTable

_PIECE_VALUES = 1 << 22


def quantize_rows(
    rows: Floats, dtype: str, out: Bytes, *, name: str, first_row: int = 0, threads: int = 1
) -> None:
    """Fills `out`, a (len(rows), row_bytes) array. `name` and `first_row` place the rows in an error."""
    refused = _native.quantize_rows(plain(rows), DTYPES.index(dtype), out, threads)
    if refused < 0:
        return
    row = rows[refused]
    where = f"table {quoted(name)}: row {first_row + refused}"
    if not np.isfinite(row).all():
        fault = "NaN" if np.isnan(row).any() else "infinity, or a value too large for float32"
        raise CheckpointError(
            f"{where} holds {fault}. Repair the row, or use a checkpoint from before it diverged."
        )
    raise CheckpointError(
        f"{where} runs from {row.min():g} to {row.max():g}, which {dtype} cannot hold. "
        "Use int8 or fp32 for this table."
    )


def quantize_table(array: Any, dtype: str, *, name: str, threads: int | None = None) -> PackedTable:
    source = to_numpy(array, f"table {quoted(name)}")
    rows, dim = source.shape
    table = PackedTable.empty(one_of("dtype", dtype, DTYPES), rows, dim)
    step = max(1, _PIECE_VALUES // dim)
    for start in range(0, rows, step):
        piece = as_floats(source[start : start + step], f"table {quoted(name)}")
        out = table.data[start : start + step]
        quantize_rows(piece, dtype, out, name=name, first_row=start, threads=resolve_threads(threads))
    return table
