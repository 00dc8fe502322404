"""Conversion's speed beside torch's quantizer, its memory and time on large files, and `inspect`'s time.

    python benchmarks/conversion.py [speed] [scale] [inspect] [--gigabytes 4] [--forms zip,npy] [--folder DIR]

`scale` needs Linux, and memory and disk for one table and a half.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict
from safetensors.numpy import save_file

from ragbag.formats.bundle import open_bundle
from ragbag.kernels.cpu import active_isa, available_threads
from ragbag.loading.options import LoadOptions

prepack = torch.ops.quantized.embedding_bag_byte_prepack

WRITERS = {
    "zip": lambda table, path: torch.save({"item.weight": torch.from_numpy(table)}, path),
    "safetensors": lambda table, path: save_file({"item.weight": table}, path),
    "distributed": lambda table, path: dcp.save({"item.weight": torch.from_numpy(table)}, checkpoint_id=path),
    "npy": lambda table, path: np.save(path, table),
}

# The peak counts every resident page, so it bounds private memory from above.
MEASURE = """
import json, re, sys, time
def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
interpreter = mebibytes("VmRSS")
from ragbag.loading.options import LoadOptions
start = time.perf_counter()
LoadOptions(dtype="int8").convert(*sys.argv[1:])
print(json.dumps([time.perf_counter() - start, mebibytes("VmHWM") - interpreter]))
"""


def random_table(nbytes: float, dim: int) -> np.ndarray:
    piece = np.random.default_rng(0).standard_normal((10_007, dim), np.float32)
    return np.resize(piece, (int(nbytes) // (4 * dim), dim))


def convert_with_torch(source: Path, target: Path) -> None:
    with target.open("wb") as file:
        torch.save(prepack(torch.load(source, mmap=True)["item.weight"]), file)
        file.flush()
        os.fsync(file.fileno())


def speed(folder: Path, _: argparse.Namespace) -> None:
    """A 256 MB table. ragbag's side includes its checks, its checksums and the revision."""
    rows, ratios = [], []
    source, target = folder / "model.pt", folder / "converted"
    for dim in (16, 64, 128):
        table = random_table(256e6, dim)
        WRITERS["zip"](table, source)
        os.sync()
        for threads in sorted({1, available_threads()}):
            torch.set_num_threads(threads)
            options = LoadOptions(dtype="int8", threads=threads)
            cases = {
                "in memory": (
                    partial(options.load, {"item": table}),
                    partial(prepack, torch.from_numpy(table)),
                )
            }
            if threads == available_threads():
                cases["file to file"] = (
                    partial(options.convert, source, target),
                    partial(convert_with_torch, source, folder / "packed"),
                )
            for case, (ours, theirs) in cases.items():
                times = interleave({"ragbag": ours, "torch": theirs}, rounds=5)
                ratios.append(times["torch"] / times["ragbag"])
                rates = (f"{table.nbytes / times[side] / 1e9:.2f}" for side in ("ragbag", "torch"))
                rows.append([case, dim, threads, *rates, f"{ratios[-1]:.2f}×"])
    print_markdown(
        ["case", "dim", "threads", "ragbag GB/s", "prepack GB/s", "ratio"], sorted(rows, reverse=True)
    )
    verdict("int8 conversion over embedding_bag_byte_prepack, worst case", min(ratios), at_least=1)


def scale(folder: Path, arguments: argparse.Namespace) -> None:
    """Each conversion is a fresh process, reads from the page cache, and syncs its bundle."""
    table = random_table(arguments.gigabytes * 1e9, 64)
    rows, peaks, growths = [], [], []
    for form in arguments.forms.split(","):
        seconds, peak = [], 0.0
        for part in (table[: len(table) // 4], table):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                source, target = (
                    Path(scratch, "item.npy" if form == "npy" else "item"),
                    Path(scratch, "bundle"),
                )
                WRITERS[form](part, source)
                os.sync()
                runs = []
                for _ in range(3):
                    runs.append(
                        json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, source, target]))
                    )
                    last = open_bundle(target).read_table("item", len(part) - 1).dequantize()
                    np.testing.assert_allclose(last, part[-1:], atol=0.02)
                    target.unlink()
            seconds.append(statistics.median(run[0] for run in runs))
            peak = max(run[1] for run in runs)
        peaks.append(peak)
        growths.append(seconds[1] / seconds[0] / 4)
        rows.append([form, *(f"{each:.2f}" for each in seconds), f"{peak:.0f}"])
    sizes = (f"{size:g} GB, s" for size in (arguments.gigabytes / 4, arguments.gigabytes))
    print_markdown(["form", *sizes, "peak MiB above the interpreter"], rows)
    verdict("peak MiB above the interpreter", max(peaks), at_most=512)
    verdict("time a byte at four times the size", max(growths), at_most=1.25)


def inspect(folder: Path, _: argparse.Namespace) -> None:
    """torch leaves the tensors' bytes as holes in the file, which `inspect` does not read."""
    with torch.serialization.skip_data():
        torch.save({f"table{i}.weight": torch.empty(1_510_000, 64) for i in range(26)}, folder / "large.pt")
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "ragbag", "inspect", folder / "large.pt"], check=True, capture_output=True
    )
    size = (folder / "large.pt").stat().st_size / 1e9
    verdict(f"seconds of `ragbag inspect` on {size:.1f} GB", time.perf_counter() - start, at_most=5)


def main() -> None:
    parts = {part.__name__: part for part in (speed, scale, inspect)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--forms", default=",".join(WRITERS))
    parser.add_argument("--folder", help="where to put the scratch files")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{cpu_name()}, {available_threads()} cores, {active_isa()}, torch {torch.__version__}")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            parts[name](Path(folder), arguments)


if __name__ == "__main__":
    run_benchmark(main)
