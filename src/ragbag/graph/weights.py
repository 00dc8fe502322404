"""A graph's constants in the forms that native steps read, made once for all of its programs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ragbag.graph.ir import INT, Graph, Node
from ragbag.graph.views import Buffer, Stage, View
from ragbag.kernels import _native
from ragbag.kernels.matrix import pack_matrix
from ragbag.kernels.rnn_packing import pack_network
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.kernels.table import allocate


class PackedWeights:
    def __init__(self, graph: Graph, *, reduce_range: bool) -> None:
        self._reduce_range = reduce_range
        # What a program derives from these is not kept here, so that it goes when the program does.
        self._own = {id(node.value): node.value for node in graph.nodes if node.value is not None}
        self._packed: dict[tuple[Any, ...], Any] = {}

    def view(self, constant: Node) -> View:
        def pack() -> Buffer:
            values = constant.array.astype(np.int64 if constant.dtype == INT else np.float32, copy=False)
            memory = allocate(values.nbytes + _native.OVERREAD)
            memory[values.nbytes :] = 0
            memory[: values.nbytes].view(values.dtype).reshape(values.shape)[...] = values
            return Buffer(Stage.CONSTANT, values.itemsize, values.size, memory)

        return View.of(self._once("view", [constant], pack), constant.shape)

    def matrix(self, linear: Node) -> Any:
        _, weight, *scales = linear.inputs
        arrays = weight.array, scales[0].array if scales else None
        return self._once(
            "matrix", linear.inputs[1:], lambda: pack_matrix(*arrays, reduce_range=self._reduce_range)
        )

    def network(self, recurrent: Node) -> Any:
        names, cell = recurrent.attrs["weights"], recurrent.attrs["cell"]
        constants = recurrent.inputs[-len(names) :]

        def pack() -> Any:
            arrays = {name: constant.array for name, constant in zip(names, constants, strict=True)}
            return pack_network(RnnWeights.of_cell(arrays), reduce_range=self._reduce_range).network

        return self._once((cell, names), constants, pack)

    def _once(self, form: object, constants: Sequence[Node], pack: Callable[[], Any]) -> Any:
        identities = [id(constant.value) for constant in constants]
        if not all(identity in self._own for identity in identities):
            return pack()
        key = (form, *identities)
        if key not in self._packed:
            self._packed[key] = pack()
        return self._packed[key]
