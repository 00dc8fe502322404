"""A set of a table's rows, at one bit a row."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Bytes, Ints, plain
from ragbag.core.errors import InvalidRequest, quoted

# In a smaller table, one 0 or 1 for each row may well be ids that repeat.
_LEAST_ROWS_TO_SUSPECT_A_MASK = 16


@dataclass(slots=True, eq=False)
class RowMask:
    """Row i is in the set if bit i % 8 of byte i // 8 is, counted from the lowest. Spare bits are zero."""

    bits: Bytes
    rows: int
    _count: int | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.rows < 0 or self.bits.shape != ((self.rows + 7) // 8,):
            raise InvalidRequest(
                f"a mask of {self.rows} rows cannot take {self.bits.size} bytes. Give one bit a row."
            )
        if self.rows % 8 and self.bits[-1] >> self.rows % 8:
            raise InvalidRequest(
                f"a mask of {self.rows} rows has bits set past its last row. Fill each byte from its lowest "
                "bit, and leave the rest zero."
            )
        self.bits = plain(self.bits)

    @classmethod
    def from_bools(cls, chosen: NDArray[np.bool_]) -> "RowMask":
        return cls(np.packbits(chosen, bitorder="little"), len(chosen))

    @classmethod
    def from_ids(cls, ids: Ints, rows: int) -> "RowMask":
        """Ids that are no row are left out."""
        chosen = np.zeros(rows, np.bool_)
        chosen[ids[(ids >= 0) & (ids < rows)]] = True
        return cls.from_bools(chosen)

    def to_bools(self) -> NDArray[np.bool_]:
        return np.unpackbits(self.bits, count=self.rows, bitorder="little").view(np.bool_)

    def section(self, start: int, stop: int) -> "RowMask":
        """Rows `start` to `stop`, counted from `start`."""
        chosen = np.unpackbits(self.bits[start // 8 : (stop + 7) // 8], bitorder="little")
        return self.from_bools(chosen[start % 8 :][: stop - start].view(np.bool_))

    @property
    def count(self) -> int:
        """How many rows are in the set."""
        if self._count is None:
            whole = len(self.bits) & -8
            words, rest = self.bits[:whole].view(np.uint64), self.bits[whole:].tobytes()
            self._count = int(np.bitwise_count(words).sum()) + int.from_bytes(rest).bit_count()
        return self._count


def refuse_integer_mask(allow: Ints, table: str, rows: int) -> None:
    if len(allow) == rows >= _LEAST_ROWS_TO_SUSPECT_A_MASK and allow.min() >= 0 and allow.max() <= 1:
        raise InvalidRequest(
            f"allow has a 0 or a 1 for each row of table {quoted(table)}, but integers are ids. Give a mask "
            "as bools."
        )
