"""What the benchmarks share: interleaved timing, plain tables, and an exit status that follows targets."""

import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

IMAGES = Path(__file__).parents[1] / "docs/images"

# The targets that the running benchmark has missed.
_misses: list[str] | None = None


def run_benchmark(main: Callable[[], None]) -> NoReturn:
    """Runs `main`, then exits 1 if it missed a target. `make bench` runs each script that calls this."""
    global _misses
    _misses = []
    main()
    sys.exit(f"Missed: {'; '.join(_misses)}" if _misses else 0)


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 9,
    turn_seconds: float = 0.02,
    before_turn: Callable[[str, int], object] = lambda name, calls: None,
) -> dict[str, float]:
    """Median seconds a call. The contenders take turns, in rotating order, so noise falls on all alike.

    `before_turn` runs untimed, and is told who is next and for how many calls.
    """

    def turn(name: str, calls: int) -> float:
        call = contenders[name]
        before_turn(name, calls)
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    names = list(contenders)
    calls = {name: max(1, round(turn_seconds / min(turn(name, 1), turn(name, 1)))) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for first in (i % len(names) for i in range(rounds)):
        for name in names[first:] + names[:first]:
            samples[name].append(turn(name, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def verdict(
    what: str, measured: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    """Prints a figure beside its target. A miss fails the benchmark when it ends."""
    if _misses is None:
        raise RuntimeError("a miss would go unnoticed here. Start the script with run_benchmark(main).")
    if (at_least is None) == (at_most is None):
        raise TypeError("a verdict takes one target: at_least or at_most.")
    holds = measured >= at_least if at_least is not None else measured <= at_most
    target = f"at least {at_least}" if at_least is not None else f"at most {at_most}"
    print(f"{'met   ' if holds else 'MISSED'} {what}: {measured:.2f} ({target})", flush=True)
    if not holds:
        _misses.append(what)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
