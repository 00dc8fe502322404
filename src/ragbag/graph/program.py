"""A compiled graph, as a list of native steps whose sizes a request's lengths fill in.

Each step has views, numbers and objects. csrc/graph/ has one class for each kind:

input, output    one view; the argument's number and its part, or the result's number and whether it is bool
count            the result; its first value
copy             the result and the source
map              the result and the operands; four registers for each function; the functions' names
quantize         coded rows and floats; the matrix
linear           the result, the rows and the base; whether a ReLU follows; the matrix
matmul           the result, the left and the right
rows, lines      the result and the source, with the axis last; the bits of any eps; the function's name
columns          the result and the source, with the summed axis last but one
gather, scatter  the result, the values and the indices, with the axis last; whether to wrap, and to add
lookups          for each: the result, and unless it reads an argument, ids, any weights and any lengths;
                 the table's number, the pooling, the padding id, the argument, whether weighted and ragged;
                 the table
recurrent        the result, the input and any states; whether the result is c; the network
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ragbag.graph.ir import Node
from ragbag.graph.sizes import Size, Symbolic, evaluate
from ragbag.graph.views import Stage, View
from ragbag.kernels import _native


class Step(NamedTuple):
    kind: str
    stage: Stage
    views: Sequence[View]
    numbers: Sequence[Size] = ()
    objects: tuple[Any, ...] = ()
    # What it computes, for messages and estimates. Only lookups have several.
    nodes: Sequence[Node] = ()


class Program:
    """All numbers are kept in one array, so that new lengths cost only the few that depend on them."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = sorted(steps, key=lambda step: step.stage)
        used = dict.fromkeys(view.buffer for step in self.steps for view in step.views)
        self.buffers = {buffer: number for number, buffer in enumerate(used)}
        words: list[Size] = [buffer.size for buffer in self.buffers]
        for step in self.steps:
            words.append(len(step.views))
            for view in step.views:
                words += (self.buffers[view.buffer], view.offset, len(view.shape), *view.shape, *view.strides)
            words += (len(step.numbers), *step.numbers)
        self._fixed = [0 if isinstance(word, Symbolic) else word for word in words]
        self._free: dict[Size, list[int]] = {}
        for position, word in enumerate(words):
            if isinstance(word, Symbolic):
                self._free.setdefault(word, []).append(position)
        self._buffer_fields = tuple(
            (int(each.stage), each.item_bytes, each.constant) for each in self.buffers
        )
        self._step_fields = tuple((step.kind, int(step.stage), step.objects) for step in self.steps)

    def bind(self, lengths: Mapping[str, int], outputs: list[tuple[Any, ...]], *, merges: bool) -> Any:
        """The native plan. An output is (name, dtype, shape), where a size of -1 is the number of rows."""
        words = np.array(self._fixed, np.int64)
        for size, positions in self._free.items():
            words[positions] = evaluate(size, lengths)
        return _native.GraphPlan(self._buffer_fields, self._step_fields, words, merges, outputs)
