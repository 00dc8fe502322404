"""Follows the ids of every lookup, and every index, back to the elements of the inputs that they come from.

It holds for all sizes at once. So it tells elements apart only along fixed axes, where they are "columns".
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from enum import IntFlag
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ragbag.graph.ir import BOOL, FLOAT, INT, Derived, Graph, Node
from ragbag.graph.operators import LOOKUPS, VIEWS
from ragbag.graph.sizes import Shape

# These bound the work that a hostile graph can cause.
_MAX_COLUMNS, _MAX_VALUES, _STEPS_PER_NODE = 1 << 18, 1 << 24, 20
_CLAMPS = ("maximum", "minimum", "abs", "round", "floor", "trunc")

# Has a node's axes, with size 1 where all positions are alike, and one more of size 2: the most that is added
# to an element on its way, and the most that is subtracted. Both are -inf for an element that is not read.
_Marks: TypeAlias = NDArray[np.float64]
Columns: TypeAlias = NDArray[np.bool_]


class Reach(IntFlag):
    """What happens to columns on their way. Unless they are COMPUTED, a valid row arrives unchanged."""

    ALL = 0
    # Only some positions of an axis arrive, and which is not known, as in x[:, -50:] of a free length.
    PART = 1
    # Values decide which arrive, as in gather and where. Or a negative id counts from the end.
    CHOSEN = 2
    # Shifted or clamped.
    COMPUTED = 4


class Flow(NamedTuple):
    input: str
    reader: Node
    reach: Reach
    marks: _Marks

    @property
    def columns(self) -> Columns:
        """Broadcasts to the input's shape."""
        return np.asarray(self.marks[..., 0] > -np.inf)

    @property
    def table(self) -> str:
        return str(self.reader.attrs["table"])

    def valid_range(self, size: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The lowest and the highest value of each column that index an axis of this size."""
        return self.marks[..., 1], size - 1 - self.marks[..., 0]


class IdFlows:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._outputs = graph.nodes, list(graph.outputs.values())
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self._varies = Derived(lambda node: node.op == "input")
        self._steps, self._values = 10_000 + _STEPS_PER_NODE * len(graph.nodes), _MAX_VALUES
        # Every element of these goes into a table.
        self._looked_up: set[Node] = set()
        self.lookups: dict[str, list[Flow]] = {}
        # For a lookup, the nodes that compute some of its ids from the request.
        self.computed: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if node.op in LOOKUPS:
                for flow in self._follow(node, node.inputs[0]):
                    self.lookups.setdefault(flow.input, []).append(flow)

    @property
    def is_complete(self) -> bool:
        """False if the graph was too tangled to follow, so that flows may be missing."""
        return self._steps >= 0 and self._values >= 0

    @cached_property
    def indices(self) -> list[Flow]:
        """Into the index of a gather or a scatter."""
        readers = [node for node in self._nodes if node.op in ("gather", "scatter")]
        return [flow for node in readers for flow in self._follow(node, node.inputs[1])]

    @cached_property
    def other_reads(self) -> dict[str, list[Flow]]:
        """Where the graph computes with, or returns, elements of integer inputs that it may not look up."""
        carriers: set[Node] = set()
        reads = []
        for node in self._nodes:
            moved = _moved_operands(node)
            if (node.op, node.dtype) == ("input", INT) or not carriers.isdisjoint(moved):
                carriers.add(node)
            reads += [(node, x) for x in dict.fromkeys(node.inputs) if x in carriers and x not in moved]
        reads += [(node, node) for node in self._outputs if node in carriers]
        found: dict[str, list[Flow]] = {}
        for reader, operand in reads:
            for flow in self._follow(reader, operand, is_other=True):
                found.setdefault(flow.input, []).append(flow)
        return found

    @cached_property
    def comparisons(self) -> dict[str, list[Flow]]:
        """Where the graph compares elements of integer inputs."""
        found: dict[str, list[Flow]] = {}
        for node in self._nodes:
            for operand in node.inputs if (node.op, node.dtype) == ("elementwise", BOOL) else ():
                for flow in self._follow(node, operand) if operand.dtype == INT else ():
                    if Reach.COMPUTED not in flow.reach:
                        found.setdefault(flow.input, []).append(flow)
        return found

    def unclear_columns(self, name: str, flows: Sequence[Flow]) -> Columns:
        """Those that reach tables only in part, while another part may be a number, as x[:, 0] may.

        A mask over a whole axis shows that all of it is of one kind.
        """
        partly = columns_of(flows) & ~columns_of(flow for flow in flows if Reach.PART not in flow.reach)
        if not partly.any():
            return partly
        reads = self.other_reads.get(name, ())
        others = columns_of(f for f in reads if Reach.PART in f.reach or f.reader.dtype != BOOL)
        return partly & others if self.is_complete else partly

    def sources_of(self, operand: Node) -> list[Flow]:
        """The inputs whose elements a node holds unchanged."""
        return [flow for flow in self._follow(operand, operand) if Reach.COMPUTED not in flow.reach]

    def _follow(self, reader: Node, start: Node, *, is_other: bool = False) -> Iterator[Flow]:
        is_lookup = reader.op in LOOKUPS and start is reader.inputs[0] and not is_other
        queue = [(-self._order[start], Reach.ALL)]
        pending = {queue[0]: np.zeros((*[1] * start.rank, 2))}
        while queue and self.is_complete:
            marks = pending.pop(key := heapq.heappop(queue))
            node, reach = self._nodes[-key[0]], key[1]
            self._steps -= 1 + len(node.inputs) // 8
            self._values -= marks.size
            if is_other and (node in self._looked_up or Reach.COMPUTED in reach):
                continue
            if is_lookup and reach in Reach.CHOSEN and marks.min() == 0:
                self._looked_up.add(node)
            if node.op == "input" and node.attrs["part"] in ("", "ids") and node.dtype != BOOL:
                yield Flow(node.attrs["name"], reader, reach, marks)
                continue
            steps = list(_back(node, marks))
            if is_lookup and self._computes(node, [step[1] for step in steps]):
                self.computed.setdefault(reader, []).append(node)
            for operand, own, moved in steps:
                if not self._varies(operand) or 0 in operand.shape or moved.max() == -np.inf:
                    continue
                # An axis is fixed in one operand, and free in another that must be as long.
                if loose := tuple(i for i, n in enumerate(operand.shape) if moved.shape[i] not in (1, n)):
                    own, moved = own | Reach.PART, moved.max(loose, keepdims=True)
                key = -self._order[operand], reach | own
                if key not in pending:
                    heapq.heappush(queue, key)
                    pending[key] = moved
                elif np.broadcast(pending[key], moved).size <= _MAX_COLUMNS:
                    pending[key] = np.maximum(pending[key], moved)
                else:
                    self._values = -1

    def _computes(self, node: Node, reaches: list[Reach]) -> bool:
        """A position that argmax or a sort finds is a row, as a constant is."""
        if not self._varies(node) or node.op == "argsort" or node.function in ("argmax", "argmin"):
            return False
        if node.op == "gather":
            return not self._varies(node.inputs[0])
        return not reaches or Reach.COMPUTED in reaches


_traced: WeakKeyDictionary[Graph, IdFlows] = WeakKeyDictionary()


def id_flows(graph: Graph) -> IdFlows:
    if graph not in _traced:
        _traced[graph] = IdFlows(graph)
    return _traced[graph]


def columns_of(flows: Iterable[Flow]) -> Columns:
    return np.asarray(reduce(np.logical_or, (flow.columns for flow in flows), np.zeros((), bool)))


def fits_columns(columns: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(columns) == len(shape) and all(a in (1, b) for a, b in zip(columns, shape, strict=True))


def _moved_operands(node: Node) -> tuple[Node, ...]:
    """Those whose elements the node only moves or casts."""
    if node.op in (*VIEWS, "concat") or node.function in (INT, FLOAT):
        return node.inputs
    return node.inputs[:1] if node.op == "gather" else ()


def _back(node: Node, marks: _Marks) -> Iterator[tuple[Node, Reach, _Marks]]:
    """The elements of the operands that the marked ones come from."""
    if node.op == "elementwise":
        for operand, reach, moved in _through_function(node, marks):
            yield operand, reach, _unbroadcast(moved, operand.shape)
    elif node.op == "concat":
        yield from _through_concat(node, marks)
    elif node.op == "permute":
        yield node.inputs[0], Reach.ALL, marks.transpose(*np.argsort(node.attrs["axes"]), node.rank)
    elif node.op == "expand":
        yield node.inputs[0], Reach.ALL, _unbroadcast(marks, node.inputs[0].shape)
    elif node.op == "reshape":
        yield node.inputs[0], *_through_reshape(node, marks)
    elif node.op in ("slice", "gather"):
        reach, moved = _through_selection(node, marks)
        yield node.inputs[0], reach, _unbroadcast(moved, node.inputs[0].shape)


def _through_function(node: Node, marks: _Marks) -> Iterator[tuple[Node, Reach, _Marks]]:
    function, operands = node.function, node.inputs
    if node.dtype == BOOL:
        return
    if function in (INT, FLOAT):
        yield operands[0], Reach.ALL, marks
    elif narrowed := _cast_to_int32(node):
        yield narrowed, Reach.ALL, marks
    elif function == "where":
        chosen = operands[2:] if _counts_from_end(node) else operands[1:]
        yield from ((operand, Reach.CHOSEN, marks) for operand in chosen)
    elif function in _CLAMPS:
        yield from ((operand, Reach.COMPUTED, marks) for operand in operands)
    elif function in ("add", "sub", "mul"):
        for ids, other in (operands, operands[::-1])[: 1 if function == "sub" else 2]:
            base = other
            while base.op in VIEWS and function != "mul":
                base = base.inputs[0]
            if function == "mul" and other.function in (INT, FLOAT) and other.inputs[0].dtype == BOOL:
                yield ids, Reach.CHOSEN, marks
                return
            if function != "mul" and node.dtype == INT and base.value is not None and base.value.size:
                # Fields that share a table each add the offset of their own rows.
                added = base.value * (1.0 if function == "add" else -1.0)
                is_exact = base is other and added.size * marks.size <= _MAX_COLUMNS
                shift = np.stack([added, -added], -1) if is_exact else np.array([added.max(), -added.min()])
                yield ids, Reach.COMPUTED, marks + shift


def _is_step(node: Node, function: str, number: int | None = None) -> bool:
    value = node.inputs[1].value if (node.op, node.function) == ("elementwise", function) else None
    return value is not None and value.size == 1 and number in (None, value.item())


def _cast_to_int32(node: Node) -> Node | None:
    """What is cast, if the node is the last step of wrapping an integer around at 32 bits."""
    for function, number in (("add", -(2**31)), ("and", 2**32 - 1), ("sub", -(2**31))):
        if not _is_step(node, function, number):
            return None
        node = node.inputs[0]
    return node


def _counts_from_end(node: Node) -> bool:
    """where(ids < 0, ids + rows, ids), which is how weight[ids] reads its ids."""
    test, shifted, ids = node.inputs
    return _is_step(test, "lt", 0) and _is_step(shifted, "add") and test.inputs[0] is shifted.inputs[0] is ids


def _through_concat(node: Node, marks: _Marks) -> Iterator[tuple[Node, Reach, _Marks]]:
    axis = node.attrs["axis"]
    sizes = [size for part in node.inputs if isinstance(size := part.shape[axis], int)]
    if marks.shape[axis] > 1 and len(sizes) == len(node.inputs):
        reach, parts = Reach.ALL, np.split(marks, np.cumsum(sizes[:-1]), axis)
    else:
        reach = Reach.PART if marks.shape[axis] > 1 else Reach.ALL
        parts = [marks.max(axis, keepdims=True)] * len(node.inputs)
    for operand, part in zip(node.inputs, parts, strict=True):
        if part.size:
            yield operand, reach, part


def _through_selection(node: Node, marks: _Marks) -> tuple[Reach, _Marks]:
    axis = node.attrs["axis"]
    size, length = node.inputs[0].shape[axis], node.shape[axis]
    index = node.inputs[1].value if node.op == "gather" else None
    if isinstance(size, int) and isinstance(length, int) and 0 < marks.size * (size + length) <= _MAX_COLUMNS:
        if node.op == "slice" and isinstance(start := node.attrs["start"], int):
            index = start + node.attrs["step"] * np.arange(length)
        if index is not None and index.size == length and size:
            placed = np.full((*marks.shape[:axis], size, *marks.shape[axis + 1 :]), -np.inf)
            np.maximum.at(placed.swapaxes(0, axis), index.reshape(-1) % size, marks.swapaxes(0, axis))
            return Reach.ALL, placed
    is_fixed = node.op == "slice" or node.inputs[1].value is not None
    return Reach.PART if is_fixed else Reach.PART | Reach.CHOSEN, marks.max(axis, keepdims=True)


def _through_reshape(node: Node, marks: _Marks) -> tuple[Reach, _Marks]:
    """Takes the axes in runs that hold equally many elements before and after."""
    old, new, reach = node.inputs[0].shape, node.shape, Reach.ALL
    if marks.size == 2:
        return reach, marks.reshape(*[1] * len(old), 2)
    ends = {total: axis for axis, total in enumerate(accumulate(old, mul, initial=1))}
    cuts = {ends[n]: axis for axis, n in enumerate(accumulate(new, mul, initial=1)) if n in ends}
    borders = [(0, 0), *((a, b) for a, b in cuts.items() if 0 < a < len(old)), (len(old), len(new))]
    for (old_start, start), (old_stop, stop) in reversed(list(pairwise(borders))):
        before, after = marks.shape[:start], marks.shape[stop:]
        run = [size for size in (*new[start:stop], *old[old_start:old_stop]) if isinstance(size, int)]
        is_fixed = len(run) == stop - start + old_stop - old_start
        if math.prod(marks.shape[start:stop]) > 1:
            if is_fixed and 0 < math.prod((*before, *run[: stop - start], *after)) <= _MAX_COLUMNS:
                marks = np.broadcast_to(marks, (*before, *run[: stop - start], *after))
                marks = marks.reshape(*before, *run[stop - start :], *after)
                continue
            reach, marks = Reach.PART, marks.max(tuple(range(start, stop)))
        marks = marks.reshape(*before, *[1] * (old_stop - old_start), *after)
    return reach, marks


def _unbroadcast(marks: _Marks, shape: Shape) -> _Marks:
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1 != marks.shape[axis])
    return marks.max(axes, keepdims=True) if axes else marks
