"""A request to run a recurrent layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ragbag.core.arrays import Floats, Ints, as_floats, is_array, to_numpy
from ragbag.core.errors import InvalidRequest
from ragbag.core.requests.arguments import require_name, skips_out_of_range, unweighted_bags
from ragbag.core.results import State


@dataclass(slots=True, eq=False)
class EncodeRequest:
    lstm: str  # or a GRU
    lengths: Ints
    # Either ids with the feature that names their table, or (steps, input) vectors.
    table: str | None = None
    ids: Ints | None = None
    vectors: Floats | None = None
    # (h, c). A GRU has no c.
    initial: tuple[Floats, Floats | None] | None = None
    return_sequences: bool = False
    # Drops each step whose id is not a row.
    skip_out_of_range: bool = False


def encode_request(
    lstm: str,
    sequences: Any,
    table: str | None,
    initial: Any,
    return_sequences: bool,
    out_of_range: str = "error",
) -> EncodeRequest:
    require_name(lstm, "the recurrent layer")
    skip = skips_out_of_range(out_of_range)
    state = None if initial is None else _initial(initial)
    if table is None:
        vectors, lengths = _vector_sequences(sequences)
        return EncodeRequest(lstm, lengths, None, None, vectors, state, bool(return_sequences), skip)
    require_name(table, "table")
    bags = unweighted_bags(sequences, "sequences")
    return EncodeRequest(lstm, bags.lengths, table, bags.values, None, state, bool(return_sequences), skip)


def step_matrix(vectors: Floats) -> Floats:
    if vectors.ndim != 2:
        raise InvalidRequest(f"vectors must have shape (steps, input), not {vectors.shape}.")
    return vectors


def _initial(initial: Any) -> tuple[Floats, Floats | None]:
    if isinstance(initial, State):
        h, c = initial.h, initial.c
    elif not is_array(initial) and not isinstance(initial, tuple | list):
        raise InvalidRequest("initial must be an earlier state, an LSTM's pair (h, c), or a GRU's h.")
    else:
        h, c = initial if _is_pair(initial) else (initial, None)
    return as_floats(h, "initial h"), None if c is None else as_floats(c, "initial c")


def _is_pair(initial: Any) -> bool:
    """The h of two layers, as nested lists, has two items too, but they are matrices."""
    if is_array(initial) or len(initial) != 2:
        return False
    return isinstance(initial, tuple) or as_floats(initial[0], "initial h").ndim != 2


def _vector_sequences(sequences: Any) -> tuple[Floats, Ints]:
    expected = (
        "without table=, sequences must be a list of (steps, input) arrays or one (batch, steps, input)"
    )
    if is_array(sequences):
        block = _vectors(sequences, "sequences")
        if block.ndim != 3:
            raise InvalidRequest(f"{expected} array, not shape {block.shape}. For ids, pass table=.")
        batch, steps, width = block.shape
        return block.reshape(batch * steps, width), np.full(batch, steps)
    # torch's PackedSequence is a tuple too.
    if not isinstance(sequences, list | tuple) or hasattr(sequences, "batch_sizes"):
        raise InvalidRequest(f"{expected} array, not {type(sequences).__name__}. For ids, pass table=.")
    arrays = [_vectors(item, f"sequence {position}") for position, item in enumerate(sequences)]
    filled = [array for array in arrays if array.shape != (0,)]
    for position, array in enumerate(arrays):
        if array.shape == (0,):
            continue
        if array.ndim != 2:
            raise InvalidRequest(
                f"{expected} array, but sequence {position} has shape {array.shape}. For ids, pass table=."
            )
        if array.shape[1] != filled[0].shape[1]:
            raise InvalidRequest(
                f"sequence {position} is {array.shape[1]} wide, but an earlier one is {filled[0].shape[1]}."
            )
    vectors = filled[0] if len(filled) == 1 else np.concatenate(filled or [np.empty((0, 0), np.float32)])
    return vectors, np.array([len(array) for array in arrays], np.int64)


def _vectors(value: Any, what: str) -> Floats:
    array = to_numpy(value, what)
    if array.size and isinstance(array.flat[0], str | bytes):
        raise InvalidRequest(f"{what} must be real numbers, not text. For keys, pass table=.")
    return as_floats(array, what)
