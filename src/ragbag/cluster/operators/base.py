"""What the router's jobs share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ragbag.cluster.links import ShardLink
from ragbag.cluster.planner import Piece, ShardPlan
from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.kernels.bag_operator import LookupCache
from ragbag.kernels.cost import CostModel
from ragbag.runtime.operators.base import Operator
from ragbag.runtime.operators.score import NativeScoreJob


@dataclass(frozen=True)
class ShardContext:
    """`model` describes the whole model, as one process would."""

    model: Description
    plan: ShardPlan
    costs: CostModel
    # What a routed lookup keeps between requests with the same keys.
    routes: LookupCache = field(default_factory=LookupCache, kw_only=True)


@dataclass(frozen=True)
class RouterContext(ShardContext):
    """With what the router runs itself."""

    links: Sequence[ShardLink]
    rnns: Engine
    score: Operator
    # For a top_k whose queries the graph computes.
    search: Operator


class Runner(Protocol):
    def run(self, jobs: Sequence[Any]) -> Sequence[Result | RagbagError]: ...


class LocalJob(NamedTuple):
    """Work that is left for the router. The jobs of one runner run together."""

    runner: Runner
    job: Job


class RoutedJob:
    """A valid request, to be answered by shards. A subclass is made from a request and a RouterContext.

    It has `scatter` and `gather`, unless it is `local`: the router then runs it, fetching as it goes.
    """

    request: Request
    local: LocalJob | None = None
    # What the router holds while the job runs, beside its request and its reply.
    held_bytes = 0

    def __init__(self, checked: Job) -> None:
        self.request, self.cost, self.reply_bytes = checked.request, checked.cost, checked.reply_bytes

    def scatter(self) -> Mapping[int, Request]:
        """The request for each shard that is needed."""
        raise NotImplementedError

    def gather(self, answers: Mapping[int, Any]) -> Result | LocalJob:
        """The result, from all those shards' answers, or what the router must still run itself."""
        raise NotImplementedError


class RoutedGraph(RoutedJob):
    """`job` runs the graph, as `score` does or before a search."""

    def __init__(self, runner: Runner, job: Any, score: NativeScoreJob) -> None:
        super().__init__(job)
        self.local = LocalJob(runner, job)
        self.skipped_ids, self.recurrent_steps = score.skipped_ids, score.recurrent_steps
        self.held_bytes = score.call.plan.held_bytes(score.call.native.rows)


def within(ids: Ints, piece: Piece) -> NDArray[np.bool_]:
    return (ids >= piece.start) & (ids < piece.stop)


def local_ids(ids: Ints, chosen: NDArray[np.bool_], piece: Piece) -> Ints:
    return np.subtract(ids[chosen], piece.start, dtype=np.int64)


def bag_of_each_id(lengths: Ints) -> Ints:
    return np.repeat(np.arange(len(lengths)), lengths)
