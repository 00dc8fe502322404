"""What the engine asks of each of its operators: lookup, encode and top_k."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Job
from ragbag.core.results import Result
from ragbag.kernels.cost import CostModel
from ragbag.runtime.parts import ModelParts


@dataclass(frozen=True)
class OperatorContext:
    """An operator is built from this, once, at load. `description.reduce_range` is the resolved value."""

    parts: ModelParts
    description: Description
    threads: int
    costs: CostModel


class Operator(Protocol):
    def prepare(self, request: Any) -> Job:
        """Validates fully, and allocates no result."""

    def run(self, jobs: Sequence[Any]) -> Sequence[Result | RagbagError]:
        """Answers the jobs together."""

    def execute(self, request: Any) -> Result:
        """Answers one request directly, with as little overhead as it can."""
