"""The exact map between a table's keys and its rows. csrc/keys/map.h gives its layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Bytes, Ints, as_ints, plain
from ragbag.core.description import KEY_KINDS, KeysInfo
from ragbag.core.errors import CheckpointError, InvalidRequest
from ragbag.core.keys import Ids, RawKeys, flat_ids, strings_as_keys
from ragbag.core.masks import RowMask
from ragbag.kernels import _native
from ragbag.kernels.table import allocate

MAX_KEYS = MAX_ROWS = 2**31 - 1
MAX_KEY_BYTES = 2**16 - 1

_SLOTS = 5
_BUCKET = np.dtype([("keys", "<u8", _SLOTS), ("rows", "<u4", _SLOTS), ("spilled", "<u4")])
# With its name, a key then takes 23.4 bytes, and one in 17 lies outside its own bucket.
_KEYS_A_BUCKET = 3.3
_NOTHING = np.empty(0, np.uint8)
# Each integer setting, and its largest value.
_LIMITS = {"count": MAX_KEYS, "table_rows": MAX_ROWS, "longest": MAX_KEY_BYTES, "seed": 2**53}


class DuplicateKey(ValueError):
    """Two positions hold the same key."""

    def __init__(self, first: int, second: int) -> None:
        super().__init__(first, second)
        self.first, self.second = first, second


@dataclass(frozen=True, eq=False)
class KeyMap:
    """Several keys may share a row, which the first of them names. A row may have no key."""

    # "buckets", and unless they are empty, "names" and "text". All are flat uint8.
    arrays: Mapping[str, Bytes]
    kind: str
    count: int
    table_rows: int
    # The size in bytes of the longest string.
    longest: int
    seed: int
    unknown_id: int | None = None

    @classmethod
    def build(
        cls, keys: Any, rows: Any = None, *, table_rows: int, unknown_id: int | None = None
    ) -> "KeyMap":
        """From an int64 or uint64 array, or a sequence of str. Without `rows`, position is row."""
        if len(keys) > MAX_KEYS or table_rows > MAX_ROWS:
            raise InvalidRequest(f"a table with keys can have at most {MAX_KEYS} keys and rows. Split it.")
        given = None if rows is None else as_ints(rows, "the rows of the keys")
        _check_rows(given, len(keys), table_rows)
        if isinstance(keys, np.ndarray) and keys.dtype in (np.int64, np.uint64):
            kind, words, text, longest = keys.dtype.name, plain(keys).view(np.uint64), _NOTHING, 0
        else:
            kind, (words, text, longest) = "string", _stored_strings(keys)
        buckets = allocate(_BUCKET.itemsize * max(int(len(keys) / _KEYS_A_BUCKET), len(keys) // _SLOTS + 1))
        names = np.empty(table_rows, np.uint32)
        seed, named, first, second = _native.build_key_map(
            KEY_KINDS.index(kind), words, given, text, buckets, names
        )
        if second >= 0:
            raise DuplicateKey(first, second)
        names = names if named == table_rows else names[:named].copy()
        arrays = {"buckets": buckets, "names": names.view(np.uint8), "text": text}
        stored = {name: array for name, array in arrays.items() if len(array)}
        return cls(stored, kind, len(keys), table_rows, longest, seed).with_unknown_id(unknown_id)

    @classmethod
    def restore(cls, arrays: Mapping[str, NDArray[Any]], settings: Any) -> "KeyMap | None":
        """None unless the arrays and settings fit together. The contents are checked as they are read."""
        if not isinstance(settings, dict) or settings.keys() != {"kind", "unknown_id", *_LIMITS}:
            return None
        if not all(type(settings[name]) is int and 0 <= settings[name] <= _LIMITS[name] for name in _LIMITS):
            return None
        keys = cls(dict(arrays), **settings)
        buckets, names = (arrays.get(name, _NOTHING).size for name in ("buckets", "names"))
        fits = (
            keys.kind in KEY_KINDS
            and (keys.unknown_id is None or _is_row(keys.unknown_id, keys.table_rows))
            and arrays.keys() <= {"buckets", "names", *(["text"] if keys.kind == "string" else [])}
            and all(a.dtype == np.uint8 and a.ndim == 1 and a.flags.c_contiguous for a in arrays.values())
            and buckets % _BUCKET.itemsize == names % 4 == 0
            and keys.count < buckets // _BUCKET.itemsize * _SLOTS < 2**32 - 1
            and names // 4 <= min(keys.count, keys.table_rows)
        )
        return keys if fits else None

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "unknown_id", *_LIMITS)}

    @property
    def info(self) -> KeysInfo:
        return KeysInfo(self.kind, self.count, self.unknown_id, sum(a.nbytes for a in self.arrays.values()))

    def with_unknown_id(self, row: int | None) -> "KeyMap":
        """The same keys, in the same memory."""
        if row is not None and not _is_row(row, self.table_rows):
            raise InvalidRequest(f"unknown_id {row} is out of range (rows: {self.table_rows}).")
        return replace(self, unknown_id=None if row is None else int(row))

    @cached_property
    def native(self) -> Any:
        arrays = (self.arrays.get(name, _NOTHING) for name in ("buckets", "names", "text"))
        return _native.KeyMap(KEY_KINDS.index(self.kind), self.seed, self.table_rows, *arrays)

    @cached_property
    def keyed_mask(self) -> RowMask | None:
        """The rows that have a key, or None if all have one."""
        if len(self.arrays.get("names", _NOTHING)) == 4 * self.table_rows:
            return None
        bits = np.zeros((self.table_rows + 7) // 8, np.uint8)
        self.native.mark_rows(bits)
        return RowMask(bits, self.table_rows)

    def same_keys(self, other: "KeyMap") -> bool:
        """Whether both give every key the same row."""
        if self.count != other.count:
            return False
        if (self.kind, self.arrays.keys()) == (other.kind, other.arrays.keys()) and all(
            np.array_equal(array, other.arrays[name]) for name, array in self.arrays.items()
        ):
            return True
        keys, rows = self.items()
        return np.array_equal(other.rows_of(keys), rows)

    def rows_of(self, keys: Any) -> Ints:
        """Each key's row, or -1. `unknown_id` plays no part."""
        return KeyPlan([(self, -1, False)]).find(flat_ids(keys, "keys"), None)[0]

    def keys_of(self, rows: Ints) -> NDArray[Any]:
        """The first key of each row, all of which must have one: int64, uint64, or objects of str."""
        slots = np.empty(len(rows), np.int64)
        if not self.native.slots_of_rows(plain(rows), slots):
            raise _damaged()
        return self._keys_in(slots)

    def items(self) -> tuple[NDArray[Any], Ints]:
        """Every key, and its row. They are in the order of the rows, and a row's first key comes first."""
        rows = self._buckets["rows"].reshape(-1).astype(np.int64) - 1
        slots = np.flatnonzero((rows >= 0) & (rows < self.table_rows))
        names = plain(self.arrays.get("names", _NOTHING).view(np.uint32))
        if len(names) and names.max() >= len(rows):
            raise _damaged()
        is_alias = np.ones(len(rows), np.bool_)
        is_alias[names] = False
        slots = slots[np.argsort(2 * rows[slots] + is_alias[slots], kind="stable")]
        return self._keys_in(slots), rows[slots]

    @cached_property
    def _buckets(self) -> NDArray[Any]:
        return self.arrays["buckets"].view(_BUCKET)

    def _keys_in(self, slots: Ints) -> NDArray[Any]:
        words = self._buckets["keys"][np.divmod(slots, _SLOTS)]
        if self.kind != "string":
            return words.view(self.kind)
        strings = self.native.strings_at(words, self.longest)
        if strings is None:
            raise _damaged()
        return np.array(strings, object)


