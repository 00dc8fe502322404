"""kernels.gather against torch.gather, and group_index_select against a loop of torch.index_select.

Usage: python benchmarks/gather.py [--threads 1 2]. Both sides take tensors and allocate their results.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict

from ragbag.kernels import gather, group_index_add, group_index_select
from ragbag.kernels.cpu import active_isa
from ragbag.kernels.gathering import gather_and_name

WIDTHS = (4, 8, 16, 32, 64, 128, 256)
ROWS = (100, 1_000, 10_000, 100_000)


def gather_cases() -> Iterator[tuple[tuple[int, ...], tuple[int, ...], str]]:
    for shape, picked in [((32, 196, 1024), (32, 49, 1024)), ((32, 196, 512), (32, 196, 512))]:
        for kind in ("expanded", "written out", "random"):
            yield shape, picked, kind
    yield (32, 196), (32, 196), "random"
    for choices in (2, 4, 8, 16):
        yield (256, choices), (256, 256), "random"


def make_index(shape: tuple[int, ...], picked: tuple[int, ...], kind: str) -> torch.Tensor:
    if kind == "random":
        return torch.randint(shape[1], picked)
    index = torch.randint(shape[1], (*picked[:2], 1)).expand(picked)
    return index if kind == "expanded" else index.contiguous()


def on_each(operator: Callable[..., object], inputs: list[tuple[object, ...]]) -> Callable[[], object]:
    turns = itertools.cycle(inputs)
    return lambda: operator(*next(turns))


def measure(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    def settle(name: str, calls: int) -> None:
        # torch's threads spin for a while after a call, and would take a core from whoever is next.
        if torch.get_num_threads() > 1:
            time.sleep(0.015)
        # An untimed turn first, so that nobody starts from the cache that another left.
        for _ in range(calls):
            contenders[name]()

    return interleave(contenders, turn_seconds=0.012, before_turn=settle)


def report_gather(threads: int) -> None:
    lines, expanded, others, regrets = [], [], [], []
    for shape, picked, kind in gather_cases():
        x = torch.randn(shape)
        inputs = [(x, 1, make_index(shape, picked, kind)) for _ in range(3)]
        names = ["auto", "sparse", *["dense"] * (x.ndim == 2), *["rows"] * (kind != "random")]
        operators = {name: partial(gather, algorithm=name, threads=threads) for name in names}
        for operator in operators.values():
            assert torch.equal(operator(*inputs[0]), torch.gather(*inputs[0]))
        operators["torch"] = partial(torch.gather)
        seconds = measure({name: on_each(f, inputs) for name, f in operators.items()})
        ratio = seconds["torch"] / seconds["auto"]
        (expanded if kind == "expanded" else others).append(ratio)
        regrets.append(seconds["auto"] / min(seconds[name] for name in names[1:]))
        times = [
            f"{seconds[n] * 1e6:,.1f}" if n in seconds else ""
            for n in ("sparse", "dense", "rows", "auto", "torch")
        ]
        lines.append(
            (list(shape), list(picked), kind, gather_and_name(*inputs[0])[1], *times, f"{ratio:.1f}×")
        )
    print_markdown(
        ("x", "index", "kind", "auto takes", "sparse", "dense", "rows", "auto", "torch", "ratio"), lines
    )
    verdict("gather with an expanded index, lowest ratio", min(expanded), at_least=3.0)
    verdict("gather otherwise, lowest ratio", min(others), at_least=1.0)
    verdict("auto's time over the best algorithm's, highest", max(regrets), at_most=1.15)


def select_loop(arrays: list[torch.Tensor], indices: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.index_select(array, 0, index) for array, index in zip(arrays, indices, strict=True)]


def add_loop(*groups: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.index_add(array, 0, index, update) for array, index, update in zip(*groups, strict=True)]


def plain_copy(nbytes: int) -> Callable[[], object]:
    """Copies that many bytes in one piece, from memory that is not in cache."""
    target, sources = (
        torch.empty(nbytes, dtype=torch.uint8),
        torch.ones(2**28 // nbytes, nbytes, dtype=torch.uint8),
    )
    return on_each(lambda source: target.copy_(source), [(source,) for source in sources])


def compare_group(
    ours: Callable[..., list], theirs: Callable[..., list], inputs: list
) -> tuple[float, list[str]]:
    wanted = theirs(*inputs[0])
    assert all(map(torch.equal, ours(*inputs[0]), wanted))
    copy = plain_copy(sum(result.nbytes for result in wanted))
    seconds = measure({"copy": copy, "ours": on_each(ours, inputs), "theirs": on_each(theirs, inputs)})
    ratio = seconds["theirs"] / seconds["ours"]
    return ratio, [*(f"{value * 1e6:,.0f}" for value in seconds.values()), f"{ratio:.1f}×"]


def report_groups(threads: int) -> None:
    arrays = [torch.randn(ROWS[i % len(ROWS)], WIDTHS[i % len(WIDTHS)]) for i in range(100)]
    lines, ratios = [], {}
    for count in (16, 128, 1024):
        inputs = [(arrays, [torch.randint(len(a), (count,)) for a in arrays]) for _ in range(64)]
        ratios[count], cells = compare_group(
            partial(group_index_select, threads=threads), select_loop, inputs
        )
        lines.append(("group_index_select", count, *cells))
    # Each result is a copy of its array, so with large arrays both sides would only time that copy.
    small = [array[:256] for array in arrays]
    indices = [torch.randint(len(a), (1024,)) for a in small]
    inputs = [(small, indices, select_loop(small, indices))]
    _, cells = compare_group(partial(group_index_add, threads=threads), add_loop, inputs)
    lines.append(("group_index_add", 1024, *cells))
    print_markdown(("100 arrays", "ids an array", "plain copy", "ragbag", "torch loop", "ratio"), lines)
    for count, ratio in ratios.items():
        verdict(f"group_index_select, {count} ids", ratio, at_least=2.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    for threads in parser.parse_args().threads:
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        print(f"{cpu_name()}, {active_isa()}, torch {torch.__version__}, threads: {threads}; times in µs")
        report_gather(threads)
        report_groups(threads)


if __name__ == "__main__":
    run_benchmark(main)
