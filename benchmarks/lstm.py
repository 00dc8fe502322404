"""`Model.encode` against PyTorch and ONNX Runtime: `python benchmarks/lstm.py [speed] [accuracy]`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnxruntime
import torch
from harness import cpu_name, interleave, print_markdown, verdict
from lstm_peers import OnnxPeer, TorchPeer
from torch import nn

import ragbag
from ragbag.kernels import cpu

# Input, hidden, steps, batch, and whether the lengths are uniform from 1 to steps.
SHAPES = [
    (64, 128, 50, 1, False),
    (128, 256, 50, 1, False),
    (128, 256, 50, 32, False),
    (64, 128, 50, 32, True),
    (128, 256, 50, 16, True),
    (256, 512, 20, 16, True),
]

Case = tuple[str, nn.LSTM, list[np.ndarray]]


def synthetic_cases() -> Iterator[Case]:
    for inputs, hidden, steps, batch, ragged in SHAPES:
        torch.manual_seed(0)
        random = np.random.default_rng(0)
        lengths = random.integers(1, steps + 1, batch) if ragged else [steps] * batch
        sequences = [random.standard_normal((length, inputs), np.float32) for length in lengths]
        label = f"{inputs}, {hidden}, {'1–' * ragged}{steps}, {batch}"
        yield label, nn.LSTM(inputs, hidden).eval(), sequences


def movielens_cases() -> Iterator[Case]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import movielens
    import next_item

    trained = next_item.trained_model()
    lstm = nn.LSTM(trained.rnn.input_size, trained.rnn.hidden_size).eval()
    lstm.load_state_dict(trained.rnn.state_dict())
    items = trained.item.weight.detach().numpy()
    yield "MovieLens", lstm, [items[ids] for ids in next_item.recent(movielens.load().histories)]


def load(lstm: nn.LSTM, *, threads: int = 1, **options: object) -> ragbag.Model:
    return ragbag.load(
        {f"rnn.{key}": value for key, value in lstm.state_dict().items()}, threads=threads, **options
    )


def multiply_peaks() -> tuple[float, float]:
    """GMAC/s of one core, for fp32 and int8: the best of many runs, as a shared host has slow spells."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("lstm_peak.cpp"), Path(folder, "peak")
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-O2", "-march=native", source, "-o", program], check=True
        )
        runs = [list(map(float, subprocess.check_output([program]).split())) for _ in range(25)]
    fp32, int8 = np.max(runs, axis=0)
    return fp32, int8


def speed() -> bool:
    fp32_peak, int8_peak = multiply_peaks()
    print(f"\nMultiply peak of one core: {int8_peak:.0f} GMAC/s at int8, {fp32_peak:.0f} at fp32\n")
    reduce_range = cpu.default_reduce_range()
    against, variants, ratios = [], [], []
    for label, lstm, sequences in synthetic_cases():
        peers = {
            "torch fp32": TorchPeer(lstm, int8=False),
            "torch int8": TorchPeer(lstm, int8=True),
            "ORT fp32": OnnxPeer(lstm, int8=False),
            "ORT int8": OnnxPeer(lstm, int8=True, reduce_range=reduce_range),
        }
        models = {
            "ragbag": load(lstm),
            "other range": load(lstm, reduce_range=not reduce_range),
            "fp32": load(lstm, dtype="fp32"),
        }
        seconds = interleave(
            {name: peer.call(sequences) for name, peer in peers.items()}
            | {name: partial(model.encode, "rnn", sequences) for name, model in models.items()},
            rounds=15,
        )
        # Longer turns, to measure a busy pool and not the waking of an idle core.
        by_threads = interleave(
            {str(n): partial(load(lstm, threads=n).encode, "rnn", sequences) for n in (1, 2)},
            turn_seconds=0.1,
        )
        ours = seconds["ragbag"]
        ratios.append(min(seconds[name] for name in peers) / ours)
        against.append(
            [label, *(f"{seconds[n] * 1e6:,.0f}" for n in (*peers, "ragbag")), f"{ratios[-1]:.2f}×"]
        )
        # Only what is done counts: no padding, and no recurrent product from a zero state.
        steps, hidden = sum(map(len, sequences)), lstm.hidden_size
        billions = 4 * hidden * (steps * lstm.input_size + (steps - len(sequences)) * hidden) / 1e9
        variants.append(
            [
                label,
                f"{billions / ours:.0f} ({billions / ours / int8_peak:.0%})",
                f"{by_threads['1'] / by_threads['2']:.2f}×",
                f"{ours / seconds['other range']:.2f}×",
                f"{billions / seconds['fp32']:.0f} ({billions / seconds['fp32'] / fp32_peak:.0%})",
                f"{min(seconds['torch fp32'], seconds['ORT fp32']) / seconds['fp32']:.2f}×",
            ]
        )
    shape = "input, hidden, steps, batch"
    print_markdown([shape, *(f"{name} µs" for name in (*peers, "ragbag")), "against the best"], against)
    print()
    other = f"`reduce_range={not reduce_range}`"
    print_markdown(
        [
            shape,
            "int8 GMAC/s (of peak)",
            "two threads",
            other,
            "fp32 GMAC/s (of peak)",
            "fp32 against fp32 peers",
        ],
        variants,
    )
    print()
    mean = verdict("geometric mean against the best peer", geometric_mean(ratios), at_least=1.3)
    return verdict("worst shape against the best peer", min(ratios), at_least=0.95) and mean


def accuracy() -> bool:
    rows, ratios = [], []
    for label, lstm, sequences in (*synthetic_cases(), *movielens_cases()):
        wanted = TorchPeer(lstm, int8=False).outputs(sequences)
        onnx_int8 = partial(OnnxPeer, lstm, int8=True)
        got = {
            "torch int8": TorchPeer(lstm, int8=True).outputs(sequences),
            "ORT reduced": onnx_int8(reduce_range=True).outputs(sequences),
            "ORT full": onnx_int8().outputs(sequences),
            "ORT full, unsigned": onnx_int8(unsigned=True).outputs(sequences),
        }
        for name, reduce_range in (("ragbag reduced", True), ("ragbag full", False)):
            model = load(lstm, reduce_range=reduce_range)
            got[name] = model.encode("rnn", sequences, return_sequences=True).output
        errors = {
            name: np.linalg.norm(steps - wanted) / np.linalg.norm(wanted) for name, steps in got.items()
        }
        rows.append([label, *(f"{error:.2%}" for error in errors.values())])
        reduced, full = errors["ragbag reduced"], errors["ragbag full"]
        ratios.append(
            [
                reduced / errors["ORT reduced"],
                full / min(errors["ORT full"], errors["ORT full, unsigned"]),
                max(reduced, full) / errors["torch int8"],
            ]
        )
    print("\nRelative L2 error of every step's output against torch fp32\n")
    print_markdown(["input, hidden, steps, batch", *errors], rows)
    print()
    peers = ("ONNX Runtime's at reduced range", "ONNX Runtime's at full range", "torch int8's")
    worst = np.max(ratios, axis=0)
    held = [
        verdict(f"worst error over {peer}", ratio, at_most=1)
        for peer, ratio in zip(peers, worst, strict=True)
    ]
    return all(held)


def main() -> int:
    parts = {"speed": speed, "accuracy": accuracy}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    torch.set_num_threads(1)
    print(
        f"{cpu_name()}, {cpu.active_isa()}; torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    )
    held = [parts[name]() for name in sys.argv[1:] or parts]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
