"""Validates and prices a top_k, in the same words for every backend and the router."""

import warnings

import numpy as np

from ragbag.core.arrays import Floats, require_finite
from ragbag.core.description import Description, bias_name, has_bias
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.masks import RowMask, refuse_integer_mask
from ragbag.core.ragged import check_lengths
from ragbag.core.requests import ScoreRequest, TopKRequest
from ragbag.core.results import TopK
from ragbag.core.validation import check_ids
from ragbag.kernels.cost import CostModel
from ragbag.kernels.top_k import searched_rows
from ragbag.runtime.operators.base import CheckedJob


def query_vectors(request: TopKRequest) -> Floats:
    """For the code behind `GraphQueries`, which has run the graph by then."""
    assert not isinstance(request.queries, ScoreRequest)
    return request.queries


def check_top_k(request: TopKRequest, model: Description, costs: CostModel) -> CheckedJob:
    table, queries = model.feature(request.table).table, query_vectors(request)
    count, width = queries.shape
    if count and width != model.tables[table].dim:
        raise InvalidRequest(
            f"table {quoted(table)} has dim {model.tables[table].dim}, but the queries are {width} wide."
        )
    require_finite(queries, "queries")
    return check_search(request, count, model, costs)


def check_search(request: TopKRequest, count: int, model: Description, costs: CostModel) -> CheckedJob:
    """Checks all but the `count` queries themselves."""
    table = model.tables[model.feature(request.table).table]
    if not 1 <= request.k < 2**63:
        raise InvalidRequest("k must be at least 1, and fit a 64-bit integer.")
    if request.bias is not None:
        _check_bias(request, request.bias, model)
    elif request.metric == "dot" and not request.is_part:
        _warn_of_bias(model.features[request.table].table, model)
    if request.exclude is not None:
        if len(request.exclude) != count:
            raise InvalidRequest(
                f"exclude has {len(request.exclude)} lists for {count} queries. Give one each, as in "
                "[[3, 1, 4]] for one query."
            )
        check_lengths(request.exclude.lengths, len(request.exclude.values))
        if not request.skip_out_of_range:
            check_ids(request.exclude.values, request.table, model, _remedy("exclude"))
    if request.allow is not None:
        _check_allow(request, model)
    rows = searched_rows(table.rows, request.allow)
    k = min(request.k, rows)
    cost = costs.scan(table, queries=count, k=k, allowed=None if request.allow is None else rows)
    # The reply has at most an int64 and a float32 a hit, and an int64 a query.
    return CheckedJob(request, cost.seconds, count * (12 * k + 8))


def overflow_in(found: TopK, request: TopKRequest) -> InvalidRequest | None:
    """The one fault that shows only in the result."""
    finite = np.isfinite(found.scores)
    if request.is_part or finite.all():
        return None
    position = int(np.argmin(finite))
    query = int(np.searchsorted(np.cumsum(found.lengths), position, side="right"))
    remedy = ', or use metric="cosine"' if request.bias is None else ""
    return InvalidRequest(
        f"table {quoted(request.table)}: the score of row {found.ids[position]} for query {query} "
        f"is too large for float32. Scale the query down{remedy}."
    )


def refusing_overflow(found: TopK, request: TopKRequest) -> TopK:
    if error := overflow_in(found, request):
        raise error
    return found


def _remedy(argument: str) -> str:
    return f' Remove it from {argument}, or pass out_of_range="skip" to ignore such ids.'


def _check_bias(request: TopKRequest, name: str, model: Description) -> None:
    table = model.feature(request.table).table
    rows = model.tables[table].rows
    if name not in model.features:
        raise model._feature_names.not_found("table of biases", name)
    biases = model.tables[model.features[name].table]
    if (biases.rows, biases.dim) != (rows, 1):
        raise InvalidRequest(
            f"bias {quoted(name)} has {biases.rows} rows of width {biases.dim}, but table {quoted(table)} "
            f"needs {rows} of width 1. Name the table that has one number for each of its rows."
        )
    if request.metric == "cosine":
        raise InvalidRequest(
            'a bias is added to dot products, and has no meaning beside a cosine. Use metric="dot", or leave '
            "the bias out."
        )


def _warn_of_bias(table: str, model: Description) -> None:
    """From this line, so that Python shows it once a table, however many callers search."""
    if has_bias(table, model.tables):
        warnings.warn(
            f"table {quoted(table)} has a bias, which this search leaves out, so it may not rank as the "
            f"model does. Pass bias={quoted(bias_name(table))}.",
            stacklevel=1,
        )


def _check_allow(request: TopKRequest, model: Description) -> None:
    table, allow = model.feature(request.table).table, request.allow
    rows = model.tables[table].rows
    if isinstance(allow, RowMask):
        if allow.rows != rows:
            raise InvalidRequest(
                f"allow is a mask of {allow.rows} rows, but table {quoted(table)} has {rows}. Give one bool "
                "a row, or a list of ids."
            )
        return
    assert allow is not None
    if not request.skip_out_of_range:
        check_ids(allow, request.table, model, _remedy("allow"))
    if table not in model.keys:  # the key stage has looked at those, before they became rows
        refuse_integer_mask(allow, table, rows)
