"""A score's inputs in their packed form: one block of values, their sizes, and a layout that seldom changes.

Arrays travel in the caller's own type, so that the server converts and refuses them as a local model does.
"""

import math
import struct
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import as_floats
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import Ids, KeyArray, RawKeys
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import ScoreInput, ScoreRequest, as_numbers_or_keys
from ragbag.core.requests.score import shaped_ids
from ragbag.wire.arrays import decode_ints, encode_ints
from ragbag.wire.framing import Parts, enum_value, field_head
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import Limits
from ragbag.wire.parsing import count_piece, parse_known, shared_by_pieces

# Stands for ELEMENT_TYPE_KEYS. No caller's array has this type.
_KEYS = np.dtype([("serialized", "u1")])
# In the order of ElementType's numbers.
ELEMENT_TYPES = (
    None,
    *map(np.dtype, ("f4", "i8", "?", "i4", "f8", "f2", "i1", "i2", "u1", "u2", "u4", "u8")),
    _KEYS,
)
TYPE_NUMBERS: dict[Any, Any] = {dtype: number for number, dtype in enumerate(ELEMENT_TYPES[:-1]) if number}
MAX_RANK = 32
# In the order of OutOfRange's numbers.
SKIPS = (False, False, True)

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)
_ID_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
_NO_LENGTH = np.zeros(1, np.int64)
_PADDING = tuple(bytes(-size % 8) for size in range(8))

# An array's shape, type and first byte.
_Place: TypeAlias = tuple[tuple[int, ...], np.dtype[Any], int]


class Form(NamedTuple):
    """An input without its sizes and values."""

    name: str
    dtype: np.dtype[Any]
    rank: int
    # The rest is for bags.
    lengths_dtype: np.dtype[Any] | None = None
    weighted: bool = False
    keys: tuple[str, ...] = ()


def pack_inputs(request: ScoreRequest, model: str, revision: str) -> Parts:
    forms: list[tuple[Any, ...]] = []
    sizes: list[int] = []
    arrays: list[NDArray[Any]] = []
    for name, value in (*request.inputs.items(), *request.shared.items()):
        if isinstance(value, np.ndarray) and value.dtype not in TYPE_NUMBERS:
            value = _in_a_known_type(name, value)
        if isinstance(value, np.ndarray):
            forms.append((name, value.dtype, value.ndim))
            sizes += value.shape
            arrays.append(value)
        elif isinstance(value, KeyArray):
            forms.append((name, _KEYS, len(value.shape)))
            arrays.append(_serialized(value.values))
            sizes += *value.shape, len(arrays[-1])
        else:
            ids, lengths, weights = value.values, value.lengths, value.weights
            sizes += len(ids), len(lengths)
            if type(ids) is RawKeys:
                ids = _serialized(ids)
                sizes.append(len(ids))
            forms.append((name, ids.dtype, 0, lengths.dtype, weights is not None, getattr(value, "keys", ())))
            arrays += (ids, lengths) if weights is None else (ids, lengths, weights)
    values = [array.tobytes() + _PADDING[array.nbytes & 7] for array in arrays]
    return [
        field_head(1, sum(map(len, values))),
        *values,
        field_head(2, 8 * len(sizes)),
        struct.pack(f"<{len(sizes)}Q", *sizes),
        _serialize_layout(tuple(forms), len(request.inputs), request.skip_out_of_range, model, revision),
    ]


def _serialized(keys: RawKeys) -> NDArray[Any]:
    _, *message = encode_ints(1, keys)
    return np.frombuffer(b"".join(message), _KEYS)


def _in_a_known_type(name: str, given: NDArray[Any]) -> ScoreInput:
    array = as_numbers_or_keys(name, given)
    if not isinstance(array, np.ndarray):
        return array
    native = array.dtype.newbyteorder("=")
    return array.astype(native) if native in TYPE_NUMBERS else as_floats(array, f"input {quoted(name)}")


