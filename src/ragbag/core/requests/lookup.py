"""A request for pooled bags."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from ragbag.core.description import POOLINGS
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.core.ragged import KeyedRagged, as_ragged, join_features
from ragbag.core.requests.arguments import (
    from_keyed_jagged,
    skips_out_of_range,
)

Pooling: TypeAlias = str | Mapping[str, str] | None


@dataclass(slots=True, eq=False)
class LookupRequest:
    bags: KeyedRagged
    # One mode for all keys, or one each. None is the feature's own.
    pooling: str | tuple[str | None, ...] | None = None
    skip_out_of_range: bool = False
    # Keys whose part of bags.weights is filler, because only other features have weights.
    unweighted: tuple[str, ...] = ()


def lookup_request(features: Any, pooling: Pooling, out_of_range: str) -> LookupRequest:
    skip = skips_out_of_range(out_of_range)
    unweighted: tuple[str, ...] = ()
    if isinstance(features, KeyedRagged):
        bags = features
    elif isinstance(features, Mapping):
        parts = {key: as_ragged(value, f"feature {quoted(key)}") for key, value in features.items()}
        bags = join_features(parts)
        if bags.weights is not None:
            unweighted = tuple(key for key, part in parts.items() if part.weights is None)
    elif hasattr(features, "weights_or_none") and hasattr(features, "keys"):
        bags = from_keyed_jagged(features)
    else:
        raise InvalidRequest(
            f"lookup takes a mapping of feature to bags, or a KeyedRagged, not {type(features).__name__}."
        )
    return LookupRequest(bags, None if pooling is None else _pooling(pooling, bags.keys), skip, unweighted)


def _pooling(pooling: Pooling, keys: tuple[str, ...]) -> str | tuple[str | None, ...]:
    if not isinstance(pooling, Mapping):
        return one_of("pooling", pooling, POOLINGS)
    for key, mode in pooling.items():
        if key not in keys:
            raise InvalidRequest(f"pooling names {quoted(key)}, which is not a feature of this request.")
        one_of(f"the pooling of {quoted(key)}", mode, POOLINGS)
    return tuple(pooling.get(key) for key in keys)
