"""Runs an LSTM or a GRU natively, over the sequences of any number of requests at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.core.arrays import Floats, Ints, require_finite
from ragbag.core.description import RnnInfo
from ragbag.core.errors import InvalidRequest
from ragbag.core.ragged import check_lengths
from ragbag.kernels.rnn_packing import pack_network
from ragbag.kernels.rnn_weights import MAX_INPUT, RnnWeights
from ragbag.kernels.table import PackedTable

# Stacked bidirectional layers must keep a sequence's every step between them, up to this much a thread.
MAX_KEPT_BYTES = 1 << 30


class RnnInput(NamedTuple):
    """One request's input, in contiguous arrays whose shapes fit the layer."""

    lengths: Ints
    # Ids in `table`, or without one, (steps, input) vectors.
    steps: Ints | Floats
    table: PackedTable | None = None
    # (h, c), each (layers * directions, batch, size). A GRU has no c.
    initial: tuple[Floats, Floats | None] | None = None
    return_sequences: bool = False


class RnnOutput(NamedTuple):
    h: Floats
    c: Floats | None
    output: Floats | None


class PackedRnn:
    """A recurrent layer packed for the ISA that was active when it was made. Any thread may use it."""

    def __init__(self, weights: RnnWeights, *, reduce_range: bool) -> None:
        self.info = info = weights.info
        self._native = pack_network(weights, reduce_range=reduce_range)
        self._cells = info.num_layers * info.directions
        self._h_size = info.output_size
        self._step_size = info.directions * info.output_size
        self._max_length = _max_length(info)

    def accepts(self, sequences: RnnInput) -> bool:
        """False if `run` would refuse these. Only `run` sees the values in a table's rows."""
        return not self._too_long(sequences) and self._native.accepts(_native_inputs(sequences))

    def run(self, requests: Sequence[RnnInput], threads: int) -> list[RnnOutput | None]:
        """One native call. None stands for a refused request, which `refusal` explains."""
        if self._max_length is not None and any(map(self._too_long, requests)):
            answers = iter(self.run([one for one in requests if not self._too_long(one)], threads))
            return [None if self._too_long(one) else next(answers) for one in requests]
        results: list[RnnOutput | None] = [self._allocate(sequences) for sequences in requests]
        for position in self._native.run(list(map(_native_inputs, requests)), results, threads):
            results[position] = None
        return results

    def encode(self, sequences: RnnInput, threads: int, *, name: str = "the layer") -> RnnOutput:
        (result,) = self.run((sequences,), threads)
        if result is None:
            raise self.refusal(sequences, name)
        return result

    def refusal(self, sequences: RnnInput, name: str) -> InvalidRequest:
        try:
            check_rnn_input(self.info, sequences, name)
            if sequences.table is not None:
                _check_table(sequences.table, sequences.steps, name)
        except InvalidRequest as error:
            return error
        return InvalidRequest(
            f"the input of {name} changed while it ran. Leave it alone until the call returns."
        )

    def _too_long(self, sequences: RnnInput) -> bool:
        limit = self._max_length
        return limit is not None and len(sequences.steps) > limit and sequences.lengths.max(initial=0) > limit

    def _allocate(self, sequences: RnnInput) -> RnnOutput:
        batch = len(sequences.lengths)
        return RnnOutput(
            np.empty((self._cells, batch, self._h_size), np.float32),
            np.empty((self._cells, batch, self.info.hidden_size), np.float32)
            if self.info.cell == "lstm"
            else None,
            np.empty((len(sequences.steps), self._step_size), np.float32)
            if sequences.return_sequences
            else None,
        )


def _native_inputs(sequences: RnnInput) -> tuple[Any, ...]:
    lengths, steps, table, initial, _ = sequences
    h, c = initial or (None, None)
    return lengths, None if table is None else table.native, steps, h, c


def check_rnn_input(info: RnnInfo, sequences: RnnInput, name: str) -> None:
    """The limits of every backend on lengths and values. What ids stand for is left to `check_rnn_rows`."""
    check_lengths(sequences.lengths, len(sequences.steps))
    if (limit := _max_length(info)) is not None and sequences.lengths.max(initial=0) > limit:
        raise InvalidRequest(
            f"{name} has stacked bidirectional layers, so a sequence may have "
            f"{limit} steps, not {sequences.lengths.max()}. Send its latest steps."
        )
    if sequences.steps.ndim == 2:
        _check_size(sequences.steps, f"the input of {name}")
    for part, array in zip("hc", sequences.initial or (), strict=False):
        if array is not None:
            _check_size(array, f"initial {part}")


def check_rnn_rows(ids: Ints, rows: Floats, name: str) -> None:
    """Checks the table's row of each id, once it has been read. The lowest id at fault is named."""
    if not _within_limit(rows):
        for row, position in zip(*np.unique(ids, return_index=True), strict=True):
            _check_size(rows[position], f"the input of {name}, in the row of id {row}")


def _check_table(table: PackedTable, ids: Any, name: str) -> None:
    for row in np.unique(ids).tolist():
        if not 0 <= row < table.rows:
            raise InvalidRequest(f"the input of {name}: id {row} is out of range (rows: {table.rows}).")
        check_rnn_rows(np.array([row]), table.dequantize(row, row + 1), name)


def _max_length(info: RnnInfo) -> int | None:
    kept_layers = min(info.num_layers - 1, 2) if info.bidirectional else 0
    return MAX_KEPT_BYTES // (4 * info.directions * info.output_size * kept_layers) if kept_layers else None


def _within_limit(array: Any) -> bool:
    return not array.size or bool(array.min() >= -MAX_INPUT and array.max() <= MAX_INPUT)


def _check_size(array: Any, what: str) -> None:
    if _within_limit(array):
        return
    require_finite(array, what)
    if len(outside := np.argwhere(np.abs(array) > MAX_INPUT)):
        position = outside[0].tolist()
        raise InvalidRequest(
            f"{what}: {array[tuple(position)]:g} at position {position} is past the limit of {MAX_INPUT:g}, "
            "beyond which sums could overflow. Scale it down."
        )
