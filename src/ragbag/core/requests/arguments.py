"""Arguments that several operators take."""

from typing import Any

from ragbag.core.arrays import viewed
from ragbag.core.errors import InvalidRequest, one_of
from ragbag.core.ragged import KeyedRagged, Ragged, as_ragged


def skips_out_of_range(out_of_range: str) -> bool:
    return out_of_range != "error" and one_of("out_of_range", out_of_range, ("error", "skip")) == "skip"


def require_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise InvalidRequest(f"{what} must be named by a string, not {type(name).__name__}.")


def unweighted_bags(value: Any, what: str) -> Ragged:
    bags = as_ragged(value, what)
    if bags.weights is not None:
        raise InvalidRequest(f"{what}: weights have no meaning here. Leave them out.")
    return bags


def from_keyed_jagged(jagged: Any) -> KeyedRagged:
    if getattr(jagged, "variable_stride_per_key", lambda: False)():
        raise InvalidRequest("this KeyedJaggedTensor has a batch size for each key. All keys must share one.")
    values, lengths = viewed(jagged.values()), viewed(jagged.lengths())
    return KeyedRagged(jagged.keys(), values, lengths=lengths, weights=jagged.weights_or_none())
