"""Drop-in `nn.Embedding` and `nn.EmbeddingBag`."""

from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ragbag.core.arrays import Ints, as_floats, as_int_array
from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupResult
from ragbag.kernels.table import PackedTable
from ragbag.runtime.model import Model
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.torch._base import QuantizedModule, outside_graphs


class _QuantizedTable(QuantizedModule[Model]):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def __init__(self, original: nn.Module, name: str, table: PackedTable, options: RunOptions) -> None:
        super().__init__(original, name, table.dtype, options)
        self.num_embeddings, self.embedding_dim = table.rows, table.dim
        self._store("rows", table.data)

    @property
    @outside_graphs
    def weight(self) -> torch.Tensor:
        """The table as floats, for code that reads it directly. Each use decodes it again."""
        return _DecodedOnUse(self._table(), self._like.dtype)

    def _feature(self) -> Feature:
        raise NotImplementedError

    def _lookup(self, request: LookupRequest) -> LookupResult:
        return cast(LookupResult, self._kernel()._execute(request))

    def _table(self) -> PackedTable:
        return PackedTable(self._stored("rows"), self._format, self.embedding_dim)

    def _build(self) -> Model:
        parts = ModelParts({self._name: self._table()}, {self._name: self._feature()}, {}, revision="")
        return Model(parts, self._options)


class QuantizedEmbedding(_QuantizedTable):
    SETTINGS = ("num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type", "sparse")

    @outside_graphs
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested:
            raise self._refusal("nested tensors are not supported. Pass their values().")
        ids = _flat_ids(input)
        bags = KeyedRagged((self._name,), ids, lengths=np.array((len(ids),)))
        rows = self._lookup(LookupRequest(bags))[self._name]
        return self._result(rows.reshape(*input.shape, self.embedding_dim))

    def _feature(self) -> Feature:
        # In nn.Embedding, padding_idx only stops gradients: that row is returned as it is stored.
        return Feature(self._name, pooling="none")


class QuantizedEmbeddingBag(_QuantizedTable):
    SETTINGS = (*QuantizedEmbedding.SETTINGS, "mode", "include_last_offset")
    mode: str
    include_last_offset: bool

    @outside_graphs
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weights = per_sample_weights
        if weights is not None and weights.shape != input.shape:
            raise self._refusal(
                f"per_sample_weights has shape {tuple(weights.shape)}, not the input's {tuple(input.shape)}."
            )
        if weights is not None and self.mode != "sum":
            raise self._refusal(f'per_sample_weights needs mode="sum", as in torch, not "{self.mode}".')
        if input.is_nested:
            if offsets is not None or input.dim() != 2 or input.layout != torch.jagged:
                raise self._refusal("a nested input must be 2-D and jagged, and come without offsets.")
            jagged: Any = input.contiguous()
            ids, lengths = _flat_ids(jagged.values()), np.diff(jagged.offsets().numpy())
            weights = None if weights is None else weights.contiguous().values()
        elif input.dim() == 2 and offsets is None:
            ids, lengths = _flat_ids(input), np.full(len(input), input.shape[1])
        elif input.dim() == 1 and offsets is not None and offsets.dim() == 1:
            ids = _flat_ids(input)
            lengths = self._lengths(_flat_ids(offsets), ids)
        else:
            raise self._refusal("give a 1-D input with offsets, or a 2-D input without.")
        factors = None if weights is None else as_floats(weights, "per_sample_weights").reshape(-1)
        request = LookupRequest(KeyedRagged((self._name,), ids, lengths=lengths, weights=factors), self.mode)
        return self._result(self._lookup(request).matrix, (per_sample_weights,))

    def _lengths(self, offsets: Ints, ids: Ints) -> Ints:
        bounds = offsets if self.include_last_offset else np.concatenate((offsets, (len(ids),)))
        lengths = bounds[1:] - bounds[:-1]
        if len(bounds) and bounds[0] == 0 and bounds[-1] == len(ids) and not np.count_nonzero(lengths < 0):
            return lengths
        return Ragged(ids, offsets=bounds).lengths  # slower, and names the fault

    def _feature(self) -> Feature:
        padding = None if self.padding_idx is None else self.padding_idx % self.num_embeddings
        return Feature(self._name, pooling=self.mode, padding_id=padding)


def _flat_ids(tensor: torch.Tensor) -> Ints:
    if type(tensor) is torch.Tensor and tensor.dtype is torch.int64 and tensor.is_cpu:
        return tensor.numpy().ravel()  # the usual case; a small call is mostly overhead
    return as_int_array(tensor, "ids and offsets").ravel()


class _DecodedOnUse(torch.Tensor):
    """Gives its shape, dtype and device for free. Models ask for those on every call."""

    table: PackedTable
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, table: PackedTable, dtype: torch.dtype) -> "_DecodedOnUse":
        tensor = torch.Tensor._make_wrapper_subclass(cls, (table.rows, table.dim), dtype=dtype)
        tensor.table = table
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def decoded(self) -> torch.Tensor:
        return torch.from_numpy(self.table.dequantize()).to(self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy()

    def tolist(self) -> Any:
        return self.decoded().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if operator._schema.is_mutable and isinstance((kwargs or {}).get("out", args[0]), cls):
            raise InvalidRequest(
                "a quantized weight cannot be changed. Change the original, and quantize again."
            )
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return operator(*args, **kwargs)