@lru_cache(maxsize=256)
def _serialize_layout(
    forms: tuple[tuple[Any, ...], ...], unshared: int, skip: bool, model: str, revision: str
) -> bytes:
    inputs = []
    for name, dtype, rank, lengths_dtype, weighted, keys in (Form(*form) for form in forms):
        packed = pb.Input.Packed(
            type=pb.ELEMENT_TYPE_KEYS if dtype is _KEYS else TYPE_NUMBERS[dtype],
            rank=rank,
            lengths_type=TYPE_NUMBERS.get(lengths_dtype),
            weighted=weighted,
        )
        inputs.append(pb.Input(name=name, keys=keys, packed=packed))
    message = pb.ScoreRequest(
        inputs=inputs[:unshared],
        shared=inputs[unshared:],
        model=model,
        revision=revision,
        out_of_range=pb.OUT_OF_RANGE_SKIP if skip else None,
    )
    return message.SerializeToString()


class Layout:
    """The forms of a request's inputs, and where the last request had its arrays."""

    def __init__(self, message: pb.ScoreRequest) -> None:
        self.model, self.revision = message.model, message.revision
        self._forms = [_decode_form(entry) for entry in (*message.inputs, *message.shared)]
        self._names = [entry.name for entry in message.inputs]
        self._shared_names = [entry.name for entry in message.shared]
        self._has_bags = any(form.lengths_dtype is not None for form in self._forms)
        self._flags = [i for i, form in enumerate(self._forms) if form.dtype == _BOOL]
        self._skip = enum_value(SKIPS, message.out_of_range, "out_of_range")
        # For each input that holds keys: its form, and where its array and its sizes come among all.
        self._keyed: list[tuple[Form, int, int]] = []
        place = size = 0
        for form in self._forms:
            is_bags, is_keyed = form.lengths_dtype is not None, form.dtype is _KEYS
            self._keyed += [(form, place, size)] * is_keyed
            place, size = place + 1 + is_bags + form.weighted, size + form.rank + 2 * is_bags + is_keyed
        self._count = size
        self._last: tuple[bytes | None, int, list[_Place]] = None, 0, []

    def unpack(self, values: bytes, sizes: bytes, limits: Limits) -> ScoreRequest:
        """The arrays are views of `values`."""
        last_sizes, nbytes, places = self._last
        if sizes != last_sizes or nbytes != len(values):
            places = self._places(sizes, len(values))
            self._last = sizes, len(values), places
        found: list[Any] = [np.ndarray(shape, dtype, values, start) for shape, dtype, start in places]
        if self._keyed:
            limits = shared_by_pieces(limits, len(values))
        for form, place, size in self._keyed:
            is_bags = form.lengths_dtype is not None
            shape = struct.unpack_from(f"<{form.rank + is_bags}Q", sizes, 8 * size)
            data = found[place].tobytes()
            count_piece(pb.Integers, data, limits)
            ids = decode_keys(form.name, parse_known(pb.Integers, data, limits), limits.check_ids)
            check_shape(form.name, shape, len(ids))
            found[place] = ids if is_bags else shaped_ids(ids, shape)
        if self._has_bags:
            found = self._with_bags(found)
        for position in self._flags:
            found[position] = found[position].view(np.uint8).astype(_BOOL)  # any byte but 0 becomes 1
        shared = dict(zip(self._shared_names, found[len(self._names) :], strict=True))
        return ScoreRequest(dict(zip(self._names, found, strict=False)), shared, self._skip)

    def _places(self, packed_sizes: bytes, nbytes: int) -> list[_Place]:
        if len(packed_sizes) != 8 * self._count:
            raise InvalidRequest(
                f"there are {len(packed_sizes) // 8} packed_sizes, but the packed inputs need {self._count}."
            )
        sizes, start = iter(struct.unpack(f"<{self._count}Q", packed_sizes)), 0
        places: list[_Place] = []
        for name, dtype, rank, lengths_dtype, weighted, _ in self._forms:
            if lengths_dtype is None:
                shape = tuple(islice(sizes, rank))
                if dtype is _KEYS:
                    shape = (next(sizes),)
                places.append((shape, dtype, start))
                start += (math.prod(shape) or count_of(name, shape)) * dtype.itemsize + 7 & -8
            else:
                ids, bags = next(sizes), next(sizes)
                stored = next(sizes) if dtype is _KEYS else ids
                for count, own in ((stored, dtype), (bags, lengths_dtype), (ids, _FLOAT32))[: 2 + weighted]:
                    places.append(((count,), own, start))
                    start += count * own.itemsize + 7 & -8
            if start > nbytes:
                raise InvalidRequest(
                    f"input {quoted(name)}: its sizes reach past the {nbytes} bytes of packed_values. "
                    "Pad each array to a multiple of 8 bytes."
                )
        if start != nbytes:
            raise InvalidRequest(f"packed_values has {nbytes} bytes, but the packed inputs take {start}.")
        return places

    def _with_bags(self, arrays: list[NDArray[Any]]) -> list[ScoreInput]:
        take = iter(arrays).__next__
        found: list[ScoreInput] = []
        unchecked: dict[int, Ragged] = {}
        for name, _, _, lengths_dtype, weighted, keys in self._forms:
            if lengths_dtype is None:
                found.append(take())
            elif keys:
                found.append(make_bags(name, keys, take(), take(), take() if weighted else None))
            else:
                bags = unchecked[len(found)] = Ragged.__new__(Ragged)
                bags.values, bags.lengths, bags.weights = take(), take(), take() if weighted else None
                found.append(bags)
        # Checking each Ragged as it is made would cost several times all the rest of decoding.
        if unchecked and not _lengths_fit(unchecked.values()):
            for position, bags in unchecked.items():
                make_bags(self._forms[position].name, (), bags.values, bags.lengths, bags.weights)
        return found


