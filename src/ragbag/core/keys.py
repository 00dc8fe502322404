"""The keys of a request, as the caller spoke them.

Integers that fit int64 are a plain array, whether they are rows or keys. Anything else is `RawKeys`, which
the key stage turns into rows or refuses, so no operator sees one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Bytes, Ints, as_int_array, as_ints, is_array, plain, to_numpy, too_wide
from ragbag.core.errors import InvalidRequest, quoted

Key: TypeAlias = int | str
# Ints or RawKeys. The second is not named, so that code past the key stage need not rule it out.
Ids: TypeAlias = Ints | Any

# The form of an integer. That of a string is its size in bytes.
SIGNED, UNSIGNED = -1, -2

_NO_NUMBERS, _NO_TEXT = np.empty(0, np.int64), np.empty(0, np.uint8)
_INT64_MAX = 2**63 - 1


class RawKeys:
    """Signed integers, unsigned ones and strings, in any mixture.

    `numbers` has the bits of the integers and `text` the UTF-8 of the strings, each back to back. `forms` has
    one int32 a key, or is None if all are unsigned.
    """

    def __init__(self, forms: Ints | None, numbers: Ints = _NO_NUMBERS, text: Bytes = _NO_TEXT) -> None:
        self.forms, self.numbers, self.text = forms, numbers, text

    def __len__(self) -> int:
        return len(self.numbers if self.forms is None else self.forms)

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self.text.nbytes + (0 if self.forms is None else self.forms.nbytes)

    def __getitem__(self, index: Any) -> Any:
        """One key for an integer, and otherwise `RawKeys`."""
        if isinstance(index, int | np.integer):
            position = range(len(self))[index]
            return self[position : position + 1].tolist()[0]
        if self.forms is None:
            return RawKeys(None, plain(self.numbers[index]))
        if not isinstance(index, slice) or index.step not in (None, 1):
            return _mixed(np.asarray(self)[index].tolist(), "keys")
        start, stop, _ = index.indices(len(self))
        numbers, text = self._starts
        return RawKeys(
            self.forms[index],
            self.numbers[numbers[start] : numbers[stop]],
            self.text[text[start] : text[stop]],
        )

    def first_non_row(self) -> int | None:
        """The position of the first key that is text, or too large for int64."""
        forms = _forms(self)
        is_text = forms >= 0
        stop = int(is_text.argmax()) if is_text.any() else len(forms)
        too_large = (forms[:stop] == UNSIGNED) & (self.numbers[:stop] < 0)
        return int(too_large.argmax()) if too_large.any() else stop if stop < len(forms) else None

    def tolist(self) -> list[Any]:
        if self.forms is None:
            return self.numbers.view(np.uint64).tolist()  # type: ignore[no-any-return]
        numbers, text = iter(self.numbers.tolist()), self.text.tobytes()
        return [
            text[start:stop].decode(errors="replace")
            if form >= 0
            else next(numbers) % 2**64
            if form == UNSIGNED
            else next(numbers)
            for form, (start, stop) in zip(
                self.forms.tolist(), pairwise(self._starts[1].tolist()), strict=True
            )
        ]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.tolist())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numbers.view(np.uint64) if self.forms is None else np.array(self.tolist(), object)
        return np.array(array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"RawKeys({len(self)} keys)"

    @cached_property
    def _starts(self) -> tuple[Ints, Ints]:
        """Where each key starts in `numbers` and in `text`, and then their ends."""
        assert self.forms is not None
        starts = np.zeros((2, len(self) + 1), np.int64)
        np.cumsum(self.forms < 0, out=starts[0, 1:])
        np.cumsum(np.maximum(self.forms, 0), out=starts[1, 1:])
        return starts[0], starts[1]


@dataclass(slots=True, eq=False)
class KeyArray:
    """A tensor that holds text, or integers that no one type holds. Only the key stage can use it."""

    values: RawKeys
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: int | tuple[int, ...]) -> "KeyArray":
        return KeyArray(self.values, np.broadcast_to(0, self.shape).reshape(shape).shape)


def flat_ids(value: Any, what: str) -> Ids:
    """A flat list or array of rows or keys."""
    if type(value) is np.ndarray and value.dtype.kind == "i":
        return plain(value) if value.ndim == 1 and value.dtype is _NO_NUMBERS.dtype else as_ints(value, what)
    if isinstance(value, list | tuple):
        return _from_list(value, what)
    if type(value) is RawKeys:
        return value
    if type(value) is KeyArray and value.ndim == 1:
        return value.values
    array = to_numpy(value, what)
    if array.ndim != 1:
        if array.dtype.kind not in "uUST":
            as_int_array(array, what)
        raise InvalidRequest(f"{what} must be flat, but have shape {array.shape}.")
    if array.dtype.kind in "OUST":
        return _from_list(array.tolist(), what)
    if array.dtype.kind == "u" and array.itemsize == 8:
        bits = plain(array.astype(np.uint64, copy=False)).view(np.int64)
        # A large first key settles it, which spares hashed keys a pass.
        return RawKeys(None, bits) if len(bits) and (bits[0] < 0 or bits.min() < 0) else bits
    return as_ints(array, what)


def join_ids(parts: Sequence[Ids]) -> Ids:
    if RawKeys not in map(type, parts):
        return np.concatenate(parts)
    raw = [part for part in parts if type(part) is RawKeys]
    numbers = np.concatenate([p.numbers if type(p) is RawKeys else p for p in parts], dtype=np.int64)
    if all(part.forms is None for part in raw) and all(
        type(part) is RawKeys or not len(part) or part.min() >= 0 for part in parts
    ):
        return RawKeys(None, numbers)
    return RawKeys(np.concatenate(list(map(_forms, parts))), numbers, np.concatenate([p.text for p in raw]))


def strings_as_keys(strings: Sequence[str], what: str) -> RawKeys:
    joined = "".join(strings)
    if not joined.isascii():
        return _mixed(strings, what)
    return RawKeys(_sizes(strings), text=np.frombuffer(joined.encode(), np.uint8))


def bytes_as_keys(strings: Sequence[bytes]) -> RawKeys:
    return RawKeys(_sizes(strings), text=np.frombuffer(b"".join(strings), np.uint8))


def shown_key(key: Any) -> str:
    """For a message. Quotes tell a string from an integer."""
    return quoted(key) if isinstance(key, str) else str(key)


def text_bytes(ids: Ids | None) -> int:
    return len(ids.text) if type(ids) is RawKeys else 0


def _sizes(strings: Sequence[str] | Sequence[bytes]) -> Ints:
    return np.fromiter(map(len, strings), np.int32, len(strings))


def _forms(ids: Ids) -> Ints:
    if type(ids) is not RawKeys:
        return np.full(len(ids), SIGNED, np.int32)
    return np.full(len(ids), UNSIGNED, np.int32) if ids.forms is None else ids.forms


def _from_list(items: Sequence[Any], what: str) -> Ids:
    # numpy would read True as 1, and a mixture of wide integers as floats, so the types are checked first.
    types = set(map(type, items))
    if not types <= {int}:
        if types <= {str, np.str_}:
            return strings_as_keys(items, what)
        if types == {bytes}:
            return bytes_as_keys(items)
        items = [item.item() if is_array(item) and item.ndim == 0 else item for item in items]
        for position, item in enumerate(items):
            if isinstance(item, bool) or not isinstance(item, int | str | bytes):
                wanted = "integers" if types.isdisjoint({str, np.str_, bytes}) else "integers or strings"
                raise InvalidRequest(
                    f"{what} must be {wanted}, but position {position} holds a {type(item).__name__}."
                )
        if not all(isinstance(item, int) for item in items):
            return _mixed(items, what)
    try:
        return np.array(items, np.int64)
    except OverflowError:
        if min(items) < 0 or max(items) >= 2**64:
            return _mixed(items, what)
        return RawKeys(None, np.array(items, np.uint64).view(np.int64))


def _mixed(items: Sequence[Any], what: str) -> RawKeys:
    forms, numbers, strings = [], [], []
    for position, item in enumerate(items):
        if isinstance(item, int):
            if not -(2**63) <= item < 2**64:
                raise too_wide(what, item)
            forms.append(UNSIGNED if item > _INT64_MAX else SIGNED)
            numbers.append(item % 2**64)
            continue
        try:
            strings.append(item.encode() if isinstance(item, str) else item)
        except UnicodeEncodeError:
            raise InvalidRequest(
                f"{what}: {quoted(item)} at position {position} is not valid Unicode. Decode it as UTF-8."
            ) from None
        forms.append(len(strings[-1]))
    text = np.frombuffer(b"".join(strings), np.uint8)
    return RawKeys(np.array(forms, np.int32), np.array(numbers, np.uint64).view(np.int64), text)
