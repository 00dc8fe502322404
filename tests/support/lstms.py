"""Random LSTMs and GRUs, and a float64 reference that needs only numpy."""

from functools import partial

import numpy as np

from ragbag.core.description import RnnInfo
from ragbag.kernels.rnn import PackedRnn
from ragbag.kernels.rnn_weights import RnnWeights, cell_suffixes, expected_shapes
from ragbag.quant.rnn import quantize_rnn

CELLS = ("lstm", "gru")
# Each is a dtype and a reduce_range.
MODES = {"fp32": ("fp32", False), "full": ("int8", False), "reduced": ("int8", True)}


def uniform(seed, shape, bound=1.0):
    """From the bit generator alone, whose stream numpy promises to keep."""
    raw = np.random.PCG64(seed).random_raw(int(np.prod(shape))) >> np.uint64(40)
    return ((raw / 2.0**23 - 1) * bound).astype(np.float32).reshape(shape)


def rnn_arrays(cell, inputs, hidden, *, layers=1, bidirectional=False, projection=0, bias=True, seed=0):
    """A GRU has no projection, and ignores it."""
    info = RnnInfo(
        inputs, hidden, layers, bidirectional, projection * (cell == "lstm"), bias, "fp32", 0, cell
    )
    shapes = expected_shapes(info).items()
    return {key: uniform([seed, i], shape, 1 / np.sqrt(hidden)) for i, (key, shape) in enumerate(shapes)}


lstm_arrays, gru_arrays = partial(rnn_arrays, "lstm"), partial(rnn_arrays, "gru")


def random_state(info, batch, bound=1.0):
    """(h, c), where a GRU's c is None."""
    shape = info.num_layers * info.directions, batch
    c = uniform(3, (*shape, info.hidden_size), bound) if info.cell == "lstm" else None
    return uniform(2, (*shape, info.output_size)), c


def packed(arrays, mode):
    dtype, reduce_range = MODES[mode]
    return PackedRnn(quantize_rnn(arrays, dtype, name="rnn"), reduce_range=reduce_range)


def reference(arrays, vectors, lengths, initial=None):
    """Returns h, c or None, and the output of every step."""
    info = RnnWeights(arrays).info
    cells = cell_suffixes(info)
    h = np.zeros((len(cells), len(lengths), info.output_size))
    c = np.zeros((len(cells), len(lengths), info.hidden_size))
    if initial is not None:
        h[:], c[:] = initial[0], 0 if initial[1] is None else initial[1]
    steps, advance = np.asarray(vectors, np.float64), _gru_step if info.cell == "gru" else _lstm_step
    for layer in range(info.num_layers):
        output = np.empty((len(steps), info.directions, info.output_size))
        for direction in range(info.directions):
            cell = layer * info.directions + direction
            for row, stop in enumerate(np.cumsum(lengths)):
                for step in range(stop - lengths[row], stop)[:: -1 if direction else 1]:
                    h[cell, row], c[cell, row] = advance(
                        arrays, cells[cell], steps[step], h[cell, row], c[cell, row]
                    )
                    output[step, direction] = h[cell, row]
        steps = output.reshape(len(steps), info.directions * info.output_size)
    return h, c if info.cell == "lstm" else None, steps


def _gru_step(arrays, suffix, x, h, c):
    new, old = (
        (arrays[f"weight_{side}{suffix}"] @ values + arrays.get(f"bias_{side}{suffix}", 0)).reshape(3, -1)
        for side, values in (("ih", x), ("hh", h))
    )
    reset, keep, _ = np.exp(-np.logaddexp(0, -new - old))
    return (1 - keep) * np.tanh(new[2] + reset * old[2]) + keep * h, c


def _lstm_step(arrays, suffix, x, h, c):
    gates = arrays["weight_ih" + suffix] @ x + arrays["weight_hh" + suffix] @ h
    gates = (gates + arrays.get("bias_ih" + suffix, 0) + arrays.get("bias_hh" + suffix, 0)).reshape(4, -1)
    enter, keep, _, show = np.exp(-np.logaddexp(0, -gates))
    c = keep * c + enter * np.tanh(gates[2])
    h = show * np.tanh(c)
    return arrays["weight_hr" + suffix] @ h if "weight_hr" + suffix in arrays else h, c


def relative_error(got, wanted):
    wanted = np.asarray(wanted, np.float64)
    return np.linalg.norm(got - wanted) / max(np.linalg.norm(wanted), 1e-300)


def assert_same_bits(got, wanted):
    """Compares two of (h, c, output), or two States."""
    got, wanted = ((x.h, x.c, x.output) if hasattr(x, "h") else x for x in (got, wanted))
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32), strict=True)


def named(prefix, arrays):
    return {f"{prefix}.{key}": array for key, array in arrays.items()}


def dequantize_rnn(weights):
    """The float32 arrays that `weights` stand for, under torch's names."""
    arrays = weights.arrays
    return {
        key: arrays[key] * arrays[f"{key}_scale"][:, None] if f"{key}_scale" in arrays else arrays[key]
        for key in expected_shapes(weights.info)
    }
