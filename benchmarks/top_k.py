"""Model.top_k against torch's fp32 matmul and topk. Usage: python benchmarks/top_k.py [--all]"""

import argparse
import itertools
import sys

import numpy as np
import torch
from harness import cpu_name, interleave, print_markdown, verdict

import ragbag
from ragbag.kernels.cpu import active_isa

ROWS, DIM, K = 1_000_000, 64, 10
TARGETS = {1: 2.0, 32: 1.0}


def compare(table: torch.Tensor, model: ragbag.Model, count: int, metric: str) -> tuple[float, float]:
    """Seconds for ragbag and for torch, which gets unit rows for cosine without paying for them."""
    batches = itertools.cycle(torch.randn(16, count, DIM))
    if metric == "cosine":
        table = torch.nn.functional.normalize(table)
    queries = next(batches)
    ours = model.top_k("item", queries, k=K, metric=metric).ids.reshape(count, K)
    theirs = (queries @ table.T).topk(5 * K).indices.numpy()
    # Quantizing reorders close rows, but cannot bring in distant ones.
    found = np.mean([np.isin(a, b).mean() for a, b in zip(ours, theirs, strict=True)])
    assert found >= 0.9, f"only {found:.0%} of the rows found are among torch's best"
    seconds = interleave(
        {
            "ragbag": lambda: model.top_k("item", next(batches), k=K, metric=metric),
            "torch": lambda: (next(batches) @ table.T).topk(K),
        },
        rounds=5,
    )
    return seconds["ragbag"], seconds["torch"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="also the other formats, and cosine")
    cases = [("int8", "dot", 1), ("int8", "dot", 2)]
    if parser.parse_args().all:
        cases += [("int8", "cosine", 1), ("int4", "dot", 1), ("fp16", "dot", 1), ("fp32", "dot", 1)]
    torch.manual_seed(0)
    table = torch.randn(ROWS, DIM)
    lines, ratios = [], {count: [] for count in TARGETS}
    for dtype, metric, threads in cases:
        torch.set_num_threads(threads)
        model = ragbag.load({"item.weight": table}, dtype=dtype, threads=threads)
        for count in TARGETS:
            ours, theirs = compare(table, model, count, metric)
            times = f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.1f}×"
            lines.append((dtype, metric, threads, count, *times))
            if (dtype, metric) == ("int8", "dot"):
                ratios[count].append(theirs / ours)
    print(f"{ROWS:,} × {DIM}, k = {K}; {cpu_name()}, {active_isa()}, torch {torch.__version__}")
    print_markdown(("format", "metric", "threads", "queries", "ragbag, ms", "torch, ms", "ratio"), lines)
    held = [
        verdict(f"int8, batch of {count}, lowest ratio", min(ratios[count]), at_least=target)
        for count, target in TARGETS.items()
    ]
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
