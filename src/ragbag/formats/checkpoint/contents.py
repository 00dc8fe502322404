"""What a checkpoint holds, whatever its form."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from ragbag.core.arrays import Floats
from ragbag.core.description import Feature, RnnInfo
from ragbag.formats.bundle import Bundle
from ragbag.formats.checkpoint.doubts import Doubt
from ragbag.formats.checkpoint.drop_ins import ExactCodes, Viewed
from ragbag.formats.checkpoint.packed import Affine, Packed
from ragbag.formats.checkpoint.program import Program
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.formats.components import Component, rnns_in
from ragbag.kernels.keys import KeyMap
from ragbag.kernels.rnn_weights import RnnWeights, cell_of
from ragbag.quant.rnn import checked_arrays, quantize_rnn


@dataclass(frozen=True, eq=False)
class SourceTable:
    key: str
    tensor: Tensor
    # None unless the checkpoint records them.
    pooling: str | None = None
    padding_id: int | None = None
    # Whether a padding id of None is known, not assumed.
    records_padding: bool = False
    # Whether it may as well be the weight of a dense layer without a bias.
    may_be_dense: bool = False

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    @property
    def dim(self) -> int:
        return self.tensor.shape[1]

    @property
    def stored_dtype(self) -> str:
        return self.tensor.dtype

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def kept_dtype(self) -> str | None:
        """The ragbag dtype that the table already has, if it was quantized or bundled."""
        return self.tensor.format if isinstance(self.tensor, Packed) else None

    @property
    def quantized(self) -> bool:
        return self.kept_dtype not in (None, "fp32")

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        """Rows as float32, computed by numpy alone. They may be a view of the source: do not change them."""
        start, stop, _ = slice(start, stop).indices(self.rows)
        return self.tensor.floats(start, max(start, stop))


class SourceComponent(Protocol):
    @property
    def nbytes(self) -> int: ...

    def build(self, name: str, dtype: str) -> Component:
        """Its stored form. Only SourceWeights heed `dtype`."""


class SourceWeights(ABC):
    """A component that the `dtype` option applies to."""

    quantized: bool = False

    @property
    @abstractmethod
    def stored_dtype(self) -> str: ...


@dataclass(frozen=True, eq=False)
class KeptComponent:
    """A component that already has its stored form."""

    component: Component

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.component.arrays.values())

    def build(self, name: str, dtype: str) -> Component:
        return self.component


@dataclass(frozen=True, eq=False)
class SourceRnn(SourceWeights):
    # Under torch's names.
    tensors: Mapping[str, Tensor]
    quantized: bool = False
    bundled: RnnWeights | None = None

    @cached_property
    def arrays(self) -> dict[str, Floats]:
        return {name: tensor.all_floats() for name, tensor in self.tensors.items()}

    @property
    def identity(self) -> list[Hashable]:
        return [tensor.identity for tensor in self.tensors.values()]

    @property
    def cell(self) -> str:
        return cell_of(self.tensors)

    @property
    def stored_dtype(self) -> str:
        matrix = self.tensors["weight_ih_l0"]
        if self.bundled:
            return self.bundled.info.dtype
        return "fp32" if isinstance(matrix, Viewed) else matrix.dtype  # a drop-in's, under ragbag's name

    @property
    def nbytes(self) -> int:
        if self.bundled:
            return self.bundled.info.nbytes
        return sum((t.codes if isinstance(t, Affine) else t).nbytes for t in self.tensors.values())

    def info(self, dtype: str) -> RnnInfo:
        """Its shape, and its size at `dtype`, without reading it."""
        arrays = {}
        for name, tensor in self.tensors.items():
            is_coded = dtype == "int8" and len(tensor.shape) == 2
            arrays[name] = np.broadcast_to(np.zeros((), np.int8 if is_coded else np.float32), tensor.shape)
            if is_coded:
                arrays[f"{name}_scale"] = np.broadcast_to(np.float32(0), tensor.shape[:1])
        return RnnWeights(arrays).info

    def build(self, name: str, dtype: str) -> RnnWeights:
        if self.bundled and self.stored_dtype == dtype:
            return self.bundled
        matrices = [tensor for tensor in self.tensors.values() if len(tensor.shape) == 2]
        if dtype != "int8" or not all(isinstance(tensor, ExactCodes) for tensor in matrices):
            return quantize_rnn(self.arrays, dtype, name=name)
        arrays: dict[str, Any] = checked_arrays(self.arrays, name=name)
        for key, tensor in self.tensors.items():
            if isinstance(tensor, ExactCodes):
                scales, _ = tensor.parameters(0, tensor.shape[0])
                arrays |= {key: tensor.codes.all_raw(), f"{key}_scale": scales}
        return RnnWeights({key: np.array(array) for key, array in arrays.items()})


@dataclass(frozen=True)
class Skipped:
    key: str
    reason: str
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    form: str
    tables: Mapping[str, SourceTable]
    # By kind, and then by name.
    components: Mapping[str, Mapping[str, SourceComponent]]
    skipped: tuple[Skipped, ...] = ()
    # Only a bundle and a TorchRec module record them.
    features: Mapping[str, Feature] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    bundle: Bundle | None = None
    warnings: tuple[str, ...] = ()
    # Unlike the warnings, which are about this load, these hold for whatever is made from the checkpoint.
    doubts: tuple[Doubt, ...] = ()
    # Only a torch.export archive has one.
    program: Program | None = None
    # The tables whose keys are those of a TorchRec managed-collision map.
    managed: tuple[str, ...] = ()

    @property
    def weight_bytes(self) -> int:
        """Tied tables count once, as they are stored once."""
        tables = {table.tensor.identity: table.nbytes for table in self.tables.values()}
        return sum(tables.values()) + sum(rnn.nbytes for rnn in self.rnns.values())

    @property
    def keys(self) -> dict[str, KeyMap]:
        return {
            name: cast(KeyMap, each.build(name, "")) for name, each in self.components.get("keys", {}).items()
        }

    @property
    def weights(self) -> dict[str, SourceWeights]:
        every = (item for named in self.components.values() for item in named.items())
        return {name: source for name, source in every if isinstance(source, SourceWeights)}

    @property
    def lstms(self) -> Mapping[str, SourceRnn]:
        return cast(Mapping[str, SourceRnn], self.components.get("lstms", {}))

    @property
    def grus(self) -> Mapping[str, SourceRnn]:
        return cast(Mapping[str, SourceRnn], self.components.get("grus", {}))

    @property
    def rnns(self) -> Mapping[str, SourceRnn]:
        return rnns_in(self.components)
