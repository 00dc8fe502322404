"""A top_k whose queries the graph computes. Both steps belong to one job, and so to one revision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ragbag.core.arrays import Floats, require_finite
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, RagbagError, listed, quoted
from ragbag.core.protocol import Job
from ragbag.core.requests import ScoreRequest, TopKRequest
from ragbag.core.results import Result
from ragbag.kernels.cost import CostModel
from ragbag.runtime.operators.base import CheckedJob, Operator
from ragbag.runtime.operators.search_checks import check_search

_REMEDY = "Export only the tower that makes the queries, or call score and pass its output."


@dataclass(slots=True, eq=False)
class GraphSearchJob(CheckedJob):
    request: TopKRequest
    score: Any

    @property
    def skipped_ids(self) -> int:
        return int(self.score.skipped_ids)

    @property
    def recurrent_steps(self) -> int:
        return int(self.score.recurrent_steps)


class GraphQueries:
    """A top_k operator that takes a graph's inputs too, around one that takes only vectors."""

    def __init__(self, search: Operator, score: Operator, model: Description, costs: CostModel) -> None:
        self._search, self._score, self._model, self._costs = search, score, model, costs

    def prepare(self, request: TopKRequest) -> Job:
        if not isinstance(request.queries, ScoreRequest):
            return self._search.prepare(request)
        dim = _check_output(request.table, self._model)
        score = self._score.prepare(request.queries)
        checked = check_search(request, score.reply_bytes // (4 * dim), self._model, self._costs)
        return GraphSearchJob(request, score.cost + checked.cost, checked.reply_bytes, score)

    def run(self, jobs: Sequence[Any]) -> Sequence[Result | RagbagError]:
        scoring = [job.score for job in jobs if isinstance(job, GraphSearchJob)]
        if not scoring:
            return self._search.run(jobs)
        scored = iter(self._score.run(scoring))
        ready = [
            self._search_job(job, next(scored)) if isinstance(job, GraphSearchJob) else job for job in jobs
        ]
        found = iter(self._search.run([job for job in ready if not isinstance(job, RagbagError)]))
        return [job if isinstance(job, RagbagError) else next(found) for job in ready]

    def execute(self, request: TopKRequest) -> Result:
        if not isinstance(request.queries, ScoreRequest):
            return self._search.execute(request)
        (outcome,) = self.run([self.prepare(request)])
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome

    def _search_job(self, job: GraphSearchJob, scores: Any) -> Job | RagbagError:
        if isinstance(scores, RagbagError):
            return scores
        try:
            return self._search.prepare(replace(job.request, queries=queries_in(scores)))
        except RagbagError as error:
            return error.with_traceback(None)


def queries_in(scores: Any) -> Floats:
    ((name, output),) = scores.items()
    queries: Floats = output.reshape(-1, output.shape[-1])
    require_finite(queries, f"the queries, from the graph's output {quoted(name)}")
    return queries


def _check_output(feature: str, model: Description) -> int:
    """Returns the width of a query."""
    table = model.feature(feature).table
    dim = model.tables[table].dim
    if model.graph is None:
        raise InvalidRequest(
            "the queries are a mapping, but this model has no graph to compute them. Pass vectors, or load a "
            "torch.export archive, or a module with example=."
        )
    outputs = model.runnable_graph().outputs
    if len(outputs) != 1:
        raise InvalidRequest(
            f"top_k takes the graph's one output as its queries, but it has {len(outputs)}: "
            f"{listed(outputs)}. {_REMEDY}"
        )
    ((name, output),) = outputs.items()
    if output.dtype != "float32" or output.shape[-1:] != (dim,) or set(output.shape[1:-1]) - {1}:
        raise InvalidRequest(
            f"table {quoted(table)} takes float32 queries of shape (batch, {dim}), but the graph's output "
            f"{quoted(name)} is {output.dtype} of shape ({', '.join(map(str, output.shape))}). {_REMEDY}"
        )
    return dim
