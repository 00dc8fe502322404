"""The tables and verdicts of scoring.py."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import geometric_mean

from harness import print_markdown, verdict

DTYPES = ("fp32", "int8")
# The peers that each of our formats is held against.
RIVALS = {"fp32": ("torch fp32", "ORT fp32"), "int8": ("torch fp32", "torch int8", "ORT fp32", "ORT int8")}
# The least geometric mean, and the least single ratio.
TARGETS = {"fp32": (1.5, 0.95), "int8": (1.8, 1.0)}
INT8_PEERS = ("torch int8", "ORT int8")

# A figure for each form of each group, such as {"ORT int8": {"per-channel": 0.001}}.
ByForm = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Timing:
    model: str
    batch: int
    multiplies: float
    seconds: ByForm

    def best(self, group: str) -> float:
        return min(self.seconds[group].values())

    def ratio(self, dtype: str) -> float:
        return min(map(self.best, RIVALS[dtype])) / self.best(f"ragbag {dtype}")


@dataclass(frozen=True)
class Sharing:
    model: str
    dtype: str
    shared: float
    repeated: float

    @property
    def ratio(self) -> float:
        return self.repeated / self.shared


@dataclass
class Results:
    with_peers: bool
    timings: list[Timing] = field(default_factory=list)
    sharing: list[Sharing] = field(default_factory=list)
    errors: dict[str, ByForm] = field(default_factory=dict)


def print_results(results: Results, peaks: Mapping[str, float], *, forms: bool) -> None:
    if results.timings and results.with_peers:
        _print_against_peers(results.timings)
    if results.timings and forms:
        _print_forms(results.timings)
    if results.timings:
        _print_rates(results.timings, peaks)
        _print_errors(results.errors)
    if results.sharing:
        print("\nOne user and 256 candidates\n")
        print_markdown(
            ["model", "format", "user repeated µs", "user in `shared` µs", "ratio"],
            (
                [s.model, s.dtype, _micros(s.repeated), _micros(s.shared), f"{s.ratio:.2f}×"]
                for s in results.sharing
            ),
        )


def judge(results: Results) -> None:
    print()
    if results.timings and results.with_peers:
        for dtype, (mean, least) in TARGETS.items():
            ratios = {f"{t.model} at {t.batch}": t.ratio(dtype) for t in results.timings}
            worst = min(ratios, key=ratios.get)
            what = f"{dtype} against the best peer"
            verdict(f"{what}, geometric mean", geometric_mean(ratios.values()), at_least=mean)
            verdict(f"{what}, worst case ({worst})", ratios[worst], at_least=least)
        for model, errors in results.errors.items():
            lowest = min(min(errors[group].values()) for group in INT8_PEERS)
            verdict(
                f"{model}: int8 error over the lowest peer's", errors["ragbag int8"][""] / lowest, at_most=1
            )
    for each in results.sharing:
        verdict(f"{each.model} at {each.dtype}: shared against repeated", each.ratio, at_least=1.4)


def _print_against_peers(timings: list[Timing]) -> None:
    groups = [*RIVALS["int8"], *(f"ragbag {dtype}" for dtype in DTYPES)]
    print("\nµs a call, in each peer's fastest form\n")
    print_markdown(
        ["model", "batch", *groups, "fp32 against fp32 peers", "int8 against the best"],
        (
            [t.model, t.batch, *(_micros(t.best(g)) for g in groups), *(f"{t.ratio(d):.2f}×" for d in DTYPES)]
            for t in timings
        ),
    )


def _print_forms(timings: list[Timing]) -> None:
    print("\nµs a call, in every form\n")
    print_markdown(
        ["model", "batch", *_by_name(timings[0].seconds)],
        ([t.model, t.batch, *map(_micros, _by_name(t.seconds).values())] for t in timings),
    )


def _print_rates(timings: list[Timing], peaks: Mapping[str, float]) -> None:
    def cells(timing: Timing, dtype: str) -> list[str]:
        seconds = timing.best(f"ragbag {dtype}")
        rate = timing.multiplies / seconds / 1e9
        return [_micros(seconds), f"{rate:.0f} ({rate / peaks[dtype]:.0%})"]

    print(f"\nMultiply peak of one core: {peaks['int8']:.0f} GMAC/s at int8, {peaks['fp32']:.0f} at fp32\n")
    print_markdown(
        ["model", "batch", *(f"{dtype} {unit}" for dtype in DTYPES for unit in ("µs", "GMAC/s (of peak)"))],
        ([t.model, t.batch, *cells(t, "fp32"), *cells(t, "int8")] for t in timings),
    )


def _print_errors(errors: Mapping[str, ByForm]) -> None:
    print("\nRelative L2 error of the outputs against torch fp32\n")
    print_markdown(
        ["model", *_by_name(next(iter(errors.values())))],
        ([model, *(f"{error:.2%}" for error in _by_name(each).values())] for model, each in errors.items()),
    )


def _by_name(figures: ByForm) -> dict[str, float]:
    return {f"{group} {form}".strip(): x for group, forms in figures.items() for form, x in forms.items()}


def _micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"
