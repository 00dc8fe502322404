"""How long a new request would wait in a queue, and whether that queue must be cut back."""

import math

# A queue may stay above its bound for this long, and shedding ends after this long without a refusal.
_BURST_SECONDS = 0.5
_GROWTH = 1.25
# What each batch leaves of the evidence before it, and the seconds of evidence that the estimates are right.
_MEMORY, _PRIOR = 0.95, 0.02


class Backlog:
    """The estimated work in a queue. Measured waits correct it for threads, shards and a busy machine."""

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait or math.inf
        self.cost = 0.0
        self._slowdown = 1.0
        self._waited = self._expected = 0.0
        self._long_since = self._burst_cost = self._shed_until = 0.0

    @property
    def wait(self) -> float:
        return self.cost * self._slowdown

    def learn(self, cost_ahead: float, waited: float) -> None:
        self._waited = _MEMORY * self._waited + waited
        self._expected = _MEMORY * self._expected + cost_ahead
        self._slowdown = (self._waited + _PRIOR) / (self._expected + _PRIOR)

    def must_shed(self, now: float) -> bool:
        """Only a queue that goes on growing is overloaded.

        A burst drains by itself, and a fixed number of callers who await their answers keep the queue level.
        """
        if self.cost * self._slowdown <= self._max_wait:
            self._long_since = 0.0
            return False
        if now >= self._shed_until:
            if not self._long_since:
                self._long_since, self._burst_cost = now, 0.0
            if now < self._long_since + _BURST_SECONDS:
                self._burst_cost = max(self._burst_cost, self.cost)
            if self.cost <= _GROWTH * self._burst_cost:
                return False
        self._shed_until, self._long_since = now + _BURST_SECONDS, 0.0
        return True
