"""How options name tables, features and layers: exactly, by a unique dotted suffix, or by a glob."""

import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypeVar

from ragbag.core.errors import InvalidRequest, NotFound, listed, quoted

EVERY = "*"
_INDEXED_PARTS = 8

_Value = TypeVar("_Value")


class Names(Collection[str]):
    """Names with an index, so that resolving a pattern for each of them takes linear time."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._subsets: dict[tuple[str, ...], Names] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def ending_in(self, suffix: str) -> list[str]:
        # The index holds only the last few parts, as all the suffixes of a deep name are quadratic in it.
        indexed = ".".join(suffix.split(".")[-_INDEXED_PARTS:])
        return _ending_in(suffix, self._by_suffix.get(indexed, ()))

    def without(self, others: Collection[str]) -> "Names":
        if (key := tuple(others)) and key not in self._subsets:
            left_out = set(key)
            self._subsets[key] = Names(name for name in self if name not in left_out)
        return self._subsets[key] if key else self

    @cached_property
    def _by_suffix(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self:
            parts = name.rsplit(".", _INDEXED_PARTS)
            for start in range(1, len(parts)):
                index.setdefault(".".join(parts[start:]), []).append(name)
        return index


def _ending_in(suffix: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(f".{suffix}")]


def _indexed(names: Collection[str]) -> Names:
    return names if isinstance(names, Names) else Names(names)


def find_one(pattern: str, names: Collection[str], option: str) -> str | None:
    """The name that `pattern` is, or is the unique dotted suffix of."""
    if pattern == EVERY:
        return None
    if pattern in names:
        return pattern
    found = names.ending_in(pattern) if isinstance(names, Names) else _ending_in(pattern, names)
    if len(found) > 1:
        raise InvalidRequest(
            f"{option}: {quoted(pattern)} could mean {listed(found)}. Give more of the name."
        )
    return found[0] if found else None


def find_all(pattern: str, names: Collection[str], option: str) -> list[str]:
    """What `pattern` selects. A name that holds glob characters selects only itself."""
    if (one := find_one(pattern, names, option)) is not None:
        return [one]
    for glob in (pattern, f"*.{pattern}"):
        if found := [name for name in names if fnmatchcase(name, glob)]:
            return found
    raise no_match(pattern, names, option)


def select(pattern: str, names: Collection[str], option: str, later: Collection[str] = ()) -> list[str]:
    """As `find_all`. Names in `later` are of a kind that a later release added, such as GRUs.

    They change nothing about which of the others a pattern selects, so old options keep their meaning.
    """
    if not later:
        return find_all(pattern, names, option)
    earlier = _indexed(names).without(later)
    try:
        found = find_all(pattern, earlier, option)
    except NotFound:
        return find_all(pattern, names, option)
    is_name = find_one(pattern, earlier, option) is not None
    return found + [
        name for name in ([pattern] if is_name else find_all(pattern, names, option)) if name in later
    ]


def select_one(pattern: str, names: Collection[str], option: str, later: Collection[str] = ()) -> str | None:
    """As `find_one`, where `later` is as in `select`."""
    earlier = _indexed(names).without(later)
    if (one := find_one(pattern, earlier, option)) is not None or not later:
        return one
    return find_one(pattern, names, option)


def no_match(pattern: str, names: Collection[str], option: str) -> NotFound:
    if not names:
        return NotFound(
            f"{option}: {quoted(pattern)} matches nothing, as the source has no part that it could name. "
            "Leave it out."
        )
    return NotFound(f"{option}: {quoted(pattern)} matches nothing. The names are: {listed(names)}.")


def assign(
    values: Mapping[str, _Value], names: Collection[str], option: str, later: Collection[str] = ()
) -> dict[str, _Value]:
    """The value for each name that a pattern selects. The most specific pattern wins, whatever the order.

    `later` is as in `select`. Patterns that also select other names may tie on one of these.
    """
    claims: dict[str, list[tuple[float, str]]] = {}
    names, shared = _indexed(names), set()
    for pattern in values:
        is_name = select_one(pattern, names, option, later) is not None
        rank = float("inf") if is_name else len(re.sub(r"\[[^]]*]|\?", "?", pattern).replace("*", ""))
        for name in select(pattern, names, option, later):
            # The full name of a later part may end an earlier one, whose own name then wins.
            is_borrowed = pattern in later and name != pattern
            claims.setdefault(name, []).append((sys.maxsize if is_borrowed else rank, pattern))
            if name not in later:
                shared.add(pattern)
    chosen = {}
    for name, ranked in claims.items():
        best, winner = max(ranked)
        for rank, rival in ranked:
            is_excused = name in later and {rival, winner} <= shared
            if rank == best and not is_excused and values[rival] != values[winner]:
                raise InvalidRequest(
                    f"{option}: {quoted(rival)} and {quoted(winner)} give {quoted(name)} different values. "
                    "Name it once, in full."
                )
        chosen[name] = values[winner]
    return chosen


def patterns_of(value: object, option: str) -> list[str] | None:
    if value is None or isinstance(value, str):
        return None if value is None else [value]
    patterns: list[Any] = (
        list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidRequest(f"{option} must be a name or a list of names, not {quoted(value)}.")
    return patterns


def per_name(value: object, option: str) -> dict[str, Any]:
    """An option that is one value for all, or {pattern: value}, as the latter."""
    if not isinstance(value, Mapping):
        return {} if value is None else {EVERY: value}
    if not all(isinstance(pattern, str) for pattern in value):
        raise InvalidRequest(f"{option} must be keyed by names or globs, which are strings.")
    return dict(value)
