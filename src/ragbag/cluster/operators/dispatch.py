"""Runs a batch of the router's jobs, and answers each as soon as the shards that it needs have."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ragbag.cluster.exchange import Answers, Exchange
from ragbag.cluster.links import ShardLink
from ragbag.cluster.operators.base import LocalJob, RoutedJob, Runner
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.core.protocol import Job
from ragbag.core.results import Result
from ragbag.runtime.aside import Answer
from ragbag.runtime.callers import Abandoned, Caller, Company, current_caller, has_gone, working_for
from ragbag.runtime.spare_threads import Task, run_side_by_side

# Jobs that share a run of the graph wait this long for a silent shard. Then each runs alone, since some
# may not need it.
_SHARED_PATIENCE = 0.25


class _Merged(Company):
    """The callers of several jobs in one run, which cannot tell whose rows it is waiting for."""


def run_each(
    links: Sequence[ShardLink], jobs: Sequence[RoutedJob], callers: Mapping[int, Caller], answer: Answer
) -> None:
    """A job that misses any shard's answer fails whole, and alone."""
    direct = {position: job for position, job in enumerate(jobs) if job.local is None}
    local = {position: job.local for position, job in enumerate(jobs) if job.local}
    tasks: list[Task] = [partial(_scatter_and_gather, links, direct, callers, answer)] if direct else []
    run_side_by_side(tasks + _local_tasks(local, callers, answer))


def run_all(links: Sequence[ShardLink], jobs: Sequence[RoutedJob]) -> list[Result | RagbagError]:
    """For this thread's caller."""
    outcomes: dict[int, Any] = {}
    run_each(links, jobs, dict.fromkeys(range(len(jobs)), current_caller()), outcomes.update)
    return _in_order(outcomes)


def ask_shards(jobs: Sequence[RoutedJob], links: Sequence[ShardLink]) -> list[dict[int, Any] | RagbagError]:
    """For this thread's caller. Each job gets its answers by shard, or the error of one that it misses."""
    caller, requests = current_caller(), {position: job.scatter() for position, job in enumerate(jobs)}
    patience = _SHARED_PATIENCE if isinstance(caller, _Merged) else math.inf
    answers: dict[int, Answers] = {}
    for ended in Exchange(links, requests, dict.fromkeys(requests, caller), patience):
        answers |= ended
    return _in_order(answers)


def _in_order(outcomes: Mapping[int, Any]) -> list[Any]:
    if any(outcome is None for outcome in outcomes.values()):
        raise Abandoned
    return [outcomes[position] for position in range(len(outcomes))]


def _scatter_and_gather(
    links: Sequence[ShardLink], jobs: Mapping[int, RoutedJob], callers: Mapping[int, Caller], answer: Answer
) -> None:
    for ended in Exchange(links, {position: job.scatter() for position, job in jobs.items()}, callers):
        _gather(jobs, ended, callers, answer)


def _gather(
    jobs: Mapping[int, RoutedJob], ended: Mapping[int, Answers], callers: Mapping[int, Caller], answer: Answer
) -> None:
    outcomes: dict[int, Result | RagbagError | None] = {}
    local: dict[int, LocalJob] = {}
    for position, answers in ended.items():
        try:
            gathered = jobs[position].gather(answers) if isinstance(answers, dict) else answers
        except RagbagError as error:
            gathered = error.with_traceback(None)
        if isinstance(gathered, LocalJob):
            local[position] = gathered
        else:
            outcomes[position] = gathered
    answer(outcomes)
    for task in _local_tasks(local, callers, answer):
        task()


def _local_tasks(jobs: Mapping[int, LocalJob], callers: Mapping[int, Caller], answer: Answer) -> list[Task]:
    by_runner: defaultdict[Runner, dict[int, Job]] = defaultdict(dict)
    for position, (runner, job) in jobs.items():
        by_runner[runner][position] = job
    return [partial(_run_together, runner, own, callers, answer) for runner, own in by_runner.items()]


def _run_together(
    runner: Runner, jobs: Mapping[int, Job], callers: Mapping[int, Caller], answer: Answer
) -> None:
    own = [callers[position] for position in jobs]
    outcomes: dict[int, Result | RagbagError | None] = dict.fromkeys(jobs)
    with working_for(_Merged(own) if len(own) > 1 else own[0]), suppress(Abandoned):
        outcomes.update(zip(jobs, runner.run([*jobs.values()]), strict=True))
    again = [
        position
        for position, outcome in outcomes.items()
        if len(jobs) > 1 and _may_be_anothers_fault(outcome) and not has_gone(callers[position])
    ]
    answer({position: outcomes[position] for position in jobs if position not in again})
    outcomes.clear()
    run_side_by_side([partial(_run_together, runner, {each: jobs[each]}, callers, answer) for each in again])


def _may_be_anothers_fault(outcome: Result | RagbagError | None) -> bool:
    return outcome is None or (isinstance(outcome, RagbagError) and not isinstance(outcome, InvalidRequest))
