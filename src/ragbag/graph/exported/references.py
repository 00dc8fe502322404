"""Tensors as torch has them: views of memory that in-place operators change. The IR has only values."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ragbag.graph.exported.context import EVAL, Context, Refused
from ragbag.graph.ir import Node

_CLONE = "Call .clone() on the tensor before it is changed, or use the operator that returns a new one."


@dataclass(eq=False)
class Memory:
    # None for a weight that nothing has read, since a table may be too large to.
    node: Node | None
    # A weight's.
    key: str | None = None
    # Names it, if it outlives a request.
    owner: str | None = None
    # Memory that torch may or may not share with this, depending on strides.
    twins: list["Memory"] = field(default_factory=list)
    is_unknown: bool = False


@dataclass(eq=False)
class Reference:
    memory: Memory
    # For a view: what it is a view of, and how it is taken.
    parent: "Reference | None" = None
    step: Callable[[Node], Node] | None = None
    # What the memory held when this was last read, and what this was then.
    seen: tuple[Node, Node] | None = None

    def read(self, b: Context) -> Node:
        memory = self.memory
        if memory.is_unknown:
            raise Refused(
                "it reads a tensor that may share memory with one that was changed in place", _CLONE
            )
        whole = memory.node or b.weight(memory.key or "")
        if self.seen is None or self.seen[0] is not whole:
            self.seen = whole, self._view_of(b, whole)
        return self.seen[1]

    def write(self, b: Context, value: Node) -> None:
        memory = self.memory
        if memory.owner or memory.node is None:
            raise Refused(f"it changes {memory.owner} in place", f"{EVAL} {_CLONE}" if memory.key else _CLONE)
        # The views are taken of a node that the builder cannot see through, to learn what they do.
        blank = Node("blank", (), {}, memory.node.shape, memory.node.dtype)
        views, node = [], self._view_of(b, blank)
        while node is not blank:
            if node.op not in ("reshape", "permute", "slice"):
                raise Refused("it writes to a view whose elements are repeated or scattered", _CLONE)
            views.append(node)
            node = node.inputs[0]
        operands = [memory.node]
        for view in reversed(views[1:]):
            operands.append(b.copy(view, operands[-1:]))
        whole = value
        for view, operand in zip(views, reversed(operands), strict=False):
            whole = _written(b, view, operand, whole)
        memory.node, self.seen = whole, (whole, value)
        _forget_twins(b, memory)

    def _view_of(self, b: Context, node: Node) -> Node:
        steps, reference = [], self
        while reference.parent and reference.step:
            steps.append(reference.step)
            reference = reference.parent
        b.spend(len(steps))
        for step in reversed(steps):
            node = step(node)
        return node


def replace_slice(b: Context, x: Node, view: Node, value: Node) -> Node:
    """A copy of x with `value` in the place that the slice `view` takes."""
    axis, start, length, step = (view.attrs[name] for name in ("axis", "start", "length", "step"))
    if step != 1:
        index = b.add(b.mul(b.iota(length, axis, x.rank), step), start)
        return b.make("scatter", x, index, value, axis=axis, wrap=False, add=False)
    after = b.slice(x, axis, start + length, x.shape[axis] - start - length)
    return b.concat([b.slice(x, axis, 0, start), value, after], axis)


def _written(b: Context, view: Node, operand: Node, value: Node) -> Node:
    if view.op == "slice":
        return replace_slice(b, operand, view, value)
    return b.unpermute(value, view.attrs["axes"]) if view.op == "permute" else b.reshape(value, operand.shape)


def _forget_twins(b: Context, memory: Memory) -> None:
    pending = list(memory.twins)
    while pending:
        b.spend(1)
        twin = pending.pop()
        if twin.key:
            raise Refused(f"it may change {twin.owner} in place", _CLONE)
        if twin is not memory and not twin.is_unknown:
            twin.is_unknown = True
            pending += twin.twins
