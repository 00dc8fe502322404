"""A request to run the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import array_from_lists, to_numpy, viewed
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import KeyArray, RawKeys, flat_ids
from ragbag.core.ragged import KeyedRagged, Ragged, as_ragged
from ragbag.core.requests.arguments import from_keyed_jagged, require_name, skips_out_of_range

_KEY_TYPES = (int, str, bytes, np.integer)
_MOST_AXES = 32


# An array may be of any type and layout here. The graph's inputs decide what it must become.
ScoreInput: TypeAlias = NDArray[Any] | Ragged | KeyedRagged | KeyArray


@dataclass(slots=True, eq=False)
class ScoreRequest:
    inputs: dict[str, ScoreInput]
    # Without the batch axis. A Ragged or KeyedRagged here holds one bag for each feature.
    shared: dict[str, ScoreInput]
    skip_out_of_range: bool = False


def score_request(inputs: Any, shared: Any, out_of_range: str = "error") -> ScoreRequest:
    return ScoreRequest(
        _score_inputs(inputs, "inputs"),
        {} if shared is None else _score_inputs(shared, "shared"),
        skips_out_of_range(out_of_range),
    )


def _score_inputs(given: Any, what: str) -> dict[str, ScoreInput]:
    if not isinstance(given, Mapping):
        remedy = "Pass dict(frame)." if hasattr(given, "columns") else "model.inputs has the names."
        raise InvalidRequest(
            f"{what} must be a mapping of names to values, not {type(given).__name__}. {remedy}"
        )
    return {name: score_input(name, value) for name, value in given.items()}


def score_input(name: str, value: Any) -> ScoreInput:
    require_name(name, "an input")
    value = viewed(value)
    if type(value) is np.ndarray or isinstance(value, Ragged | KeyedRagged | KeyArray):
        return value
    what = f"input {quoted(name)}"
    if hasattr(value, "weights_or_none"):
        return from_keyed_jagged(value) if hasattr(value, "keys") else as_ragged(value, what)
    if isinstance(value, str):
        return _keys([value], (), what)
    if not isinstance(value, list | tuple | range):
        array = to_numpy(value, what)
        if array.dtype == object and not array.ndim:
            raise InvalidRequest(_no_array(value, what))
        return array
    types = set(map(type, value))
    if types == {int} or types == {str}:
        return _keys(list(value), (len(value),), what)
    if not types <= {int, float} and len(set(map(_row_length, value))) > 1:
        return as_ragged(value, f"{what}, whose rows differ in length")
    items, shape = _flattened(value, types)
    if items and all(issubclass(kind, _KEY_TYPES) and kind is not bool for kind in set(map(type, items))):
        return _keys(items, shape, what)
    return array_from_lists(value, what)


def _flattened(items: Sequence[Any], types: set[type]) -> tuple[list[Any], tuple[int, ...]]:
    """Goes down while the rows are equally long. numpy would turn mixed keys into text or floats."""
    shape = [len(items)]
    while types and types <= {list, tuple, range, np.ndarray} and len(shape) < _MOST_AXES:
        lengths = set(map(_row_length, items))
        if len(lengths) > 1 or not (length := lengths.pop()):
            break
        if np.ndarray in types:
            kinds = {item.dtype.kind if type(item) is np.ndarray else "O" for item in items}
            if kinds == {"i"} or not kinds <= set("iuOUST"):
                break
            items = [item.tolist() if type(item) is np.ndarray else item for item in items]
        items = list(chain.from_iterable(items))
        types = set(map(type, items))
        shape.append(length)
    return list(items), tuple(shape)


def _keys(items: Any, shape: tuple[int, ...], what: str) -> ScoreInput:
    return shaped_ids(flat_ids(items, what), shape)


def shaped_ids(ids: Any, shape: tuple[int, ...]) -> ScoreInput:
    if type(ids) is not RawKeys:
        return ids.reshape(shape)  # type: ignore[no-any-return]
    return ids.numbers.view(np.uint64).reshape(shape) if ids.forms is None else KeyArray(ids, shape)


def _row_length(item: Any) -> int | None:
    is_row = hasattr(item, "__len__") and getattr(item, "ndim", True) and not isinstance(item, str | bytes)
    return len(item) if is_row else None


def _no_array(value: object, what: str) -> str:
    if isinstance(value, Mapping):
        return (
            f"{what} is a mapping, but must be a list or an array. Give each input under its own name, "
            "shared ones in shared=, and weighted bags as a ragbag.Ragged."
        )
    if isinstance(value, int):
        return f"{what} is out of range for a signed 64-bit integer."
    return f"{what} must be a list, an array or a number, not {type(value).__name__}."


def as_numbers_or_keys(name: str, array: NDArray[Any]) -> ScoreInput:
    """Reads an array of text or of objects, such as a data frame's column, and refuses dates and the like.

    Clients and models both call this, because only numbers and keys can be sent.
    """
    value = score_input(name, array.tolist()) if array.dtype == object else array
    if not isinstance(value, np.ndarray) or value.dtype.kind in "biuf":
        return value
    if value.size and value.dtype.kind in "UST":
        return _keys(value.reshape(-1), value.shape, f"input {quoted(name)}")
    if value.size:
        raise InvalidRequest(f"input {quoted(name)} must hold real numbers, not {value.dtype}.")
    return np.empty(value.shape, np.float32)
