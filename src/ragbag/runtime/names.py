"""How options name tables, features and LSTMs: exactly, by a unique dotted suffix, or by a glob."""

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from ragbag.core.errors import InvalidRequest, NotFound, listed, quoted

EVERY = "*"

_Value = TypeVar("_Value")


def find_one(pattern: str, names: Collection[str], option: str) -> str | None:
    """The name that `pattern` is, or is the unique dotted suffix of."""
    if pattern == EVERY:
        return None
    if pattern in names:
        return pattern
    found = [name for name in names if name.endswith(f".{pattern}")]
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


def no_match(pattern: str, names: Collection[str], option: str) -> NotFound:
    if not names:
        return NotFound(
            f"{option}: {quoted(pattern)} matches nothing, as the source has no part that it could name. "
            "Leave it out."
        )
    return NotFound(f"{option}: {quoted(pattern)} matches nothing. The names are: {listed(names)}.")


def assign(values: Mapping[str, _Value], names: Collection[str], option: str) -> dict[str, _Value]:
    """The value for each name that a pattern selects. The most specific pattern wins, whatever the order."""
    claims: dict[str, list[tuple[float, str]]] = {}
    for pattern in values:
        is_name = find_one(pattern, names, option) is not None
        rank = float("inf") if is_name else len(re.sub(r"\[[^]]*]|\?", "?", pattern).replace("*", ""))
        for name in find_all(pattern, names, option):
            claims.setdefault(name, []).append((rank, pattern))
    chosen = {}
    for name, ranked in claims.items():
        best, winner = max(ranked)
        for rank, rival in ranked:
            if rank == best and values[rival] != values[winner]:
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
