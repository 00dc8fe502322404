"""The encode operator: an LSTM or a GRU over sequences of ids or vectors."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description, RnnInfo
from ragbag.core.errors import InvalidRequest, RagbagError, quoted
from ragbag.core.protocol import Engine
from ragbag.core.ragged import check_lengths
from ragbag.core.requests import EncodeRequest
from ragbag.core.results import State
from ragbag.core.validation import check_ids
from ragbag.kernels.cost import CostModel, threads_for
from ragbag.kernels.rnn import PackedRnn, RnnInput, RnnOutput, check_rnn_input
from ragbag.runtime.operators.base import (
    CheckedJob,
    OperatorContext,
    SliceBudget,
    Slices,
    offsets_of,
    parallelism_of,
    share_of,
    spans,
)

_REMEMBERED_COSTS = 1024


def check_encode(request: EncodeRequest, model: Description, costs: CostModel) -> CheckedJob:
    """Checks all but the values in a table's rows. Whoever reads those passes them to `check_rnn_rows`."""
    rnn = _check_shapes(request, model)
    kept = kept_steps(request, model)
    steps: Any = kept.vectors if kept.table is None else kept.ids
    sequences = RnnInput(kept.lengths, steps, None, request.initial, request.return_sequences)
    check_rnn_input(rnn, sequences, rnn_label(request, model))
    if request.table is not None:
        check_ids(steps, request.table, model, remedy=' Pass out_of_range="skip" to drop such steps.')
    cost = costs.rnn(rnn, steps=len(steps), batch=len(request.lengths)).seconds
    return CheckedJob(request, cost, _reply_bytes(rnn, sequences))


def rnn_label(request: EncodeRequest, model: Description) -> str:
    return f"{model.rnn(request.lstm).cell.upper()} {quoted(request.lstm)}"


def kept_steps(request: EncodeRequest, model: Description) -> EncodeRequest:
    """The request without the steps that it asks to skip. Its shapes must have been checked."""
    ids = request.ids
    if not request.skip_out_of_range or request.table is None or ids is None:
        return request
    kept = (ids >= 0) & (ids < model.tables[model.features[request.table].table].rows)
    if kept.all():
        return request
    check_lengths(request.lengths, len(ids))
    offsets = np.searchsorted(np.flatnonzero(kept), offsets_of(request.lengths))
    return replace(request, lengths=offsets[1:] - offsets[:-1], ids=ids[kept], skip_out_of_range=False)


def _check_shapes(request: EncodeRequest, model: Description) -> RnnInfo:
    rnn = model.rnn(request.lstm)
    if fault := _input_fault(request, rnn, model) or _initial_fault(request, rnn):
        raise InvalidRequest(rnn_label(request, model) + fault)
    return rnn


def _input_fault(request: EncodeRequest, rnn: RnnInfo, model: Description) -> str | None:
    size, vectors = rnn.input_size, request.vectors
    if request.table is not None and request.ids is not None and vectors is None:
        dim = model.tables[model.feature(request.table).table].dim
        if dim != size:
            return f" takes inputs of size {size}, but {quoted(request.table)} has dim {dim}."
    elif request.table is None and request.ids is None and vectors is not None:
        if len(vectors) and vectors.shape[1:] != (size,):
            return f" takes inputs of size {size}, but these are {vectors.shape[-1]} wide."
    else:
        return ": send either ids with a table, or vectors."
    return None


def _initial_fault(request: EncodeRequest, rnn: RnnInfo) -> str | None:
    if request.initial is None:
        return None
    if rnn.bidirectional:
        return " is bidirectional, so it cannot continue from initial=. Send the whole history."
    h, c = request.initial
    if c is None and rnn.cell == "lstm":
        return " has a state of two parts. As initial=, pass an earlier state, or a pair (h, c)."
    if c is not None and rnn.cell == "gru":
        return " has no c. As initial=, pass an earlier state, or h alone."
    for part, array, size in ("h", h, rnn.output_size), ("c", c, rnn.hidden_size):
        expected = (rnn.num_layers, len(request.lengths), size)
        if array is not None and array.shape != expected:
            return f": initial {part} has shape {array.shape}, but must be {expected}."
    return None


def _reply_bytes(rnn: RnnInfo, sequences: RnnInput) -> int:
    final = rnn.num_layers * len(sequences.lengths) * sum(rnn.state_sizes.values())
    stepwise = sequences.return_sequences * len(sequences.steps) * rnn.output_size
    return 4 * rnn.directions * (final + stepwise)


@dataclass(slots=True, eq=False)
class NativeEncodeJob(CheckedJob):
    request: EncodeRequest
    sequences: RnnInput


