"""Callers that go on scoring while a test stops a server."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from time import monotonic

from support.server import wait_until

import ragbag
from fleet.ranker import scores_of

CALLERS = 8


class Scoring(ExitStack):
    """Half of the callers use streams. A wrong answer or an error fails the test."""

    # From this time on, `Unavailable` is no failure.
    unavailable_from = math.inf

    def __init__(self, address, model, **options):
        super().__init__()
        self._wanted, self._answered, self._done = scores_of(model), [0] * CALLERS, threading.Event()
        clients = [
            self.enter_context(ragbag.Client(address, stream=kind, **options)) for kind in (False, True)
        ]
        threads = self.enter_context(ThreadPoolExecutor(CALLERS))
        self._callers = [threads.submit(self._call, number, clients[number % 2]) for number in range(CALLERS)]
        for caller in self._callers:
            self.callback(caller.result)
        self.callback(self._done.set)

    def wait_for_answers(self):
        """Twenty more for each caller."""
        goals = [count + 20 for count in self._answered]

        def are_reached():
            for caller in self._callers:
                if caller.done():
                    caller.result()
            return all(count >= goal for count, goal in zip(self._answered, goals, strict=True))

        wait_until(are_reached, "answers")

    def _call(self, number, client):
        while not self._done.wait(0.002):
            try:
                assert scores_of(client) == self._wanted
            except ragbag.Unavailable:
                if monotonic() < self.unavailable_from:
                    raise
            else:
                self._answered[number] += 1
