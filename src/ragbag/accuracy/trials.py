"""Runs a source's graph at any formats without converting it, on only the rows that requests reach."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from ragbag.accuracy.records import naming
from ragbag.accuracy.rows import RequestedRows, read_rows
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import BATCH, Description, Feature
from ragbag.core.errors import InvalidRequest
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import LookupRequest, ScoreRequest
from ragbag.formats.blocks import table_info
from ragbag.formats.checkpoint import Checkpoint
from ragbag.graph.describe import describe_graph
from ragbag.graph.executor import Executor, Outputs, RemoteBags
from ragbag.graph.ir import Graph
from ragbag.graph.layers import recurrent_layers, with_formats
from ragbag.kernels.bag_operator import BagOperator
from ragbag.kernels.cost import CostModel
from ragbag.kernels.table import PackedTable

TABLE, DENSE, RECURRENT = "table", "dense layer", "recurrent layer"

# A kind and a name. A tied weight can be both a table and a dense layer under one name.
Part: TypeAlias = tuple[str, str]
# A part that is left out is fp32.
Formats: TypeAlias = Mapping[Part, str]
# Each request by the place that its errors name.
Placed: TypeAlias = Mapping[str, ScoreRequest]

_REQUESTS_A_RUN = 32
_SAMPLE_REQUESTS, _SAMPLE_ROWS = 512, 4096


class Trials:
    """`read` takes a table's name and rising ids. By default, rows come from the source."""

    def __init__(
        self, source: Checkpoint, graph: Graph, read: Callable[[str, Ints], Floats] | None = None
    ) -> None:
        self.graph, self.info = graph, describe_graph(graph)
        self._tables = source.tables
        read = read or (lambda name, ids: read_rows(source.tables[name].tensor, ids))
        self._rows = {
            name: RequestedRows(name, table.rows, table.dim, partial(read, name))
            for name, table in self._tables.items()
        }
        self._costs = CostModel()
        self._poolers: dict[tuple[str, str], tuple[PackedTable, BagOperator]] = {}
        self._last: tuple[object, Executor] | None = None
        # Of the run in progress.
        self._formats: Formats = {}
        self._fetched: list[RemoteBags] | None = None

    def run(
        self,
        requests: Placed,
        formats: Formats,
        *,
        reduce_range: bool = False,
        fetched: list[RemoteBags] | None = None,
    ) -> Iterator[Outputs]:
        """Each request's outputs. Every lookup is added to `fetched`."""
        executor, remaining = self._executor(formats, reduce_range), iter(requests.items())
        while some := dict(islice(remaining, _REQUESTS_A_RUN)):
            calls = []
            for place, request in some.items():
                with naming(place):
                    calls.append(executor.prepare(request))
            self._formats, self._fetched = formats, fetched
            # One thread, as the rows are read while it runs.
            for place, outcome in zip(some, executor.run(calls, 1), strict=True):
                if isinstance(outcome, InvalidRequest):
                    raise InvalidRequest(f"{place}: {outcome}")
                yield outcome

    def exact_rows(self, table: str, ids: Ints) -> Floats:
        return self._rows[table].exact(ids)

    def converted(self, formats: Formats) -> Graph:
        dense = {name: formats.get((DENSE, name), "fp32") for name in self.info.dense}
        recurrent = {name: formats.get((RECURRENT, name), "fp32") for name in recurrent_layers(self.graph)}
        return with_formats(self.graph, dense=dense, recurrent=recurrent)

    def rows_in(self, request: ScoreRequest) -> int:
        """Of a request that has run."""
        for name, value in request.inputs.items():
            if isinstance(value, KeyedRagged):
                return value.batch_size
            shape = self.info.inputs[name].shape
            if BATCH in shape:
                return len(value) if isinstance(value, Ragged) else int(value.shape[shape.index(BATCH)])
        # The graph's batch is frozen, or every input is shared.
        sizes = [info.shape[0] for info in self.info.inputs.values() if info.shape]
        return next((size for size in sizes if isinstance(size, int)), 1)

    def sample(self, requests: Placed) -> Placed:
        """Requests from all over a long list: enough to tell how much a part matters."""
        rows = sum(map(self.rows_in, requests.values()))
        step = max(-(-len(requests) // _SAMPLE_REQUESTS), rows // _SAMPLE_ROWS, 1)
        return dict(islice(requests.items(), 0, None, step))

    def _executor(self, formats: Formats, reduce_range: bool) -> Executor:
        key = reduce_range, {part for part, dtype in formats.items() if part[0] != TABLE and dtype != "fp32"}
        if self._last is None or self._last[0] != key:
            graph = self.converted(formats)
            tables = {name: table_info("fp32", each.rows, each.dim) for name, each in self._tables.items()}
            self._last = key, Executor(graph, tables, reduce_range=reduce_range, fetch=self._fetch)
        return self._last[1]

    def _fetch(self, lookups: Sequence[RemoteBags]) -> list[Floats]:
        if self._fetched is not None:
            self._fetched += lookups
        return [self._pool(*lookup) for lookup in lookups]

    def _pool(self, name: str, pooling: str, bags: Ragged) -> Floats:
        dtype, kept = self._formats.get((TABLE, name), "fp32"), self._tables[name].kept_dtype
        if dtype == kept or (kept, dtype) == ("int4", "int8"):
            dtype = "fp32"  # a conversion would copy these rows, and round nothing
        places = self._rows[name].places(bags.values)
        packed = self._rows[name].packed(dtype)
        if (name, dtype) not in self._poolers or self._poolers[name, dtype][0] is not packed:
            features = {name: Feature(name, pooling="sum")}
            model = Description({name: packed.info}, features, {}, frozenset(), "", "", False)
            self._poolers[name, dtype] = packed, BagOperator({name: packed}, model, self._costs, 1)
        compact = KeyedRagged([name], places, lengths=bags.lengths, weights=bags.weights)
        return self._poolers[name, dtype][1].execute(LookupRequest(compact, pooling))[name]


def bags_by_table(fetched: Sequence[RemoteBags]) -> dict[str, Ragged]:
    found: dict[str, list[Ragged]] = {}
    for table, _, bags in fetched:
        if len(bags.values):
            found.setdefault(table, []).append(bags)
    return {
        table: Ragged(
            np.concatenate([bags.values for bags in some]),
            lengths=np.concatenate([bags.lengths for bags in some]),
        )
        for table, some in found.items()
    }
