"""The IR: a graph of immutable nodes, each with one result. `operators.py` says what each node means."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ragbag.core.description import TensorInfo
from ragbag.graph.sizes import Shape, Size

FLOAT, INT, BOOL = "float32", "int64", "bool"


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: str
    inputs: tuple["Node", ...]
    # Strings, numbers, sizes, None, and tuples of these.
    attrs: Mapping[str, Any]
    shape: Shape
    dtype: str
    # The path of the module that it came from, for messages.
    module: str = ""
    # A constant's.
    value: NDArray[Any] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def array(self) -> NDArray[Any]:
        assert self.value is not None, "only a constant has an array"
        return self.value

    @property
    def function(self) -> str | None:
        return self.attrs.get("function")

    def __repr__(self) -> str:
        return f"Node({self.op}, {dict(self.attrs)}, {self.dtype}{list(self.shape)})"


class Condition(NamedTuple):
    """A request is refused if it makes `margin` negative. `text` completes "the graph needs ..."."""

    margin: Size
    text: str


@dataclass(frozen=True, eq=False)
class Graph:
    # Each free size of an input is a symbol, by its name. A ragged input has the shape (BATCH,).
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, Node]
    conditions: tuple[Condition, ...] = ()

    @cached_property
    def nodes(self) -> list[Node]:
        """What the outputs need, each after its inputs."""
        return in_order(self.outputs.values())

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """Once for each use. None stands for an output of the graph."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.inputs:
                users[operand].append(node)
        for node in self.outputs.values():
            users[node].append(None)
        return users


def ids_symbol(name: str) -> str:
    """The symbol that counts the ids of a ragged input."""
    return f"ids in {name}"


def reads_ragged_input(node: Node) -> bool:
    """Whether a node pools one ragged input just as the request gave it."""
    if node.op != "ragged_bag":
        return False
    name = node.inputs[0].attrs.get("name")
    parts = zip(node.inputs, ("ids", "lengths", "weights"), strict=False)
    return all(x.op == "input" and x.attrs == {"name": name, "part": part} for x, part in parts)


class Derived:
    """Tells whether a node is, or is computed from, one that `is_origin` picks. It remembers its answers."""

    def __init__(self, is_origin: Callable[[Node], bool]) -> None:
        self._is_origin = is_origin
        self._known: dict[Node, bool] = {}

    def __call__(self, node: Node) -> bool:
        known = self._known
        for each in in_order([node], known):
            known[each] = self._is_origin(each) or any(known[operand] for operand in each.inputs)
        return known[node]


def in_order(roots: Iterable[Node], done: Container[Node] = ()) -> list[Node]:
    """The roots and all that they need, each after its inputs. A graph can be deeper than Python's stack."""
    ordered: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered.append(node)
        elif node not in seen and node not in done:
            seen.add(node)
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.inputs)]
    return ordered


def input_names_of(node: Node) -> list[str]:
    """The inputs that a node is computed from."""
    return list(dict.fromkeys(each.attrs["name"] for each in in_order([node]) if each.op == "input"))
