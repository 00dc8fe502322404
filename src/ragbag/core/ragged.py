"""Bags of ids: for one feature (`Ragged`), and for many (`KeyedRagged`)."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints, as_floats, as_int_array, as_ints, is_array, to_numpy
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import Ids, flat_ids, join_ids


class Ragged:
    """A batch of bags: flat ids or keys, with either `lengths` or `offsets` (batch + 1 boundaries)."""

    __slots__ = ("lengths", "values", "weights")

    def __init__(self, values: Any, *, lengths: Any = None, offsets: Any = None, weights: Any = None) -> None:
        self.values: Ids = flat_ids(values, "ids")
        self.lengths: Ints = _lengths(lengths, offsets, len(self.values))
        self.weights: Floats | None = None if weights is None else _weights(weights, len(self.values))
        check_lengths(self.lengths, len(self.values))

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Ragged({len(self)} bags, {len(self.values)} ids)"


class KeyedRagged:
    """Bags for several features, feature-major as in TorchRec: all bags of the first key come first.

    The arrays are not copied, and their contents are checked when they are used.
    """

    __slots__ = ("keys", "lengths", "values", "weights")

    def __init__(
        self,
        keys: Iterable[str],
        values: Any,
        *,
        lengths: Any = None,
        offsets: Any = None,
        weights: Any = None,
    ) -> None:
        self.keys: tuple[str, ...] = _keys(keys)
        self.values: Ids = flat_ids(values, "ids")
        self.lengths: Ints = _lengths(lengths, offsets, len(self.values))
        self.weights: Floats | None = None if weights is None else _weights(weights, len(self.values))
        if len(self.lengths) % len(self.keys):
            raise InvalidRequest(
                f"{len(self.lengths)} lengths cannot be shared equally by {len(self.keys)} features. "
                "Give every feature one length for each bag of the batch."
            )

    @property
    def batch_size(self) -> int:
        return len(self.lengths) // len(self.keys)

    def _with_values(self, values: Ints) -> "KeyedRagged":
        """The same bags, with one new id for each old one."""
        bags = object.__new__(KeyedRagged)
        bags.keys, bags.values, bags.lengths, bags.weights = self.keys, values, self.lengths, self.weights
        return bags

    def __repr__(self) -> str:
        return f"KeyedRagged({len(self.keys)} features, batch {self.batch_size}, {len(self.values)} ids)"


def split_features(bags: KeyedRagged) -> Iterator[tuple[str, Ragged]]:
    """Each feature's bags, as views."""
    check_lengths(bags.lengths, len(bags.values))
    start = 0
    for key, lengths in zip(bags.keys, bags.lengths.reshape(len(bags.keys), -1), strict=True):
        stop = start + int(lengths.sum())
        weights = None if bags.weights is None else bags.weights[start:stop]
        yield key, Ragged(bags.values[start:stop], lengths=lengths, weights=weights)
        start = stop


def join_features(features: Mapping[str, Ragged]) -> KeyedRagged:
    """All features in one layout. If only some have weights, the others get weights of one."""
    keys = _keys(features)
    parts = list(features.values())
    for key, part in features.items():
        if len(part) != len(parts[0]):
            raise InvalidRequest(
                f"feature {quoted(key)} has {len(part)} bags, but {quoted(keys[0])} has {len(parts[0])}. "
                "Every feature needs one bag for each item of the batch."
            )
    if len(parts) == 1:
        return KeyedRagged(keys, parts[0].values, lengths=parts[0].lengths, weights=parts[0].weights)
    weights = None
    if any(part.weights is not None for part in parts):
        weights = np.concatenate(
            [np.ones(len(p.values), np.float32) if p.weights is None else p.weights for p in parts]
        )
    values = join_ids([part.values for part in parts])
    return KeyedRagged(keys, values, lengths=np.concatenate([p.lengths for p in parts]), weights=weights)


