"""The plan for MLPerf's tables, and what sharding costs: `python benchmarks/shards.py [plan] [cost]`.

Every contender is a real `ragbag serve`, each sharded one with a local Ray of its own. They take turns under
one client, which has one request in flight on a stream. Linux only.
"""

import itertools
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from bag_shapes import SHAPES, Shape, model_over
from harness import cpu_name, interleave, print_markdown, run_benchmark
from served import serve

import ragbag
from ragbag.cli.output import print_table
from ragbag.cluster.report import PLAN_HEADER, PLAN_NUMBERS, plan_report, plan_rows
from ragbag.loading.options import LoadOptions

COUNTS = (1, 2, 4)
SHAPE = Shape(rows=(250_000,) * 8 + (6_000_000,), dim=64, bag_sizes=(), batch=0)
*SMALL, LARGE = SHAPE.keys
# Features, batch and ids a bag. The large table is split at 2 and 4 shards, and the others are whole.
REQUESTS = {
    "1 whole table, 8 ids": (SMALL[:1], 1, 8),
    "8 whole tables × 8 ids": (SMALL, 1, 8),
    "the large table, 80 ids": ([LARGE], 1, 80),
    "all 9 tables × 64 bags × 20 ids": ([*SMALL, LARGE], 64, 20),
}
rng = np.random.default_rng(0)


def peak_megabytes(pid: int) -> str:
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
    return f"{int(kilobytes) * 1024 / 1e6:.0f}"


def latencies(
    model: ragbag.Model, clients: dict[str, ragbag.Client], keys: list[str], batch: int, bag: int
) -> list[str]:
    rows = np.repeat([model.tables[key].rows for key in keys], batch * bag)
    lengths = np.full(len(keys) * batch, bag)
    requests = [ragbag.KeyedRagged(keys, rng.integers(rows), lengths=lengths) for _ in range(256)]
    for client in clients.values():
        np.testing.assert_allclose(
            client.lookup(requests[0]).matrix, model.lookup(requests[0]).matrix, atol=1e-4
        )
    turns = itertools.cycle(requests)
    calls = {name: lambda client=client: client.lookup(next(turns)) for name, client in clients.items()}
    alone, *sharded = interleave(calls, rounds=15, turn_seconds=0.1).values()
    return [f"{alone * 1e3:.2f}", *(f"{s * 1e3:.2f} (+{(s - alone) * 1e3:.2f})" for s in sharded)]


def print_cost() -> None:
    options = LoadOptions()
    with ExitStack() as stack:
        model = model_over(SHAPE.tables("int8"), 1)
        model.save(bundle := Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.ragbag"))
        servers = {"not sharded": serve(stack, bundle)}
        servers |= {f"--shards {count}": serve(stack, bundle, "--shards", count) for count in COUNTS}
        clients = {
            name: stack.enter_context(ragbag.Client(server.address, stream=True))
            for name, server in servers.items()
        }
        print(f"{cpu_name()}\n")
        rows = ([name, *latencies(model, clients, *shape)] for name, shape in REQUESTS.items())
        print_markdown(["request (ms)", *servers], rows)
        rows = []
        for name, (_, pid, shards) in servers.items():
            plan = plan_report(options.read(bundle), options.choices, len(shards)) if shards else []
            held = ", ".join(f"{shard['bytes'] / 1e6:.0f}" for shard in plan)
            rows.append(
                [
                    name,
                    peak_megabytes(pid),
                    held,
                    ", ".join(peak_megabytes(shards[i]) for i in sorted(shards)),
                ]
            )
        print()
        print_markdown(["MB", "front's peak", "each shard's rows", "each shard's peak"], rows)


def print_plan() -> None:
    """Planning reads no rows, so tables that take no memory stand in."""
    options = LoadOptions()
    tables = {
        f"t{i}": np.broadcast_to(np.float32(0), (rows, 128)) for i, rows in enumerate(SHAPES["MLPerf"].rows)
    }
    print_table(
        PLAN_HEADER, plan_rows(plan_report(options.read(tables), options.choices, 8)), right=PLAN_NUMBERS
    )


def main() -> None:
    parts = {"plan": print_plan, "cost": print_cost}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    run_benchmark(main)
