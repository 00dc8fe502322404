"""A recurrent layer's weights as they are stored: the same on every CPU."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ragbag.core.description import GATES, RnnInfo

# Within these, no int32 sum can wrap (128 * 127 * MAX_WIDTH < 2^31) and no float32 sum can overflow.
MAX_WIDTH = 1 << 17
MAX_WEIGHT = 1e12
MAX_INPUT = 1e20


@dataclass(frozen=True, eq=False)
class RnnWeights:
    """Arrays under torch's names: `weight_ih_l0`, `weight_hr_l1_reverse`, `bias_hh_l0` and so on.

    Biases are float32. Matrices are all float32, or all int8 with a float32 `<name>_scale` for each row.
    """

    arrays: Mapping[str, NDArray[Any]]
    settings = None

    @classmethod
    def restore(
        cls, arrays: Mapping[str, NDArray[Any]], _settings: object, *, cell: str
    ) -> "RnnWeights | None":
        """None unless the arrays have exactly the names, shapes and types of a stored layer of that cell."""
        weights = cls(arrays)
        if weights.info.cell != cell:
            return None
        layout = {name: (shape, "float32") for name, shape in expected_shapes(weights.info).items()}
        if weights.info.dtype == "int8":
            for name, (shape, _) in [item for item in layout.items() if item[0].startswith("weight")]:
                layout |= {name: (shape, "int8"), f"{name}_scale": (shape[:1], "float32")}
        return weights if layout == {name: (a.shape, a.dtype.name) for name, a in arrays.items()} else None

    @classmethod
    def of_cell(cls, arrays: Mapping[str, NDArray[Any]]) -> "RnnWeights":
        """One layer in one direction, from arrays named as a cell's are: `weight_ih`, `weight_ih_scale`."""
        return cls({re.sub("(_scale)?$", r"_l0\1", name, count=1): array for name, array in arrays.items()})

    @cached_property
    def info(self) -> RnnInfo:
        arrays = self.arrays
        gates, input_size = arrays["weight_ih_l0"].shape
        cell = cell_of(arrays)
        layers = 1
        while f"weight_ih_l{layers}" in arrays:
            layers += 1
        return RnnInfo(
            input_size=input_size,
            hidden_size=gates // GATES[cell],
            num_layers=layers,
            bidirectional="weight_ih_l0_reverse" in arrays,
            proj_size=len(arrays["weight_hr_l0"]) if "weight_hr_l0" in arrays else 0,
            bias="bias_ih_l0" in arrays,
            dtype="int8" if "weight_ih_l0_scale" in arrays else "fp32",
            nbytes=sum(array.nbytes for array in arrays.values()),
            cell=cell,
        )


def cell_of(arrays: Mapping[str, Any]) -> str:
    """An LSTM's h may be a third as wide as its gates too, but only through a projection."""
    shape: tuple[int, ...] = getattr(arrays.get("weight_hh_l0"), "shape", ())
    is_gru = "weight_hr_l0" not in arrays and len(shape) == 2 and shape[0] == GATES["gru"] * shape[1]
    return "gru" if is_gru else "lstm"


def cell_suffixes(info: RnnInfo) -> list[str]:
    """The ending of each cell's names, in the order of the first axis of h and c."""
    directions = ("", "_reverse")[: info.directions]
    return [f"_l{layer}{direction}" for layer in range(info.num_layers) for direction in directions]


def expected_shapes(info: RnnInfo) -> dict[str, tuple[int, ...]]:
    """Every array that torch keeps for such a layer."""
    gates = GATES[info.cell] * info.hidden_size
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
