"""Decides which nodes share a step: elementwise chains, and a product with the sum and the ReLU after it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ragbag.graph.ir import BOOL, FLOAT, INT, Graph, Node
from ragbag.graph.views import Stage

# With three operands to a function, a chain's registers stay within csrc/graph/map.cpp's 64.
_MAX_CHAIN = 20
# Bools are the floats 0 and 1.
_ON_BOOLS = {"and": "mul", "or": "maximum", "xor": "ne", FLOAT: "abs"}
# Functions that share a pass, as (inner, outer). The first also saves a rounding, so it has priority.
_PAIRS = (("mul", "add"), ("add", "mul"), ("sub", "mul"), ("mul", "mul"))


class Layer(NamedTuple):
    """relu(base + second_base + product), where all but the last are optional."""

    product: Node
    base: Node | None = None
    relu: bool = False
    second_base: Node | None = None


@dataclass(frozen=True)
class Chain:
    """Register 0 is the result, register i + 1 is operand i, and the later ones hold what passes between."""

    operands: list[Node]
    functions: list[str]
    # For each function, that of its result and three for its operands.
    registers: list[int]


def fuse(graph: Graph, stage_of: Callable[[Node], Stage]) -> dict[Node, Layer | Chain | None]:
    """For each product and elementwise node, the step that ends in it, or None if it is inside another's."""

    def is_alike(node: Node, user: Node) -> bool:
        return node.shape == user.shape and stage_of(node) == stage_of(user)

    steps: dict[Node, Layer | Chain | None] = {}
    for node in graph.nodes:
        if node.op == "linear":
            steps[node] = Layer(node)
        for side, operand in reversed(list(enumerate(node.inputs))) if node.op == "elementwise" else ():
            layer = steps.get(operand)
            if (
                not isinstance(layer, Layer)
                or layer.relu
                or len(graph.users[operand]) > 1
                or not is_alike(operand, node)
            ):
                continue
            if node.function == "relu" or (node.function == "add" and layer.base is None):
                more = (
                    layer._replace(relu=True)
                    if node.function == "relu"
                    else layer._replace(base=node.inputs[1 - side])
                )
                steps[node], steps[operand] = more, None
                break

    # A sum of two broadcast terms, such as a candidate's and a shared history's, is never written out.
    for node, layer in list(steps.items()):
        if not isinstance(layer, Layer) or (base := layer.base) is None or base in steps:
            continue
        is_own_sum = base.function == "add" and len(graph.users[base]) == 1 and is_alike(base, node)
        if is_own_sum and not any(is_alike(term, base) for term in base.inputs):
            steps[node], steps[base] = layer._replace(base=base.inputs[0], second_base=base.inputs[1]), None

    roots: dict[Node | None, Node] = {}
    members: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if node.op == "elementwise" and node not in steps:
            root, *others = {roots.get(user) for user in graph.users[node]}
            if root is None or others or not is_alike(node, root) or len(members[root]) == _MAX_CHAIN:
                root = node
            roots[node], steps[node] = root, None
            members.setdefault(root, []).insert(0, node)
    return steps | {root: _chain(nodes, graph.users) for root, nodes in members.items()}


def _chain(nodes: list[Node], users: Mapping[Node, list[Node | None]]) -> Chain:
    calls: dict[Node, tuple[str, tuple[Node, ...]]] = {}
    for node in nodes:
        function, operands, dtype = node.attrs["function"], node.inputs, node.inputs[-1].dtype
        if dtype == BOOL:
            function = _ON_BOOLS.get(function, function)
        calls[node] = f"{function}:{INT if dtype == INT else FLOAT}", operands
    for (inner, outer), node, side in product(_PAIRS, nodes, (0, 1)):
        if node not in calls or calls[node][0] != f"{outer}:{FLOAT}":
            continue
        first, other = calls[node][1][side], calls[node][1][1 - side]
        if first in calls and calls[first][0] == f"{inner}:{FLOAT}" and len(users[first]) == 1:
            calls[node] = f"{inner}_{outer}:{FLOAT}", (*calls.pop(first)[1], other)

    outside = list(dict.fromkeys(x for _, operands in calls.values() for x in operands if x not in calls))
    registers = {operand: number for number, operand in enumerate(outside, 1)}
    last_user = {operand: node for node, (_, operands) in calls.items() for operand in operands}
    numbers: list[int] = []
    free: list[int] = []
    for node, (_, operands) in calls.items():
        # Never an operand's own register, since an integer is twice as wide as a float.
        registers[node] = 0 if node is nodes[-1] else free.pop() if free else max(registers.values()) + 1
        numbers += [registers[x] for x in (node, *operands, operands[0], operands[0])[:4]]
        free += [registers[x] for x in dict.fromkeys(operands) if x in calls and last_user[x] is node]
    return Chain(outside, [function for function, _ in calls.values()], numbers)
