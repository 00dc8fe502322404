"""What the router's three kinds of job share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ragbag.cluster.planner import Piece, ShardPlan
from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.protocol import Job
from ragbag.core.requests import EncodeRequest, Request
from ragbag.core.results import Result
from ragbag.kernels.cost import CostModel


@dataclass(frozen=True)
class RouterContext:
    """`model` describes the whole model, as one process would."""

    model: Description
    plan: ShardPlan
    costs: CostModel


class RoutedJob(Job, Protocol):
    def scatter(self) -> Mapping[int, Request]:
        """The request for each shard that is needed."""

    def gather(self, answers: Mapping[int, Any]) -> Result | EncodeRequest:
        """The result, from all those shards' answers, or what the router's own LSTMs have left to do."""


def within(ids: Ints, piece: Piece) -> NDArray[np.bool_]:
    return (ids >= piece.start) & (ids < piece.stop)


def local_ids(ids: Ints, chosen: NDArray[np.bool_], piece: Piece) -> Ints:
    return np.subtract(ids[chosen], piece.start, dtype=np.int64)


def bag_of_each_id(lengths: Ints) -> Ints:
    return np.repeat(np.arange(len(lengths)), lengths)
