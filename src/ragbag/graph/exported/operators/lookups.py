"""Embeddings and bags."""

import itertools
import math
from typing import Any

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.entries import BAG_MODES
from ragbag.formats.checkpoint.tensors import Renormalized
from ragbag.graph.exported.context import RENORM, Context, Refused
from ragbag.graph.exported.offsets import count_of, lengths_of, narrowed, offsets_of
from ragbag.graph.exported.operators.copies import plain_ids
from ragbag.graph.exported.operators.joins import padded
from ragbag.graph.exported.references import Reference
from ragbag.graph.exported.registry import lowers
from ragbag.graph.ir import INT, Node, ids_symbol
from ragbag.graph.operators import expect
from ragbag.graph.sizes import Shape, Size


def table_of(b: Context) -> dict[str, Any] | None:
    """The table that the call looks up, as a node's attributes. None if its weight is computed."""
    if (key := b.lookups.get(b.call)) is None:
        return None
    if (name := b.table_names.get(b.program.prefix + key)) is None:
        raise Refused(
            f"it looks up {quoted(key)}, which is not among the tables",
            "Name every table that the graph looks up in tables= (--tables), or leave that option out.",
        )
    if key in b.renormalized and not isinstance(b.checkpoint.tables[name].tensor, Renormalized):
        raise Refused(f"it looks up {quoted(key)} in several ways, one of them with max_norm", RENORM)
    return {"table": name, "dim": b.checkpoint.tables[name].dim}


