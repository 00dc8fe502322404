"""The top_k operator. Jobs on one table share a scan."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.core.ragged import check_lengths
from ragbag.core.requests import TopKRequest
from ragbag.core.results import TopK, top_k_bytes
from ragbag.core.validation import check_top_k
from ragbag.kernels.cost import threads_for
from ragbag.kernels.table import PackedTable
from ragbag.kernels.top_k import Found, Search, search_table
from ragbag.runtime.operator import OperatorContext


@dataclass(slots=True, eq=False)
class TopKJob:
    request: TopKRequest
    table: PackedTable
    search: Search
    cost: float
    reply_bytes: int


class TopKOperator:
    def __init__(self, context: OperatorContext) -> None:
        self._context = context

    def prepare(self, request: TopKRequest) -> TopKJob:
        context = self._context
        feature = check_top_k(request, context.description)
        if request.exclude is not None:
            check_lengths(request.exclude.lengths, len(request.exclude.values))
        info = context.description.tables[feature.table]
        count, k = len(request.queries), min(request.k, info.rows)
        search = Search(
            request.queries, request.k, request.metric == "cosine", request.exclude, feature.padding_id
        )
        cost = context.costs.scan(info, queries=count, k=k).seconds
        reply_bytes = top_k_bytes(count, k)
        return TopKJob(request, context.parts.tables[feature.table], search, cost, reply_bytes)

    def run(self, jobs: Sequence[TopKJob]) -> list[TopK | RagbagError]:
        by_table: defaultdict[PackedTable, list[TopKJob]] = defaultdict(list)
        for job in jobs:
            by_table[job.table].append(job)
        answers: dict[TopKJob, Found] = {}
        for table, sharers in by_table.items():
            threads = threads_for(sum(job.cost for job in sharers), self._context.threads)
            found = search_table(table, [job.search for job in sharers], threads)
            answers.update(zip(sharers, found, strict=True))
        return [self._answer(job, answers[job]) for job in jobs]

    def execute(self, request: TopKRequest) -> TopK:
        (answer,) = self.run([self.prepare(request)])
        if isinstance(answer, RagbagError):
            raise answer
        return answer

    def _answer(self, job: TopKJob, found: Found) -> TopK | RagbagError:
        finite = np.isfinite(found.scores)
        if finite.all():
            return TopK(*found, self._context.description.revision)
        position = int(np.argmin(finite))
        query = int(np.searchsorted(np.cumsum(found.lengths), position, side="right"))
        return InvalidRequest(
            f"table {quoted(job.request.table)}: the score of row {found.ids[position]} for query {query} "
            'is too large for float32. Scale the query down, or use metric="cosine".'
        )
