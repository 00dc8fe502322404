"""The native thread pool, as a model uses it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.bags import ALWAYS_THREADED, model_of

FORKED = """
import os, numpy as np, ragbag
import ragbag.kernels.cost as cost
cost.machine_rates = lambda: cost.Rates(3e10, 3e10, 1e10, 5e-6, 1 << 20)
model = ragbag.load({"t": np.ones((10, 64))}, threads=3)
large = np.zeros((2000, 200), np.int32)
model.lookup({"t": large})
if os.fork() == 0:
    threads = lambda: len(os.listdir("/proc/self/task"))
    before = threads()
    model.lookup({"t": [[1, 2, 3]] * 8})
    after_small = threads()
    right = (model.lookup({"t": large})["t"] == 200).all()
    print(after_small - before, threads() - before, right, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads in /proc")
def test_only_large_calls_start_threads_even_after_a_fork():
    assert subprocess.check_output([sys.executable, "-c", FORKED], text=True, timeout=60) == "0 2 True\n"


def test_callers_on_many_threads_share_the_pool():
    rng = np.random.default_rng(2)
    table, bags = rng.normal(size=(100, 32)), rng.integers(100, size=(64, 5))
    expected = model_of({"t": table}, "int8", threads=1).lookup({"t": bags})["t"]
    model = model_of({"t": table}, "int8", threads=4, costs=ALWAYS_THREADED)
    with ThreadPoolExecutor(3) as callers:
        assert all(
            callers.map(lambda _: np.array_equal(model.lookup({"t": bags})["t"], expected), range(500))
        )


def test_flushing_denormals_in_the_caller_changes_no_bits():
    model = model_of({"t": np.full((1, 8), 1e-40, np.float32)}, threads=2, costs=ALWAYS_THREADED)
    expected = model.lookup({"t": [[0, 0]] * 64}).matrix
    assert expected.min() > 0
    torch.set_flush_denormal(True)
    try:
        flushed = model.lookup({"t": [[0, 0]] * 64}).matrix
    finally:
        torch.set_flush_denormal(False)
    assert flushed.tobytes() == expected.tobytes()
