"""A program at one set of lengths: its limits, its tiles, its cost, and the words for its faults."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from ragbag.core.description import TableInfo
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.sizes import format_binary_size
from ragbag.graph.ir import Graph, Node, input_names_of, reads_ragged_input
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.program import Program, Step
from ragbag.graph.sizes import Shape, evaluate
from ragbag.graph.views import Stage
from ragbag.kernels.cost import CostModel, threads_for
from ragbag.kernels.rnn_weights import MAX_INPUT

# For one row with the shared inputs, on each thread. If rows are not independent, for the whole request.
MAX_WORKING_BYTES = 1 << 30
MAX_RESULT_BYTES = 4 << 30
_MAX_STEP_VALUES = 1 << 31

# A tile's working memory should stay in a core's own cache, beside the weights that pass through it.
_TILE_BYTES = 320 << 10
_MAX_TILE_ROWS = 96
# Each tile reads all the weights, so where those are large, more rows repay leaving the cache.
_TILE_BYTES_PER_WEIGHT_BYTE = 1.0
# Where bags take most of the time, longer runs on one table keep more of its page table in cache.
_BAG_TILE_BYTES, _MAX_BAG_TILE_ROWS = 1280 << 10, 256
# With fewer rows for each thread, they share the columns of a large model's products instead.
_MIN_THREAD_ROWS, _LARGE_WEIGHT_BYTES = 8, 1 << 20
# A fetch costs a round trip, which matters more than any cache.
_REMOTE_TILE_BYTES = 32 << 20


class BoundPlan:
    """Raises InvalidRequest if the graph cannot run at these lengths, before any memory is taken."""

    def __init__(
        self,
        graph: Graph,
        program: Program,
        lengths: Mapping[str, int],
        tables: Mapping[str, TableInfo],
        *,
        by_rows: bool,
        merges: bool,
        is_remote: bool,
    ) -> None:
        self._graph, self.steps, self._lengths, self._tables = graph, program.steps, lengths, tables
        try:
            for margin, text in graph.conditions:
                if evaluate(margin, lengths) < 0:
                    raise self._refusal(f"the graph needs {text}")
            largest = max(
                buffer.item_bytes * evaluate(buffer.size, lengths) * (buffer.constant is None)
                for buffer in program.buffers
            )
            self._limit_memory(largest)
            shapes = {view.shape for step in program.steps for view in step.views}
            if max(map(self._count, shapes)) > _MAX_STEP_VALUES:
                raise self._refusal(f"one operator would work on over {_MAX_STEP_VALUES:,} values")
            outputs = [
                (
                    name,
                    np.dtype(node.dtype),
                    [-1] * by_rows + [evaluate(size, lengths) for size in node.shape[by_rows:]],
                )
                for name, node in graph.outputs.items()
            ]
            self.native = program.bind(lengths, outputs, merges=merges)
        except (ZeroDivisionError, OverflowError):
            raise self._refusal("the graph's sizes cannot be computed") from None
        self._limit_memory(self.native.once_bytes + self.native.row_bytes)
        self.row_reply_bytes = sum(abs(math.prod(shape)) * dtype.itemsize for _, dtype, shape in outputs)
        self.max_rows = MAX_RESULT_BYTES // max(self.row_reply_bytes, 1)
        weights = {
            x
            for step in self.steps
            if step.stage == Stage.ROW and step.kind in ("linear", "recurrent")
            for x in step.nodes[0].inputs
            if x.value is not None
        }
        self.weight_bytes = sum(weight.array.nbytes for weight in weights)
        room = (
            _REMOTE_TILE_BYTES
            if is_remote
            else max(_TILE_BYTES, self.weight_bytes * _TILE_BYTES_PER_WEIGHT_BYTE)
        )
        rows = int(room // max(self.native.row_bytes, 1))
        self.tile_rows = max(1, rows if is_remote else min(rows, _MAX_TILE_ROWS))
        bag_rows = min(_BAG_TILE_BYTES // max(self.native.row_bytes, 1), _MAX_BAG_TILE_ROWS)
        self._bag_tile_rows = max(self.tile_rows, bag_rows)

    @cached_property
    def recurrent_steps(self) -> int:
        """The most that one layer takes, in one row or in the shared inputs."""
        inputs = [step.nodes[0].inputs[0] for step in self.steps if step.kind == "recurrent"]
        return max((self._count(x.shape[:2]) for x in inputs), default=0)

    def held_bytes(self, rows: int) -> int:
        """What a call on remote tables holds: two copies of a tile's fetched rows, and any outsize tile."""
        rows = min(rows, self.tile_rows)
        working = int(self.native.once_bytes + rows * self.native.row_bytes)
        once, row = self._fetched_bytes
        return 2 * (once + rows * row) + (working if working > _REMOTE_TILE_BYTES else 0)

    def seconds(self, rows: int, ragged_ids: int) -> float:
        """An estimate for one thread."""
        once, row, ragged_id = self._seconds
        return once + rows * row + ragged_ids * ragged_id

    def share_out(self, rows: int, ragged_ids: int, threads: int) -> tuple[int, int]:
        """The rows of a tile, and how many threads the work repays."""
        threads = threads_for(self.seconds(rows, ragged_ids), threads)
        share = -(-rows // threads)
        if share < _MIN_THREAD_ROWS and self.weight_bytes > _LARGE_WEIGHT_BYTES:
            return self.tile_rows, threads
        _, row, ragged_id = self._seconds
        most = self._bag_tile_rows if ragged_ids * ragged_id > rows * row else self.tile_rows
        return max(1, min(most, share)), threads

    def fault(self, step: int, part: int, value: int, advise: Callable[[Node], str]) -> InvalidRequest:
        """Words what a native step reported. `advise` ends the refusal of an id of that lookup."""
        node = self.steps[step].nodes[max(part, 0)]
        where = f"module {quoted(node.module)}" if node.module else "the graph"
        if part < 0:
            return InvalidRequest(f"{where} computed lengths that do not add up to the ids of its bags.")
        if node.op in LOOKUPS:
            table = node.attrs["table"]
            fault = f"is out of range for table {quoted(table)} (rows: {self._tables[table].rows})"
            return InvalidRequest(f"id {value}{_origin(node.inputs[0])} {fault}.{advise(node)}")
        if node.op in ("gather", "scatter"):
            size = evaluate(node.inputs[0].shape[node.attrs["axis"]], self._lengths)
            return InvalidRequest(
                f"in {where}, index {value}{_origin(node.inputs[1])} is out of range (size: {size})."
            )
        if node.op == "recurrent":
            fault = f"is not finite, or is past the limit of {MAX_INPUT:g}"
            return InvalidRequest(f"what {quoted(node.attrs['layer'])} reads{_origin(node)} {fault}.")
        return InvalidRequest(f"in {where}, an integer{_origin(node)} is divided by zero.")

    @cached_property
    def _fetched_bytes(self) -> tuple[int, int]:
        totals = {Stage.ONCE: 0, Stage.ROW: 0}
        for step in self.steps:
            if step.kind == "lookups":
                totals[step.stage] += 4 * sum(self._count(node.shape) for node in step.nodes)
        return totals[Stage.ONCE], totals[Stage.ROW]

    @cached_property
    def _seconds(self) -> tuple[float, float, float]:
        costs = CostModel()
        totals = {Stage.ONCE: costs.graph_call(len(self.steps), self.weight_bytes), Stage.ROW: 0.0}
        per_ragged_id = 0.0
        for step in self.steps:
            if step.kind != "lookups":
                totals[step.stage] += self._step_seconds(step, costs)
                continue
            for node in step.nodes:
                work = costs.per_id(
                    self._tables[node.attrs["table"]], reduce=True, weighted=False, tables=len(self._tables)
                )
                per_id = math.hypot(work.compute_seconds, work.memory_seconds)
                totals[step.stage] += costs.pointwise(self._count(node.shape))
                if reads_ragged_input(node):
                    per_ragged_id = max(per_ragged_id, per_id)
                else:
                    totals[step.stage] += per_id * self._count(node.inputs[0].shape)
        return totals[Stage.ONCE], totals[Stage.ROW], per_ragged_id

    def _step_seconds(self, step: Step, costs: CostModel) -> float:
        if step.kind in ("linear", "matmul"):
            node = step.nodes[0]
            return costs.products(
                self._count((*node.shape, node.inputs[0].shape[-1])), node.inputs[1].dtype == "int8"
            )
        if step.kind == "recurrent":
            x, *operands = step.nodes[0].inputs
            matrices = [each for each in operands[-len(step.nodes[0].attrs["weights"]) :] if each.rank == 2]
            return sum(
                costs.products(self._count((*x.shape[:2], *m.shape)), m.dtype == "int8") for m in matrices
            )
        passes = {"map": len(step.objects), "quantize": 3, "rows": 4, "lines": 16, "gather": 8, "scatter": 8}
        return costs.pointwise(passes.get(step.kind, 1) * max(self._count(view.shape) for view in step.views))

    def _count(self, shape: Shape) -> int:
        return math.prod(evaluate(size, self._lengths) for size in shape)

    def _limit_memory(self, nbytes: int) -> None:
        if nbytes > MAX_WORKING_BYTES:
            raise self._refusal(
                f"the graph would need {format_binary_size(nbytes)} of working memory, and the limit is "
                f"{format_binary_size(MAX_WORKING_BYTES)}"
            )

    def _refusal(self, fault: str) -> InvalidRequest:
        sizes = []
        for name, value in self._lengths.items():
            inputs = [key for key, info in self._graph.inputs.items() if name in info.shape]
            sizes.append(f"{name} is {value}" + (f" (input {listed(inputs, 3)})" if inputs else ""))
        return InvalidRequest(
            f"{fault}. In this request {', '.join(sizes)}. Change those sizes." if sizes else f"{fault}."
        )


def _origin(node: Node) -> str:
    names = input_names_of(node)
    return f", which comes from input {listed(names, 4)}," if names else ""
