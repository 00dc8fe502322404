"""`estimate_cost`'s predicted time beside the measured time, on one thread."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch
from bag_shapes import Shape, model_over
from harness import cpu_name, interleave, print_markdown, run_benchmark

import ragbag
from ragbag.kernels.cost import estimate_cost
from ragbag.kernels.cpu import active_isa

Row = tuple[str, float, float]
rng = np.random.default_rng(0)


def timed(call: Callable[[], object]) -> float:
    return interleave({"call": call}, rounds=7, turn_seconds=0.01)["call"]


def bags(
    dtype: str, tables: int, rows: int, dim: int, bag: int, batch: int, *, pooling: str, weighted: bool
) -> Row:
    shape = Shape((rows,) * tables, dim, (bag,) * tables, batch)
    model, ids = model_over(shape.tables(dtype), threads=1), tables * bag * batch
    weights = rng.random(ids, np.float32) if weighted else None
    waiting: list[ragbag.KeyedRagged] = []

    def refill(name: str, calls: int) -> None:
        fresh = shape.ids(rng, "uniform", calls)
        waiting[:] = (
            ragbag.KeyedRagged(shape.keys, one, lengths=shape.lengths, weights=weights) for one in fresh
        )

    lookup = {"call": lambda: model.lookup(waiting.pop(), pooling=pooling)}
    measured = interleave(lookup, rounds=7, turn_seconds=0.01, before_turn=refill)["call"]
    sizes = {"rows": rows, "dim": dim, "dtype": dtype, "ids": ids, "weighted": weighted, "tables": tables}
    if pooling == "none":
        operator, cost = "gather", estimate_cost("ragged_gather", **sizes)
    else:
        operator, cost = "gather-reduce", estimate_cost("ragged_gather_reduce", bags=tables * batch, **sizes)
    return (
        f"{'weighted ' * weighted}{operator}, {dtype}, {tables} × {rows:,} × {dim}, {ids:,} ids",
        cost.seconds,
        measured,
    )


def lstm(dtype: str, input_size: int, hidden: int, steps: int, batch: int) -> Row:
    model = ragbag.load(
        torch.nn.ModuleDict({"rnn": torch.nn.LSTM(input_size, hidden)}), dtype=dtype, threads=1
    )
    x = rng.standard_normal((batch, steps, input_size), np.float32)
    cost = estimate_cost(
        "lstm", input_size=input_size, hidden_size=hidden, steps=steps * batch, batch=batch, dtype=dtype
    )
    return (
        f"LSTM, {dtype}, {input_size} → {hidden}, {batch} × {steps} steps",
        cost.seconds,
        timed(lambda: model.encode("rnn", x)),
    )


def top_k(rows: int, dim: int, queries: int) -> Row:
    model = ragbag.load({"item": rng.standard_normal((rows, dim), np.float32)}, threads=1)
    x = rng.standard_normal((queries, dim), np.float32)
    cost = estimate_cost("top_k", rows=rows, dim=dim, queries=queries)
    return (
        f"top_k, int8, {rows:,} × {dim}, batch {queries}",
        cost.seconds,
        timed(lambda: model.top_k("item", x)),
    )


def rows() -> Iterator[Row]:
    yield bags("int8", 8, 2000, 64, 40, 128, pooling="sum", weighted=False)
    yield bags("int4", 8, 2000, 64, 40, 128, pooling="sum", weighted=True)
    yield bags("int8", 26, 200_000, 64, 8, 1, pooling="sum", weighted=False)
    yield bags("int8", 8, 1_000_000, 32, 80, 128, pooling="sum", weighted=False)
    yield bags("fp32", 8, 250_000, 64, 40, 128, pooling="sum", weighted=True)
    yield bags("fp16", 1, 2000, 32, 10, 128, pooling="none", weighted=False)
    yield bags("int8", 4, 1_000_000, 64, 10, 128, pooling="none", weighted=False)
    yield lstm("int8", 64, 128, 50, 1)
    yield lstm("int8", 128, 256, 50, 32)
    yield lstm("fp32", 128, 256, 50, 1)
    yield lstm("fp32", 64, 128, 50, 32)
    yield top_k(500_000, 64, 1)
    yield top_k(500_000, 64, 32)


def main() -> None:
    print(f"{cpu_name()}, {active_isa()}")
    results = list(rows())
    print_markdown(
        ["call", "predicted µs", "measured µs", "ratio"],
        [
            (name, f"{guess * 1e6:,.0f}", f"{real * 1e6:,.0f}", f"{guess / real:.2f}")
            for name, guess, real in results
        ],
    )
    errors = [max(guess / real, real / guess) for _, guess, real in results]
    print(f"off by {statistics.geometric_mean(errors):.2f}× on average, and {max(errors):.2f}× at most")


if __name__ == "__main__":
    run_benchmark(main)
