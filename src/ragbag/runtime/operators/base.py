"""What the engine and the batcher ask of an operator, and the arithmetic of cutting a request into slices."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cost import CostModel

# Yields each slice of a request, is sent its result, and returns the whole.
Slices: TypeAlias = Generator[Request, Any, Result]


@dataclass(frozen=True)
class OperatorContext:
    """An operator is built from this, once, at load. `description.reduce_range` is the resolved value."""

    parts: ModelParts
    description: Description
    threads: int
    costs: CostModel


@dataclass(slots=True, eq=False)
class CheckedJob:
    """What an operator's check returns. It needs no weights, so every backend and the router can use it."""

    request: Request
    cost: float
    reply_bytes: int


class Operator(Protocol):
    """One backend's way to run one kind of request."""

    def prepare(self, request: Any) -> Job:
        """Validates fully, and allocates no result."""

    def run(self, jobs: Sequence[Any]) -> Sequence[Result | RagbagError]:
        """Answers the jobs together."""

    def execute(self, request: Any) -> Result:
        """Answers one request directly, with as little overhead as it can."""


class SliceBudget(NamedTuple):
    """A slice should take these seconds on these threads."""

    seconds: float
    threads: int

    def pieces(self, cost: float) -> int:
        """How many slices to aim for, if each keeps all threads busy."""
        return max(math.ceil(min(cost / (self.seconds * self.threads), 2**31)), 1)


@dataclass(frozen=True)
class OperatorSpec:
    # As in `backend={name: ...}`.
    name: str
    native: Callable[[OperatorContext], Operator]
    # Takes a valid request, its engine, and the cost of the whole.
    slices: Callable[[Any, Engine, float, SliceBudget], Slices]
    # How many threads a valid request can keep busy, if it is costly.
    parallelism: Callable[[Any, Description], float]


def offsets_of(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(offsets: Ints, share: int, least: int = 1) -> Iterator[tuple[int, int]]:
    """Runs of items that each hold at most `share`, or `least` items. An item counts one, plus its length."""
    work = offsets + np.arange(len(offsets))
    start = 0
    while start < len(offsets) - 1:
        stop = int(np.searchsorted(work, work[start] + share, side="right")) - 1
        stop = min(max(stop, start + least), len(offsets) - 1)
        yield start, stop
        start = stop


def share_of(offsets: Ints, pieces: int) -> int:
    return math.ceil((int(offsets[-1]) + len(offsets) - 1) / pieces)


def parallelism_of(lengths: Ints) -> float:
    """For items that are never split between threads, so that all wait for the longest."""
    return max((int(lengths.sum()) + len(lengths)) / (int(lengths.max(initial=0)) + 1), 1)
