"""Choosing a format for each part of a model under a limit on error or on size."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Choice:
    dtype: str
    nbytes: int
    error: float


Menu = Mapping[str, Sequence[Choice]]

# Of plans whose squared errors are closer than this share, a frontier keeps the smallest.
_FRONTIER_STEP = 0.002
# After this many measurements, a search takes the smallest plan that has held.
_MOST_MEASUREMENTS = 10


def smallest_within(menu: Menu, max_error: float) -> dict[str, Choice]:
    """Each entry's smallest choice within `max_error`, or its most accurate where none is."""
    ladders = {name: _ladder(choices) for name, choices in menu.items()}
    return {
        name: next((choice for choice in ladder if choice.error <= max_error), ladder[-1])
        for name, ladder in ladders.items()
    }


def most_accurate_within(menu: Menu, max_bytes: int) -> dict[str, Choice]:
    """The lowest worst error that fits, or the smallest plan where none does.

    The worst entry moves up one format at a time. No plan can lower the worst error without that step, so the
    first step that does not fit marks the optimum. The bytes left then go to the next worst, and so on.
    """
    steps = {name: _ladder(choices) for name, choices in menu.items()}
    plan = {name: ladder.pop(0) for name, ladder in steps.items()}
    spare = max_bytes - sum(choice.nbytes for choice in plan.values())
    while affordable := [
        name for name, ladder in steps.items() if ladder and ladder[0].nbytes - plan[name].nbytes <= spare
    ]:
        worst = max(affordable, key=lambda name: plan[name].error)
        spare -= steps[worst][0].nbytes - plan[worst].nbytes
        plan[worst] = steps[worst].pop(0)
    return plan


class Frontier:
    """For parts whose errors meet in one output: the plans that no other beats in both size and error.

    Rounding errors are nearly independent, so a plan's error is predicted as the root of its parts' summed
    squares. The plans are numbered by rising size, and `errors` falls.
    """

    def __init__(self, menu: Menu) -> None:
        self._steps = []
        sizes, squares = np.zeros(1, np.int64), np.zeros(1)
        for name, choices in menu.items():
            ladder = _ladder(choices)
            sizes = np.add.outer(sizes, [choice.nbytes for choice in ladder]).ravel()
            squares = np.add.outer(squares, [choice.error**2 for choice in ladder]).ravel()
            order = np.lexsort((squares, sizes))
            with np.errstate(divide="ignore"):
                levels = np.minimum.accumulate(np.floor(np.log(squares[order]) / _FRONTIER_STEP))
            gains = np.append(True, levels[1:] < levels[:-1])
            gains[np.argmin(squares[order])] = True  # the most accurate plan is the last resort
            kept = order[gains]
            self._steps.append((name, ladder, kept))
            sizes, squares = sizes[kept], squares[kept]
        self.errors = np.sqrt(squares)

    def __len__(self) -> int:
        return len(self.errors)

    def __getitem__(self, index: int) -> dict[str, Choice]:
        plan = {}
        for name, ladder, kept in reversed(self._steps):
            index, rung = divmod(int(kept[index]), len(ladder))
            plan[name] = ladder[rung]
        return dict(reversed(plan.items()))


def smallest_that_holds(frontier: Frontier, max_error: float, measure: Callable[[int], float]) -> int:
    """The smallest plan found whose measured error is within `max_error`, or the last where none is.

    Each measurement corrects the predictions, which then choose among the plans not yet ruled out.
    """
    failed, held, correction, count = -1, len(frontier), 1.0, 0
    while failed + 1 < held and (count < _MOST_MEASUREMENTS or held == len(frontier)):
        index = int(np.count_nonzero(frontier.errors * correction > max_error))
        if count >= _MOST_MEASUREMENTS // 2 and held == len(frontier):
            index = (failed + held) // 2  # the predictions have misled
        index = min(max(index, failed + 1), held - 1)
        error, count = measure(index), count + 1
        failed, held = (failed, index) if error <= max_error else (index, held)
        if 0 < error < math.inf and frontier.errors[index]:
            correction = error / frontier.errors[index]
    return min(held, len(frontier) - 1)


def _ladder(choices: Sequence[Choice]) -> list[Choice]:
    """By rising size and falling error. In narrow tables a scale and bias can outweigh the codes' saving."""
    ladder: list[Choice] = []
    for choice in sorted(choices, key=lambda choice: (choice.nbytes, choice.error)):
        if not ladder or choice.error < ladder[-1].error:
            ladder.append(choice)
    return ladder
