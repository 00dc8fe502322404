"""The lookup operator: pooled bags of ids.

Its native call and the wording of its refusals lie lower, in `kernels.bag_operator` and `core.validation`,
because `kernels.embedding_bag` needs them too.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.protocol import Engine
from ragbag.core.ragged import KeyedRagged, check_lengths
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupLayout, LookupResult
from ragbag.core.validation import check_lookup_values, resolve_features
from ragbag.kernels.bag_operator import BagOperator
from ragbag.kernels.cost import CostModel
from ragbag.runtime.operators.base import (
    CheckedJob,
    OperatorContext,
    SliceBudget,
    Slices,
    offsets_of,
    parallelism_of,
    share_of,
    spans,
)


def native_lookup(context: OperatorContext) -> BagOperator:
    return BagOperator(context.parts.tables, context.description, context.costs, context.threads)


class LookupChecker:
    """Checks and prices requests with this one's keys and options, where the tables are not at hand."""

    def __init__(self, request: LookupRequest, model: Description, costs: CostModel) -> None:
        self._model, self._costs = model, costs
        self.features, self.layout = resolve_features(request, model)
        tables = [model.tables[feature.table] for feature in self.features]
        self._rows = np.array([table.rows for table in tables])
        # The compute and memory seconds of an id of each key, and of one bag of them all.
        kinds, weighted = list(zip(tables, self.layout.pooled, strict=True)), request.bags.weights is not None
        self._per_id = np.array(
            [costs.per_id(t, reduce=r, weighted=weighted, tables=len(tables))[2:] for t, r in kinds]
        )
        self._per_bag = np.sum([costs.per_bag(table, reduce=pooled)[2:] for table, pooled in kinds], axis=0)

    def check(self, request: LookupRequest) -> tuple[CheckedJob, list[int]]:
        """The job, and the number of ids of each key."""
        bags, layout = request.bags, self.layout
        check_lengths(bags.lengths, len(bags.values))
        counts = bags.lengths.reshape(len(bags.keys), bags.batch_size).sum(axis=1)
        finite = bags.weights is None or np.isfinite(bags.weights).all()
        if not (finite and (request.skip_out_of_range or _in_range(bags.values, counts, self._rows))):
            check_lookup_values(request, self._model)
        operator = "ragged_gather_reduce" if layout.columns else "ragged_gather"
        cost = self._costs.seconds(
            operator, *(counts @ self._per_id + bags.batch_size * self._per_bag).tolist()
        )
        sizes: list[int] = counts.tolist()
        return CheckedJob(request, cost, 4 * _result_size(layout, bags.batch_size, sizes)), sizes


def _in_range(ids: Ints, counts: Ints, rows: Ints) -> bool:
    if not len(ids):
        return True
    used = counts > 0
    largest = np.maximum.reduceat(ids, (np.cumsum(counts) - counts)[used])
    return bool(ids.min() >= 0 and (largest < rows[used]).all())


def part_of(whole: LookupRequest, bags: KeyedRagged, poolings: tuple[str | None, ...]) -> LookupRequest:
    """A request for some of the bags of `whole`: a slice, or a shard's share."""
    unweighted = tuple(filter(set(bags.keys).__contains__, whole.unweighted))
    return LookupRequest(bags, poolings, whole.skip_out_of_range, unweighted)


def blank_result(layout: LookupLayout, batch: int, counts: Sequence[int], revision: str) -> LookupResult:
    """Zeros, for the results of parts to be written into. `counts` has the number of ids of each key."""
    rows = [counts[position] for position in layout.unpooled_positions]
    return LookupResult(
        layout, np.zeros(_result_size(layout, batch, counts), np.float32), batch, rows, revision
    )


def _result_size(layout: LookupLayout, batch: int, counts: Sequence[int]) -> int:
    return batch * layout.width + sum(counts[i] * layout.dims[i] for i in layout.unpooled_positions)


def parallelism(request: LookupRequest, model: Description) -> float:
    return parallelism_of(request.bags.lengths)


def slices(request: LookupRequest, engine: Engine, cost: float, budget: SliceBudget) -> Slices:
    """Cuts between bags."""
    bags, batch, model = request.bags, request.bags.batch_size, engine.description
    if batch == 0 or len(bags.lengths) == 1 or budget.pieces(cost) == 1:
        return (yield request)  # type: ignore[no-any-return]
    features, layout = resolve_features(request, model)
    offsets = offsets_of(bags.lengths)
    whole = blank_result(layout, batch, np.diff(offsets[::batch]).tolist(), model.revision)
    runs = spans(offsets, share_of(offsets, budget.pieces(cost)), budget.threads)
    for start, stop in _rectangles(runs, batch):
        first, last = start // batch, (stop - 1) // batch + 1
        keys, ids = bags.keys[first:last], slice(offsets[start], offsets[stop])
        weights = None if bags.weights is None else bags.weights[ids]
        own = KeyedRagged(keys, bags.values[ids], lengths=bags.lengths[start:stop], weights=weights)
        part = yield part_of(request, own, tuple(feature.pooling for feature in features[first:last]))
        for key, values in part.items():
            row = offsets[start] - offsets[first * batch] if key in layout.unpooled else start % batch
            whole[key][row : row + len(values)] = values
    return whole


def _rectangles(runs: Iterator[tuple[int, int]], batch: int) -> Iterator[tuple[int, int]]:
    """Cuts runs of bags further, until each is either whole features or part of one, as a request must be."""
    for start, stop in runs:
        borders = (
            border for border in (start + -start % batch, stop - stop % batch) if start < border < stop
        )
        yield from pairwise(sorted({start, *borders, stop}))
