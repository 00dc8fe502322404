"""Reads a user's requests: the inputs of `score`, or `{feature: ids}`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ragbag.accuracy.json_values import read_id, read_inputs, read_key
from ragbag.accuracy.records import Records, Requests, naming, read_records
from ragbag.core.arrays import Ints, as_ints, is_array
from ragbag.core.description import Description, GraphInfo, TensorInfo
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.keys import flat_ids
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, score_request
from ragbag.core.validation import check_ids
from ragbag.kernels.keys import KeyMap
from ragbag.runtime.keys.mapper import KeyMapper

_OPTIONS = ("shared", "out_of_range")
_EXAMPLE = '{"item": [3, 1, 4], "user": 7}'
SCORE_EXAMPLE = '{"inputs": {"item": [12, 7, 99]}, "shared": {"user": 7}}'


def read_score_requests(requests: Requests, graph: GraphInfo) -> list[ScoreRequest]:
    return list(read_placed_score_requests(requests, graph, out_of_range="error").values())


def read_placed_score_requests(
    requests: Requests | Records, graph: GraphInfo, *, out_of_range: str | None = None
) -> dict[str, ScoreRequest]:
    """Each request by its place, for `naming`. Names and types are checked here, and the rest by `score`.

    `out_of_range` is for requests that have no such field. None ignores the field, as a check never skips.
    """
    origin, records = read_records(requests, SCORE_EXAMPLE)
    found: dict[str, ScoreRequest] = {}
    for place, record in records:
        with naming(place):
            request = _score_request(record, graph.inputs, out_of_range)
        found[f"{place} (request {len(found) + 1})" if place in found else place] = request
    if not found:
        raise InvalidRequest(f"{origin} holds no requests. Give one a line, such as {SCORE_EXAMPLE}.")
    return found


def read_requests(
    requests: Requests | Records, model: Description, keys: Mapping[str, KeyMap] | None = None
) -> dict[str, Ragged]:
    """All the bags of each feature that the requests name, in rows. A table that has `keys` is given keys."""
    mapper = KeyMapper(model, keys or {}, 1)
    origin, records = read_records(requests, _EXAMPLE)
    bags: dict[str, list[Ints]] = {}
    for place, record in records:
        with naming(place):
            for feature, found in _bags(record, model, mapper):
                bags.setdefault(feature, []).extend(found)
    joined = {
        feature: Ragged(np.concatenate(found), lengths=[len(bag) for bag in found])
        for feature, found in bags.items()
        if any(map(len, found))
    }
    if not joined:
        raise InvalidRequest(f"{origin} holds no ids. Give one request a line, such as {_EXAMPLE}.")
    return joined


def _score_request(record: Any, inputs: Mapping[str, TensorInfo], out_of_range: str | None) -> ScoreRequest:
    if not isinstance(record, Mapping):
        raise InvalidRequest(f"a request must be an object such as {SCORE_EXAMPLE}, not {quoted(record)}.")
    groups = {info.group for info in inputs.values() if info.group}

    def is_envelope(field: str) -> bool:
        """A graph may have an input of this name, whose value is then no mapping of inputs."""
        value = record.get(field)
        is_own = field in inputs or field in groups
        return field in record and (not is_own or (isinstance(value, Mapping) and "ids" not in value))

    shared = record["shared"] if is_envelope("shared") else None
    if is_envelope("inputs"):
        own = record["inputs"]
        # Fields such as a label or a recorded output are ignored, but a misplaced input must not be.
        if stray := [name for name in record if name in inputs and name not in ("inputs", "shared")]:
            raise InvalidRequest(f'{listed(stray)} must be inside "inputs" or "shared".')
    else:
        own = {name: value for name, value in record.items() if name not in _OPTIONS or not is_envelope(name)}
    parts = read_inputs(own, "inputs", inputs), read_inputs(shared, "shared", inputs)
    given = {*parts[0], *parts[1]}
    if missing := [name for name, info in inputs.items() if not {name, info.group} & given]:
        raise InvalidRequest(f"the request lacks {listed(missing)}. The graph's inputs are {listed(inputs)}.")
    if out_of_range and is_envelope("out_of_range"):
        return score_request(*parts, record["out_of_range"])
    return score_request(*parts, out_of_range or "error")


def _bags(record: Any, model: Description, mapper: KeyMapper) -> Iterator[tuple[str, list[Ints]]]:
    if not isinstance(record, Mapping):
        raise InvalidRequest(f"a request must be an object such as {_EXAMPLE}, not {quoted(record)}.")
    own = dict(record)
    shared = own.pop("shared") if isinstance(own.get("shared"), Mapping) else {}
    if repeated := [feature for feature in own if feature in shared]:
        raise InvalidRequest(f"{quoted(repeated[0])} appears twice. Keep one.")
    readers = {
        feature: _ids if mapper.keys_of(feature) is None else partial(_rows_of_keys, mapper)
        for feature in (*own, *shared)
    }
    own = {feature: _plain(value) for feature, value in own.items()}
    batch = _batch(own)
    for feature, read in readers.items():
        entries = batch.get(feature) or [own[feature] if feature in own else _plain(shared[feature])]
        found = [read(entry, feature) for entry in entries if entry is not None]
        if found:
            check_ids(np.concatenate(found), feature, model)
        yield feature, found


def _batch(values: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The features that have a bag for each row, if any is a list of bags.

    As in `lookup`, a flat list beside a list of bags has one id a bag. Otherwise it is one bag.
    """
    lists = {feature: value for feature, value in values.items() if isinstance(value, list)}
    nested = next((feature for feature, value in lists.items() if list in map(type, value)), None)
    if nested is None:
        return {}
    count = len(lists[nested])
    for feature, value in lists.items():
        if value and len(value) != count:
            raise InvalidRequest(
                f"{quoted(feature)} has {len(value):,} bag{'s' * (len(value) != 1)}, but {quoted(nested)} "
                f"has {count:,}. Give each feature one bag a row, or put a bag that all rows share under "
                '"shared".'
            )
    return {feature: value or [None] for feature, value in lists.items()}


def _plain(value: Any, depth: int = 2) -> Any:
    if isinstance(value, Ragged):
        if value.weights is not None:
            raise InvalidRequest("a check takes no weights. Leave them out.")
        return [bag.tolist() for bag in np.split(value.values, np.cumsum(value.lengths))[:-1]]
    if is_array(value):
        return value.tolist()
    if depth and isinstance(value, list | tuple | range):
        return [item if type(item) is int else _plain(item, depth - 1) for item in value]
    return value


def _ids(bag: Any, feature: str) -> Ints:
    ids = [
        item if type(item) is int else read_id(item, feature)
        for item in (bag if type(bag) is list else [bag])
    ]
    return as_ints(ids, f"the ids of {quoted(feature)}")


def _rows_of_keys(mapper: KeyMapper, bag: Any, feature: str) -> Ints:
    what = f"feature {quoted(feature)}"
    keys = flat_ids([read_key(item, what) for item in (bag if type(bag) is list else [bag])], what)
    with never_skipping():
        return mapper.rows(keys, mapper.model.feature(feature).table, skip=False, what=what)[0]


@contextmanager
def never_skipping() -> Iterator[None]:
    """The refusal of an unknown key suggests an option that a check lacks."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(str(error).replace('pass out_of_range="skip" to ignore', "remove")) from None
