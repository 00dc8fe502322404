"""Small plots as inline SVG. They hold only numbers and fixed words, never a user's text."""

import math
from collections.abc import Callable, Iterable, Sequence

from ragbag.accuracy.report import RnnRun
from ragbag.accuracy.summary import run_label
from ragbag.accuracy.tables import BINS_A_DECADE

_WIDTH, _HEIGHT = 480, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 458, 28, 188

Scale = Callable[[float], float]


def error_histogram(bins: Sequence[tuple[float, int]]) -> str:
    """Rows by error. Both axes are logarithmic, so that one bad row shows beside a million good ones."""
    points = [(math.log10(edge), count) for edge, count in bins if edge]
    if not points:
        return ""
    width = 1 / BINS_A_DECADE
    first, last = math.floor(points[0][0] - width + 1e-9), math.ceil(points[-1][0] - 1e-9)
    top = max(1, math.ceil(math.log10(max(count for _, count in points))))
    x, y = _scale(first, last, _LEFT, _RIGHT), _scale(-0.3, top, _BOTTOM, _TOP)
    bars = (
        f'<rect class="first" x="{x(edge - width):.1f}" y="{y(math.log10(count)):.1f}" '
        f'width="{x(edge) - x(edge - width) - 1:.1f}" height="{_BOTTOM - y(math.log10(count)):.1f}">'
        f"<title>{count:,} rows from {10 ** (edge - width):.2g} to {10**edge:.2g}</title></rect>"
        for edge, count in points
    )
    multiples = (1, 2, 5) if last - first <= 2 else (1,)
    errors = [m * 10.0**power for power in range(first, last) for m in multiples] + [10.0**last]
    x_ticks = [(x(math.log10(error)), f"{error:g}") for error in errors]
    y_ticks = [(y(power), f"{10**power:,}" if power < 6 else f"1e{power}") for power in range(top + 1)]
    return _frame("relative L2 error of a row", "rows", x_ticks, y_ticks, bars)


def error_by_step(runs: Sequence[RnnRun]) -> str:
    steps = len(runs[0].error_by_step)
    highest = max((error for run in runs for error in run.error_by_step if math.isfinite(error)), default=0)
    errors = _round_ticks(highest or 1e-6)
    x, y = _scale(0, steps, _LEFT, _RIGHT), _scale(0, errors[-1], _BOTTOM, _TOP)
    marks = []
    for run, style, left in zip(runs, ("first", "second"), (_LEFT + 10, _LEFT + 205), strict=True):
        points = [f"{x(step):.1f},{y(min(e, errors[-1])):.1f}" for step, e in enumerate(run.error_by_step, 1)]
        marks += [
            # The repeated point makes a single step show as a dot.
            f'<polyline class="{style}" points="{" ".join([points[0], *points])}"/>',
            f'<polyline class="{style}" points="{left},10 {left + 18},10"/>',
            f'<text x="{left + 24}" y="14">reduce_range={run_label(run)}</text>',
        ]
    x_ticks = [(x(step), f"{step:g}") for step in _round_ticks(max(steps, 5)) if step <= steps]
    return _frame("step", "error", x_ticks, [(y(error), f"{error:g}") for error in errors], marks)


def _scale(low: float, high: float, start: float, stop: float) -> Scale:
    return lambda value: start + (value - low) / (high - low) * (stop - start)


def _round_ticks(highest: float) -> list[float]:
    """Up to six evenly spaced round values from 0, of which the last is at least `highest`."""
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * multiple for multiple in (1, 2, 5, 10, 20) if 5 * unit * multiple >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _frame(
    x_title: str,
    y_title: str,
    x_ticks: Iterable[tuple[float, str]],
    y_ticks: Iterable[tuple[float, str]],
    marks: Iterable[str],
) -> str:
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{y_title} by {x_title}">']
    for y, label in y_ticks:
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y:.1f}" y2="{y:.1f}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label}</text>')
    for x, label in x_ticks:
        parts.append(f'<line x1="{x:.1f}" x2="{x:.1f}" y1="{_TOP}" y2="{_BOTTOM + 4}"/>')
        parts.append(f'<text x="{x:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{label}</text>')
    parts.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_title}</text>')
    parts.append(f'<text x="{_LEFT - 6}" y="14" text-anchor="end">{y_title}</text>')
    return "".join([*parts, *marks, "</svg>"])
