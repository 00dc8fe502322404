"""Applies `keys` and `unknown_id` to a checkpoint, whose own keys they may replace."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

from ragbag.core.arrays import as_int
from ragbag.core.description import bias_name, has_bias
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.checkpoint.collisions import CollisionMap
from ragbag.formats.checkpoint.contents import KeptComponent
from ragbag.formats.keys import read_keys
from ragbag.formats.names import EVERY, Names, assign, find_one, per_name
from ragbag.kernels.keys import KeyMap

_Value = TypeVar("_Value")

_EXAMPLE = 'keys={"item": "items.json"} (--keys item=items.json)'


def key_files(keys: object) -> list[Path]:
    sources = keys.values() if isinstance(keys, Mapping) else [keys]
    return [Path(os.path.expanduser(source)) for source in sources if isinstance(source, str | os.PathLike)]


def with_keys(checkpoint: Checkpoint, keys: object, unknown_id: object) -> Checkpoint:
    """Reads every key file, and builds every map, once."""
    own = checkpoint.components.get("keys", {})
    if keys is None and unknown_id is None and not own:
        return checkpoint
    sources = _sources(checkpoint, keys)
    keyed = [name for name in checkpoint.tables if sources.get(name, own.get(name)) is not None]
    unknown = _unknown_ids(checkpoint, unknown_id, keyed)
    maps: dict[str, KeyMap] = {}
    built: dict[tuple[int, int], KeyMap] = {}  # tables with the same keys share their memory
    warnings = list(checkpoint.warnings)
    for name in keyed:
        source, rows = own.get(name), checkpoint.tables[name].rows
        if name in sources:
            # New keys leave a bundle's row for unknown keys where it is.
            kept = cast(KeyMap, source.component).unknown_id if isinstance(source, KeptComponent) else None
            row, given = unknown.get(name, kept), sources[name]
            with _naming(name, given):
                if (id(given), rows) not in built:
                    built[id(given), rows] = read_keys(given, rows).build(rows, row)
            maps[name] = built[id(given), rows].with_unknown_id(row)
        elif source is not None:
            found = cast(KeyMap, source.build(name, ""))
            maps[name] = found.with_unknown_id(unknown[name]) if name in unknown else found
            if isinstance(source, CollisionMap):
                warnings += source.warnings(name, has_unknown_id=name in unknown)
    components = {**checkpoint.components, "keys": {name: KeptComponent(each) for name, each in maps.items()}}
    managed = tuple(name for name in maps if name not in sources and isinstance(own[name], CollisionMap))
    return dataclasses.replace(checkpoint, components=components, warnings=tuple(warnings), managed=managed)


def _sources(checkpoint: Checkpoint, keys: object) -> dict[str, Any]:
    """What each table's keys come from. None takes a table's own keys away."""
    tables = checkpoint.tables
    if isinstance(keys, Mapping) and (not all(isinstance(name, str) for name in keys) or _has_rows(keys)):
        raise InvalidRequest(f"keys must map the names of tables to their keys, as in {_EXAMPLE}.")
    is_bare = keys is not None and not isinstance(keys, Mapping)
    if is_bare and len({table.tensor.identity for table in tables.values()}) > 1:
        raise InvalidRequest(
            f"keys does not say which of {listed(tables)} it is for. Name it, as in {_EXAMPLE}."
        )
    given = per_name(keys, "keys")
    # Arrays cannot be compared, so patterns agree only if they give one path or one object.
    marks = {
        pattern: os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        for pattern, source in given.items()
    }
    by_mark = {marks[pattern]: source for pattern, source in given.items()}
    return _with_ties(
        checkpoint, {name: by_mark[mark] for name, mark in assign(marks, tables, "keys").items()}
    )


def _has_rows(keys: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, int) for value in keys.values())


def _unknown_ids(checkpoint: Checkpoint, unknown_id: object, with_keys: list[str]) -> dict[str, int | None]:
    given = {
        pattern: None if row is None else as_int(row, "unknown_id")
        for pattern, row in per_name(unknown_id, "unknown_id").items()
    }
    tables, keyed = Names(checkpoint.tables), Names(with_keys)
    for pattern, row in given.items():
        named = find_one(pattern, tables, "unknown_id")
        if row is not None and (not keyed or (named is not None and named not in keyed)):
            subject = "no table has keys" if named is None else f"table {quoted(named)} has no keys"
            raise InvalidRequest(
                f"unknown_id is the row for unknown keys, but {subject}. Give them, as in {_EXAMPLE}."
            )
    assigned = assign(given, tables, "unknown_id")
    for pattern, row in given.items():
        if row is not None and pattern != EVERY:
            assign({pattern: row}, keyed, "unknown_id")  # a glob must reach a table with keys
    rows = {name: row for name, row in _with_ties(checkpoint, assigned).items() if name in keyed}
    for name, row in rows.items():
        count = checkpoint.tables[name].rows
        if row is not None and not 0 <= row < count:
            raise InvalidRequest(
                f"table {quoted(name)}: unknown_id {row} is out of range (rows: {count}). It is a row, not a "
                f"key, so give one from 0 to {count - 1}."
            )
    return rows


def _with_ties(checkpoint: Checkpoint, values: Mapping[str, _Value]) -> dict[str, _Value]:
    """Tied tables have the same rows, as do a table and its bias. One that is not named follows the other."""
    tables = checkpoint.tables
    stated = {tables[name].tensor.identity: values[name] for name in reversed(list(tables)) if name in values}
    tied = {
        name: stated[table.tensor.identity]
        for name, table in tables.items()
        if table.tensor.identity in stated
    }
    tied |= values
    return {bias_name(name): value for name, value in tied.items() if has_bias(name, tables)} | tied


@contextmanager
def _naming(table: str, source: object) -> Iterator[None]:
    origin = f" in {quoted(os.fspath(source))}" if isinstance(source, str | os.PathLike) else ""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"the keys of table {quoted(table)}{origin}: {error}") from None
