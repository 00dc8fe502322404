"""Turns the values of a request into exactly what a graph takes, and words the refusals.

Native code accepts values that are already so, and says nothing about the rest, which come here.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import as_floats, as_int_array, plain, require_finite, require_numbers
from ragbag.core.description import BATCH, TensorInfo
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.keys import KeyArray, RawKeys
from ragbag.core.ragged import KeyedRagged, Ragged, as_ragged, split_features
from ragbag.core.requests import ScoreInput, ScoreRequest, as_numbers_or_keys
from ragbag.core.validation import require_rows
from ragbag.graph.id_limits import IdRange
from ragbag.graph.ir import BOOL, FLOAT, INT

Argument: TypeAlias = NDArray[Any] | Ragged

# What an empty array, or a shared input that is repeated, may grow to.
_MAX_MADE_VALUES = 1 << 27
_GIVE_WEIGHTS = (
    'Pass a ragbag.Ragged with weights=, {"ids": ..., "weights": ...} in a file of requests, or '
    "<input>.weights over Open Inference."
)
_SHARE_IT = " To give an input once for all rows, put it in shared."


def retyped(values: Mapping[str, ScoreInput], inputs: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Gives arrays of numbers the layout, and for floats the type, that native code reads."""
    found = dict(values)
    for name, value in values.items():
        if type(value) is np.ndarray and value.dtype.kind in "fiu" and name in inputs:
            found[name] = as_floats(value, name) if inputs[name].dtype == FLOAT else plain(value)
    return found


def conform(
    request: ScoreRequest, inputs: Mapping[str, TensorInfo], *, by_rows: bool
) -> tuple[dict[str, Argument], dict[str, Argument]]:
    """The inputs and the shared inputs. Unless the graph runs `by_rows`, the shared ones are repeated."""
    given: dict[str, tuple[Argument | KeyArray, bool]] = {}
    for values, is_shared in ((request.inputs, False), (request.shared, True)):
        for name, value in _by_input(values, inputs):
            if name in given:
                raise InvalidRequest(
                    f"input {quoted(name)} is given twice. Give it once, in inputs or in shared."
                )
            given[name] = value, is_shared
    _check_names(given, inputs)
    sizes: dict[str, tuple[int, str]] = {}
    arguments: tuple[dict[str, Argument], dict[str, Argument]] = {}, {}
    for name, (value, is_shared) in given.items():
        info, what = inputs[name], f"{'shared ' * is_shared}input {quoted(name)}"
        if is_shared and not info.shape:
            raise InvalidRequest(f"{what} has no batch axis to share. Give it in inputs.")
        value = _without_keys(value, info, what)
        value = _bags(value, info, is_shared, what) if info.ragged else _array(value, info, is_shared, what)
        _check_shape(
            (len(value),)[is_shared:] if isinstance(value, Ragged) else value.shape,
            info,
            is_shared,
            what,
            sizes,
        )
        arguments[is_shared][name] = value
    for name in list(arguments[True]):
        rows = inputs[name].shape[0]
        if isinstance(rows, str) and rows not in sizes:
            raise InvalidRequest(
                f"input {quoted(name)} is shared, but no input in inputs says among how many rows. "
                "Give at least one input with a row for each candidate."
            )
        if not by_rows:
            count = sizes[rows][0] if isinstance(rows, str) else rows
            arguments[False][name] = _repeated(arguments[True].pop(name), count, name)
    return arguments


def _by_input(
    values: Mapping[str, ScoreInput], inputs: Mapping[str, TensorInfo]
) -> Iterator[tuple[str, Argument | KeyArray]]:
    for name, given in values.items():
        value = as_numbers_or_keys(name, given) if isinstance(given, np.ndarray) else given
        keys = (
            [key for key, info in inputs.items() if info.group == name]
            if name not in inputs or isinstance(value, KeyedRagged)
            else []
        )
        if not isinstance(value, KeyedRagged):
            if keys:
                raise InvalidRequest(
                    f"input {quoted(name)} must be a KeyedRagged or a KeyedJaggedTensor. Or give the bags of "
                    f"each of its keys as an input: {listed(keys)}."
                )
            yield name, value
            continue
        if stray := [key for key in value.keys if key not in keys]:
            takes = f"has the keys {listed(keys)}, not {listed(stray)}" if keys else "is no KeyedJaggedTensor"
            raise InvalidRequest(
                f"the graph's argument {quoted(name)} {takes}. Its inputs are: {listed(inputs)}."
            )
        try:
            yield from list(split_features(value))
        except InvalidRequest as error:
            raise InvalidRequest(f"input {quoted(name)}: {error}") from None


def _check_names(given: Mapping[str, object], inputs: Mapping[str, TensorInfo]) -> None:
    faults = []
    if extra := [name for name in given if name not in inputs]:
        faults.append(f"the graph has no input {listed(extra)}")
    if missing := [name for name in inputs if name not in given]:
        faults.append(f"the request lacks {listed(missing)}")
    if faults:
        raise InvalidRequest(f"{', and '.join(faults)}. The graph takes: {listed(inputs, 40)}.")


def _without_keys(value: Argument | KeyArray, info: TensorInfo, what: str) -> Argument:
    """The key stage has already replaced those that mean something."""
    if isinstance(value, np.ndarray):
        return value
    if info.dtype != INT and type(value.values) is RawKeys:
        shape = value.shape if isinstance(value, KeyArray) else (len(value.values),)
        require_numbers(value.values.tolist(), what, shape)
    rows = require_rows(value.values, what)
    if isinstance(value, KeyArray):
        return rows.reshape(value.shape)
    return value if rows is value.values else Ragged(rows, lengths=value.lengths, weights=value.weights)