class NativeEncode:
    """Jobs on one layer share a native call. The kernel checks values, and `check_encode` finds a fault."""

    def __init__(self, context: OperatorContext) -> None:
        self._context = context
        self._description = description = context.description
        self._rnns = {
            name: PackedRnn(weights, reduce_range=description.reduce_range)
            for name, weights in context.parts.rnns.items()
        }
        # An estimate takes as long as several steps of a small layer.
        self._estimate = lru_cache(_REMEMBERED_COSTS)(partial(_estimate_seconds, context))

    def prepare(self, request: EncodeRequest) -> NativeEncodeJob:
        sequences = self._sequences(request)
        rnn = self._rnns[request.lstm]
        if not rnn.accepts(sequences):
            raise self._refusal(request, sequences)
        cost = self._seconds(request, sequences)
        return NativeEncodeJob(request, cost, _reply_bytes(rnn.info, sequences), sequences)

    def run(self, jobs: Sequence[NativeEncodeJob]) -> list[State | RagbagError]:
        by_layer: defaultdict[str, list[NativeEncodeJob]] = defaultdict(list)
        for job in jobs:
            by_layer[job.request.lstm].append(job)
        results = {}
        for name, sharers in by_layer.items():
            threads = threads_for(sum(job.cost for job in sharers), self._context.threads)
            results[name] = iter(self._rnns[name].run([job.sequences for job in sharers], threads))
        return [self._answer(job, next(results[job.request.lstm])) for job in jobs]

    def execute(self, request: EncodeRequest) -> State:
        sequences = self._sequences(request)
        rnn, threads = self._rnns[request.lstm], self._context.threads
        if threads > 1:
            threads = threads_for(self._seconds(request, sequences), threads)
        (result,) = rnn.run((sequences,), threads)
        if result is None:
            raise self._refusal(request, sequences)
        return self._state(result)

    def _sequences(self, request: EncodeRequest) -> RnnInput:
        _check_shapes(request, self._description)
        steps: Any = request.vectors
        table = None
        if request.table is not None:
            table = self._context.parts.tables[self._description.features[request.table].table]
            request = kept_steps(request, self._description)
            steps = request.ids
        return RnnInput(request.lengths, steps, table, request.initial, request.return_sequences)

    def _seconds(self, request: EncodeRequest, sequences: RnnInput) -> float:
        return self._estimate(request.lstm, len(sequences.steps), len(sequences.lengths))

    def _answer(self, job: NativeEncodeJob, result: RnnOutput | None) -> State | RagbagError:
        return self._refusal(job.request, job.sequences) if result is None else self._state(result)

    def _state(self, result: RnnOutput) -> State:
        return State(*result, self._description.revision, self._description.reduce_range)

    def _refusal(self, request: EncodeRequest, sequences: RnnInput) -> InvalidRequest:
        try:
            check_encode(request, self._description, self._context.costs)
        except InvalidRequest as error:
            return error
        return self._rnns[request.lstm].refusal(sequences, rnn_label(request, self._description))


def _estimate_seconds(context: OperatorContext, name: str, steps: int, batch: int) -> float:
    return context.costs.rnn(context.description.rnn(name), steps=steps, batch=batch).seconds


def parallelism(request: EncodeRequest, model: Description) -> float:
    return parallelism_of(request.lengths)


def slices(request: EncodeRequest, engine: Engine, cost: float, budget: SliceBudget) -> Slices:
    """Cuts between sequences and, unless the layer is bidirectional, between the steps of long ones."""
    bidirectional = engine.description.rnn(request.lstm).bidirectional
    if len(request.lengths) <= bidirectional:
        return (yield request)  # type: ignore[no-any-return]
    request = kept_steps(request, engine.description)
    offsets = offsets_of(request.lengths)
    # A sequence runs on one thread, so a slice takes only so many of its steps.
    most_steps = share_of(offsets, budget._replace(threads=1).pieces(cost))
    states = []
    for start, stop in spans(offsets, share_of(offsets, budget.pieces(cost)), budget.threads):
        initial = request.initial
        if initial is not None:
            h, c = initial
            initial = h[:, start:stop].copy(), None if c is None else c[:, start:stop].copy()
        part = _with_steps(
            request, request.lengths[start:stop], slice(offsets[start], offsets[stop]), initial
        )
        is_whole = bidirectional or part.lengths.max() <= most_steps
        states.append((yield part) if is_whole else (yield from _in_rounds(part, most_steps)))
    last = states[-1]
    h = np.concatenate([each.h for each in states], axis=1)
    c = None if last.c is None else np.concatenate([each.c for each in states], axis=1)
    output = np.concatenate([each.output for each in states]) if request.return_sequences else None
    return State(h, c, output, last.revision, last.reduce_range)


def _in_rounds(request: EncodeRequest, most_steps: int) -> Generator[EncodeRequest, Any, State]:
    """Each round takes the next steps of every sequence, from the state that the last round left."""
    offsets, initial, output = offsets_of(request.lengths), request.initial, None
    for done in range(0, int(request.lengths.max()), most_steps):
        lengths = np.clip(request.lengths.astype(np.int64) - done, 0, most_steps)
        own = offsets_of(lengths)
        steps = np.repeat(offsets[:-1] + done - own[:-1], lengths) + np.arange(own[-1])
        state: State = yield _with_steps(request, lengths, steps, initial)
        initial = state.h, state.c
        if state.output is not None:
            if output is None:
                output = np.empty((offsets[-1], state.output.shape[1]), np.float32)
            output[steps] = state.output
    return replace(state, output=output)


def _with_steps(request: EncodeRequest, lengths: Ints, steps: slice | Ints, initial: Any) -> EncodeRequest:
    ids = None if request.ids is None else request.ids[steps]
    vectors = None if request.vectors is None else request.vectors[steps]
    return replace(request, lengths=lengths, ids=ids, vectors=vectors, initial=initial)