def take(b: Context, x: Node, axis: int, index: Node, wrap: bool = False) -> Node:
    """Puts the axes of `index` in the place of one of x."""
    picked = b.gather(x, b.along(index, axis, x.rank), axis, wrap)
    return b.reshape(picked, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@lowers("embedding", lazy=True)
def embedding(
    b: Context,
    weight: Reference,
    /,
    indices: Node,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Node:
    """The padding id only stops gradients: its row is read like any other."""
    indices = plain_ids(b, indices)
    if (table := table_of(b)) is None:
        return take(b, weight.read(b), 0, indices)
    if indices.op == "expand":
        return b.expand(b.make("lookup", indices.inputs[0], **table), (*indices.shape, table["dim"]))
    return b.make("lookup", indices, **table)


@lowers("embedding_renorm", "embedding_renorm_", lazy=True)
def renormalize(
    b: Context, weight: Reference, /, indices: Node, max_norm: float, norm_type: float
) -> Reference:
    """The table was renormalized as it was read."""
    if weight.memory.key is None or weight.parent:
        raise Refused("max_norm applies to a computed weight", RENORM)
    return weight


@lowers("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only", lazy=True)
def embedding_bag(
    b: Context,
    weight: Reference,
    /,
    indices: Node,
    offsets: Node,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Node, None, None, None]:
    indices = plain_ids(b, indices)
    table, rows = table_of(b), b.fixed(b.call.operands[0].sizes[0].formula)
    if padding_idx is not None and padding_idx < 0:
        # The inner operators mark "none" by -1, where the public one counts from the end.
        padding_idx = None if b.call.operator.startswith("_") else padding_idx + rows
    operands = [indices, *filter(None, [per_sample_weights])]
    settings: dict[str, Any] = {"pooling": BAG_MODES[mode], "padding_id": padding_idx}
    if indices.rank == 1 and (shape := _equal_bags(b, indices, offsets, include_last_offset)):
        operands = [b.reshape(each, shape) for each in operands]
    if operands[0].rank == 2:
        bags = (
            b.make("bag", *operands, **table, **settings)
            if table
            else _pooled(b, weight.read(b), *operands, **settings)
        )
        return bags, None, None, None
    lengths = _lengths(b, indices, offsets, include_last_offset)
    if table is None:
        return _pooled_ragged(b, weight.read(b), lengths, *operands, **settings), None, None, None
    return b.make("ragged_bag", indices, lengths, *operands[1:], **table, **settings), None, None, None


def _equal_bags(b: Context, ids: Node, offsets: Node, include_last: bool) -> Shape | None:
    """torch flattens a matrix of ids, and makes its offsets with arange."""
    count = offsets.shape[0] - include_last
    if offsets not in b.steps or count * b.steps[offsets] != ids.shape[0]:
        return None
    return count, b.steps[offsets]


def _lengths(b: Context, ids: Node, offsets: Node, include_last: bool) -> Node:
    if lengths := lengths_of(b, offsets, include_last):
        # Ids that shared their offsets in torch each bring their own here.
        owner = lengths.attrs.get("name") if lengths.op == "input" else None
        name = str(ids.shape[0]).removeprefix(ids_symbol(""))
        return b.input(name, "lengths") if owner and b.offsets_owner.get(name) == owner else lengths
    if not include_last:
        offsets = b.concat([offsets, b.full([1], ids.shape[0], INT)], 0)
    count = offsets.shape[0] - 1
    return b.sub(b.slice(offsets, 0, 1, count), b.slice(offsets, 0, 0, count))


def _pooled(
    b: Context,
    matrix: Node,
    ids: Node,
    weights: Node | None = None,
    *,
    pooling: Any,
    padding_id: Any,
    members: Node | None = None,
) -> Node:
    """Bags over a matrix that the graph computes. `members` says which ids count for each bag."""
    rows = take(b, matrix, 0, ids)
    rows = b.mul(rows, b.unsqueeze(weights, 2)) if weights else rows
    counted = b.compare("ne", ids, -1 if padding_id is None else padding_id)
    counted = b.unsqueeze(b.apply("and", counted, members) if members else counted, 2)
    count = b.reduce("sum", b.floats(counted), 1)
    if pooling == "max":
        rows = padded(b, b.where(counted, rows, -math.inf), 1, 0, 1, value=-math.inf)
        return b.squeeze(b.where(b.compare("eq", count, 0), 0, b.reduce("max", rows, 1)), [1])
    total = b.reduce("sum", b.where(counted, rows, 0), 1)
    return b.squeeze(b.div(total, b.arithmetic("maximum", count, 1)) if pooling == "mean" else total, [1])


def _pooled_ragged(
    b: Context, matrix: Node, lengths: Node, *operands: Node, pooling: Any, padding_id: Any
) -> Node:
    ends = b.unsqueeze(b.make("scan", lengths, function="sum", axis=0), 1)
    places, starts = b.iota(operands[0].shape[0], 1, 2), b.sub(ends, b.unsqueeze(lengths, 1))
    members = b.apply("and", b.compare("ge", places, starts), b.compare("lt", places, ends))
    operands = tuple(b.unsqueeze(each, 0) for each in operands)
    return _pooled(b, matrix, *operands, pooling=pooling, padding_id=padding_id, members=members)


@lowers("fbgemm.asynchronous_complete_cumsum")
def complete_cumsum(b: Context, lengths: Node, /) -> Node:
    expect(lengths.rank == 1, "its lengths are not flat")
    return offsets_of(b, lengths, True)


@lowers("fbgemm.permute_2D_sparse_data")
def permute_keys(
    b: Context,
    /,
    permute: Node,
    lengths: Node,
    values: Node,
    weights: Node | None = None,
    permuted_lengths_sum: Size | None = None,
) -> list[Node | None]:
    """KeyedJaggedTensor.permute: picks keys, each with its row of lengths and its run of values."""
    rows = [narrowed(b, b.slice(lengths, 0, key, 1)) for key in range(b.fixed(lengths.shape[0]))]
    counts = [count_of(b, b.reduce("sum", row, 1)) for row in rows]
    sizes = [count for count in counts if count is not None]
    if permute.value is None or len(sizes) < len(rows):
        raise Refused("its order is not fixed, or its lengths are not those of a KeyedJaggedTensor")
    b.spend(permute.value.size)
    order, starts = permute.value.tolist(), list(itertools.accumulate(sizes, initial=b.size(0)))
    runs = [
        flat and b.concat([b.slice(flat, 0, starts[key], sizes[key]) for key in order], 0)
        for flat in (values, weights)
    ]
    return [b.concat([rows[key] for key in order], 0), *runs]
