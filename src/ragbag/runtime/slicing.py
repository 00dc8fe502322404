"""Runs a costly request as several small ones, with the same bits as if it ran whole.

A lookup is cut between bags, an encode between sequences and, within a long one, between steps, and a search
between queries. One bag, one query, and one sequence of a bidirectional LSTM are never cut.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Engine, Job
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, TopKRequest
from ragbag.core.results import LookupResult, Result, State, TopK
from ragbag.core.validation import resolve_features

# Yields each slice, is sent its result, and returns the whole.
_Slices: TypeAlias = Generator[Request, Any, Result]

# Queries share one pass over the table, so a search is cut only while that adds less than this factor.
_MAX_SEARCH_OVERHEAD = 2.0


class SlicedRun:
    def __init__(self, engine: Engine, job: Job, budget: float) -> None:
        request, pieces = job.request, math.ceil(min(job.cost / budget, 2**31))
        self._engine = engine
        if isinstance(request, LookupRequest):
            self._slices = _lookup_slices(request, engine.description, pieces)
        elif isinstance(request, EncodeRequest):
            self._slices = _encode_slices(request, engine.description, pieces)
        else:
            self._slices = _top_k_slices(request, _queries_a_slice(engine, request, job.cost, pieces))
        self._next = next(self._slices)

    def run_next(self) -> Result | RagbagError | None:
        """Runs one slice. After the last, or one that fails, returns the request's outcome."""
        (outcome,) = self._engine.run([self._engine.prepare(self._next)])
        if isinstance(outcome, RagbagError):
            return outcome
        try:
            self._next = self._slices.send(outcome)
        except StopIteration as finished:
            whole: Result = finished.value
            return whole
        return None


def _offsets(lengths: Ints) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _spans(offsets: Ints, share: int) -> Iterator[tuple[int, int]]:
    """Runs of items that each hold at most `share`, or one item. An item counts one, plus its length."""
    work = offsets + np.arange(len(offsets))
    start = 0
    while start < len(offsets) - 1:
        stop = max(int(np.searchsorted(work, work[start] + share, side="right")) - 1, start + 1)
        yield start, stop
        start = stop


def _share(offsets: Ints, pieces: int) -> int:
    return math.ceil((int(offsets[-1]) + len(offsets) - 1) / pieces)


def _lookup_slices(request: LookupRequest, model: Description, pieces: int) -> _Slices:
    bags, batch = request.bags, request.bags.batch_size
    if not batch:
        return (yield request)  # type: ignore[no-any-return]
    features, layout = resolve_features(request, model)
    offsets = _offsets(bags.lengths)
    counts = dict(zip(bags.keys, np.diff(offsets[::batch]).tolist(), strict=True))
    size = batch * layout.width + sum(counts[key] * dim for key, dim in layout.unpooled.items())
    rows = [counts[key] for key in layout.unpooled]
    whole = LookupResult(layout, np.empty(size, np.float32), batch, rows, model.revision)
    for start, stop in _rectangles(_spans(offsets, _share(offsets, pieces)), batch):
        first, last = start // batch, (stop - 1) // batch + 1
        keys, ids = bags.keys[first:last], slice(offsets[start], offsets[stop])
        weights = None if bags.weights is None else bags.weights[ids]
        part = yield LookupRequest(
            KeyedRagged(keys, bags.values[ids], lengths=bags.lengths[start:stop], weights=weights),
            tuple(feature.pooling for feature in features[first:last]),
            request.skip_out_of_range,
            tuple(key for key in request.unweighted if key in keys),
        )
        for key, values in part.items():
            row = offsets[start] - offsets[first * batch] if key in layout.unpooled else start % batch
            whole[key][row : row + len(values)] = values
    return whole


def _rectangles(spans: Iterator[tuple[int, int]], batch: int) -> Iterator[tuple[int, int]]:
    """Cuts runs of bags further, until each is either whole features or part of one, as a request must be."""
    for start, stop in spans:
        borders = (
            border for border in (start + -start % batch, stop - stop % batch) if start < border < stop
        )
        yield from pairwise(sorted({start, *borders, stop}))


def _encode_slices(request: EncodeRequest, model: Description, pieces: int) -> _Slices:
    if not len(request.lengths):
        return (yield request)  # type: ignore[no-any-return]
    offsets = _offsets(request.lengths)
    share = _share(offsets, pieces)
    states, outputs = [], []
    for start, stop in _spans(offsets, share):
        lengths, steps = request.lengths[start:stop], [int(offsets[start]), int(offsets[stop])]
        initial = request.initial
        if initial is not None:
            initial = initial[0][:, start:stop].copy(), initial[1][:, start:stop].copy()
        if steps[1] - steps[0] > share and not model.lstms[request.lstm].bidirectional:
            steps = [*range(steps[0], steps[1], share), steps[1]]
        for begin, end in pairwise(steps):
            state = yield replace(
                request,
                lengths=lengths if len(lengths) > 1 else np.array([end - begin]),
                ids=None if request.ids is None else request.ids[begin:end],
                vectors=None if request.vectors is None else request.vectors[begin:end],
                initial=initial,
            )
            initial = state.h, state.c
            outputs.append(state.output)
        states.append(state)
    h, c = (np.concatenate(parts, axis=1) for parts in zip(*((s.h, s.c) for s in states), strict=True))
    output = np.concatenate(outputs) if request.return_sequences else None
    return State(h, c, output, state.revision, state.reduce_range)


def _queries_a_slice(engine: Engine, request: TopKRequest, cost: float, pieces: int) -> int:
    count = len(request.queries)
    size = max(math.ceil(count / pieces), 1)
    while size < count:
        first = TopKRequest(request.table, request.queries[:size], request.k, request.metric)
        if engine.prepare(first).cost * math.ceil(count / size) <= cost * _MAX_SEARCH_OVERHEAD:
            break
        size *= 2
    return size


def _top_k_slices(request: TopKRequest, size: int) -> _Slices:
    exclude, count = request.exclude, len(request.queries)
    if size >= count:
        return (yield request)  # type: ignore[no-any-return]
    offsets = np.empty(0, np.int64) if exclude is None else _offsets(exclude.lengths)
    parts = []
    for start, stop in pairwise([*range(0, count, size), count]):
        piece = replace(request, queries=request.queries[start:stop])
        if exclude is not None:
            piece.exclude = Ragged(
                exclude.values[offsets[start] : offsets[stop]], lengths=exclude.lengths[start:stop]
            )
        parts.append((yield piece))
    return TopK(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.lengths for part in parts]),
        parts[0].revision,
    )
