"""Drop-in `nn.Embedding` and `nn.EmbeddingBag`."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from ragbag.core.arrays import as_floats, as_int_array, as_ints
from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest
from ragbag.core.ragged import KeyedRagged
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
        ids = as_int_array(input, "ids").reshape(-1)
        rows = self._kernel().lookup(KeyedRagged([self._name], ids, lengths=[len(ids)]))[self._name]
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
        bounds = self._bounds(input, offsets)
        if input.is_nested:
            input, weights = input.values(), None if weights is None else weights.values()
        bags = KeyedRagged(
            [self._name],
            as_int_array(input, "ids").reshape(-1),
            offsets=bounds,
            weights=None if weights is None else as_floats(weights, "per_sample_weights").reshape(-1),
        )
        return self._result(self._kernel().lookup(bags, pooling=self.mode).matrix, [per_sample_weights])

    def _bounds(self, input: Any, offsets: torch.Tensor | None) -> Any:
        """The batch + 1 boundaries of the bags."""
        if input.dim() == 2 and offsets is None:
            if not input.is_nested:
                return np.arange(len(input) + 1) * input.shape[1]
            if input.layout == torch.jagged and input.lengths() is None:
                return input.offsets()
            raise self._refusal("a nested input must be jagged and contiguous.")
        if input.dim() != 1 or offsets is None:
            raise self._refusal("give a 1-D input with offsets, or a 2-D input without.")
        starts = as_ints(offsets, "offsets")
        return starts if self.include_last_offset else np.append(starts, len(input))

    def _feature(self) -> Feature:
        padding = None if self.padding_idx is None else self.padding_idx % self.num_embeddings
        return Feature(self._name, pooling=self.mode, padding_id=padding)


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
