"""Model.top_k beside Faiss's exact indexes and torch, and with a filter beside itself without one.

Rows and queries are normal. Faiss counts with its fastest form, and every contender's ids are first compared
with the exact ones. For cosine, torch gets unit rows without paying for them. Each filtered call gets another
random set of rows.
"""

import itertools
import statistics
from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
import torch
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict

import ragbag
from ragbag.kernels.cpu import active_isa

SHAPES = [(1_000_000, 64), (50_000, 128)]
KS = (10, 500)
BATCHES = (1, 32)
# Format, metric and threads.
TORCH_CASES = [
    ("int8", "dot", 1),
    ("int8", "dot", 2),
    ("int8", "cosine", 1),
    ("int4", "dot", 1),
    ("fp16", "dot", 1),
    ("fp32", "dot", 1),
]
TORCH_TARGETS = {1: 2.0, 32: 1.0}
# The share of rows that is allowed, and the speed-up that it must give.
FILTER_TARGETS = {0.3: 1.0, 0.01: 10.0}

Search = Callable[[np.ndarray, int], np.ndarray]

rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def overlap(found: np.ndarray, wanted: np.ndarray) -> float:
    return np.mean([np.isin(a, b).mean() for a, b in zip(found, wanted, strict=True)])


def flat_search(index: faiss.Index, blas_threshold: int, queries: np.ndarray, k: int) -> np.ndarray:
    faiss.cvar.distance_compute_blas_threshold = blas_threshold
    return index.search(queries, k)[1]


def faiss_forms(table: np.ndarray, dtype: str) -> dict[str, Search]:
    """Each way in which Faiss can scan every row at this width."""
    dim = table.shape[1]
    if dtype == "fp32":
        flat = faiss.IndexFlatIP(dim)
        flat.add(table)
        return {"Flat": partial(flat_search, flat, 2**30), "Flat, BLAS": partial(flat_search, flat, 0)}
    forms = {}
    for kind in ("8bit", "8bit_uniform"):
        quantizer = getattr(faiss.ScalarQuantizer, f"QT_{kind}")
        index = faiss.IndexScalarQuantizer(dim, quantizer, faiss.METRIC_INNER_PRODUCT)
        index.train(table)
        index.add(table)
        forms[f"SQ {kind}"] = lambda queries, k, index=index: index.search(queries, k)[1]
    return forms


def time_searches(searches: dict[str, Search], dim: int, count: int, k: int) -> dict[str, float]:
    batches = itertools.cycle(normal(16, count, dim))
    calls = {name: lambda search=search: search(next(batches), k) for name, search in searches.items()}
    return interleave(calls, rounds=31 if count == 1 else 3)


def beside_faiss(tables: list[np.ndarray]) -> None:
    faiss.omp_set_num_threads(1)
    lines, ratios = [], {count: [] for count in BATCHES}
    for table, dtype in itertools.product(tables, ("fp32", "int8")):
        rows, dim = table.shape
        model = ragbag.load({"item.weight": table}, dtype=dtype, threads=1)
        searches = faiss_forms(table, dtype)
        searches["ragbag"] = lambda queries, k, model=model: model.top_k("item", queries, k=k).ids
        queries = normal(4, dim)
        exact = torch.from_numpy(queries @ table.T).topk(max(KS)).indices.numpy()
        for name, search in searches.items():
            found = overlap(search(queries, max(KS)).reshape(exact.shape), exact)
            assert found >= (0.999 if dtype == "fp32" else 0.95), f"{name} finds {found:.1%} of the best rows"
        for k in KS:
            line = [f"{rows:,} × {dim}", dtype, k]
            for count in BATCHES:
                seconds = time_searches(searches, dim, count, k)
                ours, best = seconds.pop("ragbag"), min(seconds, key=seconds.get)
                ratios[count].append(seconds[best] / ours)
                line += (
                    f"{ours * 1e3:.2f}",
                    f"{seconds[best] * 1e3:.2f} ({best})",
                    f"{ratios[count][-1]:.2f}×",
                )
            lines.append(line)
    columns = [(f"batch {count}: ragbag, ms", "Faiss, ms", "ratio") for count in BATCHES]
    print_markdown(("table", "format", "k", *itertools.chain(*columns)), lines)
    verdict("one query beside Faiss, geometric mean", statistics.geometric_mean(ratios[1]), at_least=1.2)
    verdict("one query beside Faiss, lowest ratio", min(ratios[1]), at_least=1.0)
    print(f"32 queries beside Faiss, geometric mean: {statistics.geometric_mean(ratios[32]):.2f}\n")


