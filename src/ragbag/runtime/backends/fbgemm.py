"""Bags on FBGEMM's table-batched operator, over a second copy of the tables in its row layout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ragbag.core.arrays import Bytes, Floats
from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.extras import fbgemm_remedy
from ragbag.core.ragged import Ragged
from ragbag.core.requests import LookupRequest
from ragbag.core.validation import resolve_features
from ragbag.kernels.table import PackedTable
from ragbag.runtime.backends.fallback import FallbackLookup
from ragbag.runtime.operators.base import CheckedJob, OperatorContext

try:
    import torch
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )
except (ImportError, OSError, AttributeError) as error:
    raise InvalidRequest(f'backend "fbgemm" cannot load FBGEMM ({error}). {fbgemm_remedy()}') from None

_REMEDY = 'Use backend "native" or "reference".'


def table_batched_operator(tables: Sequence[tuple[str, PackedTable]]) -> Any:
    """FBGEMM's module with the same codes as `tables`, summing into float32."""
    specs = []
    for name, table in tables:
        multiple = SparseType(table.dtype).align_size()
        if table.dim % multiple or not 0 < table.rows < 2**31:
            raise InvalidRequest(
                f'table {quoted(name)} is {table.rows} by {table.dim}, but backend "fbgemm" needs 1 to '
                f"2**31 - 1 rows and, at {table.dtype}, a dim that is a multiple of {multiple}. {_REMEDY}"
            )
        specs.append((name, table.rows, table.dim, SparseType(table.dtype), EmbeddingLocation.HOST))
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", output_dtype=SparseType.FP32)
    module.initialize_weights()
    for (name, table), (codes, scale_and_bias) in zip(tables, module.split_embedding_weights(), strict=True):
        codes.numpy()[:] = table.data[:, : codes.shape[1]]
        if table.dtype == "int8":
            scale_and_bias.numpy()[:] = _half_scale_and_bias(name, table)
        elif table.dtype == "int4":
            scale_and_bias.numpy()[:] = table.data[:, -4:]
    return module


def _half_scale_and_bias(name: str, table: PackedTable) -> Bytes:
    """FBGEMM keeps these in fp16. Refused if that moves a value by over 1/255 of the table's largest."""
    exact = table.data[:, -8:].copy().view("<f4")
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype("<f2")
        lost = np.abs(rounded - exact)
        shift = 255 * lost[:, 0] + lost[:, 1]
        largest = np.maximum(
            np.abs(exact[:, 1]), np.abs(255.0 * exact[:, 0].astype(np.float64) + exact[:, 1])
        ).max()
    if shift.max() > largest / 255:
        raise InvalidRequest(
            f'table {quoted(name)}: backend "fbgemm" stores scale and bias as fp16, which cannot hold '
            f"those of row {int(shift.argmax())}. {_REMEDY}"
        )
    return rounded.view(np.uint8)


def _refuse_max(name: str, feature: Feature) -> None:
    if feature.pooling == "max":
        raise InvalidRequest(f'feature {quoted(name)}: backend "fbgemm" has no "max" pooling. {_REMEDY}')


class FbgemmLookup(FallbackLookup):
    """One module a table, because a module's features are fixed and a request's are not."""

    def __init__(self, context: OperatorContext) -> None:
        super().__init__(context)
        for name, feature in context.description.features.items():
            _refuse_max(name, feature)
        self._modules: dict[PackedTable, Any] = {}
        for name, table in context.parts.tables.items():
            if table not in self._modules:
                self._modules[table] = table_batched_operator([(name, table)])

    def prepare(self, request: LookupRequest) -> CheckedJob:
        features, _ = resolve_features(request, self._context.description)
        for name, feature in zip(request.bags.keys, features, strict=True):
            _refuse_max(name, feature)
        return super().prepare(request)

    def _reduce(self, table: str, bags: Ragged, *, take_max: bool) -> Floats:
        packed = self._context.parts.tables[table]
        if not len(bags.values):
            return np.zeros((len(bags), packed.dim), np.float32)
        offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(bags.lengths)]))
        weights = None if bags.weights is None else torch.from_numpy(bags.weights)
        return np.asarray(self._modules[packed](torch.from_numpy(bags.values), offsets, weights).numpy())
