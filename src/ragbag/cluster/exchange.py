"""Jobs' requests on their way to the shards. No job waits for a shard that it does not need."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeAlias

from ragbag.cluster.links import Replica, ShardLink
from ragbag.core.errors import DeadlineExceeded, Overloaded, RagbagError, Unavailable
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.kernels.stopping import SECONDS_BETWEEN_CHECKS
from ragbag.runtime.callers import Abandoned, Caller, has_gone
from ragbag.wire.responses import Reply

# A job's answers by shard, or the error of one that it misses, or None if its caller has gone.
Answers: TypeAlias = dict[int, Result] | RagbagError | None

# Frees a request that has no deadline from a shard that lives but never answers.
_LONGEST_WAIT = 600.0


@dataclass(slots=True, eq=False)
class _Part:
    """What one job asks of one shard."""

    job: int
    shard: int
    request: Request
    tried: list[Replica] = field(default_factory=list)
    sent_at: float = 0.0


class Exchange:
    """Sends each shard one message, with each request's deadline. What a replica fails goes to the next.

    `requests` and `callers` have the same keys, one for each job. If a shard answers nobody for `patience`
    seconds, the whole exchange is Abandoned.
    """

    def __init__(
        self,
        links: Sequence[ShardLink],
        requests: Mapping[int, Mapping[int, Request]],
        callers: Mapping[int, Caller],
        patience: float = math.inf,
    ) -> None:
        self._links, self._requests, self._callers, self._patience = links, requests, callers, patience
        self._answers: dict[int, dict[int, Result]] = {job: {} for job, own in requests.items() if own}
        self._ended: dict[int, Answers] = {job: {} for job, own in requests.items() if not own}
        self._in_flight: dict[Future[Reply], _Part] = {}
        self._settled: SimpleQueue[Future[Reply]] = SimpleQueue()

    def __iter__(self) -> Iterator[dict[int, Answers]]:
        """Yields jobs as they end. It empties each dict before it waits again, so that no result is kept."""
        try:
            self._send([_Part(job, *each) for job, own in self._requests.items() for each in own.items()])
            review_at = monotonic() + SECONDS_BETWEEN_CHECKS
            while self._answers or self._ended:
                if self._ended:
                    self._recall_unwanted()
                    yield self._ended
                    self._ended.clear()
                elif (left := review_at - monotonic()) > 0:
                    self._send(self._receive(left))
                else:
                    self._send(self._receive(0) + self._review())
                    review_at = monotonic() + SECONDS_BETWEEN_CHECKS
        finally:
            self._answers.clear()
            self._recall_unwanted()

    def _send(self, parts: Sequence[_Part]) -> None:
        groups: defaultdict[tuple[int, tuple[Replica, ...]], list[_Part]] = defaultdict(list)
        for part in parts:
            groups[part.shard, tuple(part.tried)].append(part)
        messages = []
        for (shard, tried), group in groups.items():
            if replica := self._links[shard].choose(tried):
                messages.append((replica, group))
            else:
                fault = f"the request needs {self._links[shard].name}, which is down. Try again shortly."
                for part in group:
                    self._end(part.job, Unavailable(fault))
        for replica, group in messages:
            if wanted := [part for part in group if part.job in self._answers]:
                self._submit(replica, wanted)

    def _submit(self, replica: Replica, parts: Sequence[_Part]) -> None:
        deadlines, now = [self._callers[part.job].deadline for part in parts], monotonic()
        for part, future in zip(parts, replica.submit([p.request for p in parts], deadlines), strict=True):
            part.tried.append(replica)
            part.sent_at = now
            self._in_flight[future] = part
            future.add_done_callback(self._settled.put)

    def _receive(self, timeout: float) -> list[_Part]:
        """Takes all the answers that have come, waiting for the first. Returns the parts to send again."""
        again = []
        with suppress(Empty):
            future = self._settled.get(timeout=timeout)
            while True:
                part = self._in_flight.pop(future, None)
                if part and part.job in self._answers and not self._take(part, future):
                    again.append(part)
                future = self._settled.get_nowait()
        return again

    def _take(self, part: _Part, future: Future[Reply]) -> bool:
        """False if the next replica should be asked."""
        replica, link, error = part.tried[-1], self._links[part.shard], future.exception()
        if error is None:
            replica.answered_at = monotonic()
            answers = self._answers[part.job]
            answers[part.shard] = future.result().result
            if len(answers) == len(self._requests[part.job]):
                self._end(part.job, answers)
            return True
        assert isinstance(error, RagbagError)
        if isinstance(error, Unavailable) or not replica.is_up:
            link.report_down(replica, error)
            return False
        if isinstance(error, Overloaded) and link.choose(part.tried):
            return False
        self._end(part.job, error)
        return True

    def _review(self) -> list[_Part]:
        """Ends the jobs that nobody waits for. Returns the parts whose replica has been given up."""
        again, now = [], monotonic()
        for future, part in list(self._in_flight.items()):
            if part.job not in self._answers:
                continue
            replica, link = part.tried[-1], self._links[part.shard]
            silence = now - max(part.sent_at, replica.answered_at)
            if has_gone(self._callers[part.job]):
                self._end(part.job, None)
            elif now > part.sent_at + _LONGEST_WAIT:
                self._end(part.job, DeadlineExceeded(f"{link.name} gave no answer in {_LONGEST_WAIT:.0f} s."))
            elif not replica.is_up:
                del self._in_flight[future]
                future.cancel()
                again.append(part)
            else:
                link.report_silence(replica, silence)
                if silence > self._patience:
                    raise Abandoned
        return again

    def _end(self, job: int, answers: Answers) -> None:
        if self._answers.pop(job, None) is not None:
            self._ended[job] = answers

    def _recall_unwanted(self) -> None:
        """Cancelling tells the shard, which then drops or stops the request."""
        for future in [future for future, part in self._in_flight.items() if part.job not in self._answers]:
            del self._in_flight[future]
            future.cancel()
