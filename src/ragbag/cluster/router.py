"""One revision of a model whose tables live on shards. It is a Recommender, and an Engine for the server."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragbag.cluster.encodes import EncodeJob
from ragbag.cluster.jobs import RoutedJob, RouterContext
from ragbag.cluster.links import ShardLink
from ragbag.cluster.lookups import Route, prepare_lookup
from ragbag.cluster.planner import plan_shards
from ragbag.cluster.searches import TopKJob
from ragbag.cluster.shard import ShardSpec
from ragbag.core.description import Description, with_valid_padding
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.core.protocol import Recommender
from ragbag.core.requests import EncodeRequest, LookupRequest, Request
from ragbag.core.results import Result
from ragbag.kernels.cost import CostModel
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.engine import LocalEngine
from ragbag.runtime.parts import ModelParts, RunOptions

# Counted in features, so that callers who never repeat a request's keys cannot grow the cache.
_MAX_ROUTED_FEATURES = 1 << 15


class Router(Recommender):
    """Holds the LSTMs and no table. Whoever starts a server for each of `specs` connects its `links`."""

    def __init__(
        self, bundle: Bundle, shards: int, options: RunOptions, tls: Mapping[str, Any] | None = None
    ) -> None:
        plan = plan_shards(bundle.tables, bundle.features, bundle.ties, shards)
        self._lstms = LocalEngine(ModelParts({}, {}, bundle.lstms, bundle.revision), options)
        features = bundle.features.items()
        self.description = replace(
            self._lstms.description,
            tables=bundle.tables,
            features={
                name: with_valid_padding(
                    name, replace(own, pooling=own.pooling or "sum"), bundle.tables[own.table].rows
                )
                for name, own in features
            },
            assumed_pooling=frozenset(name for name, feature in features if feature.pooling is None),
        )
        # Every shard gets the router's choice, so that machines of different kinds give the same bits.
        pinned = replace(options, reduce_range=self.description.reduce_range)
        path = Path(bundle.path).absolute()
        self.specs = [ShardSpec(path, bundle.revision, plan, index, pinned) for index in range(shards)]
        self.links = [ShardLink(f"shard {spec.index}", spec.tag, tls) for spec in self.specs]
        self._context = RouterContext(self.description, plan, CostModel(options.costs))
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._routed_features = 0

    def describe(self) -> Description:
        return self.description

    def prepare(self, request: Request) -> RoutedJob:
        if isinstance(request, LookupRequest):
            return prepare_lookup(request, self._route(request), self._context)
        if isinstance(request, EncodeRequest):
            return EncodeJob(request, self._context)
        return TopKJob(request, self._context)

    def run(self, jobs: Sequence[RoutedJob]) -> list[Result | RagbagError]:
        """Sends each shard one message. A job that misses any shard's answer fails whole, and alone."""
        outgoing: defaultdict[int, dict[int, Request]] = defaultdict(dict)
        for position, job in enumerate(jobs):
            for shard, request in job.scatter().items():
                outgoing[shard][position] = request
        exchanges = {
            shard: self.links[shard].send([*requests.values()]) for shard, requests in outgoing.items()
        }
        answers: list[dict[int, Result]] = [{} for _ in jobs]
        outcomes: dict[int, Result | RagbagError] = {}
        for shard, exchange in exchanges.items():
            for position, outcome in zip(outgoing[shard], exchange.outcomes(), strict=True):
                if isinstance(outcome, RagbagError):
                    outcomes.setdefault(position, _located(outcome, jobs[position], shard))
                else:
                    answers[position][shard] = outcome
        local = {}
        for position, job in enumerate(jobs):
            if position not in outcomes:
                try:
                    if isinstance(gathered := job.gather(answers[position]), EncodeRequest):
                        local[position] = self._lstms.prepare(gathered)
                    else:
                        outcomes[position] = gathered
                except RagbagError as error:
                    outcomes[position] = error.with_traceback(None)
        outcomes.update(zip(local, self._lstms.run([*local.values()]), strict=True))
        return [outcomes[position] for position in range(len(jobs))]

    def _execute(self, request: Request) -> Result:
        (outcome,) = self.run([self.prepare(request)])
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome

    def _route(self, request: LookupRequest) -> Route:
        key = request.bags.keys, request.pooling, request.bags.weights is None, request.unweighted
        route = self._routes.get(key)
        if route is None:
            route = Route(request, self._context)
            if self._routed_features > _MAX_ROUTED_FEATURES:
                self._routes, self._routed_features = {}, 0
            self._routed_features += len(request.bags.keys) + len(request.unweighted)
            self._routes[key] = route
        return route


def _located(error: RagbagError, job: RoutedJob, shard: int) -> RagbagError:
    """The one refusal that only a shard can make names a row, which the shard counts from its own first."""
    if isinstance(error, InvalidRequest) and isinstance(job, TopKJob) and (start := job.first_row(shard)):
        return InvalidRequest(f"{error} (That row is counted from row {start}, where shard {shard} begins.)")
    return error
