"""The builder that operators are lowered with. It adds torch's habits: promotion, negative axes and so on."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.checkpoint.program import Call, ExportedSize, Program
from ragbag.formats.checkpoint.program_uses import lookups, weight_keys
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable
from ragbag.graph.builder import MAX_NODES, Builder, Operand
from ragbag.graph.exported.formulas import parse
from ragbag.graph.ir import BOOL, FLOAT, INT, Node
from ragbag.graph.operators import broadcast, expect
from ragbag.graph.sizes import Shape, Size, product, substitute, symbols_in

REWRITE = "Rewrite those steps with operators that docs/graphs.md lists, and export the model again."
EVAL = "Call .eval() on the model before you export it."
RENORM = "Renormalize the weight once, remove max_norm, and export the model again."

# The lowest value and the number of values.
INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2**bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits) for bits in (8, 16)},
}
_KINDS = (BOOL, INT, FLOAT)
MAX_STEPS = 2 * MAX_NODES
# Expanded and overlapping views may hold this many values more than the archive has bytes.
_SPARE_VALUES = 1 << 24


class Refused(Exception):
    """ragbag cannot run this use of an operator. The text is a clause."""

    def __init__(self, reason: str, remedy: str = REWRITE) -> None:
        super().__init__(reason)
        self.remedy = remedy


class TooLarge(Exception):
    """The program is past a limit, so lowering stops at once. The text is a clause."""


def kind_of(dtype: str | None) -> str:
    """The type that ragbag computes one of torch's in."""
    if dtype == BOOL or dtype in INTEGER_RANGES:
        return BOOL if dtype == BOOL else INT
    if "float" not in (dtype or ""):
        raise Refused(f"it has values of type {dtype}")
    return FLOAT


