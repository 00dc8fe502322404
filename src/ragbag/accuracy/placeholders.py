"""From the inputs of `score` back to the arguments that a program was exported with."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import GraphInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import Ragged, join_features
from ragbag.core.requests import ScoreRequest
from ragbag.formats.checkpoint.program import Program, Value
from ragbag.graph.arguments import conform
from ragbag.graph.exported.inputs import find_bags
from ragbag.graph.exported.signature import input_names
from ragbag.runtime.operators.base import offsets_of


class Placeholders:
    def __init__(self, program: Program, graph: GraphInfo) -> None:
        self._inputs = graph.inputs
        self._names, self._jagged = input_names(program)
        self._bags = find_bags(program, self._names)

    def of(self, request: ScoreRequest) -> dict[Value, NDArray[Any]]:
        """Shared inputs are repeated for each row."""
        given, _ = conform(request, self._inputs, by_rows=False)
        ragged = {name: value for name, value in given.items() if isinstance(value, Ragged)}
        arrays: dict[Value | None, Any] = {}
        for ids, bags in self._bags.items():
            own = ragged[self._names[ids]]
            offsets = offsets_of(own.lengths)[: len(own) + bags.include_last]
            if not np.array_equal(arrays.setdefault(bags.offsets, offsets), offsets):
                raise InvalidRequest(
                    f"input {quoted(self._names[ids])} was exported with the offsets of another input, so "
                    "torch can only check requests in which their bags have the same lengths."
                )
            arrays |= {ids: own.values, bags.weights: own.weights}
        for group in self._jagged:
            keyed = join_features(
                {n: ragged[n] for n, info in self._inputs.items() if info.group == group.name}
            )
            arrays |= {group.values: keyed.values, group.weights: keyed.weights}
            arrays |= {group.lengths: keyed.lengths, group.offsets: offsets_of(keyed.lengths)}
        arrays |= {value: given[name] for value, name in self._names.items() if value not in arrays}
        return {value: array for value, array in arrays.items() if value is not None}
