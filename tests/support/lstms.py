"""Random LSTMs, and a float64 reference that needs only numpy."""

import numpy as np

from ragbag.core.description import LstmInfo
from ragbag.kernels.lstm import PackedLstm
from ragbag.kernels.lstm_weights import LstmWeights, cell_suffixes, expected_shapes
from ragbag.quant.lstm import quantize_lstm

# Each is a dtype and a reduce_range.
MODES = {"fp32": ("fp32", False), "full": ("int8", False), "reduced": ("int8", True)}


def uniform(seed, shape, bound=1.0):
    """From the bit generator alone, whose stream numpy promises to keep."""
    raw = np.random.PCG64(seed).random_raw(int(np.prod(shape))) >> np.uint64(40)
    return ((raw / 2.0**23 - 1) * bound).astype(np.float32).reshape(shape)


def lstm_arrays(inputs, hidden, *, layers=1, bidirectional=False, projection=0, bias=True, seed=0):
    info = LstmInfo(inputs, hidden, layers, bidirectional, projection, bias, "fp32", 0)
    shapes = expected_shapes(info).items()
    return {key: uniform([seed, i], shape, 1 / np.sqrt(hidden)) for i, (key, shape) in enumerate(shapes)}


def packed(arrays, mode):
    dtype, reduce_range = MODES[mode]
    return PackedLstm(quantize_lstm(arrays, dtype, name="rnn"), reduce_range=reduce_range)


def reference(arrays, vectors, lengths, initial=None):
    """Returns h, c and the output of every step."""
    info = LstmWeights(arrays).info
    cells = cell_suffixes(info)
    h = np.zeros((len(cells), len(lengths), info.output_size))
    c = np.zeros((len(cells), len(lengths), info.hidden_size))
    if initial is not None:
        h[:], c[:] = initial
    steps = np.asarray(vectors, np.float64)
    for layer in range(info.num_layers):
        output = np.empty((len(steps), info.directions, info.output_size))
        for direction in range(info.directions):
            cell = layer * info.directions + direction
            for row, stop in enumerate(np.cumsum(lengths)):
                for step in range(stop - lengths[row], stop)[:: -1 if direction else 1]:
                    h[cell, row], c[cell, row] = _step(
                        arrays, cells[cell], steps[step], h[cell, row], c[cell, row]
                    )
                    output[step, direction] = h[cell, row]
        steps = output.reshape(len(steps), info.directions * info.output_size)
    return h, c, steps


def _step(arrays, suffix, x, h, c):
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