def _array(value: Argument, info: TensorInfo, is_shared: bool, what: str) -> NDArray[Any]:
    if isinstance(value, Ragged):
        if value.weights is not None:
            raise InvalidRequest(f"{what} is a plain array, so it takes no weights. Leave them out.")
        if len(value) and value.lengths.min() != value.lengths.max():
            raise InvalidRequest(
                f"{what} has rows of {value.lengths.min()} to {value.lengths.max()} values, but the graph "
                "takes rows of one length. Pad them as in training."
            )
        value = Ragged(value.values, lengths=value.lengths)
        rows = value.values.reshape(len(value), value.lengths.max(initial=0))
        rows = rows[:, 0] if len(info.shape) == 1 and rows.shape[1] == 1 else rows
        value = rows[0, ...] if is_shared and len(rows) == 1 else rows
    if value.shape == (0,) and not is_shared:  # an empty list has no other axes
        value = value.reshape([0, *(size if isinstance(size, int) else 1 for size in info.shape[1:])])
    if info.dtype == FLOAT:
        floats = as_floats(value.astype(np.float32) if value.dtype == bool else value, what)
        require_finite(floats.reshape(floats.shape or 1), what)
        return floats
    if info.dtype != BOOL:
        return plain(as_int_array(value, what))
    if value.dtype.kind not in "biuf" or not ((value == 0) | (value == 1)).all():
        raise InvalidRequest(f"{what} must hold only true and false, or 1 and 0.")
    return plain(value.astype(bool))


def _bags(value: Argument, info: TensorInfo, is_shared: bool, what: str) -> Ragged:
    if not isinstance(value, Ragged):
        if is_shared and value.ndim > 1:
            raise InvalidRequest(f"{what} has shape {value.shape}, but must be one flat bag of ids.")
        if value.ndim and len(value) > _MAX_MADE_VALUES:
            raise InvalidRequest(
                f"{what} has {len(value)} bags, past the limit of {_MAX_MADE_VALUES}. Send fewer."
            )
        value = as_ragged(value.reshape(1, value.size) if is_shared else value, what)
        require_rows(value.values, what)
    try:
        value = Ragged(value.values, lengths=value.lengths, weights=value.weights)
    except InvalidRequest as error:
        raise InvalidRequest(f"{what}: {error}") from None
    if is_shared and len(value) != 1:
        raise InvalidRequest(f"{what} has {len(value)} bags, but must be one bag of ids.")
    if info.weighted and not len(value.values):
        value = Ragged(value.values, lengths=value.lengths, weights=[])
    if info.weighted != (value.weights is not None):
        remedy = _GIVE_WEIGHTS if info.weighted else "Leave them out."
        raise InvalidRequest(
            f"{what} takes {'a weight for each id' if info.weighted else 'no weights'}. {remedy}"
        )
    if value.weights is not None:
        require_finite(value.weights, f"the weights of {what}")
    return value


def _check_shape(
    shape: tuple[int, ...], info: TensorInfo, is_shared: bool, what: str, sizes: dict[str, tuple[int, str]]
) -> None:
    wanted = info.shape[is_shared:]
    fault = f"{what} {'has shape' if shape else 'is'} {_shown(shape)}, but must be {_shown(wanted)}"
    if len(shape) != len(wanted):
        if is_shared:
            raise InvalidRequest(f"{fault}, without the batch axis.")
        raise InvalidRequest(f"{fault}.{_SHARE_IT * (len(shape) == len(wanted) - 1)}")
    for axis, (size, own) in enumerate(zip(shape, wanted, strict=True)):
        if isinstance(own, int) and size != own:
            raise InvalidRequest(
                f"{fault}. If that size should vary, export the model again with Dim.AUTO for axis "
                f"{axis + is_shared} of this input in dynamic_shapes=, or load the module with example=."
            )
        if isinstance(own, str):
            known, origin = sizes.setdefault(own, (size, what))
            if known != size:
                unit = "row" + "s" * (size != 1) if own == BATCH else f"as its {own}"
                remedy = _SHARE_IT * (own == BATCH and 1 in (size, known))
                raise InvalidRequest(
                    f"{what} has {size} {unit}, but {origin} has {known}. They must agree.{remedy}"
                )


def id_fault(value: Argument, limit: IdRange) -> str | None:
    """Words the first id that is out of range."""
    ids = value.values if isinstance(value, Ragged) else value
    if not ids.size or (ids.min() >= 0 and ids.max() < limit.rows):
        return None
    ids = ids.reshape(ids.shape or 1)
    position = np.argwhere((ids < 0) | (ids >= limit.rows))[0].tolist()
    return (
        f"id {ids[tuple(position)]} at position {position[0] if ids.ndim == 1 else position} "
        f"is out of range for table {quoted(limit.table)} (rows: {limit.rows})."
    )


def _repeated(value: Argument, rows: int, name: str) -> Argument:
    if rows * (1 + (value.values if isinstance(value, Ragged) else value).size) > _MAX_MADE_VALUES:
        raise InvalidRequest(
            f"shared input {quoted(name)} is too large to repeat for {rows} rows. Send fewer."
        )
    if not isinstance(value, Ragged):
        return np.repeat(value[None], rows, axis=0)
    weights = None if value.weights is None else np.tile(value.weights, rows)
    return Ragged(np.tile(value.values, rows), lengths=np.tile(value.lengths, rows), weights=weights)


def _shown(shape: tuple[int | str, ...]) -> str:
    return f"({', '.join(map(str, shape))}{',' * (len(shape) == 1)})" if shape else "a single value"
