"""The keys of a lookup and of an encode."""

from dataclasses import replace

from ragbag.core.errors import quoted
from ragbag.core.requests import EncodeRequest, LookupRequest
from ragbag.runtime.keys.mapper import KeyMapper


def map_lookup(request: LookupRequest, mapper: KeyMapper) -> tuple[LookupRequest, int]:
    bags, unknown = mapper.bags(request.bags, skip=request.skip_out_of_range)
    return LookupRequest(bags, request.pooling, request.skip_out_of_range, request.unweighted), unknown


def map_encode(request: EncodeRequest, mapper: KeyMapper) -> tuple[EncodeRequest, int]:
    if request.table is None or request.ids is None:
        return request, 0
    mapper.model.rnn(request.lstm)  # a wrong name is the first thing to hear of
    table = mapper.model.feature(request.table).table
    what = f"feature {quoted(request.table)}"
    rows, unknown = mapper.rows(request.ids, table, skip=request.skip_out_of_range, what=what)
    return replace(request, ids=rows), unknown
