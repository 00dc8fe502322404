"""The table quantizers against torch's, on one thread: speed at int8, and error and speed at int4.

Usage: python benchmarks/quantize.py. It downloads one model through huggingface_hub, and trains the
MovieLens demo model if that is missing.
"""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from ragbag.kernels.cpu import active_isa
from ragbag.quant.tables import quantize_table

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import next_item

PEER = torch.ops.quantized
# Both sides sum a row's error in float32, so smaller differences than this are ties.
TIE = 1e-5


def tables() -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    for dim in (16, 64, 256):
        yield "normal", rng.standard_normal((50_000, dim), np.float32)
    for dim in (16, 64, 256):
        yield "heavy-tailed (t, 3 degrees)", rng.standard_t(3, (50_000, dim)).astype(np.float32)
    state = torch.load(next_item.trained_checkpoint())
    for name in ("item", "taste"):
        yield f"MovieLens `{name}`", state[f"{name}.weight"].numpy()
    with safe_open(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"), "np"
    ) as file:
        yield "all-MiniLM-L6-v2 words", file.get_tensor("embeddings.word_embeddings.weight")


def row_errors(rows: np.ndarray, decoded: np.ndarray) -> np.ndarray:
    return ((decoded.astype(np.float64) - rows) ** 2).sum(1)


def compare_int4(rows: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Each row's squared error after min-max, torch's search and ours, and how many times faster ours is."""
    errors, seconds = [], np.zeros(2)
    # The two take turns, a piece of the table at a time.
    for piece in np.array_split(rows, 5):
        tensor, start = torch.from_numpy(piece), time.perf_counter()
        greedy, between = PEER.embedding_bag_4bit_prepack(tensor, True, 200, 0.16), time.perf_counter()
        ours = quantize_table(piece, "int4", name="table", threads=1)
        seconds += between - start, time.perf_counter() - between
        theirs = [
            PEER.embedding_bag_4bit_unpack(p) for p in (PEER.embedding_bag_4bit_prepack(tensor), greedy)
        ]
        errors.append([row_errors(piece, np.asarray(decoded)) for decoded in (*theirs, ours.dequantize())])
    return list(np.concatenate(errors, axis=1)), seconds[0] / seconds[1]


def report_int4() -> None:
    lines, error_ratios, speeds = [], [], []
    for name, rows in tables():
        (plain, greedy, ours), speed = compare_int4(rows)
        total = row_errors(rows, np.zeros(1)).sum()
        relative = [f"{np.sqrt(errors.sum() / total):.4f}" for errors in (plain, greedy, ours)]
        worse = int((ours > greedy * (1 + TIE)).sum())
        lines.append((name, f"{len(rows):,} × {rows.shape[1]}", *relative, worse, f"{speed:.0f}×"))
        error_ratios.append(np.sqrt(ours.sum() / greedy.sum()))
        speeds.append(speed)
    print_markdown(("rows", "shape", "min-max", "torch greedy", "ragbag", "rows worse", "speed"), lines)
    verdict("int4 error over torch's greedy search, highest", max(error_ratios), at_most=1.0)
    verdict("int4 speed over torch's greedy search, lowest", min(speeds), at_least=5.0)


def compare_int8(dim: int) -> tuple[float, float]:
    """Gigabytes of fp32 a second, for ragbag and for torch. Both allocate their result."""
    tensor = torch.randn(2**25 // dim, dim)
    theirs = PEER.embedding_bag_byte_unpack(PEER.embedding_bag_byte_prepack(tensor[:1000]))
    ours = quantize_table(tensor[:1000], "int8", name="table").dequantize()
    assert np.isclose(ours, theirs, atol=1e-5).mean() > 0.999
    seconds = interleave(
        {
            "ragbag": lambda: quantize_table(tensor, "int8", name="table", threads=1),
            "torch": lambda: PEER.embedding_bag_byte_prepack(tensor),
        },
        rounds=5,
    )
    return tensor.nbytes / seconds["ragbag"] / 1e9, tensor.nbytes / seconds["torch"] / 1e9


def report_int8() -> None:
    rates = {dim: compare_int8(dim) for dim in (16, 64, 256)}
    lines = [(dim, f"{a:.1f}", f"{b:.1f}", f"{a / b:.1f}×") for dim, (a, b) in rates.items()]
    print_markdown(("dim", "ragbag, GB/s", "torch, GB/s", "ratio"), lines)
    verdict("int8 speed over torch's, lowest", min(a / b for a, b in rates.values()), at_least=1.0)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{cpu_name()}, {active_isa()}, torch {torch.__version__}")
    report_int8()
    report_int4()


if __name__ == "__main__":
    run_benchmark(main)