class KeyPlan:
    """Maps the keys of several features in one native call.

    Each has its map (None: its ids are rows), what an unknown key becomes, and whether one is refused.
    """

    def __init__(self, features: Sequence[tuple[KeyMap | None, int, bool]], threads: int = 1) -> None:
        self._native = _native.KeyPlan([(keys and keys.native, *rest) for keys, *rest in features])
        self._threads = threads

    def find(self, ids: Ids, lengths: Ints | None) -> tuple[Ints, int]:
        """The rows, and the number of unknown keys. One feature needs no lengths.

        That number is -1 if the lengths do not cover the ids, and `-2 - position` if an id is refused.
        """
        native, rows = self._native, np.empty(len(ids), np.int64)
        if type(ids) is not RawKeys:
            return rows, native.find_numbers(ids, False, lengths, rows, self._threads)
        if ids.forms is None:
            return rows, native.find_numbers(ids.numbers, True, lengths, rows, self._threads)
        return rows, native.find_mixed(ids.forms, ids.numbers, ids.text, lengths, rows, self._threads)


def split_strings(data: bytes, count: int) -> RawKeys | None:
    """Reads strings that each follow their size as a uint32. None unless there are exactly `count`."""
    if len(data) < 4 * count:
        return None
    sizes, text = np.empty(count, np.int32), np.empty(len(data) - 4 * count, np.uint8)
    fits = _native.split_key_strings(np.frombuffer(data, np.uint8), sizes, text)
    return RawKeys(sizes, text=text) if fits else None


def _is_row(row: object, table_rows: int) -> bool:
    return isinstance(row, int | np.integer) and not isinstance(row, bool) and 0 <= int(row) < table_rows


def _check_rows(rows: Ints | None, count: int, table_rows: int) -> None:
    if rows is None:
        if count > table_rows:
            raise InvalidRequest(f"there are {count} keys for {table_rows} rows.")
    elif len(rows) != count:
        raise InvalidRequest(f"there are {count} keys, but {len(rows)} rows are given for them.")
    elif count and (rows.min() < 0 or rows.max() >= table_rows):
        position = int(np.argmax((rows < 0) | (rows >= table_rows)))
        raise InvalidRequest(
            f"row {rows[position]} of the key at position {position} is out of range (rows: {table_rows})."
        )


def _stored_strings(keys: Any) -> tuple[NDArray[np.uint64], Bytes, int]:
    """Each string's offset in a map's text, that text, and the size of the longest."""
    raw = strings_as_keys(keys.tolist() if isinstance(keys, np.ndarray) else keys, "keys")
    assert raw.forms is not None
    longest = int(raw.forms.max(initial=0))
    if longest > MAX_KEY_BYTES:
        raise InvalidRequest(
            f"the key at position {raw.forms.argmax()} takes {longest} bytes, but the limit is "
            f"{MAX_KEY_BYTES}. Use shorter keys."
        )
    words, text = np.empty(len(raw), np.uint64), allocate(len(raw.text) + 2 * len(raw))
    _native.store_key_strings(raw.forms, raw.text, text, words)
    return words, text, longest


def _damaged() -> CheckpointError:
    return CheckpointError("a table's keys are damaged. Convert the checkpoint again.")
