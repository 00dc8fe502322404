"""Splits the input of a dense layer by the sources that were concatenated to make it."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import numpy as np

from ragbag.core.arrays import Ints
from ragbag.graph.builder import Builder
from ragbag.graph.ir import Node
from ragbag.graph.sizes import product

_MAX_NESTING = 6


class Source(NamedTuple):
    node: Node
    # Its columns in the whole input.
    columns: Ints
    kind: Hashable


def split_by_source(builder: Builder, x: Node, kind_of: Callable[[Node], Hashable]) -> list[Source]:
    """One source for each kind among the parts of x's last axis. Parts of one kind are joined again."""
    by_kind: dict[Hashable, list[Source]] = {}
    for part in _parts(builder, x, 0, kind_of, _MAX_NESTING):
        by_kind.setdefault(part.kind, []).append(part)
    return [
        Source(
            builder.concat([part.node for part in parts], x.rank - 1),
            np.concatenate([part.columns for part in parts]),
            kind,
        )
        for kind, parts in by_kind.items()
    ]


def without_repeats(builder: Builder, x: Node) -> Node:
    """The smallest node with x's last axis that broadcasts to x."""
    return builder.expand(x.inputs[0], (*x.inputs[0].shape[:-1], x.shape[-1])) if x.op == "expand" else x


def _parts(
    builder: Builder, x: Node, start: int, kind_of: Callable[[Node], Hashable], depth: int
) -> list[Source]:
    columns = np.arange(start, start + cast(int, x.shape[-1]))
    joined = x.inputs[0] if x.op == "reshape" else x
    if joined.op == "concat" and depth:
        axis = joined.attrs["axis"]
        widths = [product(part.shape[axis:]) for part in joined.inputs]
        if all(isinstance(width, int) for width in widths) and sum(widths, 0) == x.shape[-1]:
            parts = []
            for part, width in zip(joined.inputs, cast(list[int], widths), strict=True):
                parts += _parts(
                    builder, builder.reshape(part, (*x.shape[:-1], width)), start, kind_of, depth - 1
                )
                start += width
            return parts if len({part.kind for part in parts}) > 1 else [Source(x, columns, parts[0].kind)]
    return [Source(x, columns, kind_of(x))]
