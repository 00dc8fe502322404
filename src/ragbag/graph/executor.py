"""Runs a graph. It compiles a program for each set of shared inputs, and binds it for each set of lengths."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import BATCH, TableInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.hurry import before_long_work
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import ScoreRequest, score_request
from ragbag.core.sizes import format_binary_size
from ragbag.graph.arguments import conform, id_fault, retyped
from ragbag.graph.builder import sizes_of
from ragbag.graph.compiler import compile_graph
from ragbag.graph.errors import refusing_invalid
from ragbag.graph.id_limits import IdRange, id_ranges
from ragbag.graph.ir import BOOL, FLOAT, INT, Derived, Graph, ids_symbol, reads_ragged_input
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.plans import MAX_RESULT_BYTES, BoundPlan
from ragbag.graph.program import Program
from ragbag.graph.remote import Fetch, RemoteBags, fetch_segments
from ragbag.graph.rows import one_row, row_limit, why_rows_depend
from ragbag.graph.sizes import symbols_in
from ragbag.graph.skipping import Skipper
from ragbag.graph.specialize import specialize
from ragbag.graph.weights import PackedWeights
from ragbag.kernels import _native
from ragbag.kernels.table import PackedTable

__all__ = ["Executor", "Fetch", "Outputs", "PreparedCall", "RemoteBags"]

# So that callers who never repeat their shared inputs or lengths cannot grow these caches.
_KEPT_PROGRAMS, _KEPT_PLANS = 8, 512
# As csrc/graph/held_call.h names them.
_FORMATS = {FLOAT: ord("f"), INT: ord("q"), BOOL: ord("?")}

Outputs: TypeAlias = dict[str, NDArray[Any]]


class PreparedCall(NamedTuple):
    native: Any
    plan: BoundPlan
    skipped_ids: int
    skip_out_of_range: bool

    @property
    def seconds(self) -> float:
        return self.plan.seconds(self.native.rows, self.native.ragged_ids)

    @property
    def reply_bytes(self) -> int:
        return int(self.native.rows * self.plan.row_reply_bytes)


class Executor:
    """Threads may share it. With `fetch`, the tables are held elsewhere, and `tables` describes them.

    `padding` has the tables' padding ids, which stand in for skipped ids.
    """

    @refusing_invalid()
    def __init__(
        self,
        graph: Graph,
        tables: Mapping[str, PackedTable] | Mapping[str, TableInfo],
        *,
        reduce_range: bool,
        fetch: Fetch | None = None,
        padding: Mapping[str, int] | None = None,
    ) -> None:
        self._source, self._inputs, self._padding = graph, graph.inputs, padding or {}
        self._by_rows = why_rows_depend(graph) is None
        self._graph = one_row(graph) if self._by_rows else graph
        self._max_rows, self._row_condition = row_limit(graph) if self._by_rows else (1.0, "")
        self._weights = PackedWeights(self._graph, reduce_range=reduce_range)
        used = {
            node.attrs["table"]: tables[node.attrs["table"]] for node in graph.nodes if node.op in LOOKUPS
        }
        self._infos = {name: t if isinstance(t, TableInfo) else t.info for name, t in used.items()}
        self._tables = {
            name: (t.rows, t.dim) if isinstance(t, TableInfo) else t.native for name, t in used.items()
        }
        self._fetch = fetch and partial(fetch_segments, fetch, list(used))
        self._ranges = id_ranges(graph, self._infos)
        self._signature, self._symbols = _signature(graph, self._ranges, self._by_rows)
        self._plans: dict[bytes, BoundPlan] = {}
        self._programs: dict[frozenset[str], Program] = {}
        # This packs the weights, which the first request should not wait for.
        self._unshared = self._compile(frozenset())

    def prepare(self, request: ScoreRequest) -> PreparedCall:
        """Validates, and allocates no result."""
        return PreparedCall(*self._validate(request), request.skip_out_of_range)

    def run(self, calls: Sequence[PreparedCall], threads: int) -> list[Outputs | InvalidRequest]:
        """One native call for all that have the same lengths and the same inputs shared."""
        by_plan: dict[BoundPlan, list[int]] = {}
        for position, call in enumerate(calls):
            by_plan.setdefault(call.plan, []).append(position)
        outcomes: dict[int, Outputs | InvalidRequest] = {}
        for plan, positions in by_plan.items():
            natives = [calls[position].native for position in positions]
            shares, rows = (plan.tile_rows, 1), sum([each.rows for each in natives])
            if (threads > 1 or rows > plan.tile_rows) and not self._fetch:
                shares = plan.share_out(rows, sum([each.ragged_ids for each in natives]), threads)
            for position, outcome in zip(
                positions, plan.native.run(natives, *shares, self._fetch), strict=True
            ):
                if isinstance(outcome, tuple):
                    outcome = self._fault(plan, outcome, calls[position].skip_out_of_range)
                outcomes[position] = outcome
        return [outcomes[position] for position in range(len(calls))]

    def execute(self, request: ScoreRequest, threads: int) -> Outputs:
        """Answers one request with as little Python as it can. Its values may be as a caller gave them."""
        native, plan, _ = self._validate(request)
        tile_rows = plan.tile_rows
        if (threads > 1 or native.rows > tile_rows) and not self._fetch:
            tile_rows, threads = plan.share_out(native.rows, native.ragged_ids, threads)
        outcome: Outputs | tuple[int, int, int] = plan.native.run([native], tile_rows, threads, self._fetch)[
            0
        ]
        if isinstance(outcome, tuple):
            raise self._fault(plan, outcome, request.skip_out_of_range)
        return outcome

    def _validate(self, request: ScoreRequest) -> tuple[Any, BoundPlan, int]:
        """The last is the number of ids that were skipped."""
        native, skipped = self._signature.read(request.inputs, request.shared), 0
        if native is None or (request.skip_out_of_range and self._skips_more_than_it_checks):
            native, skipped = self._convert(request)
        if native.rows > self._max_rows:
            raise InvalidRequest(
                f"the graph needs {self._row_condition}, but this request has {native.rows} rows. "
                "Send fewer, or export the model again without that bound."
            )
        plan = self._plans.get(native.key) or self._bind(native.key)
        if native.rows > plan.max_rows:
            raise InvalidRequest(
                f"the outputs of {native.rows} rows exceed {format_binary_size(MAX_RESULT_BYTES)}. "
                "Send fewer."
            )
        return native, plan, skipped

    def _convert(self, request: ScoreRequest) -> tuple[Any, int]:
        """Tries cheap conversions first, which are all that tensors and lists need."""
        skip = request.skip_out_of_range
        request = score_request(request.inputs, request.shared)
        if not skip and (native := self._signature.read(request.inputs, request.shared)) is not None:
            return native, 0
        inputs, shared = retyped(request.inputs, self._inputs), retyped(request.shared, self._inputs)
        inputs, shared, skipped = self.skipper.apply(inputs, shared) if skip else (inputs, shared, 0)
        if (native := self._signature.read(inputs, shared)) is not None:
            return native, skipped
        inputs, shared = conform(request, self._inputs, by_rows=self._by_rows)
        inputs, shared, skipped = self.skipper.apply(inputs, shared) if skip else (inputs, shared, 0)
        if (native := self._signature.read(inputs, shared)) is not None:
            return native, skipped
        for name, value in (inputs | shared).items():
            if name in self._ranges and (fault := id_fault(value, self._ranges[name])):
                advice = self.skipper.advice(name, asked=skip)
                raise InvalidRequest(f"{'shared ' * (name in shared)}input {quoted(name)}: {fault}{advice}")
        raise InvalidRequest("the request's arrays changed while they were read.")

    def _fault(self, plan: BoundPlan, report: tuple[int, int, int], skip: bool) -> InvalidRequest:
        return plan.fault(*report, partial(self.skipper.advice_on_lookup, asked=skip))

    @cached_property
    def skipper(self) -> Skipper:
        return Skipper(self._source, self._infos, self._padding)

    @cached_property
    def _skips_more_than_it_checks(self) -> bool:
        return self.skipper.covers_more_than(self._ranges)

    def _bind(self, key: bytes) -> BoundPlan:
        shared = frozenset(name for name, is_shared in zip(self._inputs, key, strict=False) if is_shared)
        lengths = dict(
            zip(self._symbols, np.frombuffer(key[len(self._inputs) :], np.int64).tolist(), strict=True)
        )
        program = self._programs.get(shared) if shared else self._unshared
        if program is None:
            before_long_work()
            if len(self._programs) >= _KEPT_PROGRAMS:
                self._programs, self._plans = {}, {}
            program = self._programs[shared] = self._compile(shared)
        plan = BoundPlan(
            self._graph,
            program,
            lengths,
            self._infos,
            by_rows=self._by_rows,
            merges=self._by_rows and not shared,
            is_remote=bool(self._fetch),
        )
        if len(self._plans) >= _KEPT_PLANS:
            self._plans = {}
        self._plans[key] = plan
        return plan

    def _compile(self, shared: frozenset[str]) -> Program:
        differs_by_row = Derived(
            lambda node: self._by_rows and node.op == "input" and node.attrs["name"] not in shared
        )
        return compile_graph(
            specialize(self._graph, differs_by_row), differs_by_row, self._weights, self._tables
        )


def _signature(graph: Graph, ranges: Mapping[str, IdRange], by_rows: bool) -> tuple[Any, list[str]]:
    """The native reader of requests, and the symbols whose values its keys hold."""
    # A plan depends on the number of ids in a ragged input only if more than a bag reads them.
    sizes = [margin for margin, _ in graph.conditions]
    sizes += [size for node in graph.outputs.values() for size in sizes_of(node)]
    for node in graph.nodes:
        if not reads_ragged_input(node):
            sizes += [size for x in node.inputs for size in sizes_of(x)]
    counted = symbols_in(*sizes)
    symbols = [BATCH] * by_rows + [
        size for info in graph.inputs.values() for size in info.shape if isinstance(size, str)
    ]
    symbols += [ids_symbol(name) for name in graph.inputs if ids_symbol(name) in counted]
    codes = {name: -1 - number for number, name in enumerate(dict.fromkeys(symbols))}
    fields = [
        (
            name,
            info.group or "",
            _FORMATS[info.dtype],
            [codes[size] if isinstance(size, str) else size for size in info.shape],
            info.ragged,
            info.weighted,
            ranges[name].rows if name in ranges else -1,
            codes.get(ids_symbol(name), 0),
        )
        for name, info in graph.inputs.items()
    ]
    return _native.Signature(fields, len(codes), by_rows, Ragged, KeyedRagged), list(codes)[by_rows:]
