"""The keys of a top_k: in its filters, and in its answer."""

import re
from dataclasses import replace

import numpy as np

from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.core.keys import RawKeys, shown_key
from ragbag.core.masks import RowMask, refuse_integer_mask
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, TopKRequest
from ragbag.core.results import Result, TopK
from ragbag.kernels.keys import KeyMap
from ragbag.runtime.keys.mapper import KeyMapper
from ragbag.runtime.keys.score import map_score

# The one error that names a row. It may come from a shard, as text.
_ROW_IN_ERROR = re.compile(r'(?<=": the score of )row (\d+)(?= for query \d+ is too large[^:]*$)')
# What an id and its score take in a reply of rows.
_BYTES_A_HIT = 12


def has_raw_keys(request: TopKRequest) -> bool:
    excluded = request.exclude
    return type(request.allow) is RawKeys or (excluded is not None and type(excluded.values) is RawKeys)


def map_top_k(request: TopKRequest, mapper: KeyMapper) -> tuple[TopKRequest, int]:
    """An unknown key in a filter names no item, so `unknown_id` never stands in for it."""
    feature = mapper.model.feature(request.table)
    table, skip, keys = feature.table, request.skip_out_of_range, mapper.maps.get(feature.table)
    mapped, unknown = replace(request), 0
    if mapper.maps and isinstance(request.queries, ScoreRequest):
        mapped.queries, unknown = map_score(request.queries, mapper)
    if request.exclude is not None:
        rows, count = mapper.rows(request.exclude.values, table, skip=skip, what="exclude", stand_in=False)
        mapped.exclude, unknown = Ragged(rows, lengths=request.exclude.lengths), unknown + count
    if request.allow is not None and not isinstance(request.allow, RowMask):
        if keys is not None and type(request.allow) is not RawKeys:
            refuse_integer_mask(request.allow, table, mapper.model.tables[table].rows)
        mapped.allow, count = mapper.rows(request.allow, table, skip=skip, what="allow", stand_in=False)
        unknown += count
    if keys is not None:
        _check_bias(request, keys, mapper)
        mapped.skip_out_of_range = True  # for the -1 of an unknown key that was let through
        if request.allow is None or isinstance(request.allow, RowMask):
            mapped.allow = _only_keyed(request.allow, keys, feature.padding_id)
    return mapped, unknown


def reply_bytes(in_rows: int, keys: KeyMap) -> int:
    """At most this much, since the hits are not yet known."""
    return in_rows + in_rows // _BYTES_A_HIT * keys.longest


def in_keys(outcome: Result | RagbagError, keys: KeyMap) -> Result | RagbagError:
    try:
        if isinstance(outcome, TopK):
            return replace(outcome, ids=keys.keys_of(outcome.ids))
        if isinstance(outcome, InvalidRequest) and (found := _ROW_IN_ERROR.search(message := str(outcome))):
            (key,) = keys.keys_of(np.array([int(found[1])]))
            return InvalidRequest(f"{message[: found.start()]}key {shown_key(key)}{message[found.end() :]}")
    except RagbagError as error:
        return error.with_traceback(None)
    return outcome


def _only_keyed(allow: RowMask | None, keys: KeyMap, padding_id: int | None) -> RowMask | None:
    """Leaves out the rows that could not be named in the answer."""
    keyed = keys.keyed_mask
    if keyed is None:
        return allow
    if allow is not None:
        # A mask of the wrong size is left for validation to refuse.
        return RowMask(allow.bits & keyed.bits, keyed.rows) if allow.rows == keyed.rows else allow
    # A search leaves the padding row out by itself.
    lacks_padding = padding_id is not None and not keyed.bits[padding_id // 8] >> padding_id % 8 & 1
    return None if lacks_padding and keyed.count == keyed.rows - 1 else keyed


def _check_bias(request: TopKRequest, keys: KeyMap, mapper: KeyMapper) -> None:
    own = mapper.keys_of(request.bias) if request.bias and request.bias in mapper.model.features else None
    if own is not None and not mapper.same_keys(own, keys):
        raise InvalidRequest(
            f"the bias {quoted(request.bias)} has other keys than {quoted(request.table)}, but is added row "
            "by row. Give both tables the same keys, or the bias none."
        )
