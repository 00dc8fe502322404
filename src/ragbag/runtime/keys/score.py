"""The keys of a score. Its values may still be as a caller gave them."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from itertools import accumulate
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from ragbag.core.arrays import Ints, place_in
from ragbag.core.description import GraphInfo, KeyColumns
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.keys import Ids, Key, KeyArray, RawKeys, flat_ids, shown_key
from ragbag.core.ragged import KeyedRagged, Ragged, split_features
from ragbag.core.requests import ScoreRequest
from ragbag.core.requests.score import score_input
from ragbag.core.validation import not_a_row
from ragbag.graph.id_flows import fits_columns
from ragbag.kernels.keys import KeyMap, KeyPlan
from ragbag.runtime.keys.mapper import KeyMapper, reading

# So that callers who keep reordering their inputs cannot grow the cache.
_KEPT_PLANS = 4096
# From this many on, joining inputs costs less than a call for each.
_WORTH_JOINING = 3
_ROWS = KeyColumns((1,), (None,), (None,))
_DECIMAL = re.compile(r"0|-?[1-9][0-9]{0,17}")

_stages: "WeakKeyDictionary[KeyMapper, _ScoreKeys]" = WeakKeyDictionary()


def map_score(request: ScoreRequest, mapper: KeyMapper) -> tuple[ScoreRequest, int]:
    stage = _stages.get(mapper)
    if stage is None:
        stage = _stages[mapper] = _ScoreKeys(mapper.model.runnable_graph(), mapper.maps)
    skip = request.skip_out_of_range
    inputs, unknown = stage.in_rows(request.inputs, False, skip)
    if not request.shared:
        return ScoreRequest(inputs, request.shared, skip), unknown
    shared, more = stage.in_rows(request.shared, True, skip)
    return ScoreRequest(inputs, shared, skip), unknown + more


class _ScoreKeys:
    """Whatever it leaves as it is, though it may hold keys, is of a form that validation refuses."""

    def __init__(self, graph: GraphInfo, maps: Mapping[str, KeyMap]) -> None:
        self._columns, self._maps = graph.key_columns, maps
        self._groups: dict[str | None, set[str]] = {}
        for name, info in graph.inputs.items():
            self._groups.setdefault(info.group, set()).add(name)
        self._of_one_table = {name for name, columns in self._columns.items() if len(columns.tables) == 1}
        self._names = {*self._columns, *(graph.inputs[name].group or name for name in self._columns)}
        self._plans: dict[tuple[Sequence[str], bool], KeyPlan] = {}

    def in_rows(self, values: dict[str, Any], is_shared: bool, skip: bool) -> tuple[dict[str, Any], int]:
        """Also gives the number of unknown keys."""
        mapped, unknown = values.copy(), 0
        flat: dict[str, Ints] = {}
        for name, value in values.items():
            if name not in self._names:
                continue
            if type(value) is not np.ndarray:
                value = score_input(name, value)
            if type(value) is np.ndarray and value.dtype.kind == "i" and name in self._of_one_table:
                flat[name] = value
            else:
                mapped[name], count = self._value(name, value, is_shared, skip)
                unknown += count
        if len(flat) >= _WORTH_JOINING:
            sizes = [value.size for value in flat.values()]
            ids = np.concatenate(list(flat.values()), None, dtype=np.int64)
            rows, count = self._plan(tuple(flat), skip).find(ids, np.array(sizes))
            if count >= 0:
                start = 0
                for (name, value), stop in zip(flat.items(), accumulate(sizes), strict=True):
                    mapped[name] = (
                        rows[start:stop] if value.ndim == 1 else rows[start:stop].reshape(value.shape)
                    )
                    start = stop
                return mapped, unknown + count
        for name, value in flat.items():
            rows, count = self._rows(name, flat_ids(value.ravel(), name), value.shape, skip)
            mapped[name], unknown = rows if value.ndim == 1 else rows.reshape(value.shape), unknown + count
        return mapped, unknown

    def _value(self, name: str, value: Any, is_shared: bool, skip: bool) -> tuple[Any, int]:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = score_input(name, value.tolist())
        if isinstance(value, KeyedRagged):
            return self._keyed_bags(name, value, skip)
        if name not in self._columns:
            return value, 0
        if isinstance(value, Ragged) and name in self._of_one_table:
            bags = copy(value)
            bags.values, unknown = self._rows(name, value.values, (len(value.values),), skip)
            return bags, unknown
        if isinstance(value, Ragged):
            ids, shape = value.values, _matrix_shape(name, value, is_shared)
        elif isinstance(value, KeyArray):
            ids, shape = value.values, value.shape
        else:
            ids, shape = flat_ids(value.reshape(-1), f"input {quoted(name)}"), value.shape
        if name not in self._of_one_table:
            return self._matrix(name, ids, shape, is_shared, skip)
        rows, unknown = self._rows(name, ids, shape, skip)
        return rows.reshape(shape), unknown

    def _rows(self, name: str, ids: Ids, shape: tuple[int, ...], skip: bool) -> tuple[Ints, int]:
        rows, unknown = self._plan((name,), skip).find(ids, None)
        if unknown < 0:
            self._refuse(name, 0, ids[-2 - unknown], -2 - unknown, shape, skip)
        return rows, unknown

    def _keyed_bags(self, group: str, bags: KeyedRagged, skip: bool) -> tuple[KeyedRagged, int]:
        if len(self._groups.get(group, set()).intersection(bags.keys)) < len(bags.keys):
            return bags, 0
        rows, unknown = self._plan(bags.keys, skip).find(bags.values, bags.lengths)
        if unknown >= 0:
            return bags._with_values(rows), unknown
        try:
            parts = list(split_features(bags))
        except InvalidRequest as error:
            raise InvalidRequest(f"input {quoted(group)}: {error}") from None
        for name, part in parts:
            self._rows(name, part.values, (len(part.values),), skip)
        raise InvalidRequest("the request's arrays changed while they were read.")

    def _matrix(
        self, name: str, ids: Ids, shape: tuple[int, ...], is_shared: bool, skip: bool
    ) -> tuple[Ints, int]:
        """Its columns feed different tables, so they go to the plan one after another."""
        columns = self._columns[name]
        if is_shared and columns.shape[0] != 1:
            raise InvalidRequest(
                f"input {quoted(name)} cannot be shared, as its rows feed different tables. "
                "Give it in inputs."
            )
        own = columns.shape[is_shared:]
        if not fits_columns(own, shape) or not len(ids):
            return np.zeros(shape, np.int64), 0
        axes = sorted(range(len(shape)), key=lambda axis: own[axis] == 1)
        order = np.arange(len(ids)).reshape(shape).transpose(axes).ravel()
        size = len(ids) // len(columns.tables)
        ordered = (
            _with_numbers(ids, order, columns)
            if type(ids) is RawKeys and ids.forms is not None
            else ids[order]
        )
        found, unknown = self._plan((name,), skip).find(ordered, np.full(len(columns.tables), size))
        if unknown < 0:
            position = -2 - unknown
            self._refuse(name, position // size, ordered[position], int(order[position]), shape, skip)
        rows = np.empty_like(found)
        rows[order] = found
        return rows.reshape(shape), unknown

    def _plan(self, names: tuple[str, ...], skip: bool) -> KeyPlan:
        plan = self._plans.get((names, skip))
        if plan is None:
            features: list[tuple[KeyMap | None, int, bool]] = []
            for columns in (self._columns.get(name, _ROWS) for name in names):
                for table, obstacle in zip(columns.tables, columns.skip_obstacles, strict=True):
                    keys = None if table is None else self._maps[table]
                    features.append(reading(keys, skip and obstacle is None))
            if len(self._plans) >= _KEPT_PLANS // max(len(features) // 16, 1):
                self._plans = {}
            plan = self._plans[names, skip] = KeyPlan(features)
        return plan

    def _refuse(
        self, name: str, column: int, key: Key, position: int, shape: tuple[int, ...], skip: bool
    ) -> NoReturn:
        columns, what = self._columns.get(name, _ROWS), f"input {quoted(name)}"
        table, obstacle = columns.tables[column], columns.skip_obstacles[column]
        place = place_in(shape, position)
        if table is None:
            raise not_a_row(key, place, what)
        remedy = "Load the model with unknown_id= (--unknown-id)"
        if obstacle is None:
            remedy += ', or pass out_of_range="skip" to ignore such keys'
        elif skip:
            remedy += f'. out_of_range="skip" cannot apply, because {obstacle}'
        raise InvalidRequest(
            f"{what}: key {shown_key(key)} at position {place} is unknown to table {quoted(table)}, and so "
            f"out of range. {remedy}."
        )


def _matrix_shape(name: str, rows: Ragged, is_shared: bool) -> tuple[int, ...]:
    width = int(rows.lengths.max(initial=0))
    if rows.weights is not None or (rows.lengths != width).any() or len(rows) * width != len(rows.values):
        raise InvalidRequest(
            f"input {quoted(name)} is a plain array. Give rows of one length, and no weights."
        )
    return (width,) if is_shared and len(rows) == 1 else (len(rows), width)


def _with_numbers(keys: RawKeys, order: Ints, columns: KeyColumns) -> Ids:
    """In that order. A tensor has one type, so beside text the columns without keys come as decimals."""
    items, size = np.asarray(keys)[order].tolist(), len(order) // len(columns.tables)
    for column, table in enumerate(columns.tables):
        for position in range(column * size, (column + 1) * size) if table is None else ():
            if isinstance(item := items[position], str) and _DECIMAL.fullmatch(item):
                items[position] = int(item)
    return flat_ids(items, "keys")
