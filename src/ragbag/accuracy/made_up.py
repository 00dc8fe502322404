"""Seeded requests for a graph. Each value that becomes an id or an index is drawn from its valid range."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.accuracy.samples import LONGEST_BAG
from ragbag.core.arrays import Ints
from ragbag.core.description import BATCH
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreInput, ScoreRequest
from ragbag.graph.id_flows import id_flows
from ragbag.graph.ir import BOOL, INT, Graph, ids_symbol
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.sizes import evaluate, symbols_in

REQUESTS, ROWS = 8, 64
_LENGTHS = (12, 4, 2, 1, 32, 64, 128, 256)
_LARGEST_SIZE, _MOST_VALUES = 4096, 1 << 22
_UNBOUNDED = 1 << 62


def made_up_requests(graph: Graph, rows: Mapping[str, int], seed: int) -> Iterator[list[ScoreRequest]]:
    """Sets of requests, to be tried in turn until the graph takes one. `rows` is each table's number."""
    # A logarithm or a root needs positive numbers, and an id that was computed in some other way a small one.
    for batch, length, cautious in product(*_sizes_to_try(graph), (False, True)):
        random = np.random.default_rng(seed)
        sizes = {s: length for info in graph.inputs.values() for s in info.shape if isinstance(s, str)}
        sizes[BATCH] = batch
        # The same for every ragged input, as some may have been exported with one tensor of offsets.
        lengths = random.integers(1, LONGEST_BAG + 1, batch)
        if cautious:
            lengths[:] = length
        sizes |= {ids_symbol(name): int(lengths.sum()) for name in graph.inputs}
        shapes = {
            name: (sizes[ids_symbol(name)],) if info.ragged else _shape(info.shape, sizes)
            for name, info in graph.inputs.items()
        }
        try:
            fits = all(evaluate(margin, sizes) >= 0 for margin, _ in graph.conditions)
            if not fits or sum(map(math.prod, shapes.values())) > _MOST_VALUES:
                continue
            ranges = _ranges(graph, shapes, sizes, rows)
        except ZeroDivisionError:
            continue
        requests = []
        for _ in range(REQUESTS):
            inputs: dict[str, ScoreInput] = {}
            for name, info in graph.inputs.items():
                inputs[name] = values = _draw(random, info.dtype, *ranges[name], length, cautious)
                if info.ragged:
                    weights = random.random(len(values), np.float32) if info.weighted else None
                    inputs[name] = Ragged(values, lengths=lengths, weights=weights)
            requests.append(ScoreRequest(inputs, {}))
        yield requests


def _sizes_to_try(graph: Graph) -> tuple[list[int], list[int]]:
    """Numbers of rows, and lengths. A size that export froze or bounded is the constant in a condition."""
    batches, lengths = dict.fromkeys([ROWS]), dict.fromkeys(_LENGTHS)
    for margin, _ in graph.conditions:
        symbols = symbols_in(margin)
        with suppress(ZeroDivisionError):
            if 0 < (size := abs(evaluate(margin, dict.fromkeys(symbols, 0)))) <= _LARGEST_SIZE:
                (batches if symbols == {BATCH} else lengths)[size] = None
    return list(batches)[:4], list(lengths)[:12]


def _shape(shape: tuple[int | str, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[size] if isinstance(size, str) else size for size in shape)


def _draw(
    random: np.random.Generator, dtype: str, low: Ints, high: Ints, length: int, cautious: bool
) -> NDArray[Any]:
    if dtype == BOOL:
        return np.asarray(random.random(low.shape) < (1.0 if cautious else 0.5))
    is_index = high < _UNBOUNDED
    # 0 often pads, and a row of nothing but padding may have no answer. A free integer is often a length.
    high = np.where(is_index, high, 1 if cautious else length)
    low = np.minimum(np.maximum(low, 1), high)
    whole = np.asarray(random.integers(low, high + 1))
    if dtype == INT:
        return whole
    free = random.uniform(0.1, 1, low.shape) if cautious else random.standard_normal(low.shape)
    return np.where(is_index, whole, free).astype(np.float32)


def _ranges(
    graph: Graph, shapes: Mapping[str, tuple[int, ...]], sizes: Mapping[str, int], rows: Mapping[str, int]
) -> dict[str, tuple[Ints, Ints]]:
    """The lowest and the highest value of each element of each input."""
    ranges = {
        name: (np.full(shape, -_UNBOUNDED), np.full(shape, _UNBOUNDED)) for name, shape in shapes.items()
    }
    flows = id_flows(graph)
    for flow in chain(*flows.lookups.values(), flows.indices):
        reader = flow.reader
        size = rows[flow.table] if reader.op in LOOKUPS else reader.inputs[0].shape[reader.attrs["axis"]]
        bounds = np.clip(flow.valid_range(evaluate(size, sizes)), -_UNBOUNDED, _UNBOUNDED).astype(np.int64)
        low, high = ranges[flow.input]
        np.maximum(low, bounds[0], out=low)
        np.minimum(high, bounds[1], out=high)
    return ranges
