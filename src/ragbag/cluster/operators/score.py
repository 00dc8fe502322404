"""A score runs on the router, which asks the shards for pooled rows whenever the graph needs some."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ragbag.cluster.links import ShardLink
from ragbag.cluster.operators.base import RoutedGraph, RouterContext, ShardContext
from ragbag.cluster.operators.dispatch import ask_shards
from ragbag.cluster.operators.lookup import RoutedLookup
from ragbag.cluster.planner import ShardPlan
from ragbag.cluster.shard import stored_rows, stored_rows_features
from ragbag.core.arrays import Floats
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.ragged import join_features
from ragbag.core.requests import LookupRequest, ScoreRequest
from ragbag.graph.executor import RemoteBags
from ragbag.kernels.cost import CostModel


def routed_score(request: ScoreRequest, context: RouterContext) -> RoutedGraph:
    job: Any = context.score.prepare(request)
    return RoutedGraph(context.score, job, job)


class RowFetcher:
    """Answers a round of the graph's lookups, with one message to each shard that it needs.

    It does not refer to the router, whose shards stop only when the last reference to it is dropped.
    """

    def __init__(
        self, model: Description, plan: ShardPlan, costs: CostModel, links: Sequence[ShardLink]
    ) -> None:
        self._context = ShardContext(replace(model, features=stored_rows_features(model.tables)), plan, costs)
        self._links = links

    def __call__(self, lookups: Sequence[RemoteBags]) -> list[Floats]:
        groups = _groups(lookups)
        jobs = [RoutedLookup(_request([lookups[i] for i in group]), self._context) for group in groups]
        rows: dict[int, Floats] = {}
        for group, job, answers in zip(groups, jobs, ask_shards(jobs, self._links), strict=True):
            if isinstance(answers, RagbagError):
                raise answers
            rows.update(zip(group, job.gather(answers).values(), strict=True))
        return [rows[position] for position in range(len(lookups))]


def _groups(lookups: Sequence[RemoteBags]) -> list[list[int]]:
    """The positions that can share a request: its features are distinct, and have equally many bags."""
    groups: dict[tuple[int, bool, int], list[int]] = {}
    uses: Counter[tuple[int, bool, str]] = Counter()
    for position, lookup in enumerate(lookups):
        kind = len(lookup.bags), lookup.bags.weights is None
        uses[*kind, lookup.table] += 1
        groups.setdefault((*kind, uses[*kind, lookup.table]), []).append(position)
    return list(groups.values())


def _request(lookups: Sequence[RemoteBags]) -> LookupRequest:
    bags = join_features({stored_rows(lookup.table): lookup.bags for lookup in lookups})
    return LookupRequest(bags, tuple(lookup.pooling for lookup in lookups))