class Context(Builder):
    def __init__(self, checkpoint: Checkpoint, program: Program) -> None:
        super().__init__()
        self.checkpoint, self.program = checkpoint, program
        # The call that is being lowered.
        self.call = Call("", (), ())
        self.lookups = lookups(program)
        # What each symbol of the archive stands for, and what each of ours was in the example.
        self.symbols: dict[str, Size] = {}
        self.examples: dict[str, int] = {}
        # For each ragged input, the first of those that were exported with the same offsets.
        self.offsets_owner: dict[str, str] = {}
        # The step of each arange from zero.
        self.steps: dict[Node, Size] = {}
        self.table_names = {table.key: name for name, table in checkpoint.tables.items()}
        keys, renorms = weight_keys(program), (c for c in program.calls if "embedding_renorm" in c.operator)
        # The keys of the weights that max_norm rewrites as they are looked up.
        self.renormalized = {keys[value] for call in renorms for value in call.operands[:1] if value in keys}
        # For each node that wraps integers around: what it wraps, and to which of torch's types.
        self.wrapped: dict[Node, tuple[Node, str]] = {}
        self._weights: dict[str, Node] = {}
        self._steps_left, self._values_left = MAX_STEPS, 2 * program.nbytes + _SPARE_VALUES

    def spend(self, steps: int) -> None:
        """Bounds the work that a hostile file can cause."""
        self._steps_left -= max(steps, 0)
        if self._steps_left < 0:
            raise TooLarge(f"it takes more than {MAX_STEPS:,} steps")

    def reserve(self, values: int) -> None:
        """Bounds the memory that a hostile file can claim."""
        self._values_left -= max(values, 0)
        if self._values_left < 0:
            raise TooLarge("its constants are far larger than the archive")

    def make(self, op: str, *inputs: Node, **attrs: Any) -> Node:
        self.spend(1 + len(inputs) // 8)
        node = super().make(op, *inputs, **attrs)
        self.spend(len(str(node.shape)) // 100)  # long formulas are slow to work with
        return node

    def weight(self, key: str) -> Node:
        if key in self.renormalized:
            raise Refused(f"it reads all of {quoted(key)}, which max_norm changes as it is looked up", RENORM)
        if key not in self._weights:
            tensor = self.program.tensors.get(key)
            if isinstance(tensor, Unreadable):
                raise Refused(f"{quoted(key)} {tensor.fault}", tensor.remedy)
            if not isinstance(tensor, Tensor):
                raise Refused(f"the archive has no tensor {quoted(key)}", "Export the model again.")
            dtype = kind_of(tensor.dtype)
            self.reserve(int(np.prod(tensor.shape, dtype=object)))
            values = tensor.all_floats() if dtype == FLOAT else tensor.all_raw()
            self._weights[key] = self.constant(np.array(values, dtype, order="C").reshape(tensor.shape), key)
        return self._weights[key]

    @property
    def torch_dtype(self) -> str | None:
        """Of the call's first result."""
        return self.call.results[0].dtype if self.call.results and self.call.results[0] else None

    @property
    def dtype(self) -> str:
        return kind_of(self.torch_dtype)

    def size_of(self, exported: ExportedSize) -> Size | None:
        size = parse(exported.formula)
        if size is None or not symbols_in(size) <= self.symbols.keys():
            return None
        return substitute(size, self.symbols)

    def exported_size(self, axis: int) -> Size | None:
        """Of the call's first result."""
        result = self.call.results[0]
        return self.size_of(result.sizes[axis]) if result and axis < len(result.sizes) else None

    def size(self, value: Any) -> Size:
        if isinstance(value, Node):
            raise Refused("a tensor's values decide a size")
        expect(isinstance(value, Size) and not isinstance(value, bool), "a size is not an integer")
        size: Size = value
        return size

    def fixed(self, size: Any) -> int:
        if not isinstance(self.size(size), int):
            raise Refused(f"it needs a fixed size, not {size}", "Export the model with that size fixed.")
        return int(size)

    def axis(self, rank: int, dim: int) -> int:
        expect(type(dim) is int and -max(rank, 1) <= dim < max(rank, 1), f"it has no axis {quoted(dim)}")
        return dim % max(rank, 1)

    def axes(self, rank: int, dims: int | Sequence[int] | None) -> list[int]:
        """None, or an empty list, means all."""
        given = [dims] if isinstance(dims, int) else dims or range(rank)
        return sorted({self.axis(rank, dim) for dim in given}) if rank else []

    def typed(self, x: Operand, dtype: str) -> Node:
        return self.cast(x, dtype) if isinstance(x, Node) else self.scalar(x, dtype)

    def floats(self, x: Operand) -> Node:
        return self.typed(x, FLOAT)

    def promoted(self, *operands: Operand, at_least: str = BOOL) -> list[Node]:
        def kind(x: Operand) -> str:
            expect(isinstance(x, Node | float | Size), "an operand is no tensor or number")
            if isinstance(x, Node):
                return x.dtype
            return BOOL if isinstance(x, bool) else FLOAT if isinstance(x, float) else INT

        dtype = max((at_least, *map(kind, operands)), key=_KINDS.index)
        return [self.typed(x, dtype) for x in operands]

    def arithmetic(self, function: str, *operands: Operand) -> Node:
        return self.apply(function, *self.promoted(*operands, at_least=INT))

    def add(self, x: Operand, y: Operand) -> Node:
        return self.arithmetic("add", x, y)

    def sub(self, x: Operand, y: Operand) -> Node:
        return self.arithmetic("sub", x, y)

    def mul(self, x: Operand, y: Operand) -> Node:
        return self.arithmetic("mul", x, y)

    def div(self, x: Operand, y: Operand) -> Node:
        return self.apply("div", self.floats(x), self.floats(y))

    def scaled(self, x: Operand, factor: Operand) -> Operand:
        return x if factor == 1 else self.mul(x, factor)

    def affine(self, x: Node, weight: Node | None, bias: Node | None) -> Node:
        x = self.mul(x, weight) if weight else x
        return self.add(x, bias) if bias else x

    def compare(self, function: str, x: Operand, y: Operand) -> Node:
        if function in ("gt", "ge"):
            function, x, y = function.replace("g", "l"), y, x
        return self.apply(function, *self.promoted(x, y))

    def where(self, condition: Node, x: Operand, y: Operand) -> Node:
        return self.apply("where", self.cast(condition, BOOL), *self.promoted(x, y))

    def broadcast_shape(self, nodes: Sequence[Node]) -> Shape:
        rank = max(node.rank for node in nodes)
        return broadcast(self, [(1,) * (rank - node.rank) + node.shape for node in nodes])

    def iota(self, length: Size, axis: int = 0, rank: int = 1) -> Node:
        return self.along(self.make("iota", length=length), axis, rank)

    def along(self, vector: Node, axis: int, rank: int) -> Node:
        """Lays a vector along one of `rank` axes."""
        return self.reshape(vector, [product(vector.shape) if each == axis else 1 for each in range(rank)])

    def unsqueeze(self, x: Node, axis: int) -> Node:
        return self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

    def squeeze(self, x: Node, axes: Iterable[int]) -> Node:
        dropped = set(axes)
        return self.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])

    def select(self, x: Node, axis: int, index: Size) -> Node:
        return self.squeeze(self.slice(x, axis, index, 1), [axis])

    def flatten(self, x: Node, start: int = 0, stop: int | None = None) -> Node:
        """Merges the axes from `start` up to, but without, `stop`."""
        stop = x.rank if stop is None else stop
        return self.reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))

    def move_axis(self, x: Node, source: int, target: int) -> Node:
        axes = [axis for axis in range(x.rank) if axis != source]
        return self.permute(x, [*axes[:target], source, *axes[target:]])

    def unpermute(self, x: Node, axes: Sequence[int]) -> Node:
        return self.permute(x, [axes.index(axis) for axis in range(len(axes))])

    def transposed(self, x: Node) -> Node:
        return self.swap_axes(x, x.rank - 2, x.rank - 1)

    def reduce_all(self, function: str, x: Node, axes: Sequence[int]) -> Node:
        """Keeps the axes, with size 1."""
        for axis in reversed(axes):
            x = x if x.shape[axis] == 1 else self.reduce(function, x, axis)
        return x

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        return self.div(self.reduce_all("sum", self.floats(x), axes), product(x.shape[axis] for axis in axes))

    def gather(self, x: Node, index: Node, axis: int, wrap: bool = False) -> Node:
        return self.make("gather", x, index, axis=axis, wrap=wrap)
