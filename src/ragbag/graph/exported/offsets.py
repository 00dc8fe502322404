"""Finds the lengths behind the offsets of bags, so that each row's bag stays apart from the others'.

A KeyedJaggedTensor holds all its keys end to end, and torch splits them by sums and running sums. Taking
one key's part of each operand, in place of that part of the result, leads back to the key's own input.
"""

from ragbag.graph.exported.context import Context
from ragbag.graph.ir import INT, Node, ids_symbol
from ragbag.graph.operators import with_size
from ragbag.graph.sizes import Size, exact_quotient, product, symbol, total

# The patterns are shallow, and a hostile graph is not.
_MAX_DEPTH = 12


def offsets_of(b: Context, lengths: Node, include_last: bool) -> Node:
    ends = b.make("scan", lengths, function="sum", axis=0)
    offsets = b.concat([b.full([1], 0, INT), ends], 0)
    return offsets if include_last else b.slice(offsets, 0, 0, lengths.shape[0])


def lengths_of(b: Context, offsets: Node, include_last: bool) -> Node | None:
    """None unless the offsets are a zero and then a running sum."""
    node = _bare(narrowed(b, offsets))
    if not include_last:
        if node.op != "slice" or (node.attrs["start"], node.attrs["step"]) != (0, 1):
            return None
        node = _bare(node.inputs[0])
    if node.op != "concat" or len(node.inputs) != 2 or not _is_vector(node):
        return None
    zero, ends = (_bare(part) for part in node.inputs)
    zero = _bare(zero.inputs[0]) if zero.op == "expand" and product(zero.shape) == 1 else zero
    if zero.value is None or zero.value.size != 1 or zero.value.any():
        return None
    if ends.op != "scan" or ends.function != "sum" or product(ends.shape) != ends.shape[ends.attrs["axis"]]:
        return None
    lengths = b.flatten(ends.inputs[0])
    return lengths if lengths.shape[0] + include_last == offsets.shape[0] else None


def count_of(b: Context, scalar: Node) -> Size | None:
    """The size that a tensor of one value holds, if it counts the ids of ragged inputs."""
    node = _bare(narrowed(b, scalar))
    if node.op == "size":
        size: Size = node.attrs["value"]
        return size
    if node.value is not None and node.dtype == INT:
        return int(node.value.item())
    if node.op != "reduce" or node.function != "sum":
        return None
    summed = _bare(node.inputs[0])
    parts = [_bare(part) for part in summed.inputs] if summed.op == "concat" else [summed]
    if any(part.op != "input" or part.attrs["part"] != "lengths" for part in parts):
        return None
    return total(symbol(ids_symbol(part.attrs["name"])) for part in parts)


def is_count(node: Node, depth: int = _MAX_DEPTH) -> bool:
    """Whether it holds lengths, offsets or positions, which fit 32 bits."""
    if node.op in ("input", "iota", "size"):
        return node.op != "input" or bool(node.attrs["part"] == "lengths")
    if node.value is not None:
        return node.value.size == 1 and not node.value.any()
    if node.op in ("reshape", "expand", "slice", "concat") or node.function == "sum":
        return depth > 0 and all(
            is_count(operand, depth - 1 - (len(node.inputs) > 1) * 3) for operand in set(node.inputs)
        )
    return False


def _bare(node: Node) -> Node:
    return node.inputs[0] if node.op == "reshape" else node


def _is_vector(node: Node) -> bool:
    return sum(size != 1 for size in node.shape) <= 1


def narrowed(b: Context, node: Node, depth: int = _MAX_DEPTH) -> Node:
    """The same values, with slices of the first axis taken as early as they can be."""
    if depth and node.op == "reshape":
        return b.reshape(narrowed(b, node.inputs[0], depth - 1), node.shape)
    if depth and node.op == "slice" and node.attrs["step"] == 1:
        operand = narrowed(b, node.inputs[0], depth - 1)
        if node.attrs["axis"] == 0:
            return _rows(b, operand, node.attrs["start"], node.attrs["length"], depth - 1)
        return b.copy(node, [operand])
    return node


def _rows(b: Context, x: Node, start: Size, length: Size, depth: int) -> Node:
    shape = with_size(x.shape, 0, length)
    if depth and x.op == "expand" and x.inputs[0].shape[0] == 1:
        return b.expand(x.inputs[0], shape)
    if depth and x.op in ("reduce", "scan", "concat", "slice") and x.attrs["axis"] != 0:
        return b.copy(x, [_rows(b, operand, start, length, depth - 1) for operand in x.inputs])
    if depth and x.op == "reshape" and x.inputs[0].rank:
        each = exact_quotient(product(x.shape[1:]), product(x.inputs[0].shape[1:]))
        if each is not None:
            return b.reshape(_rows(b, x.inputs[0], start * each, length * each, depth - 1), shape)
    return b.slice(x, 0, start, length)
