"""What a checkpoint holds, whatever its form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ragbag.core.arrays import Floats
from ragbag.core.description import Feature, LstmInfo
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.checkpoint.packed import Affine, Packed
from ragbag.runtime.checkpoint.tensors import Tensor


@dataclass(frozen=True, eq=False)
class SourceTable:
    key: str
    tensor: Tensor
    # None unless the checkpoint records them.
    pooling: str | None = None
    padding_id: int | None = None
    # Whether a padding id of None is known, not assumed.
    records_padding: bool = False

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


@dataclass(frozen=True, eq=False)
class SourceLstm:
    # Under torch's names.
    tensors: Mapping[str, Tensor]
    quantized: bool = False
    bundled: LstmWeights | None = None

    @cached_property
    def arrays(self) -> dict[str, Floats]:
        return {name: tensor.all_floats() for name, tensor in self.tensors.items()}

    @property
    def stored_dtype(self) -> str:
        return self.bundled.info.dtype if self.bundled else self.tensors["weight_ih_l0"].dtype

    @property
    def nbytes(self) -> int:
        if self.bundled:
            return self.bundled.info.nbytes
        return sum((t.codes if isinstance(t, Affine) else t).nbytes for t in self.tensors.values())

    def info(self, dtype: str) -> LstmInfo:
        """Its shape, and its size at `dtype`, without reading it."""
        arrays = {}
        for name, tensor in self.tensors.items():
            is_coded = dtype == "int8" and len(tensor.shape) == 2
            arrays[name] = np.broadcast_to(np.zeros((), np.int8 if is_coded else np.float32), tensor.shape)
            if is_coded:
                arrays[f"{name}_scale"] = np.broadcast_to(np.float32(0), tensor.shape[:1])
        return LstmWeights(arrays).info


@dataclass(frozen=True)
class Skipped:
    key: str
    reason: str
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    form: str
    tables: Mapping[str, SourceTable]
    lstms: Mapping[str, SourceLstm]
    skipped: tuple[Skipped, ...] = ()
    # Only a bundle has them.
    features: Mapping[str, Feature] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    bundle: Bundle | None = None
    warnings: tuple[str, ...] = ()