def time_filters(model: ragbag.Model, masks: np.ndarray) -> dict[str, float]:
    """The calls take turns with many filters, so that the allowed rows do not stay in cache."""
    query = normal(model.tables["item"].dim)
    lists = [rng.permutation(np.flatnonzero(mask)) for mask in masks]
    ranked = model.top_k("item", query, k=masks.shape[1] // 100).ids
    for allow in (masks[0], lists[0]):
        assert np.array_equal(model.top_k("item", query, allow=allow).ids, ranked[masks[0][ranked]][:10])
    forms = {"all": itertools.repeat(None), "mask": itertools.cycle(masks), "ids": itertools.cycle(lists)}
    searches = {
        name: lambda queries, k, form=form: model.top_k("item", queries, k=k, allow=next(form))
        for name, form in forms.items()
    }
    return time_searches(searches, len(query), 1, 10)


def with_filters(table: np.ndarray) -> None:
    lines, lowest = [], {}
    for dtype in ("fp32", "int8"):
        model = ragbag.load({"item.weight": table}, dtype=dtype, threads=1)
        for share in FILTER_TARGETS:
            seconds = time_filters(model, rng.random((32, len(table)), np.float32) < share)
            whole = seconds.pop("all")
            lowest[dtype, share] = whole / max(seconds.values())
            times = [f"{each * 1e3:.2f} ({whole / each:.2f}×)" for each in seconds.values()]
            lines.append((dtype, f"{share:.0%}", f"{whole * 1e3:.2f}", *times))
    print_markdown(("format", "allowed", "no filter, ms", "a mask, ms", "shuffled ids, ms"), lines)
    for (dtype, share), speed_up in lowest.items():
        verdict(f"{dtype}, {share:.0%} allowed, lower speed-up", speed_up, at_least=FILTER_TARGETS[share])
    print()


def time_torch(table: torch.Tensor, model: ragbag.Model, count: int, metric: str) -> dict[str, float]:
    """For cosine, torch gets unit rows without paying for them."""
    if metric == "cosine":
        table = torch.nn.functional.normalize(table)
    searches = {
        "ragbag": lambda queries, k: model.top_k("item", queries, k=k, metric=metric).ids.reshape(-1, k),
        "torch": lambda queries, k: (torch.from_numpy(queries) @ table.T).topk(k).indices.numpy(),
    }
    queries = normal(count, table.shape[1])
    # Quantizing reorders close rows, but cannot bring in distant ones.
    found = overlap(searches["ragbag"](queries, 10), searches["torch"](queries, 50))
    assert found >= 0.9, f"only {found:.0%} of the rows found are among torch's best"
    return time_searches(searches, table.shape[1], count, 10)


def beside_torch(table: np.ndarray) -> None:
    lines, ratios = [], {count: [] for count in BATCHES}
    for dtype, metric, threads in TORCH_CASES:
        torch.set_num_threads(threads)
        model = ragbag.load({"item.weight": table}, dtype=dtype, threads=threads)
        line = [dtype, metric, threads]
        for count in BATCHES:
            ours, theirs = time_torch(torch.from_numpy(table), model, count, metric).values()
            line += f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.1f}×"
            if (dtype, metric) == ("int8", "dot"):
                ratios[count].append(theirs / ours)
        lines.append(line)
    columns = [(f"batch {count}: ragbag, ms", "torch, ms", "ratio") for count in BATCHES]
    print_markdown(("format", "metric", "threads", *itertools.chain(*columns)), lines)
    for count, target in TORCH_TARGETS.items():
        verdict(f"int8 beside torch, batch of {count}, lowest ratio", min(ratios[count]), at_least=target)


def main() -> None:
    print(f"{cpu_name()}, {active_isa()}, Faiss {faiss.__version__}, torch {torch.__version__}")
    tables = [normal(*shape) for shape in SHAPES]
    beside_faiss(tables)
    with_filters(tables[0])
    beside_torch(tables[0])


if __name__ == "__main__":
    run_benchmark(main)
