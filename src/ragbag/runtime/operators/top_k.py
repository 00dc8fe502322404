"""The top_k operator: the best rows of a table for each query."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest, TopKRequest
from ragbag.core.results import TopK
from ragbag.kernels.cost import threads_for
from ragbag.kernels.table import PackedTable
from ragbag.kernels.top_k import Found, Search, search_table
from ragbag.runtime.operators import score
from ragbag.runtime.operators.base import CheckedJob, OperatorContext, SliceBudget, Slices, offsets_of
from ragbag.runtime.operators.graph_queries import queries_in
from ragbag.runtime.operators.search_checks import check_top_k, overflow_in, query_vectors, refusing_overflow

# Queries share one pass over the table, so a search is cut only while that adds less than this factor.
_MAX_SEARCH_OVERHEAD = 2.0


@dataclass(slots=True, eq=False)
class NativeTopKJob(CheckedJob):
    request: TopKRequest
    table: PackedTable
    biases: PackedTable | None
    search: Search


class NativeTopK:
    """Jobs on one table, with the same biases, share a scan where that pays."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context

    def prepare(self, request: TopKRequest) -> NativeTopKJob:
        context = self._context
        checked = check_top_k(request, context.description, context.costs)
        features, tables = context.description.features, context.parts.tables
        feature, cosine = features[request.table], request.metric == "cosine"
        search = Search(
            query_vectors(request), request.k, cosine, request.exclude, feature.padding_id, request.allow
        )
        biases = None if request.bias is None else tables[features[request.bias].table]
        return NativeTopKJob(
            request, checked.cost, checked.reply_bytes, tables[feature.table], biases, search
        )

    def run(self, jobs: Sequence[NativeTopKJob]) -> list[TopK | RagbagError]:
        groups: defaultdict[tuple[PackedTable, PackedTable | None], list[NativeTopKJob]] = defaultdict(list)
        for job in jobs:
            groups[job.table, job.biases].append(job)
        answers: dict[NativeTopKJob, Found] = {}
        for (table, biases), sharers in groups.items():
            threads = threads_for(sum(job.cost for job in sharers), self._context.threads)
            found = search_table(table, [job.search for job in sharers], threads, biases)
            answers.update(zip(sharers, found, strict=True))
        results = [TopK(*answers[job], self._context.description.revision) for job in jobs]
        return [overflow_in(best, job.request) or best for job, best in zip(jobs, results, strict=True)]

    def execute(self, request: TopKRequest) -> TopK:
        job, context = self.prepare(request), self._context
        (found,) = search_table(job.table, [job.search], threads_for(job.cost, context.threads), job.biases)
        return refusing_overflow(TopK(*found, context.description.revision), request)


def parallelism(request: TopKRequest, model: Description) -> float:
    """Threads share the table's rows, even for one query."""
    return (
        score.parallelism(request.queries, model) if isinstance(request.queries, ScoreRequest) else math.inf
    )


def slices(request: TopKRequest, engine: Engine, cost: float, budget: SliceBudget) -> Slices:
    """Cuts between queries, after the graph, if any, has computed them all."""
    if isinstance(inputs := request.queries, ScoreRequest):
        scores = yield from score.slices(inputs, engine, engine.prepare(inputs).cost, budget)
        request = replace(request, queries=queries_in(scores))
        cost = engine.prepare(request).cost
    queries = query_vectors(request)
    size = _queries_a_slice(engine, request, cost, budget.pieces(cost))
    exclude, count = request.exclude, len(queries)
    if size >= count:
        return (yield request)  # type: ignore[no-any-return]
    offsets = np.empty(0, np.int64) if exclude is None else offsets_of(exclude.lengths)
    parts = []
    for start, stop in pairwise([*range(0, count, size), count]):
        piece = replace(request, queries=queries[start:stop], is_part=True)
        if exclude is not None:
            piece.exclude = Ragged(
                exclude.values[offsets[start] : offsets[stop]], lengths=exclude.lengths[start:stop]
            )
        parts.append((yield piece))
    whole = TopK(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        parts[0].revision,
    )
    return refusing_overflow(whole, request)


def _queries_a_slice(engine: Engine, request: TopKRequest, cost: float, pieces: int) -> int:
    queries = query_vectors(request)
    count = len(queries)
    size = max(math.ceil(count / pieces), 1)
    while size < count:
        first = replace(request, queries=queries[:size], exclude=None)
        if engine.prepare(first).cost * math.ceil(count / size) <= cost * _MAX_SEARCH_OVERHEAD:
            break
        size *= 2
    return size
