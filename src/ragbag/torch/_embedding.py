"""Drop-in `nn.Embedding` and `nn.EmbeddingBag`.

A usual call is one native call, from tensors to a tensor. That answers None to anything else, which then
goes the way of `Model.lookup`: arguments are converted, and faults are found and worded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from ragbag.core.arrays import Ints, as_int_array
from ragbag.core.description import DTYPES, POOLINGS, Feature, TableInfo
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import LookupRequest
from ragbag.core.results import LookupResult
from ragbag.formats.parts import ModelParts
from ragbag.kernels import _native
from ragbag.kernels.cost import CostModel
from ragbag.kernels.cpu import resolve_threads
from ragbag.kernels.operands import native_machine
from ragbag.kernels.table import PackedTable, row_bytes
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions
from ragbag.torch._base import QuantizedModule, floats_of, on_cpu, with_memory
from ragbag.torch._weights import outside_graphs


@dataclass(frozen=True)
class _TableDecoder:
    module_name: str
    buffers: dict[str, Any]
    dtype: str
    dim: int

    def __call__(self, pick_rows: Callable[[torch.Tensor], torch.Tensor] | None = None) -> torch.Tensor:
        packed = on_cpu(self.buffers[f"rows_{self.dtype}"], self.module_name)
        packed = packed if pick_rows is None else pick_rows(packed)
        rows = np.ascontiguousarray(packed.numpy()).reshape(-1, packed.shape[-1])
        values = PackedTable(rows, self.dtype, self.dim).dequantize()
        return torch.from_numpy(values.reshape(*packed.shape[:-1], self.dim))


class _Lookups:
    """Both ways to look ids up in one table."""

    def __init__(self, table: TableInfo, feature: Feature, options: RunOptions) -> None:
        self._table, self._feature, self._options = table, feature, options
        self._model: tuple[object, Model] | None = None
        costs, pooled = CostModel(), feature.pooling != "none"
        self.native = _native.TensorLookup(
            DTYPES.index(table.dtype),
            table.rows,
            table.dim,
            POOLINGS.index(feature.pooling),
            -1 if feature.padding_id is None else feature.padding_id,
            costs.per_id(table, reduce=pooled, weighted=False)[2:],
            costs.per_bag(table, reduce=pooled)[2:],
            native_machine(),
            resolve_threads(options.threads),
        )

    def checked(self, buffer: torch.Tensor, request: LookupRequest) -> LookupResult:
        # torch may move a buffer unannounced, as when another process is sent it, and frees its old place.
        place, known = (buffer.data_ptr(), buffer.shape, buffer.stride()), self._model
        if known is None or known[0] != place:
            name = self._feature.table
            table = PackedTable(np.ascontiguousarray(buffer.numpy()), self._table.dtype, self._table.dim)
            parts = ModelParts({name: table}, {name: self._feature}, {}, revision="")
            known = place, Model(parts, self._options)
            self._model = known if buffer.is_contiguous() else None
        return cast(LookupResult, known[1]._execute(request))


class _QuantizedTable(QuantizedModule[_Lookups]):
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def __init__(self, original: nn.Module, name: str, table: PackedTable, options: RunOptions) -> None:
        super().__init__(original, name, table.dtype, options)
        self.num_embeddings, self.embedding_dim = table.rows, table.dim
        self._key = f"rows_{table.dtype}"
        self._store("rows", table.data)
        decoder = _TableDecoder(name, self._buffers, table.dtype, table.dim)
        self._stand_in("weight", (table.rows, table.dim), decoder)

    def _feature(self) -> Feature:
        raise NotImplementedError

    def _lookup(self, request: LookupRequest) -> LookupResult:
        return self._kernel().checked(on_cpu(self._buffers[self._key], self._name), request)

    def _build(self) -> _Lookups:
        rows, dim = self.num_embeddings, self.embedding_dim
        table = TableInfo(rows, dim, self._format, rows * row_bytes(self._format, dim))
        return _Lookups(table, self._feature(), self._options)


class QuantizedEmbedding(_QuantizedTable):
    SETTINGS = ("num_embeddings", "embedding_dim", "padding_idx", "max_norm", "norm_type", "sparse")

    @outside_graphs
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self._kernel().native.rows(self._buffers[self._key], input)
        return self._result(self._checked(input) if rows is None else rows)

    def _checked(self, input: torch.Tensor) -> torch.Tensor:
        if input.is_nested:
            raise self._refusal("nested tensors are not supported. Pass their values().")
        ids = _flat_ids(input)
        bags = KeyedRagged((self._name,), ids, lengths=np.array((len(ids),)))
        rows = self._lookup(LookupRequest(bags))[self._name]
        return torch.from_numpy(rows.reshape(*input.shape, self.embedding_dim))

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
        pooled = self._kernel().native.bags(
            self._buffers[self._key], input, offsets, bool(self.include_last_offset), per_sample_weights
        )
        if pooled is None:
            pooled = self._checked(input, offsets, per_sample_weights)
        return self._result(pooled, (per_sample_weights,))

    def _checked(
        self, input: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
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
        factors = None if weights is None else floats_of(weights, "per_sample_weights").reshape(-1)
        request = LookupRequest(KeyedRagged((self._name,), ids, lengths=lengths, weights=factors), self.mode)
        return torch.from_numpy(self._lookup(request).matrix)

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
    return as_int_array(with_memory(tensor, "ids and offsets"), "ids and offsets").ravel()
