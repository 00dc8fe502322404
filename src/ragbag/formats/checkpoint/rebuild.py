"""Reads tensors out of the calls that a pickle would have made to rebuild them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.elements import CARRIERS
from ragbag.formats.checkpoint.packed import Affine
from ragbag.formats.checkpoint.pickles import Placeholder, as_extent
from ragbag.formats.checkpoint.tensors import Exotic, Strided, Tensor, Tiled, Unreadable, covers, row_major
from ragbag.formats.container import as_counts
from ragbag.formats.extents import Damaged, Extent
from ragbag.formats.limits import allowance

# An expanded view repeats its storage, so the file's size does not bound it.
_MAX_EXPANDED_ELEMENTS = 1 << 24
_NUMPY_CODES = {f"{carrier.kind}{carrier.itemsize}": carrier.name for carrier in CARRIERS.values()}


@dataclass
class Storage:
    """One of torch's storages. The legacy form tells where its bytes are only after the pickle."""

    dtype: str
    locate: Callable[[], Extent]
    byte_order: str = "<"


@dataclass(frozen=True)
class PackedParameters:
    """The state of a packed recurrent cell or Linear of torch.ao: nested lists of Tensors and numbers."""

    state: Any


def no_data(shape: Sequence[int], dtype: str) -> Unreadable:
    remedy = "Save the checkpoint after the weights are materialized."
    return Unreadable(shape, dtype, "has no data (it is on the meta device)", remedy)


def freed(shape: Sequence[int], dtype: str) -> Unreadable:
    remedy = "Gather the weights first, as FSDP's full state dict does."
    return Unreadable(shape, dtype, "has no data (its storage has been freed)", remedy)


def one_share(shape: Sequence[int], dtype: str) -> Unreadable:
    remedy = "Save with torch.distributed.checkpoint, or gather a full state dict first."
    return Unreadable(shape, dtype, "holds only one rank's shard", remedy)


def not_dense(shape: Sequence[int], dtype: str, kind: str) -> Exotic:
    return Exotic(
        shape,
        dtype,
        f"is a {quoted(kind)[1:-1]}, which ragbag cannot read",
        "Save it as a plain, dense tensor.",
    )


def quantized(codes: Tensor, shape: Sequence[int], scale: Any, zero_point: Any, axis: int = 0) -> Tensor:
    """For quint4x2, `codes` holds the bytes."""
    fits = all(not isinstance(part, Tensor) or part.shape == tuple(shape[:1]) for part in (scale, zero_point))
    if len(shape) != 2 or axis != 0 or not fits or codes.dtype not in ("quint8", "qint8", "quint4x2"):
        return not_dense(shape, codes.dtype, f"{codes.dtype} tensor quantized along axis {int(axis)}")
    scale, zero_point = (part if isinstance(part, Tensor) else float(part) for part in (scale, zero_point))
    return Affine(codes, shape[1], scale, zero_point)


def rebuild(value: Placeholder) -> Tensor | PackedParameters | None:
    args = value.args
    if args is None or not value.name.startswith(("torch", "numpy")):
        return None
    allowance().visit()
    builder = _BUILDERS.get(value.short_name)
    return builder(value, *args) if builder else None


def tensor_of(value: Any) -> Tensor:
    tensor = rebuild(value) if isinstance(value, Placeholder) else value
    if not isinstance(tensor, Tensor):
        raise Damaged("something else stands where a tensor should")
    return tensor


def set_members(value: Any) -> set[str]:
    """Those that are text."""
    if isinstance(value, Placeholder):
        value = value.args[0] if value.args else ()
    members = value if isinstance(value, list) else ()
    allowance().visit(len(members))
    return {member for member in members if isinstance(member, str)}


def size_of(value: Any) -> tuple[int, ...]:
    """A torch.Size, or a plain sequence."""
    return as_counts(value.args[0] if isinstance(value, Placeholder) and value.args else value)


