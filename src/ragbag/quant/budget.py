"""Choosing a format for each table under a limit on error or on size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    dtype: str
    nbytes: int
    error: float


Menu = Mapping[str, Sequence[Choice]]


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


def _ladder(choices: Sequence[Choice]) -> list[Choice]:
    """By rising size and falling error. In narrow tables a scale and bias can outweigh the codes' saving."""
    ladder: list[Choice] = []
    for choice in sorted(choices, key=lambda choice: (choice.nbytes, choice.error)):
        if not ladder or choice.error < ladder[-1].error:
            ladder.append(choice)
    return ladder
