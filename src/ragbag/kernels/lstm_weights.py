"""An LSTM's weights as they are stored: the same on every CPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ragbag.core.description import LstmInfo

# Within these, no int32 sum can wrap (128 * 127 * MAX_WIDTH < 2^31) and no float32 sum can overflow.
MAX_WIDTH = 1 << 17
MAX_WEIGHT = 1e12
MAX_INPUT = 1e20


@dataclass(frozen=True, eq=False)
class LstmWeights:
    """Arrays under torch's names: `weight_ih_l0`, `weight_hr_l1_reverse`, `bias_hh_l0` and so on.

    Biases are float32. Matrices are all float32, or all int8 with a float32 `<name>_scale` for each row.
    """

    arrays: Mapping[str, NDArray[Any]]

    @cached_property
    def info(self) -> LstmInfo:
        arrays = self.arrays
        gates, input_size = arrays["weight_ih_l0"].shape
        layers = 1
        while f"weight_ih_l{layers}" in arrays:
            layers += 1
        return LstmInfo(
            input_size=input_size,
            hidden_size=gates // 4,
            num_layers=layers,
            bidirectional="weight_ih_l0_reverse" in arrays,
            proj_size=len(arrays["weight_hr_l0"]) if "weight_hr_l0" in arrays else 0,
            bias="bias_ih_l0" in arrays,
            dtype="int8" if "weight_ih_l0_scale" in arrays else "fp32",
            nbytes=sum(array.nbytes for array in arrays.values()),
        )


def cell_suffixes(info: LstmInfo) -> list[str]:
    """The ending of each cell's names, in the order of the first axis of h and c."""
    directions = ("", "_reverse")[: info.directions]
    return [f"_l{layer}{direction}" for layer in range(info.num_layers) for direction in directions]


def expected_shapes(info: LstmInfo) -> dict[str, tuple[int, ...]]:
    """Every array that torch keeps for such an LSTM."""
    gates = 4 * info.hidden_size
    shapes: dict[str, tuple[int, ...]] = {}
    for index, suffix in enumerate(cell_suffixes(info)):
        inputs = info.input_size if index < info.directions else info.directions * info.output_size
        shapes[f"weight_ih{suffix}"] = (gates, inputs)
        shapes[f"weight_hh{suffix}"] = (gates, info.output_size)
        if info.bias:
            shapes[f"bias_ih{suffix}"] = shapes[f"bias_hh{suffix}"] = (gates,)
        if info.proj_size:
            shapes[f"weight_hr{suffix}"] = (info.proj_size, info.hidden_size)
    return shapes