def view(storage: Storage, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Tensor:
    dtype = dtype or storage.dtype
    if dtype not in CARRIERS:
        return not_dense(size_of(shape), dtype, f"{dtype} tensor")
    data = storage.locate()
    return strided(data, dtype, size_of(shape), size_of(strides), offset, storage.byte_order)


def strided(
    data: Extent, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int, byte_order: str = "<"
) -> Tensor:
    tensor = Strided(data, dtype, shape, strides, offset, byte_order=byte_order)
    if math.prod(shape) <= max(tensor.span, _MAX_EXPANDED_ELEMENTS):
        return tensor
    fault = f"is an expanded view of shape {tensor.shape} with only {tensor.span} stored values"
    return Exotic(shape, dtype, fault, "Save it with .contiguous().")


def _tensor(_: Placeholder, storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Tensor:
    return _unless_negated(view(storage, offset, shape, strides), rest[2:])


def _typed_tensor(
    _: Placeholder, storage: Storage, offset: int, shape: Any, strides: Any, *rest: Any
) -> Tensor:
    return _unless_negated(view(storage, offset, shape, strides, rest[2].short_name), rest[3:])


def _unless_negated(tensor: Tensor, metadata: Sequence[Any]) -> Tensor:
    is_negated = metadata and isinstance(metadata[0], dict) and metadata[0].get("neg")
    return not_dense(tensor.shape, tensor.dtype, "lazily negated view") if is_negated else tensor


def _wrapped(_: Placeholder, data: Any, *rest: Any) -> Tensor:
    return tensor_of(data)


def _meta(_: Placeholder, dtype: Placeholder, shape: Any, *rest: Any) -> Tensor:
    return no_data(size_of(shape), dtype.short_name)


def _sparse(_: Placeholder, layout: Any, data: Sequence[Any]) -> Tensor:
    shape = next(part for part in data[:8] if isinstance(part, Placeholder) and part.short_name == "Size")
    return not_dense(size_of(shape), "float32", "sparse tensor")


def _quantized(
    _: Placeholder, storage: Storage, offset: int, shape: Any, strides: Any, scheme: Any, *rest: Any
) -> Tensor:
    shape = size_of(shape)
    if storage.dtype == "quint4x2":
        if len(shape) != 2 or shape[1] % 2 or offset or size_of(strides) != row_major(shape):
            return not_dense(shape, storage.dtype, "quint4x2 tensor whose rows do not start on a byte")
        codes = view(storage, 0, (shape[0], shape[1] // 2), (shape[1] // 2, 1))
    elif storage.dtype == "quint2x4":
        return not_dense(shape, storage.dtype, "2-bit tensor")
    else:
        codes = view(storage, offset, shape, strides)
    if len(scheme) == 3:
        return quantized(codes, shape, scheme[1], scheme[2])
    return quantized(codes, shape, tensor_of(scheme[1]), tensor_of(scheme[2]), scheme[3])


def _subclass(
    _: Placeholder, builder: Placeholder, cls: Placeholder, args: Sequence[Any], state: Any
) -> Tensor:
    if builder.short_name != "_rebuild_wrapper_subclass":
        return tensor_of(builder(*args))
    holder = Placeholder(cls.name)
    holder.state = state
    attributes = holder.attributes
    dtype, shape = args[1].short_name, size_of(args[2])
    if cls.short_name == "DTensor":
        local = tensor_of(attributes["_local_tensor"])
        placements = attributes["_spec"].attributes["placements"]
        allowance().visit(len(placements))
        is_partial = any("Partial" in placement.name for placement in placements)
        return local if local.shape == shape and not is_partial else one_share(shape, dtype)
    if cls.short_name == "ShardedTensor":
        return _sharded(holder)
    if cls.short_name == "UInt4Tensor":
        return tensor_of(attributes["elem"])
    return not_dense(shape, dtype, cls.name)


def _sharded(value: Placeholder, *args: Any) -> Tensor:
    """A ShardedTensor, whose state is its local shards and then the metadata of the whole."""
    shards, whole = value.state[0], value.state[1].attributes
    shape, dtype = size_of(whole["size"]), whole["tensor_properties"].state[0].short_name
    tiles = [
        (
            size_of(shard.attributes["metadata"].attributes["shard_offsets"]),
            tensor_of(shard.attributes["tensor"]),
        )
        for shard in shards
    ]
    return tiled(shape, dtype, tiles) or one_share(shape, dtype)


def tiled(shape: Sequence[int], dtype: str, tiles: Sequence[tuple[Sequence[int], Tensor]]) -> Tensor | None:
    """None unless the tiles make up the whole."""
    for _, tile in tiles:
        if isinstance(tile, Unreadable):
            return Unreadable(shape, dtype, tile.fault, tile.remedy)
    if len(tiles) == 1 and tiles[0][1].shape == tuple(shape):
        return tiles[0][1]
    if any(tile.dtype != dtype for _, tile in tiles) or not covers(
        shape, [(c, tile.shape) for c, tile in tiles]
    ):
        return None
    return Tiled(shape, dtype, tiles)


def _script_object(value: Placeholder, *args: Any) -> Tensor | PackedParameters:
    return packed_parameters(value.state[0], _unpack)


def _unpack(value: Any) -> Any:
    if isinstance(value, Placeholder):
        return rebuild(value) or (
            value.args[0] if value.args else None
        )  # TorchScript wraps its lists in calls
    return value


def packed_parameters(state: Any, unpack: Callable[[Any], Any]) -> Tensor | PackedParameters:
    """The state of a ScriptObject. A packed embedding's is (version, [table], [], [bit rate])."""

    def convert(value: Any) -> Any:
        allowance().visit()
        value = unpack(value)
        if isinstance(value, PackedParameters):
            return value.state
        return [convert(item) for item in value] if isinstance(value, list | tuple) else value

    match parts := convert(state):
        case [int(), [Affine() as table], *_]:
            return table
    return PackedParameters(parts)


def _array(value: Placeholder, *args: Any) -> Tensor | None:
    shape, dtype, is_fortran, data = value.state[-4:]
    return numpy_tensor(data, dtype, shape, is_fortran)


def _buffer_array(
    _: Placeholder, data: Any, dtype: Placeholder, shape: Any, order: str, *rest: Any
) -> Tensor | None:
    if rest and rest[0] is not None:
        return not_dense(shape, "float32", "numpy array with permuted axes")
    return numpy_tensor(data, dtype, shape, order == "F")


def numpy_tensor(data: Any, dtype: Any, shape: Any, is_fortran: bool) -> Tensor | None:
    """None for an array of anything but numbers. `data` is an Extent, or pickled bytes."""
    code = dtype.args[0] if dtype.args else None
    if isinstance(code, Placeholder) and code.name.startswith("ml_dtypes.") and code.short_name in CARRIERS:
        name = code.short_name
    elif isinstance(code, str) and code in _NUMPY_CODES:
        name = _NUMPY_CODES[code]
    else:
        return None
    shape, data = size_of(shape), data if isinstance(data, Extent) else as_extent(data)
    strides = row_major(shape[::-1])[::-1] if is_fortran else None
    return Strided(data, name, shape, strides, byte_order=dtype.state[1])


def numpy_view(data: Extent, dtype: np.dtype[Any], shape: Sequence[int], is_fortran: bool) -> Tensor:
    strides = row_major(shape[::-1])[::-1] if is_fortran else None
    return Strided(data, dtype.name, shape, strides, byte_order=dtype.byteorder)


_BUILDERS: dict[str, Callable[..., Tensor | PackedParameters | None]] = {
    "_rebuild_tensor": _tensor,
    "_rebuild_tensor_v2": _tensor,
    "_rebuild_tensor_v3": _typed_tensor,
    "_rebuild_parameter": _wrapped,
    "_rebuild_parameter_with_state": _wrapped,
    "_rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "_rebuild_device_tensor_from_numpy": _wrapped,
    "Parameter": _wrapped,
    "_rebuild_meta_tensor_no_storage": _meta,
    "_rebuild_sparse_tensor": _sparse,
    "_rebuild_qtensor": _quantized,
    "_rebuild_from_type": _subclass,
    "_rebuild_from_type_v2": _subclass,
    "ShardedTensor": _sharded,
    "ScriptObject": _script_object,
    "_reconstruct": _array,
    "_frombuffer": _buffer_array,
}
