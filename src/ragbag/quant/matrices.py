"""The int8 form of a dense or recurrent layer's weights."""

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats

_PIECE_VALUES = 1 << 16
_SMALLEST_SCALE = np.finfo(np.float32).smallest_subnormal


def quantize_matrix(matrix: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Gives each row the best of a few scales.

    Among them are the grids that other int8 tools use, for a row or for the whole matrix, so weights that
    were quantized before keep their codes.
    """
    magnitudes = np.abs(matrix)
    peaks = magnitudes.max(axis=1)
    top = peaks.max()
    shared = [top / 127, top / 128, magnitudes.min(where=magnitudes > 0, initial=top)]
    choices = [peaks / np.float32(code) for code in (127, 128, 127.5, 126.5, 126)]
    # Far below a row's own scale, a shared one would only clip.
    choices += [np.maximum(scale, peaks / 129) for scale in shared]
    candidates = np.maximum(np.stack(choices), _SMALLEST_SCALE)
    codes, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), np.float32)
    step = max(1, _PIECE_VALUES // matrix.shape[1])
    for start in range(0, len(matrix), step):
        piece = slice(start, start + step)
        rows, tried = matrix[piece].astype(np.float64), candidates[:, piece, None]
        errors = [np.square(_codes(rows, scale) * scale - rows).sum(axis=1) for scale in tried]
        scales[piece] = tried[np.argmin(errors, axis=0), np.arange(len(rows)), 0]
        codes[piece] = _codes(rows, scales[piece, None])
    return codes, scales


def _codes(rows: NDArray[np.float64], scales: Floats) -> NDArray[np.float64]:
    return np.asarray(np.rint(rows / scales).clip(-128, 127))
