"""An LSTM's weights as they are stored: the same on every CPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ragbag.core.description import LstmInfo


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
