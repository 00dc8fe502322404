"""Which sizes of an example to leave free, and what torch assumed of them."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from ragbag.core.errors import quoted

# A tensor's position among the example's tensors, and one of its axes.
Axis: TypeAlias = tuple[int, int]

# These bound the work of comparing with the module.
_MAX_TURNING_POINT, _MAX_TURNING_POINTS = 4096, 4


def possible_lengths(tensors: Sequence[Tensor]) -> set[Axis]:
    """The last axis of floats is a width, unless it matches a length, as a mask's does."""
    inner = {(index, axis): x.shape[axis] for index, x in enumerate(tensors) for axis in range(1, x.ndim)}
    sizes = {
        size
        for (index, axis), size in inner.items()
        if not tensors[index].is_floating_point() or axis < tensors[index].ndim - 1
    }
    return {place for place, size in inner.items() if size in sizes and size > 1}


def fields(program: ExportedProgram, lengths: set[Axis]) -> set[Axis]:
    """The axes that torch left free, but that are columns at set positions, or parts of a set width."""
    nodes = _user_inputs(program)
    given = {(index, axis): nodes[index].meta["val"].shape[axis] for index, axis in lengths}
    sizes = {place: size.node.expr for place, size in given.items() if isinstance(size, torch.SymInt)}
    fixed = {
        symbol
        for (index, axis), size in sizes.items()
        for symbol in size.free_symbols
        if size.coeff(symbol).is_negative or _is_read_by_position(nodes[index], axis)
    }
    return {place for place, size in sizes.items() if size.free_symbols & fixed}


def turning_points(program: ExportedProgram) -> list[int]:
    """Sizes at which the module might take another branch than the one that was exported."""
    points: set[int] = set()
    for guard in _guards(program):
        if len(guard.expr.free_symbols) == 1:
            (symbol,) = guard.expr.free_symbols
            numbers = {
                abs(int(atom)) + step for atom in guard.expr.atoms() if atom.is_Integer for step in (-1, 0, 1)
            }
            inside = (number for number in numbers if 1 < number <= _MAX_TURNING_POINT)
            points.update(n for n in inside if guard.expr.subs(symbol, n) == False)  # noqa: E712 (sympy's)
    return sorted(points)[:_MAX_TURNING_POINTS]


def where_frozen(program: ExportedProgram, size: int) -> str:
    """Completes a sentence with the line that fixed an axis at this size, if torch recorded it."""
    for guard in _guards(program):
        with contextlib.suppress(AttributeError):
            if guard.expr.is_Equality and guard.expr.rhs == size:
                frame = guard.sloc.framework_loc
                if frame.filename.startswith(os.path.dirname(np.__file__) + os.sep):
                    return f", by passing it to numpy's {quoted(frame.name)}"
                return f", in {quoted(os.path.basename(frame.filename))}, line {frame.lineno}"
    return ""


def _guards(program: ExportedProgram) -> list[Any]:
    """torch keeps these privately, and all that is here works without them."""
    with contextlib.suppress(AttributeError, IndexError):
        return list(_user_inputs(program)[0].meta["val"].fake_mode.shape_env.guards)
    return []


def _user_inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    """The graph's node for each tensor of the example."""
    names = set(program.graph_signature.user_inputs)
    nodes = program.graph.find_nodes(op="placeholder")
    return [node for node in nodes if node.name in names and isinstance(node.meta.get("val"), Tensor)]


def _is_read_by_position(node: torch.fx.Node, axis: int) -> bool:
    aten, rank = torch.ops.aten, node.meta["val"].ndim

    def by_position(user: torch.fx.Node) -> bool:
        arguments: Any = user.args
        operation = getattr(user.target, "overloadpacket", None)
        if operation in (aten.select, aten.slice) and len(arguments) > 2 and arguments[1] % rank == axis:
            bounds = [0 if bound is None else bound for bound in arguments[2:4]]
            is_set = all(type(bound) is int and 0 <= bound < 2**31 for bound in bounds)
            return is_set and (operation is aten.select or (len(bounds) == 2 and bounds[1] > 0))
        return operation in (aten.slice, aten.to) and _is_read_by_position(user, axis)

    users = [user for user in node.users if isinstance(user.meta.get("val"), Tensor | list | tuple)]
    return bool(users) and all(map(by_position, users))
