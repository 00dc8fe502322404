"""One revision of a model whose tables live on shards. It is a Recommender, and an Engine for the server."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ragbag.cluster.links import ShardLink
from ragbag.cluster.operators import ROUTED_JOBS, dispatch
from ragbag.cluster.operators.base import RoutedJob, RouterContext, ShardContext
from ragbag.cluster.operators.score import RowFetcher
from ragbag.cluster.operators.top_k import ShardSearch
from ragbag.cluster.planner import plan_shards
from ragbag.cluster.shard import ShardSpec
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Recommender
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.formats.bundle import Bundle
from ragbag.formats.components import RNN_KINDS
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cost import CostModel
from ragbag.kernels.cpu import resolve_threads
from ragbag.runtime.aside import Answer
from ragbag.runtime.callers import Caller
from ragbag.runtime.engine import LocalEngine, describe_model, key_maps
from ragbag.runtime.keys import KeyedEngine
from ragbag.runtime.operators.base import OperatorContext
from ragbag.runtime.operators.graph_queries import GraphQueries
from ragbag.runtime.operators.score import NativeScore
from ragbag.runtime.options import RunOptions


class Router(Recommender, KeyedEngine):
    """Holds all but the tables. Whoever starts a server for each of `specs` connects its `links`."""

    def __init__(
        self, bundle: Bundle, shards: int, options: RunOptions, tls: Mapping[str, Any] | None = None
    ) -> None:
        plan = plan_shards(bundle.tables, bundle.features, bundle.ties, shards)
        parts = ModelParts({}, bundle.features, bundle.read_components(), bundle.revision, "shards")
        recurrent = {kind: parts.components.get(kind, {}) for kind in RNN_KINDS.values()}
        rnns = LocalEngine(ModelParts({}, {}, recurrent, parts.revision), options)
        threads = resolve_threads(options.threads)
        super().__init__(describe_model(parts, bundle.tables, options.reduce_range), key_maps(parts), threads)
        # Every shard gets the router's choice, so that machines of different kinds give the same bits.
        pinned = replace(options, reduce_range=self.description.reduce_range)
        path = Path(bundle.path).absolute()
        self.specs = [ShardSpec(path, bundle.revision, plan, index, pinned) for index in range(shards)]
        self.links = [ShardLink(f"shard {spec.index}", spec.tag, tls) for spec in self.specs]
        costs = CostModel(options.costs)
        score = NativeScore(
            OperatorContext(parts, self.description, threads, costs),
            fetch=RowFetcher(self.description, plan, costs, self.links),
        )
        on_shards = ShardSearch(ShardContext(self.description, plan, costs), self.links)
        search = GraphQueries(on_shards, score, self.description, costs)
        self._context = RouterContext(self.description, plan, costs, self.links, rnns, score, search)

    def describe(self) -> Description:
        return self.description

    def _prepare_rows(self, request: Request) -> RoutedJob:
        return ROUTED_JOBS[type(request)](request, self._context)

    def _run_rows(self, jobs: Sequence[RoutedJob]) -> list[Result | RagbagError]:
        return dispatch.run_all(self.links, jobs)

    def run_each(self, jobs: Sequence[Any], callers: Mapping[int, Caller], answer: Answer) -> None:
        """What makes it a WaitingEngine."""

        def in_keys(outcomes: Mapping[int, Result | RagbagError | None]) -> None:
            answer({at: None if each is None else jobs[at].finish(each) for at, each in outcomes.items()})

        if self._has_keys:
            dispatch.run_each(self.links, [mapped.job for mapped in jobs], callers, in_keys)
        else:
            dispatch.run_each(self.links, jobs, callers, answer)

    def _execute(self, request: Request) -> Result:
        return self.execute(request)
