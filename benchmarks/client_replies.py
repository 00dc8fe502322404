"""The CPU that `Client` spends on a 3.6 MB reply, beside bare grpcio calls that fetch the same bytes.

All share one process, so the bare calls too gain from the heap that `Client` keeps.
"""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
from harness import cpu_name, print_markdown, run_benchmark, verdict
from served import serve

import ragbag
from ragbag.core.requests import lookup_request
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import SERVICE
from ragbag.wire.requests import serialize_request

ROWS, DIM, BAGS = 1000, 128, 7000
ROUNDS, CALLS = 9, 15


def cpu_ms(contenders):
    """The median CPU time of this whole process for a call, so gRPC's own threads count."""
    samples = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, call in contenders.items():
            call()
            start = time.process_time()
            for _ in range(CALLS):
                call()
            samples[name].append((time.process_time() - start) / CALLS * 1e3)
    return {name: statistics.median(times) for name, times in samples.items()}


def main():
    rng = np.random.default_rng(0)
    bags = {"item": ragbag.Ragged(rng.integers(ROWS, size=BAGS), lengths=np.ones(BAGS, np.int64))}
    payload = serialize_request(lookup_request(bags, None, "error")).payload
    with ExitStack() as stack:
        bundle = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.ragbag")
        ragbag.load({"item.weight": rng.normal(size=(ROWS, DIM)).astype(np.float32)}).save(bundle)
        address = serve(stack, bundle).address
        unary, stream = (stack.enter_context(ragbag.Client(address, stream=each)) for each in (False, True))
        bare = stack.enter_context(grpc.insecure_channel(address)).unary_unary(f"/{SERVICE}/Lookup")
        contenders = {
            "bare grpcio, bytes": lambda: bare(payload),
            "grpcio and protobuf": lambda: np.frombuffer(
                pb.LookupResponse.FromString(bare(payload)).values, np.float32
            ),
            "Client": lambda: unary.lookup(bags)["item"],
            "Client, stream": lambda: stream.lookup(bags)["item"],
        }
        _, *arrays = (call() for call in contenders.values())
        assert len({array.tobytes() for array in arrays}) == 1
        del arrays
        times = cpu_ms(contenders)
    floor = times["bare grpcio, bytes"]
    print(f"{cpu_name()}; a reply of {BAGS * DIM * 4 / 1e6:.1f} MB")
    print_markdown(
        ["caller", "CPU (ms)", "× bare"],
        [(name, f"{ms:.2f}", f"{ms / floor:.2f}") for name, ms in times.items()],
    )
    # Without that heap, `Client` takes over four times the floor. The target is half of that.
    for name in ("Client", "Client, stream"):
        verdict(f"{name} ÷ bare grpcio", times[name] / floor, at_most=2)


if __name__ == "__main__":
    run_benchmark(main)
