"""Runs an LSTM natively, over the sequences of any number of requests at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.core.arrays import Floats, Ints, require_finite
from ragbag.core.errors import InvalidRequest
from ragbag.core.ragged import check_lengths
from ragbag.core.results import state_bytes
from ragbag.kernels import _native
from ragbag.kernels.lstm_packing import pack_cells
from ragbag.kernels.lstm_weights import MAX_INPUT, LstmWeights
from ragbag.kernels.table import PackedTable

# Stacked bidirectional layers must keep a sequence's every step between them, up to this much a thread.
MAX_KEPT_BYTES = 1 << 30


class Sequences(NamedTuple):
    """One request's input, in contiguous arrays whose shapes fit the LSTM."""

    lengths: Ints
    # Ids in `table`, or without one, (steps, input) vectors.
    steps: Ints | Floats
    table: PackedTable | None = None
    # (h, c), each (layers * directions, batch, size).
    initial: tuple[Floats, Floats] | None = None
    return_sequences: bool = False


class Encoded(NamedTuple):
    h: Floats
    c: Floats
    output: Floats | None


class PackedLstm:
    """An LSTM packed for the ISA that was active when it was made. Any thread may use it."""

    def __init__(self, weights: LstmWeights, *, reduce_range: bool) -> None:
        self.info = info = weights.info
        sizes = info.input_size, info.hidden_size, info.proj_size, info.directions
        self._native = _native.Lstm(
            *sizes, info.dtype == "int8", reduce_range, MAX_INPUT, pack_cells(weights)
        )
        self._cells = info.num_layers * info.directions
        self._h_size = info.output_size
        self._step_size = info.directions * info.output_size
        kept_layers = min(info.num_layers - 1, 2) if info.bidirectional else 0
        self._max_length = MAX_KEPT_BYTES // (4 * self._step_size * kept_layers) if kept_layers else None

    def accepts(self, sequences: Sequences) -> bool:
        """False if `run` would refuse these. Only `run` sees the values in a table's rows."""
        return not self._too_long(sequences) and self._native.accepts(_native_inputs(sequences))

    def run(self, requests: Sequence[Sequences], threads: int) -> list[Encoded | None]:
        """One native call. None stands for a refused request, which `refusal` explains."""
        if self._max_length is not None and any(map(self._too_long, requests)):
            answers = iter(self.run([one for one in requests if not self._too_long(one)], threads))
            return [None if self._too_long(one) else next(answers) for one in requests]
        results: list[Encoded | None] = [self._allocate(sequences) for sequences in requests]
        for position in self._native.run(list(map(_native_inputs, requests)), results, threads):
            results[position] = None
        return results

    def encode(self, sequences: Sequences, threads: int, *, name: str = "the LSTM") -> Encoded:
        (result,) = self.run((sequences,), threads)
        if result is None:
            raise self.refusal(sequences, name)
        return result

    def result_bytes(self, sequences: Sequences) -> int:
        batch, steps = len(sequences.lengths), len(sequences.steps)
        return state_bytes(self.info, batch=batch, steps=steps, return_sequences=sequences.return_sequences)

    def refusal(self, sequences: Sequences, name: str) -> InvalidRequest:
        try:
            check_lengths(sequences.lengths, len(sequences.steps))
            if self._too_long(sequences):
                raise InvalidRequest(
                    f"{name} has stacked bidirectional layers, so a sequence may have "
                    f"{self._max_length} steps, not {sequences.lengths.max()}. Send its latest steps."
                )
            for part, array in zip("hc", sequences.initial or (), strict=False):
                _check_size(array, f"initial {part}")
            if sequences.table is None:
                _check_size(sequences.steps, f"the input of {name}")
            else:
                _check_rows(sequences.table, sequences.steps, name)
        except InvalidRequest as error:
            return error
        return InvalidRequest(
            f"the input of {name} changed while it ran. Leave it alone until the call returns."
        )

    def _too_long(self, sequences: Sequences) -> bool:
        limit = self._max_length
        return limit is not None and len(sequences.steps) > limit and sequences.lengths.max(initial=0) > limit

    def _allocate(self, sequences: Sequences) -> Encoded:
        batch = len(sequences.lengths)
        return Encoded(
            np.empty((self._cells, batch, self._h_size), np.float32),
            np.empty((self._cells, batch, self.info.hidden_size), np.float32),
            np.empty((len(sequences.steps), self._step_size), np.float32)
            if sequences.return_sequences
            else None,
        )


def _native_inputs(sequences: Sequences) -> tuple[Any, ...]:
    lengths, steps, table, initial, _ = sequences
    h, c = initial or (None, None)
    return lengths, None if table is None else table.native, steps, h, c


def _check_size(array: Any, what: str) -> None:
    require_finite(array, what)
    if len(outside := np.argwhere(np.abs(array) > MAX_INPUT)):
        position = outside[0].tolist()
        raise InvalidRequest(
            f"{what}: {array[tuple(position)]:g} at position {position} is past the limit of {MAX_INPUT:g}, "
            "beyond which sums could overflow. Scale it down."
        )


def _check_rows(table: PackedTable, ids: Any, name: str) -> None:
    for row in np.unique(ids).tolist():
        if not 0 <= row < table.rows:
            raise InvalidRequest(f"the input of {name}: id {row} is out of range (rows: {table.rows}).")
        _check_size(table.dequantize(row, row + 1)[0], f"the input of {name}, in the row of id {row}")