def _lengths_fit(all_bags: Collection[Ragged]) -> bool:
    lengths = np.concatenate([_NO_LENGTH, *[bags.lengths for bags in all_bags]])
    if lengths.view(np.uint64).max() >> 31:  # negative, or large enough for a sum to wrap
        return False
    ends = lengths.cumsum()[list(accumulate([len(bags.lengths) for bags in all_bags]))]
    return bool(ends.tolist() == list(accumulate([len(bags.values) for bags in all_bags])))


def make_bags(name: str, keys: tuple[str, ...], ids: Any, lengths: Any, weights: Any) -> Ragged | KeyedRagged:
    try:
        if keys:
            return KeyedRagged(keys, ids, lengths=lengths, weights=weights)
        return Ragged(ids, lengths=lengths, weights=weights)
    except InvalidRequest as error:
        raise InvalidRequest(f"input {quoted(name)}: {error}") from None


def count_of(name: str, shape: tuple[int, ...]) -> int:
    """An empty array can claim any other size, so sizes that numpy cannot count are refused."""
    if math.prod(size or 1 for size in shape) >= 2**48:
        raise InvalidRequest(
            f"input {quoted(name)}: {list(shape)} is not a possible shape. Give the actual sizes."
        )
    return math.prod(shape)


def check_shape(name: str, shape: tuple[int, ...], count: int) -> None:
    if count_of(name, shape) != count:
        raise InvalidRequest(
            f"input {quoted(name)} has shape {list(shape)}, but holds {count} values. Give its shape, "
            "or for bags, their lengths."
        )


def decode_keys(name: str, message: pb.Integers, check_count: Callable[[int, str], None]) -> Ids:
    return decode_ints(message, f"ids of input {quoted(name)}", check_count)


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise InvalidRequest(f"input {quoted(name)} has {rank} dimensions, but the limit is {MAX_RANK}.")


def _decode_form(entry: pb.Input) -> Form:
    packed, what = entry.packed, f"input {quoted(entry.name)}"
    if not entry.HasField("packed"):
        raise InvalidRequest(f"{what} is not packed, but the request is. Pack all inputs, or none.")
    if stray := [
        field.name for field, _ in entry.ListFields() if field.name not in ("name", "keys", "packed")
    ]:
        raise InvalidRequest(f"{what} is packed, so it takes no {stray[0]}. Leave that out.")
    dtype, lengths = (
        enum_value(ELEMENT_TYPES, number, "element type") for number in (packed.type, packed.lengths_type)
    )
    if dtype is None:
        raise InvalidRequest(f"{what} is packed, but has no type. Set it.")
    check_rank(entry.name, packed.rank)
    if lengths is None and (packed.weighted or entry.keys):
        raise InvalidRequest(f"{what} has weights or keys, which only bags have. Set its lengths_type.")
    if lengths is not None and (packed.rank or dtype not in (*_ID_TYPES, _KEYS) or lengths not in _ID_TYPES):
        raise InvalidRequest(
            f"{what}: bags have no rank, and their ids and lengths must be INT32 or INT64. "
            "Ids may also be KEYS."
        )
    return Form(entry.name, dtype, packed.rank, lengths, packed.weighted, tuple(entry.keys))
