"""Whole models after `ragbag.torch.quantize`, against the same models in fp32 torch.

Usage: python benchmarks/dropins.py [--threads 1 2] [--rows 100000].

Both sides run eagerly, in inference mode. Small tables favour torch, since its fp32 rows stay in cache too.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict
from scoring_models import DeepFm, Inputs, table
from torch import Tensor, nn

import ragbag.torch
from ragbag.kernels.cpu import active_isa

BATCHES = (1, 256)
FIELDS = [f"field{number}" for number in range(26)]
DIM, HIDDEN, STEPS = 64, 128, 50
REQUESTS = 32
# The relative L2 error that each format may have against the original.
MAX_ERROR = {"fp32": 1e-4, "int8": 0.03}


class MatrixFactorization(nn.Module):
    """Koren et al., 2009, with a bias for each user and item."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.user, self.item = table(rows, DIM), table(rows, DIM)
        self.user_bias, self.item_bias = table(rows, 1), table(rows, 1)

    def forward(self, inputs: Inputs) -> Tensor:
        user, item = inputs["user"], inputs["item"]
        dots = (self.user(user) * self.item(item)).sum(1, keepdim=True)
        return dots + self.user_bias(user) + self.item_bias(item)


class Gru4Rec(nn.Module):
    """Hidasi et al., 2016, with RecBole's sizes. It scores one candidate a history, or else all items."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.item = table(rows, DIM, std=1)
        self.gru = nn.GRU(DIM, HIDDEN, bias=False, batch_first=True)
        self.dense = nn.Linear(HIDDEN, DIM)

    def forward(self, inputs: Inputs) -> Tensor:
        steps = self.dense(self.gru(self.item(inputs["history"]))[0])
        last = steps[torch.arange(len(steps)), inputs["length"] - 1]
        return (last * self.item(inputs["item"])).sum(1) if "item" in inputs else last @ self.item.weight.T


def deepfm(rows: int) -> nn.Module:
    return DeepFm(dict.fromkeys([*FIELDS, *(f"{name}_linear" for name in FIELDS)], rows))


def fields(rows: int, batch: int) -> Inputs:
    """Each field is a column of one matrix of ids, and so is not contiguous."""
    columns = torch.randint(rows, (batch, len(FIELDS))).unbind(1)
    return {"dense": torch.rand(batch, 13), **dict(zip(FIELDS, columns, strict=True))}


def pairs(rows: int, batch: int) -> Inputs:
    return {name: torch.randint(rows, (batch,)) for name in ("user", "item")}


def histories(rows: int, batch: int) -> Inputs:
    return {"history": torch.randint(rows, (batch, STEPS)), "length": torch.randint(1, STEPS + 1, (batch,))}


def candidates(rows: int, batch: int) -> Inputs:
    return {**histories(rows, batch), "item": torch.randint(rows, (batch,))}


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[int], nn.Module]
    request: Callable[[int, int], Inputs]
    has_target: bool = True


CASES = (
    Case("DeepFM", deepfm, fields),
    Case("GRU4Rec", Gru4Rec, candidates),
    Case("matrix factorization", MatrixFactorization, pairs),
    # What the drop-ins are bad at: this decodes the whole table in each call.
    Case("GRU4Rec, all items through `weight`", Gru4Rec, histories, has_target=False),
)


def compare(case: Case, original: nn.Module, copies: dict[str, nn.Module], rows: int) -> None:
    for batch in BATCHES:
        requests = [case.request(rows, batch) for _ in range(max(1, 64 // batch))]
        wanted = torch.cat([original(request) for request in requests])
        for dtype, model in copies.items():
            error = (torch.cat([model(request) for request in requests]) - wanted).norm() / wanted.norm()
            if not error <= MAX_ERROR[dtype]:
                raise SystemExit(f"{case.name} at {dtype}, batch {batch}: answers differ by {error:.2g}.")


def race(models: dict[str, nn.Module], requests: list[Inputs]) -> dict[str, float]:
    turns = itertools.cycle(requests)

    def call(model: nn.Module) -> Tensor:
        return model(next(turns))

    def settle(name: str, calls: int) -> None:
        if torch.get_num_threads() > 1:  # the last contender's threads are still spinning
            time.sleep(0.015)
        call(models[name])

    return interleave({name: partial(call, model) for name, model in models.items()}, before_turn=settle)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rows", type=int, default=100_000, help="of each table")
    options = parser.parse_args()
    print(f"{cpu_name()}, {active_isa()}, torch {torch.__version__}, {options.rows:,} rows a table\n")
    torch.manual_seed(0)
    lines, ratios = [], {}
    for case in CASES:
        original = case.build(options.rows).eval()
        for threads in options.threads:
            torch.set_num_threads(threads)
            copies = {
                dtype: ragbag.torch.quantize(original, dtype=dtype, threads=threads) for dtype in MAX_ERROR
            }
            compare(case, original, copies, options.rows)
            for batch in BATCHES:
                requests = [case.request(options.rows, batch) for _ in range(REQUESTS)]
                seconds = race({"torch": original, "ragbag": copies["int8"]}, requests)
                ratio = seconds["torch"] / seconds["ragbag"]
                times = (f"{1e6 * value:,.1f}" for value in seconds.values())
                lines.append((case.name, threads, batch, *times, f"{ratio:.2f}×"))
                if case.has_target:
                    ratios[f"{case.name}, batch {batch}, threads {threads}"] = ratio
    print_markdown(("model", "threads", "batch", "torch fp32, µs", "quantized, µs", "ratio"), lines)
    print()
    for what, ratio in ratios.items():
        verdict(f"speed against the original, {what}", ratio, at_least=1.0)


if __name__ == "__main__":
    run_benchmark(main)
