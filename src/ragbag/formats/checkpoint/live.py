"""Arrays, tensors and modules that are already in memory. Only a caller who passed one has imported torch."""

import sys
from typing import Any

import numpy as np

from ragbag.core.arrays import is_freed
from ragbag.formats.checkpoint import rebuild
from ragbag.formats.checkpoint.elements import CARRIERS
from ragbag.formats.checkpoint.tensors import InMemory, Tensor


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def wrap(value: Any) -> Tensor | rebuild.PackedParameters | None:
    if isinstance(value, np.ndarray):
        if np.ma.isMaskedArray(value):
            return rebuild.not_dense(value.shape, value.dtype.name, "masked array")
        array, name = np.asarray(value), value.dtype.name
        # An array of ml_dtypes, as JAX makes them, is read by its bits.
        return (
            InMemory(array.view(CARRIERS[name]), name)
            if name in CARRIERS and array.dtype.isbuiltin == 2
            else InMemory(array)
        )
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _tensor(torch, value)
    if torch and isinstance(value, torch.ScriptObject):
        return rebuild.packed_parameters(value.__getstate__()[0], lambda part: wrap(part) or part)
    is_matrix = hasattr(value, "__array__") and getattr(value, "ndim", 0) == 2
    return wrap(np.asarray(value)) if is_matrix else None


def _tensor(torch: Any, value: Any) -> Tensor:
    kind, dtype = type(value).__name__, str(value.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(value):
        return rebuild.no_data((), dtype)
    if value.is_nested:
        return rebuild.not_dense((), dtype, "nested tensor")
    shape = tuple(value.shape)
    if kind == "UInt4Tensor":
        return _tensor(torch, value.elem)
    if kind == "DTensor":
        local = value.to_local()
        is_whole = local.shape == value.shape and not any(p.is_partial() for p in value.placements)
        return _tensor(torch, local) if is_whole else rebuild.one_share(shape, dtype)
    if kind == "ShardedTensor":
        tiles = [
            (shard.metadata.shard_offsets, _tensor(torch, shard.tensor)) for shard in value.local_shards()
        ]
        return rebuild.tiled(shape, dtype, tiles) or rebuild.one_share(shape, dtype)
    if value.is_meta:
        return rebuild.no_data(shape, dtype)
    is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if value.layout != torch.strided or dtype not in CARRIERS or is_wrapper:
        return rebuild.not_dense(shape, dtype, kind if is_wrapper else f"{value.layout} {dtype} tensor")
    if is_freed(value):
        return rebuild.freed(shape, dtype)
    value = value.detach().cpu()
    if value.is_quantized:
        return _quantized(torch, value, dtype)
    return InMemory(
        value.resolve_conj().resolve_neg().view(getattr(torch, CARRIERS[dtype].name)).numpy(), dtype
    )


def _quantized(torch: Any, value: Any, dtype: str) -> Tensor:
    shape = tuple(value.shape)
    if len(shape) != 2 or dtype == "quint2x4" or (dtype == "quint4x2" and shape[1] % 2):
        return rebuild.not_dense(shape, dtype, f"{dtype} tensor of shape {shape}")
    width = shape[1] // 2 if dtype == "quint4x2" else shape[1]
    codes = InMemory(value.int_repr().numpy().reshape(shape[0], width), dtype)
    if value.qscheme() == torch.per_tensor_affine:
        return rebuild.quantized(codes, shape, value.q_scale(), value.q_zero_point())
    scales, zero_points = (
        InMemory(t.numpy()) for t in (value.q_per_channel_scales(), value.q_per_channel_zero_points())
    )
    return rebuild.quantized(codes, shape, scales, zero_points, value.q_per_channel_axis())
