"""Makes nodes. It checks each one, makes equal nodes once, and leaves out those that change nothing."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import TensorInfo
from ragbag.core.errors import quoted
from ragbag.graph.errors import InvalidGraph
from ragbag.graph.ir import BOOL, FLOAT, INT, Condition, Graph, Node, ids_symbol, in_order
from ragbag.graph.operators import OPERATORS, expect
from ragbag.graph.sizes import Shape, Size, Symbolic, is_long, never_negative, symbols_in

MAX_NODES = 100_000
MAX_RANK = 8
_MAX_SIZE = 2**40
# Up to this many bytes, equal constants become one node.
_SMALL_CONSTANT = 256

# A number or a size takes the type of the operands beside it.
Operand: TypeAlias = Node | bool | float | Size


class Builder:
    """Every method raises InvalidGraph for a node that makes no sense."""

    def __init__(self, inputs: Mapping[str, TensorInfo] | None = None) -> None:
        self.inputs: dict[str, TensorInfo] = dict(inputs or {})
        # New nodes are marked as this module's.
        self.module = ""
        self._nodes: dict[object, Node] = {}
        self._conditions: dict[Size, str] = {}
        # For each concatenation that was sliced. A KeyedJaggedTensor's may have thousands of parts.
        self._parts_by_start: dict[Node, dict[Size, Node]] = {}

    def finish(self, outputs: Mapping[str, Node]) -> Graph:
        conditions = tuple(Condition(*condition) for condition in self._conditions.items())
        graph = Graph(dict(self.inputs), dict(outputs), conditions)
        known = {size for info in self.inputs.values() for size in info.shape if isinstance(size, str)}
        known |= {ids_symbol(name) for name, info in self.inputs.items() if info.ragged}
        sizes = [*self._conditions, *(size for node in graph.nodes for size in sizes_of(node))]
        if unknown := symbols_in(*sizes) - known:
            raise InvalidGraph(f"the size {quoted(min(unknown))} is not that of any input")
        expect(outputs and all(n.dtype != "int8" for n in outputs.values()), "its outputs are not valid")
        for name, info in self.inputs.items():
            fits = (len(info.shape), info.dtype) == (1, INT) if info.ragged else not info.weighted
            sizes_fit = all(isinstance(s, str) or (type(s) is int and 0 <= s < _MAX_SIZE) for s in info.shape)
            is_valid = fits and sizes_fit and info.dtype in (FLOAT, INT, BOOL) and len(info.shape) <= MAX_RANK
            expect(is_valid, f"input {quoted(name)} is not valid")
        return graph

    def require(self, margin: Size, text: str) -> None:
        """Refuses any request that makes `margin` negative. `text` completes "the graph needs ..."."""
        if not never_negative(margin):
            expect(isinstance(margin, Symbolic), f"it needs {text}")
            self._conditions.setdefault(margin, text)

    def same(self, left: Size, right: Size) -> Size:
        """Requires two sizes to be equal, and returns the plainer."""
        if left != right:
            for margin in (left - right, right - left):
                self.require(margin, f"{left} to equal {right}")
        return right if isinstance(right, int) else left

    def make(self, op: str, *inputs: Node, **attrs: Any) -> Node:
        """Any operator of `operators.py`."""
        try:
            # 1, 1.0 and True are equal to a dict, but not as attributes.
            key = (op, inputs, repr(sorted(attrs.items())))
            if key in self._nodes:
                return self._nodes[key]
            shape, dtype = OPERATORS[op](self, *inputs, **attrs)
            node = Node(op, inputs, attrs, shape, dtype, self.module)
            expect(type(shape) is tuple and len(shape) <= MAX_RANK, f"it has more than {MAX_RANK} axes")
            expect(dtype != "int8", "only a layer takes int8")
            expect(all(type(size) in (int, Symbolic) for size in sizes_of(node)), "a size is not an integer")
            for size in shape:
                expect(not isinstance(size, int) or size < _MAX_SIZE, "a size is too large")
                self.require(size, f"the size {size} to be at least 0")
        except (TypeError, ValueError, LookupError, AttributeError):
            raise InvalidGraph(f"{quoted(op)} has operands or settings that are not valid") from None
        except InvalidGraph as error:
            raise InvalidGraph(f"in {attrs.get('function', op)}, {error}") from None
        return self._remember(key, self._simpler(node) or node)

    def constant(self, value: NDArray[Any], name: str = "") -> Node:
        """`name` is the weight's key, if it has one. The array is not copied, and must not change."""
        expect(value.dtype.name in (FLOAT, INT, BOOL, "int8"), f"a constant is {value.dtype.name}")
        expect(value.ndim <= MAX_RANK and isinstance(name, str), "a constant is not valid")
        content = value.tobytes() if value.nbytes <= _SMALL_CONSTANT else (value.ctypes.data, value.strides)
        key = (name, value.dtype.name, value.shape, content)
        node = Node("constant", (), {"name": name}, value.shape, value.dtype.name, self.module, value)
        return self._nodes.get(key) or self._remember(key, node)

    def scalar(self, value: bool | float | Size, dtype: str) -> Node:
        if isinstance(value, Symbolic):
            return self.cast(self.make("size", value=value), dtype)
        try:
            with np.errstate(over="ignore"):
                return self.constant(np.array(value, dtype))
        except (OverflowError, ValueError, TypeError):
            raise InvalidGraph(f"{quoted(value)} is no {dtype}") from None

    def full(self, shape: Sequence[Size], value: bool | float | Size, dtype: str) -> Node:
        return self.expand(self.scalar(value, dtype), shape)

    def input(self, name: str, part: str = "") -> Node:
        """Of an input that is already in `self.inputs`."""
        return self.make("input", name=name, part=part)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        return self.make("reshape", x, shape=tuple(shape))

    def with_rank(self, x: Node, rank: int) -> Node:
        """Adds leading axes of size 1."""
        return x if x.rank >= rank else self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        return self.make("permute", x, axes=tuple(axes))

    def swap_axes(self, x: Node, first: int, second: int) -> Node:
        return self.permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])

    def expand(self, x: Node, shape: Sequence[Size]) -> Node:
        return self.make("expand", self.with_rank(x, len(shape)), shape=tuple(shape))

    def slice(self, x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
        return self.make("slice", x, axis=axis, start=start, length=length, step=step)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        return self.make("concat", *parts, axis=axis)

    def apply(self, function: str, *operands: Operand) -> Node:
        """An elementwise function, with numpy's broadcasting. The nodes must already be of one type."""
        nodes = [operand for operand in operands if isinstance(operand, Node)]
        alike = [operand for operand in operands[function == "where" :] if isinstance(operand, Node)]
        expect(alike, f"{function} has no tensor to take its type from")
        rank = max(node.rank for node in nodes)
        typed = (x if isinstance(x, Node) else self.scalar(x, alike[0].dtype) for x in operands)
        return self.make("elementwise", *(self.with_rank(x, rank) for x in typed), function=function)

    def cast(self, x: Node, dtype: str) -> Node:
        return self.make("elementwise", x, function=dtype)

    def reduce(self, function: str, x: Node, axis: int) -> Node:
        return self.make("reduce", x, function=function, axis=axis)

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        """A node of another graph, on new inputs."""
        if node.value is not None:
            return self.constant(node.value, node.attrs["name"])
        return self.make(node.op, *inputs, **node.attrs)

    def _remember(self, key: object, node: Node) -> Node:
        expect(len(self._nodes) < MAX_NODES, f"it has more than {MAX_NODES:,} operators")
        self._nodes[key] = node
        return node

    def _simpler(self, node: Node) -> Node | None:
        if not node.inputs:
            return None
        op, x = node.op, node.inputs[0]
        if op in ("reshape", "expand"):
            if x.shape == node.shape:
                return x
            if x.op == op:
                return self.make(op, x.inputs[0], shape=node.shape)
            return self._repeated_last(node, x) if (op, x.op) == ("reshape", "expand") else None
        if op == "permute":
            axes = node.attrs["axes"]
            if x.op == op:
                return self.permute(x.inputs[0], [x.attrs["axes"][axis] for axis in axes])
            moved = [axis for axis in axes if x.shape[axis] != 1]
            return self.reshape(x, node.shape) if moved == sorted(moved) else None
        if op == "slice":
            return self._simpler_slice(node, x)
        if op == "concat":
            filled = [part for part in node.inputs if part.shape[node.attrs["axis"]] != 0] or [x]
            if len(filled) == 1:
                return filled[0]
            return self.concat(filled, node.attrs["axis"]) if len(filled) < len(node.inputs) else None
        if op == "elementwise":
            if node.function == x.dtype:
                return x
            if any(operand.op == "expand" for operand in node.inputs):
                # Repeats are worked out once.
                small = [each.inputs[0] if each.op == "expand" else each for each in node.inputs]
                return self.expand(self.make(op, *small, **node.attrs), node.shape)
        return None

    def _repeated_last(self, node: Node, x: Node) -> Node | None:
        """Moves an expand past a reshape that only adds or drops axes of size 1, to where it may vanish."""
        kept = [(size, own) for size, own in zip(x.shape, x.inputs[0].shape, strict=True) if size != 1]
        if [size for size, _ in kept] != [size for size in node.shape if size != 1]:
            return None
        small = [1 if size == 1 else kept.pop(0)[1] for size in node.shape]
        return self.expand(self.reshape(x.inputs[0], small), node.shape)

    def _simpler_slice(self, node: Node, x: Node) -> Node | None:
        axis, start, length, step = (node.attrs[name] for name in ("axis", "start", "length", "step"))
        if step != 1:
            return None
        if start == 0 and node.shape == x.shape:
            return x
        if x.op != "concat" or x.attrs["axis"] != axis:
            return None
        if x not in self._parts_by_start:
            starts = accumulate((part.shape[axis] for part in x.inputs[:-1]), initial=0)
            self._parts_by_start[x] = dict(zip(starts, x.inputs, strict=True))
        if (part := self._parts_by_start[x].get(start)) and part.shape[axis] == length:
            return part
        for part in () if is_long(x.shape[axis]) else x.inputs:
            if never_negative(start) and never_negative(part.shape[axis] - start - length):
                return self.slice(part, axis, start, length)
            start -= part.shape[axis]
        return None


def sizes_of(node: Node) -> Shape:
    """Every size that a node mentions."""
    return (*node.shape, *(node.attrs[name] for name in ("value", "start") if name in node.attrs))


# Takes a node of the old graph and its inputs in the new one. Returns its replacement, or None to keep it.
Rule: TypeAlias = Callable[[Builder, Node, Sequence[Node]], Node | None]


def rewrite(graph: Graph, rule: Rule, first: Sequence[Node] = ()) -> Graph:
    """Visits each node after its inputs, and those in `first` as early as that allows."""
    builder = Builder(graph.inputs)
    for condition in graph.conditions:
        builder.require(*condition)
    new: dict[Node, Node] = {}
    for node in in_order([*first, *graph.outputs.values()]) if first else graph.nodes:
        builder.module = node.module
        inputs = [new[operand] for operand in node.inputs]
        new[node] = rule(builder, node, inputs) or builder.copy(node, inputs)
    return builder.finish({name: new[node] for name, node in graph.outputs.items()})
