"""The three requests in their flat form, and how a caller's arguments become them.

Building a request checks what can be checked without a model; `validation` has the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ragbag.core.arrays import Floats, Ints, as_floats, as_int, is_array
from ragbag.core.description import POOLINGS
from ragbag.core.errors import InvalidRequest, one_of, quoted
from ragbag.core.ragged import KeyedRagged, Ragged, as_ragged, join_features
from ragbag.core.results import State

METRICS = ("dot", "cosine")

Pooling: TypeAlias = str | Mapping[str, str] | None


@dataclass(slots=True, eq=False)
class LookupRequest:
    bags: KeyedRagged
    # One mode for all keys, or one each. None is the feature's own.
    pooling: str | tuple[str | None, ...] | None = None
    skip_out_of_range: bool = False
    # Keys whose part of bags.weights is filler, because only other features have weights.
    unweighted: tuple[str, ...] = ()


@dataclass(slots=True, eq=False)
class EncodeRequest:
    lstm: str
    lengths: Ints
    # Either ids with the feature that names their table, or (steps, input) vectors.
    table: str | None = None
    ids: Ints | None = None
    vectors: Floats | None = None
    initial: tuple[Floats, Floats] | None = None
    return_sequences: bool = False


@dataclass(slots=True, eq=False)
class TopKRequest:
    table: str
    queries: Floats
    k: int
    metric: str = "dot"
    exclude: Ragged | None = None


Request: TypeAlias = LookupRequest | EncodeRequest | TopKRequest


def lookup_request(features: Any, pooling: Pooling, out_of_range: str) -> LookupRequest:
    skip = out_of_range != "error" and one_of("out_of_range", out_of_range, ("error", "skip")) == "skip"
    unweighted: tuple[str, ...] = ()
    if isinstance(features, KeyedRagged):
        bags = features
    elif isinstance(features, Mapping):
        parts = {key: as_ragged(value, f"feature {quoted(key)}") for key, value in features.items()}
        bags = join_features(parts)
        if bags.weights is not None:
            unweighted = tuple(key for key, part in parts.items() if part.weights is None)
    elif hasattr(features, "weights_or_none") and hasattr(features, "keys"):
        bags = _from_keyed_jagged(features)
    else:
        raise InvalidRequest(
            f"lookup takes a mapping of feature to bags, or a KeyedRagged, not {type(features).__name__}."
        )
    return LookupRequest(bags, None if pooling is None else _pooling(pooling, bags.keys), skip, unweighted)


def encode_request(
    lstm: str, sequences: Any, table: str | None, initial: Any, return_sequences: bool
) -> EncodeRequest:
    _require_name(lstm, "the LSTM")
    state = None if initial is None else _initial(initial)
    if table is None:
        vectors, lengths = _vector_sequences(sequences)
        return EncodeRequest(lstm, lengths, None, None, vectors, state, bool(return_sequences))
    _require_name(table, "table")
    bags = _unweighted(sequences, "sequences")
    return EncodeRequest(lstm, bags.lengths, table, bags.values, None, state, bool(return_sequences))


def top_k_request(table: str, queries: Any, k: int, metric: str, exclude: Any) -> TopKRequest:
    _require_name(table, "the table")
    matrix = as_floats(queries, "queries")
    if matrix.ndim == 1:
        matrix = matrix.reshape(min(len(matrix), 1), len(matrix))
    if matrix.ndim != 2:
        raise InvalidRequest(f"queries must have shape (queries, dim) or (dim,), not {matrix.shape}.")
    excluded = None if exclude is None else _unweighted(exclude, "exclude")
    return TopKRequest(table, matrix, as_int(k, "k"), one_of("metric", metric, METRICS), excluded)


def _from_keyed_jagged(jagged: Any) -> KeyedRagged:
    if getattr(jagged, "variable_stride_per_key", lambda: False)():
        raise InvalidRequest("this KeyedJaggedTensor has a batch size for each key. All keys must share one.")
    return KeyedRagged(
        jagged.keys(), jagged.values(), lengths=jagged.lengths(), weights=jagged.weights_or_none()
    )


def _pooling(pooling: Pooling, keys: tuple[str, ...]) -> str | tuple[str | None, ...]:
    if not isinstance(pooling, Mapping):
        return one_of("pooling", pooling, POOLINGS)
    for key, mode in pooling.items():
        if key not in keys:
            raise InvalidRequest(f"pooling names {quoted(key)}, which is not a feature of this request.")
        one_of(f"the pooling of {quoted(key)}", mode, POOLINGS)
    return tuple(pooling.get(key) for key in keys)


def _require_name(name: object, what: str) -> None:
    if not isinstance(name, str):
        raise InvalidRequest(f"{what} must be named by a string, not {type(name).__name__}.")


def _unweighted(value: Any, what: str) -> Ragged:
    bags = as_ragged(value, what)
    if bags.weights is not None:
        raise InvalidRequest(f"{what}: weights have no meaning here. Leave them out.")
    return bags


def _initial(initial: Any) -> tuple[Floats, Floats]:
    if isinstance(initial, State):
        initial = (initial.h, initial.c)
    if not isinstance(initial, tuple | list) or len(initial) != 2:
        raise InvalidRequest("initial must be an earlier state, or a pair (h, c).")
    return as_floats(initial[0], "initial h"), as_floats(initial[1], "initial c")


def _vector_sequences(sequences: Any) -> tuple[Floats, Ints]:
    expected = (
        "without table=, sequences must be a list of (steps, input) arrays or one (batch, steps, input)"
    )
    if is_array(sequences):
        block = as_floats(sequences, "sequences")
        if block.ndim != 3:
            raise InvalidRequest(f"{expected} array, not shape {block.shape}. For ids, pass table=.")
        batch, steps, width = block.shape
        return block.reshape(batch * steps, width), np.full(batch, steps)
    # torch's PackedSequence is a tuple too.
    if not isinstance(sequences, list | tuple) or hasattr(sequences, "batch_sizes"):
        raise InvalidRequest(f"{expected} array, not {type(sequences).__name__}. For ids, pass table=.")
    arrays = [as_floats(item, f"sequence {position}") for position, item in enumerate(sequences)]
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
