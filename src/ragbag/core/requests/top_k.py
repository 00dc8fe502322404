"""A request to search a table."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ragbag.core.arrays import Floats, as_floats, as_int, is_array, to_numpy
from ragbag.core.errors import InvalidRequest, one_of
from ragbag.core.keys import Ids, RawKeys, flat_ids
from ragbag.core.masks import RowMask
from ragbag.core.ragged import Ragged
from ragbag.core.requests.arguments import require_name, skips_out_of_range, unweighted_bags
from ragbag.core.requests.score import ScoreRequest, score_request

METRICS = ("dot", "cosine")
_ONE_FOR_ALL = (
    "must be flat: one list of ids, or one mask, serves all queries. Use exclude for what differs between "
    "them."
)

# Ids, in any order and with any repeats, or a mask.
Allowed: TypeAlias = Ids | RowMask


@dataclass(slots=True, eq=False)
class TopKRequest:
    table: str
    # Or the inputs from which the graph computes them.
    queries: Floats | ScoreRequest
    k: int
    metric: str = "dot"
    exclude: Ragged | None = None
    allow: Allowed | None = None
    # A table of width 1, whose row is added to each row's score.
    bias: str | None = None
    # For `exclude` and `allow`. A ScoreRequest in `queries` has its own.
    skip_out_of_range: bool = False
    # For a slice or a shard. Only the whole answer shows whether a score that overflowed is returned, and to
    # which query, so a part keeps such scores. It does not travel on the wire.
    is_part: bool = False


def top_k_request(
    table: str,
    queries: Any,
    k: int,
    metric: str,
    exclude: Any,
    allow: Any = None,
    bias: str | None = None,
    out_of_range: str = "error",
) -> TopKRequest:
    require_name(table, "the table")
    if bias is not None:
        require_name(bias, "the table of biases")
    skip = skips_out_of_range(out_of_range)
    wanted: Floats | ScoreRequest
    if isinstance(queries, ScoreRequest):
        wanted = replace(queries, skip_out_of_range=skip)
    elif isinstance(queries, Mapping):
        wanted = score_request(queries, None, out_of_range)
    else:
        given = as_floats(queries, "queries")
        wanted = query_matrix(given)
        if exclude is not None and given.ndim == 1 and len(given) and _is_flat(exclude):
            exclude = [list(exclude) if isinstance(exclude, Set) else exclude]
    excluded = None if exclude is None else unweighted_bags(exclude, "exclude")
    allowed = None if allow is None else _allowed(allow)
    return TopKRequest(
        table, wanted, as_int(k, "k"), one_of("metric", metric, METRICS), excluded, allowed, bias, skip
    )


def query_matrix(queries: Floats) -> Floats:
    if queries.ndim == 1:
        return queries.reshape(min(len(queries), 1), len(queries))
    if queries.ndim != 2:
        raise InvalidRequest(f"queries must have shape (queries, dim) or (dim,), not {queries.shape}.")
    return queries


def _is_flat(ids: Any) -> bool:
    """Whether these are one list of ids, and not a list of lists."""
    if not (isinstance(ids, list | tuple | range | Set) or (is_array(ids) and ids.ndim == 1)):
        return False
    first: Any = next(iter(ids), None)
    return not (isinstance(first, list | tuple | range) or (is_array(first) and first.ndim > 0))


def _allowed(allow: Any) -> Allowed:
    if isinstance(allow, RowMask | RawKeys):
        return allow
    if is_array(allow):
        allow = to_numpy(allow, "allow")
        if allow.ndim != 1:
            raise InvalidRequest(f"allow has shape {allow.shape}, but {_ONE_FOR_ALL}")
        if allow.dtype == np.bool_:
            return RowMask.from_bools(allow)
        if allow.dtype == object:
            allow = allow.tolist()
    elif isinstance(allow, range | Set):
        allow = list(allow)
    elif not isinstance(allow, list | tuple):
        raise InvalidRequest(
            f"allow must be a list or an array, of ids or of one bool a row, not {type(allow).__name__}."
        )
    if not _is_flat(allow):
        raise InvalidRequest(f"allow holds lists, but {_ONE_FOR_ALL}")
    if not is_array(allow) and allow and isinstance(allow[0], bool | np.bool_):
        if not set(map(type, allow)) <= {bool, np.bool_}:
            raise InvalidRequest("allow mixes bools with other values. Give ids, or one bool a row.")
        return RowMask.from_bools(np.array(allow, np.bool_))
    return flat_ids(allow, "the ids in allow")
