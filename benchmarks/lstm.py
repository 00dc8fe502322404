"""`Model.encode` against PyTorch and ONNX Runtime: `python benchmarks/lstm.py [lstm] [gru] [accuracy]`.

torch gets ragged batches both packed and padded, and ONNX Runtime gets `sequence_lens`, all prepared outside
the timing. ONNX Runtime has no int8 GRU, so its steps are written out over its int8 matrix product. ragbag
and ONNX Runtime use this CPU's default `reduce_range`.

The share of the peak counts only the matrix products that run, over the time of the whole call. A lone
sequence reads its recurrent weights again at every step, so the L2 cache holds it to about half of the peak.
The gain from a second thread is for back-to-back calls; the first call after a pause gains less.

The errors are on normal inputs, and for MovieLens on each user's last 50 films.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnxruntime
import torch
from harness import cpu_name, interleave, print_markdown, run_benchmark, verdict
from lstm_peers import OnnxPeer, TorchPeer
from multiply_peak import multiply_peaks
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

Case = tuple[str, nn.RNNBase, list[np.ndarray]]


def synthetic_cases(cell: type[nn.RNNBase]) -> Iterator[Case]:
    for inputs, hidden, steps, batch, ragged in SHAPES:
        torch.manual_seed(0)
        random = np.random.default_rng(0)
        lengths = random.integers(1, steps + 1, batch) if ragged else [steps] * batch
        sequences = [random.standard_normal((length, inputs), np.float32) for length in lengths]
        label = f"{inputs}, {hidden}, {'1–' * ragged}{steps}, {batch}"
        yield label, cell(inputs, hidden).eval(), sequences


def movielens_cases() -> Iterator[Case]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import movielens
    import next_item

    trained = next_item.trained_model()
    lstm = nn.LSTM(trained.rnn.input_size, trained.rnn.hidden_size).eval()
    lstm.load_state_dict(trained.rnn.state_dict())
    items = trained.item.weight.detach().numpy()
    yield "MovieLens", lstm, [items[ids] for ids in next_item.recent(movielens.load().histories)]


def load(rnn: nn.RNNBase, *, threads: int = 1, **options: object) -> ragbag.Model:
    return ragbag.load(
        {f"rnn.{key}": value for key, value in rnn.state_dict().items()}, threads=threads, **options
    )


def outputs(model: ragbag.Model, sequences: list[np.ndarray]) -> np.ndarray:
    return model.encode("rnn", sequences, return_sequences=True).output


def relative_error(steps: np.ndarray, wanted: np.ndarray) -> float:
    return np.linalg.norm(steps - wanted) / np.linalg.norm(wanted)


def timed(rnn: nn.RNNBase, sequences: list[np.ndarray]) -> dict[str, float]:
    """Seconds a call, once the answers agree. A peer with two forms counts with the faster."""
    reduce_range, longest = cpu.default_reduce_range(), max(map(len, sequences))
    peers = {
        "torch fp32": TorchPeer(rnn, int8=False, packed=False),
        "torch int8": TorchPeer(rnn, int8=True, packed=False),
        "ORT fp32": OnnxPeer(rnn, int8=False, steps=longest),
        "ORT int8": OnnxPeer(rnn, int8=True, steps=longest, reduce_range=reduce_range),
    }
    if min(map(len, sequences)) < longest:
        peers["torch fp32, packed"] = TorchPeer(rnn, int8=False)
        peers["torch int8, packed"] = TorchPeer(rnn, int8=True)
    models = {
        "ragbag": load(rnn),
        "other range": load(rnn, reduce_range=not reduce_range),
        "fp32": load(rnn, dtype="fp32"),
    }
    answers = {name: peer.outputs(sequences) for name, peer in peers.items()}
    for name, steps in (
        answers | {name: outputs(model, sequences) for name, model in models.items()}
    ).items():
        assert relative_error(steps, answers["torch fp32"]) < (1e-5 if "fp32" in name else 0.06), name
    seconds = interleave(
        {name: peer.call(sequences) for name, peer in peers.items()}
        | {name: partial(model.encode, "rnn", sequences) for name, model in models.items()},
        rounds=15,
    )
    return {name: min(time, seconds.get(f"{name}, packed", time)) for name, time in seconds.items()}


def speed(cell: type[nn.RNNBase]) -> None:
    fp32_peak, int8_peak = multiply_peaks()
    print(
        f"\n{cell.__name__}. One core's peak is {int8_peak:.0f} GMAC/s at int8, and {fp32_peak:.0f} at fp32\n"
    )
    reduce_range = cpu.default_reduce_range()
    peers = ("torch fp32", "torch int8", "ORT fp32", "ORT int8")
    against, variants, ratios = [], [], []
    for label, rnn, sequences in synthetic_cases(cell):
        seconds = timed(rnn, sequences)
        # Longer turns, to measure a busy pool and not the waking of an idle core.
        by_threads = interleave(
            {str(n): partial(load(rnn, threads=n).encode, "rnn", sequences) for n in (1, 2)},
            rounds=5,
            turn_seconds=0.1,
        )
        ours = seconds["ragbag"]
        ratios.append(min(seconds[name] for name in peers) / ours)
        against.append(
            [label, *(f"{seconds[n] * 1e6:,.0f}" for n in (*peers, "ragbag")), f"{ratios[-1]:.2f}×"]
        )
        # Only what is done counts: no padding, and no recurrent product from a zero state.
        steps, hidden = sum(map(len, sequences)), rnn.hidden_size
        billions = len(rnn.weight_ih_l0) * (steps * rnn.input_size + (steps - len(sequences)) * hidden) / 1e9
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
    name = cell.__name__
    verdict(f"{name}, geometric mean against the best peer", geometric_mean(ratios), at_least=1.5)
    verdict(f"{name}, worst shape against the best peer", min(ratios), at_least=1)
    if cell is nn.LSTM:
        equal = [ratio for ratio, (*_, ragged) in zip(ratios, SHAPES, strict=True) if not ragged]
        verdict("LSTM, worst shape of equal lengths", min(equal), at_least=1.25)


def accuracy() -> None:
    rows, ratios = [], []
    for label, rnn, sequences in (*synthetic_cases(nn.LSTM), *synthetic_cases(nn.GRU), *movielens_cases()):
        wanted = TorchPeer(rnn, int8=False).outputs(sequences)
        onnx_int8 = partial(OnnxPeer, rnn, int8=True, steps=max(map(len, sequences)))
        got = {
            "torch int8": TorchPeer(rnn, int8=True).outputs(sequences),
            "ORT reduced": onnx_int8(reduce_range=True).outputs(sequences),
            "ORT full": onnx_int8().outputs(sequences),
            "ORT full, unsigned": onnx_int8(unsigned=True).outputs(sequences),
        }
        for name, reduce_range in (("ragbag reduced", True), ("ragbag full", False)):
            got[name] = outputs(load(rnn, reduce_range=reduce_range), sequences)
        errors = {name: relative_error(steps, wanted) for name, steps in got.items()}
        rows.append([rnn.mode, label, *(f"{error:.2%}" for error in errors.values())])
        reduced, full = errors["ragbag reduced"], errors["ragbag full"]
        ratios.append(
            [
                reduced / errors["ORT reduced"],
                full / min(errors["ORT full"], errors["ORT full, unsigned"]),
                max(reduced, full) / errors["torch int8"],
            ]
        )
    print("\nRelative L2 error of every step's output against torch fp32\n")
    print_markdown(["cell", "input, hidden, steps, batch", *errors], rows)
    print()
    peers = ("ONNX Runtime's at reduced range", "ONNX Runtime's at full range", "torch int8's")
    worst = np.max(ratios, axis=0)
    for peer, ratio in zip(peers, worst, strict=True):
        verdict(f"worst error over {peer}", ratio, at_most=1)


def main() -> None:
    parts = {"lstm": partial(speed, nn.LSTM), "gru": partial(speed, nn.GRU), "accuracy": accuracy}
    if not set(sys.argv[1:]) <= parts.keys():
        sys.exit(__doc__)
    torch.set_num_threads(1)
    print(
        f"{cpu_name()}, {cpu.active_isa()}; torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    )
    for name in sys.argv[1:] or parts:
        parts[name]()


if __name__ == "__main__":
    run_benchmark(main)
