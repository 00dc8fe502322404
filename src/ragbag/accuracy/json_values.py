"""The values of a JSON request, as the arguments of `score`, `lookup` and the rest."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ragbag.core.description import TensorInfo
from ragbag.core.errors import InvalidRequest, not_found, quoted
from ragbag.core.ragged import Ragged, as_ragged

_DIGITS = re.compile(r"-?[0-9]{1,20}")
_DECIMAL = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_MOST_AXES = 32
# Stands for the dtype of an input that takes keys.
KEYS = "keys"
_IF_A_KEY = " If it is a key, load its table with keys= (--keys)."


def read_inputs(given: Any, what: str, inputs: Mapping[str, TensorInfo]) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InvalidRequest(f'"{what}" must be an object of names and values, not {quoted(given)}.')
    groups = {info.group for info in inputs.values() if info.group}
    values: dict[str, Any] = {}
    for name, value in given.items():
        if name in groups and name not in inputs:
            found = read_inputs(value, name, inputs) if isinstance(value, Mapping) else {name: value}
        elif name in inputs:
            found = {name: _score_value(value, f"input {quoted(name)}", inputs[name], what == "shared")}
        else:
            raise not_found("input", name, inputs)
        if repeated := found.keys() & values.keys():
            raise InvalidRequest(f"{quoted(min(repeated))} appears twice. Keep one.")
        values |= found
    return values


def _score_value(value: Any, what: str, info: TensorInfo, is_shared: bool) -> Any:
    dtype = KEYS if info.keys else info.dtype
    return read_bags(value, what, dtype, is_shared) if info.ragged else read_numbers(value, what, dtype)


def read_bags(value: Any, what: str, dtype: str, is_shared: bool = False) -> Any:
    """Lists, or for weighted bags, an object of "ids" and "weights"."""
    if not isinstance(value, Mapping):
        return read_numbers(value, what, dtype)
    if set(value) != {"ids", "weights"}:
        raise InvalidRequest(f'{what}: weighted bags are an object of "ids" and "weights".')
    ids, weights = read_numbers(value["ids"], what, dtype), read_numbers(value["weights"], what, "float32")
    if type(ids) is list and type(weights) is list and list not in map(type, [*ids, *weights]):
        ids, weights = ([ids], [weights]) if is_shared else ([[i] for i in ids], [[w] for w in weights])
    bags = as_ragged(ids, what)
    rows = weights if type(weights) is list else [weights]
    if [len(row) if type(row) is list else None for row in rows] != bags.lengths.tolist():
        raise InvalidRequest(f"{what}: the weights must be shaped as the ids are, one each.")
    return Ragged(bags.values, lengths=bags.lengths, weights=[weight for row in rows for weight in row])


def read_numbers(value: Any, what: str, dtype: str, depth: int = 0) -> Any:
    """JSON's values as numbers of the input's kind, or keys. What a caller built in memory is kept."""
    if type(value) is list:
        if depth == _MOST_AXES:
            raise InvalidRequest(f"{what} is nested too deeply.")
        plain = {int, float} if dtype == "float32" else {int}
        if set(map(type, value)) <= plain:
            return value
        return [read_numbers(item, what, dtype, depth + 1) for item in value]
    if value is not None and type(value) not in (float, str, dict):
        return value
    if dtype == KEYS:
        return read_key(value, what)
    if dtype == "float32":
        if type(value) is float or (type(value) is str and _DECIMAL.fullmatch(value.strip())):
            return float(value)
    elif _is_whole(value):
        return int(value)
    wanted = {"float32": "a number", "int64": "a whole number", "bool": "true or false"}[dtype]
    hint = _IF_A_KEY if dtype == "int64" and type(value) is str else ""
    raise InvalidRequest(f"{what}: {_shown(value)} is not {wanted}.{hint}")


def read_key(item: Any, what: str) -> Any:
    """Text stays text. Past 2^53, a float may be another key than the one that was written."""
    if type(item) is float and item.is_integer() and abs(item) < 2**53:
        return int(item)
    if item is None or type(item) in (bool, float, dict, list):
        raise InvalidRequest(f"{what}: {_shown(item)} is not a key. Keys are strings or plain integers.")
    return item


def read_id(item: Any, feature: str) -> int:
    if _is_whole(item):
        return int(item)
    hint = _IF_A_KEY if type(item) is str else ""
    raise InvalidRequest(
        f"feature {quoted(feature)}: {_shown(item)} is not an id. Ids are whole row numbers.{hint}"
    )


def _is_whole(item: Any) -> bool:
    # pandas writes 3.0 in a column that has gaps; protobuf and BigQuery write 64-bit integers as "3".
    return (
        item.is_integer()
        if type(item) is float
        else type(item) is str and bool(_DIGITS.fullmatch(item.strip()))
    )


def _shown(item: Any) -> str:
    return json.dumps(item) if item is None or type(item) in (bool, float) else quoted(item)
