"""The whole package on emulated x86 CPUs that lack AVX, where one stray instruction would kill it."""

import json
import platform
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86"
)

EVERY_OPERATOR = """
import numpy as np, ragbag
from ragbag import kernels
values = lambda *shape: (np.arange(np.prod(shape)).reshape(shape) * 37 % 101 / 64 - 0.75).astype(np.float32)
source = {name: values(9, 20) for name in ("fp32", "fp16", "int8", "int4")}
lstm = {"rnn.weight_ih_l0": values(24, 20), "rnn.weight_hh_l0": values(24, 6)}
model = ragbag.load(source | lstm, dtype={name: name for name in source}, reduce_range=True)
state = model.encode("rnn", [[1, 2, 3]], table="int8")
results = [model.lookup({name: [[1, 8, 3]] for name in source}, pooling="mean").matrix, state.h, state.c]
results += [model.top_k(name, values(2, 20), k=3).scores for name in source]
results += [kernels.gather(values(3, 4), 1, np.array([[3, 0]] * 3))]
results += kernels.group_index_select([values(3, 4)], [[2, 0]])
print(b"".join(result.tobytes() for result in results).hex())
"""


def run(*arguments, cpu=None):
    emulator = ["qemu-x86_64", "-cpu", cpu] if cpu else []
    return subprocess.check_output([*emulator, sys.executable, *arguments], text=True, timeout=200)


def test_a_cpu_without_avx_gives_the_same_bits():
    assert run("-c", EVERY_OPERATOR, cpu="Nehalem") == run("-c", EVERY_OPERATOR)


# The second has AVX2, but an OS that does not save its registers.
@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell,-xsave"])
def test_ragbag_cpu_says_scalar(cpu, monkeypatch):
    monkeypatch.delenv("RAGBAG_ISA", raising=False)
    report = json.loads(run("-m", "ragbag", "cpu", "--json", cpu=cpu))
    assert report["isa"] == "scalar"
