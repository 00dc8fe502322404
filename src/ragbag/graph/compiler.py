"""Turns a graph into native steps. Views cost nothing, and results are written where they will be needed."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from ragbag.core.description import POOLINGS
from ragbag.graph.builder import Builder
from ragbag.graph.fusion import Chain, Layer, fuse
from ragbag.graph.ir import BOOL, FLOAT, INT, Derived, Graph, Node, reads_ragged_input
from ragbag.graph.operators import LOOKUPS, with_size
from ragbag.graph.program import Program, Step
from ragbag.graph.sizes import Shape, Size, product
from ragbag.graph.views import Buffer, Stage, View
from ragbag.graph.weights import PackedWeights
from ragbag.kernels import _native

_PARTS = {"": 0, "ids": 0, "lengths": 1, "weights": 2}

_Test = Callable[[View], bool]


def _anywhere(view: View) -> bool:
    return True


def _has_rows(view: View) -> bool:
    return view.has_rows


def _is_dense(view: View) -> bool:
    return view.is_dense


def _as_matrix(view: View) -> View | None:
    return view.reshaped((product(view.shape[:-1]), view.shape[-1]))


def compile_graph(
    graph: Graph, differs_by_row: Derived, weights: PackedWeights, tables: Mapping[str, Any]
) -> Program:
    """`tables` has a native table for each name, or the rows and dim of one that is held elsewhere."""
    return _Compiler(graph, differs_by_row, weights, tables).compile()


class _Compiler:
    def __init__(
        self, graph: Graph, differs_by_row: Derived, weights: PackedWeights, tables: Mapping[str, Any]
    ) -> None:
        self._graph, self._differs_by_row, self._weights, self._tables = (
            graph,
            differs_by_row,
            weights,
            tables,
        )
        self._arguments = {name: number for number, name in enumerate(graph.inputs)}
        self._table_numbers = {name: number for number, name in enumerate(tables)}
        self._fused = fuse(graph, self._stage)
        self._steps: list[Step] = []
        self._views: dict[Node, View] = {}
        self._copies: dict[View, View] = {}
        self._coded: dict[Node, View] = {}
        # Where a node's user would like it written.
        self._homes: dict[Node, View] = {}

    def compile(self) -> Program:
        for node in reversed(self._graph.nodes):
            self._choose_homes(node)
        # A lookup waits for all others that need no more rounds of lookups before them.
        rounds: dict[Node, int] = {}
        for node in self._graph.nodes:
            rounds[node] = max((rounds[x] + (x.op in LOOKUPS) for x in node.inputs), default=0)

        def turn(node: Node) -> tuple[int, int]:
            return rounds[node], self._stage(node) if node.op in LOOKUPS else 0

        for (_, are_lookups), nodes in groupby(sorted(self._graph.nodes, key=turn), key=turn):
            if are_lookups:
                self._lookups(list(nodes))
            else:
                for node in nodes:
                    self._compute(node)
        for number, node in enumerate(self._graph.outputs.values()):
            view = self._view(node, _is_dense)
            self._steps.append(Step("output", Stage.ROW, [view], (number, int(node.dtype == BOOL))))
        return Program(self._steps)

    def _stage(self, node: Node) -> Stage:
        return Stage.ROW if self._differs_by_row(node) else Stage.ONCE

    def _choose_homes(self, node: Node) -> None:
        home, x = self._homes.get(node), node.inputs[0] if node.inputs else node
        layer = self._fused.get(node)
        if node.op == "concat":
            for part, place in self._places(node, self._home(node)):
                self._offer(node, part, place)
        elif node.op == "reshape" and (home or (x.op == "permute" and x.attrs["axes"][-1] == x.rank - 1)):
            self._offer(node, x, self._home(node).reshaped(x.shape))
        elif node.op == "permute" and home:
            self._offer(node, x, home.permuted(np.argsort(node.attrs["axes"]).tolist()))
        elif isinstance(layer, Layer) and (base := layer.base) and base.shape == node.shape:
            # Adding in place keeps one buffer in cache instead of two.
            is_spent = len(self._graph.users[base]) == 1 and self._fused.get(base)
            self._offer(node, base, self._home(node) if is_spent and self._home(node).has_rows else None)

    def _home(self, node: Node) -> View:
        if node not in self._homes:
            self._homes[node] = self._new(self._stage(node), node.dtype, node.shape)
        return self._homes[node]

    def _offer(self, user: Node, node: Node, place: View | None) -> None:
        if place is not None and self._stage(node) == self._stage(user):
            self._homes.setdefault(node, place.expanded(node.shape))

    @staticmethod
    def _places(concat: Node, whole: View) -> list[tuple[Node, View]]:
        axis, places = concat.attrs["axis"], []
        start: Size = 0
        for part in concat.inputs:
            places.append((part, whole.sliced(axis, start, part.shape[axis])))
            start += part.shape[axis]
        return places

    @staticmethod
    def _new(stage: Stage, dtype: str, shape: Shape) -> View:
        return View.of(Buffer(stage, 8 if dtype == INT else 4, product(shape)), shape)

    def _result(self, node: Node, fits: _Test = _anywhere) -> View:
        home = self._home(node)
        self._views[node] = home if fits(home) else self._new(self._stage(node), node.dtype, node.shape)
        return self._views[node]

    def _view(self, node: Node, fits: _Test = _anywhere) -> View:
        if node.op == "constant" and node not in self._views:
            self._views[node] = self._weights.view(node)
        elif node not in self._views:  # an input, which is read only if a step needs it
            numbers = self._arguments[node.attrs["name"]], _PARTS[node.attrs["part"]]
            self._emit("input", node, [self._result(node, _is_dense)], numbers)
        return self._fitted(self._views[node], fits)

    def _fitted(self, view: View, fits: _Test) -> View:
        if not fits(view) and view not in self._copies:
            stage = max(view.buffer.stage, Stage.ONCE)
            self._copies[view] = View.of(
                Buffer(stage, view.buffer.item_bytes, product(view.shape)), view.shape
            )
            self._copy(self._copies[view], view)
        return view if fits(view) else self._copies[view]

    def _copy(self, out: View, source: View) -> None:
        views = [out, source.expanded(out.shape)]
        flat = [view.reshaped((product(out.shape),)) for view in views]
        # The innermost loop should be a long one.
        if flat[0] and flat[1]:
            views = [flat[0], flat[1]]
        else:
            views = [view.with_last(_last_real_axis(out.shape)) for view in views]
        self._steps.append(Step("copy", out.buffer.stage, views))

    def _emit(
        self, kind: str, node: Node, views: Sequence[View], numbers: Sequence[Size] = (), *objects: Any
    ) -> None:
        self._steps.append(Step(kind, self._stage(node), views, numbers, objects, (node,)))

    def _compute(self, node: Node) -> None:
        fused = self._fused.get(node)
        if isinstance(fused, Layer):
            self._layer(node, fused)
        elif isinstance(fused, Chain):
            operands = [self._view(operand).expanded(node.shape) for operand in fused.operands]
            self._emit("map", node, [self._result(node), *operands], fused.registers, *fused.functions)
        elif node not in self._fused and node.op not in ("input", "constant"):
            getattr(self, f"_{node.op}")(node, *node.inputs, **node.attrs)

    def _size(self, node: Node, *, value: Size) -> None:
        self._emit("count", node, [self._result(node)], (value,))

    def _iota(self, node: Node, *, length: Size) -> None:
        self._emit("count", node, [self._result(node, _is_dense)], (0,))

    def _reshape(self, node: Node, x: Node, *, shape: Shape) -> None:
        view = self._view(x, lambda view: view.reshaped(shape) is not None).reshaped(shape)
        assert view is not None
        self._views[node] = view

    def _permute(self, node: Node, x: Node, *, axes: Sequence[int]) -> None:
        self._views[node] = self._view(x).permuted(axes)

    def _expand(self, node: Node, x: Node, *, shape: Shape) -> None:
        self._views[node] = self._view(x).expanded(shape)

    def _slice(self, node: Node, x: Node, **span: Any) -> None:
        self._views[node] = self._view(x).sliced(**span)

    def _concat(self, node: Node, *parts: Node, axis: int) -> None:
        for part, place in self._places(node, self._result(node)):
            if not (view := self._view(part)).is_same(place):
                self._copy(place, view)

    def _layer(self, node: Node, layer: Layer) -> None:
        x, weight, *scales = layer.product.inputs
        matrix, rows = self._weights.matrix(layer.product), self._view(x, _has_rows)
        if scales and x not in self._coded:
            words = _native.coded_row_words(weight.shape[1])
            self._coded[x] = self._new(self._stage(x), FLOAT, (*x.shape[:-1], words))
            self._emit("quantize", x, [self._coded[x], rows], (), matrix)
        zeros = np.zeros((1,) * (node.rank - 1) + weight.array.shape[:1], np.float32)
        bases = []
        for term in filter(None, (layer.base or Builder().constant(zeros), layer.second_base)):
            base = self._view(term)
            base = self._fitted(base.expanded((*base.shape[:-1], node.shape[-1])), _has_rows)
            bases.append(base.expanded(node.shape))
        views = [self._result(node, _has_rows), self._coded[x] if scales else rows, *bases]
        self._steps.append(
            Step("linear", self._stage(node), views, (int(layer.relu),), (matrix,), (layer.product,))
        )

    def _matmul(self, node: Node, left: Node, right: Node) -> None:
        views = [
            view.expanded((*node.shape[:-2], *view.shape[-2:]))
            for view in (self._view(left), self._view(right, _has_rows))
        ]
        self._emit("matmul", node, [self._result(node, _has_rows), *views])

    def _reduce(self, node: Node, x: Node, *, function: str, axis: int) -> None:
        last = max(_last_real_axis(x.shape), axis)
        if (function, x.dtype) != ("sum", FLOAT):
            self._along_lines(node, x, axis, function)
        elif last == axis:
            source = self._view(x, lambda view: view.with_last(axis).has_rows).with_last(axis)
            self._emit("rows", node, [self._result(node).with_last(axis), source], (), "sum")
        else:
            views = [
                fetch(each, lambda view: view.with_last(last).has_rows)
                for fetch, each in ((self._result, node), (self._view, x))
            ]
            self._emit("columns", node, [view.with_last(axis, last) for view in views])

    def _scan(self, node: Node, x: Node, *, function: str, axis: int) -> None:
        self._along_lines(node, x, axis, f"running {function}")

    def _argsort(self, node: Node, x: Node, *, axis: int, descending: bool) -> None:
        self._along_lines(node, x, axis, "descending" if descending else "ascending")

    def _along_lines(self, node: Node, x: Node, axis: int, function: str) -> None:
        source = self._view(x).with_last(axis)
        self._emit("lines", node, [self._result(node).with_last(axis), source], (), function)

    def _softmax(self, node: Node, x: Node, eps: float = 0.0) -> None:
        source, eps_bits = self._view(x, _has_rows), int(np.float32(eps).view(np.int32))
        self._emit("rows", node, [self._result(node, _has_rows), source], (eps_bits,), node.op)

    _layer_norm = _softmax

    def _gather(self, node: Node, x: Node, index: Node, *, axis: int, wrap: bool) -> None:
        views = [
            self._view(x).expanded(with_size(node.shape, axis, x.shape[axis])),
            self._view(index).expanded(node.shape),
        ]
        self._emit(
            "gather", node, [view.with_last(axis) for view in (self._result(node), *views)], (int(wrap),)
        )

    def _scatter(
        self, node: Node, x: Node, index: Node, source: Node, *, axis: int, wrap: bool, add: bool
    ) -> None:
        count = source.shape[axis] if index.shape[axis] == 1 else index.shape[axis]
        views = [self._view(each).expanded(with_size(node.shape, axis, count)) for each in (source, index)]
        before, out = self._view(x), self._result(node)
        self._copy(out, before)
        self._emit("scatter", node, [view.with_last(axis) for view in (out, *views)], (int(wrap), int(add)))

    def _recurrent(
        self, node: Node, x: Node, *operands: Node, weights: Sequence[str], result: str, **_: str
    ) -> None:
        states = operands[: -len(weights)]
        origins = [state.inputs[0] if state.op == "expand" else state for state in states]
        if all(origin.value is not None and not origin.value.any() for origin in origins):
            states = ()
        views = [self._view(operand, _is_dense) for operand in (x, *states)]
        numbers = (int(result == "cell"),)
        self._emit(
            "recurrent", node, [self._result(node, _is_dense), *views], numbers, self._weights.network(node)
        )

    def _lookups(self, nodes: list[Node]) -> None:
        views: list[View] = []
        numbers: list[Size] = []
        for node in nodes:
            is_ragged, is_direct = node.op == "ragged_bag", reads_ragged_input(node)
            ids, *lengths = node.inputs[: 1 + is_ragged]
            weights = node.inputs[1 + is_ragged :]
            out = _as_matrix(self._result(node, lambda view: view.has_rows and _as_matrix(view) is not None))
            assert out is not None
            views += [
                out,
                *(self._view(x, _is_dense) for x in (() if is_direct else (ids, *weights, *lengths))),
            ]
            padding_id = node.attrs.get("padding_id")
            numbers += (
                self._table_numbers[node.attrs["table"]],
                POOLINGS.index(node.attrs.get("pooling", "sum")),
                -1 if padding_id is None else padding_id,
                self._arguments[ids.attrs["name"]] if is_direct else -1,
                len(weights),
                len(lengths),
            )
        tables = tuple(self._tables[node.attrs["table"]] for node in nodes)
        self._steps.append(Step("lookups", self._stage(nodes[0]), views, numbers, tables, nodes))


def _last_real_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if size != 1), default=0)