def as_ragged(bags: Any, what: str) -> Ragged:
    """Reads any accepted form of one feature's bags. `what` names them in errors."""
    if isinstance(bags, Ragged):
        return bags
    try:
        if hasattr(bags, "weights_or_none"):  # TorchRec's JaggedTensor
            return Ragged(bags.values(), lengths=bags.lengths(), weights=bags.weights_or_none())
        if is_array(bags) and getattr(bags.dtype, "kind", "") != "O":
            return _from_array(to_numpy(bags, "ids"))
        if isinstance(bags, list | tuple | range) or (is_array(bags) and bags.ndim):
            return _from_list(list(bags))
        raise InvalidRequest(f"expected a list of bags, an array or a Ragged, not {type(bags).__name__}.")
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: {error}") from None


def check_lengths(lengths: Ints, count: int) -> None:
    """Refuses lengths that do not cover `count` items exactly."""
    if len(lengths) and lengths.min() < 0:
        position = int(np.argmax(lengths < 0))
        raise InvalidRequest(f"length {lengths[position]} at position {position} is negative.")
    # Python integers take over where a 64-bit sum could wrap.
    total = sum(lengths.tolist()) if len(lengths) and lengths.max() > count else int(lengths.sum())
    if total != count:
        raise InvalidRequest(f"the lengths add up to {total}, but there are {count} values.")


def _from_array(ids: NDArray[Any]) -> Ragged:
    if ids.ndim not in (1, 2):
        if ids.dtype.kind not in "uUST":
            as_int_array(ids, "ids")
        raise InvalidRequest(f"an array of ids must have shape (batch,) or (batch, bag), not {ids.shape}.")
    return Ragged(ids.reshape(-1), lengths=np.full(len(ids), 1 if ids.ndim == 1 else ids.shape[1]))


def _from_list(items: list[Any]) -> Ragged:
    if set(map(type, items)) <= {list, tuple, range}:
        return Ragged(list(chain.from_iterable(items)), lengths=np.fromiter(map(len, items), np.int64))
    nested = [isinstance(item, list | tuple | range) or (is_array(item) and item.ndim > 0) for item in items]
    if not any(nested):
        return Ragged(items, lengths=np.full(len(items), 1))
    if not all(nested):
        raise InvalidRequest(f"position {nested.index(False)} is not a list of ids, but others are.")
    bags = [flat_ids(item, f"the ids of bag {position}") for position, item in enumerate(items)]
    return Ragged(join_ids(bags), lengths=np.fromiter(map(len, bags), np.int64))


def _keys(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, str) or not hasattr(keys, "__iter__"):
        raise InvalidRequest(f"keys must be a list of feature names, not one {type(keys).__name__}.")
    names = tuple(keys)
    if not names:
        raise InvalidRequest("the request names no feature.")
    try:
        "".join(names)  # the cheapest check that all are strings
    except TypeError:
        raise InvalidRequest("feature names must be strings.") from None
    return names


def _lengths(lengths: Any, offsets: Any, count: int) -> Ints:
    if (lengths is None) == (offsets is None):
        raise InvalidRequest("give either lengths= or offsets=.")
    if offsets is None:
        return as_ints(lengths, "lengths")
    bounds = as_ints(offsets, "offsets")
    if not len(bounds) or bounds[0] != 0:
        raise InvalidRequest("offsets must start with 0, and hold batch + 1 boundaries.")
    falls = bounds[1:] < bounds[:-1]
    if falls.any():
        position = int(np.argmax(falls)) + 1
        raise InvalidRequest(
            f"offset {bounds[position]} at position {position} is below the one before it "
            f"({bounds[position - 1]}). Offsets must not decrease."
        )
    if bounds[-1] != count:
        fault = "ids are left over" if bounds[-1] < count else "it is past the end"
        raise InvalidRequest(
            f"the last offset is {bounds[-1]}, but there are {count} ids, so {fault}. "
            "Offsets hold batch + 1 boundaries, and the last is the number of ids."
        )
    return np.diff(bounds)


def _weights(weights: Any, count: int) -> Floats:
    array = as_floats(weights, "weights")
    if array.shape != (count,):
        raise InvalidRequest(f"weights have shape {array.shape}, but there are {count} ids. Give one each.")
    return array
