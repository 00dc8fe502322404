"""Copies a module, swapping each embedding, LSTM and GRU for its drop-in."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ragbag.core.arrays import as_floats, is_freed
from ragbag.core.description import DTYPES
from ragbag.core.errors import CheckpointError, InvalidRequest, listed, one_of, quoted
from ragbag.formats.names import select
from ragbag.kernels.cpu import resolve_threads
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.kernels.table import PackedTable
from ragbag.loading.planning import assign_dtypes
from ragbag.quant.rnn import checked_arrays, quantize_rnn
from ragbag.quant.tables import quantize_rows
from ragbag.runtime.engine import check_run_options
from ragbag.runtime.options import RunOptions
from ragbag.torch._base import QuantizedModule
from ragbag.torch._embedding import QuantizedEmbedding, QuantizedEmbeddingBag
from ragbag.torch._holders import ReplacedWeight, list_weights_where_none_are_left, redirect_holders
from ragbag.torch._rnn import QuantizedGRUCell, QuantizedRNN

_Module = TypeVar("_Module", bound=nn.Module)

_NOUNS: dict[type[nn.Module], str] = {
    nn.Embedding: "table",
    nn.EmbeddingBag: "table",
    nn.LSTM: "LSTM",
    nn.GRU: "GRU",
    nn.GRUCell: "GRU",
}
_PIECE_VALUES = 1 << 22
# What a subclass may define without changing what a trained module does.
_HARMLESS_METHODS = {"__init__", "__annotate_func__", "reset_parameters", "extra_repr"}


def quantize(
    module: _Module,
    *,
    dtype: str | Mapping[str, str] = "int8",
    skip: str | Iterable[str] = (),
    reduce_range: bool | None = None,
    threads: int | None = None,
) -> _Module:
    """A copy, in eval mode, whose `Embedding`, `EmbeddingBag`, `LSTM`, `GRU` and `GRUCell` run on ragbag.

    `dtype` is "fp32", "fp16", "int8" or "int4", or `{glob: dtype}` with int8 for the rest. A recurrent layer
    is fp32 when that is asked, else int8. Modules that `skip` names, by name or glob, stay in PyTorch. One
    whose meaning cannot be kept is refused, or if a GRU, stays with a warning. The original is not changed.
    """
    if not isinstance(module, nn.Module):
        raise InvalidRequest(f"quantize takes an nn.Module, not {type(module).__name__}. See ragbag.load.")
    named = {name or "module": child for name, child in module.named_modules(remove_duplicate=False)}
    found = {name: child for name, child in named.items() if _noun(child)}
    grus = [name for name, child in found.items() if _noun(child) == "GRU"]
    patterns = [skip] if isinstance(skip, str) else skip
    kept = {id(found[name]) for pattern in patterns for name in select(pattern, found, "skip", grus)}
    found = {name: child for name, child in found.items() if id(child) not in kept}
    for name, child in list(found.items()):
        fault = _why_not(child)
        # Release 1 left every GRU in PyTorch, and what it accepted must still work.
        if name in grus and (fault := fault or _bad_weights(child, name)):
            warnings.warn(f"module {quoted(name)} stays in PyTorch: {fault}", stacklevel=2)
            del found[name]
        elif fault:
            raise InvalidRequest(
                f"module {quoted(name)} cannot be quantized: {fault} To leave it in PyTorch, pass "
                f"skip=[{quoted(name)}]."
            )
    if not found:
        raise InvalidRequest(
            "the module has no nn.Embedding, nn.EmbeddingBag, nn.LSTM or nn.GRU left to quantize."
        )
    dtypes = _dtypes(dtype, found)
    options = RunOptions(reduce_range=reduce_range, threads=threads)
    check_run_options(options)
    tables: dict[object, PackedTable] = {}
    replacements: dict[int, Any] = {}
    for name, child in found.items():
        if id(child) not in replacements:
            replacements[id(child)] = _replacement(child, name, dtypes[id(child)], options, tables)
    return _copy_with(module, replacements).eval()


def _copy_with(module: _Module, replacements: Mapping[int, QuantizedModule[Any]]) -> _Module:
    modules = dict(module.named_modules())
    pairs = [(child, replacements[id(child)]) for child in modules.values() if id(child) in replacements]
    weights = [
        ReplacedWeight(drop_in._name, getattr(child, key), stand_in)
        for child, drop_in in pairs
        for key, stand_in in drop_in._weights.items()
    ]
    # In deepcopy's memo, these take the originals' places everywhere, and no fp32 table is copied.
    memo: dict[int, Any] = dict(replacements)
    for notice in redirect_holders(modules, weights, memo):
        warnings.warn(notice, stacklevel=3)
    result = copy.deepcopy(module, memo)
    for child, drop_in in pairs:
        for key, value in vars(child).items():  # what the user's own code attached
            if not key.startswith("_") and not hasattr(drop_in, key):
                vars(drop_in)[key] = copy.deepcopy(value, memo)
    list_weights_where_none_are_left(result)
    return result


def _noun(module: nn.Module) -> str:
    """Empty for a module that has no drop-in."""
    scripted = isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", None)
    return next(
        (n for kind, n in _NOUNS.items() if isinstance(module, kind) or scripted == kind.__name__), ""
    )


def _rnn_arrays(module: nn.Module) -> dict[str, Any]:
    arrays = {key: as_floats(weight, key) for key, weight in module.named_parameters(remove_duplicate=False)}
    return dict(RnnWeights.of_cell(arrays).arrays) if isinstance(module, nn.GRUCell) else arrays


def _bad_weights(module: nn.Module, name: str) -> str | None:
    try:
        checked_arrays(_rnn_arrays(module), name=name)
    except CheckpointError as error:
        return str(error)
    return None


def _why_not(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript. Quantize the Python module."
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "its weight is parametrized. Call remove_parametrizations first."
    base = next(kind for kind in _NOUNS if isinstance(module, kind))
    added = [
        key
        for owner in (module, *type(module).__mro__)
        if owner not in base.__mro__
        for key, value in vars(owner).items()
        if (callable(value) or isinstance(value, property | classmethod)) and key not in _HARMLESS_METHODS
    ]
    if added:
        return f"it adds {listed(added)} to nn.{base.__name__}, and that code would be lost."
    if module._forward_hooks or module._forward_pre_hooks:
        return (
            "it has forward hooks, as pruning and weight_norm add, which may change its result. Remove them."
        )
    own = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"] if base is nn.GRUCell else ["weight"]
    if isinstance(module, nn.RNNBase):
        own = module._flat_weights_names
    held = [*module._parameters, *module._buffers, *module._modules]
    if extra := [key for key in held if key not in own]:
        return f"it also holds {listed(extra)}, which would be lost."
    if not list(module.parameters()):
        return "its weight is not a parameter."
    for weight in module.parameters():
        if not weight.is_cpu:
            return f"its weights are on the device {weight.device}. Load them on the CPU."
        if type(weight) is not nn.Parameter or weight.layout != torch.strided:
            return f"its weight is a {type(weight).__name__}, not a plain dense parameter."
        if is_freed(weight):
            return "the storage of its weight has been freed. Gather the weights first."
        if not weight.is_floating_point() or not weight.numel():
            return f"its weight is {weight.dtype} of shape {tuple(weight.shape)}, but must hold floats."
    return None


def _dtypes(dtype: str | Mapping[str, str], modules: Mapping[str, nn.Module]) -> dict[int, str]:
    """The format of each module, by its identity, as one module may have several names."""
    stated: dict[int, str] = {}
    patterns = dtype if isinstance(dtype, Mapping) else {"*": dtype}
    for value in patterns.values():
        one_of("dtype", value, DTYPES)
    nouns = {name: _noun(module) for name, module in modules.items()}
    for name, value in assign_dtypes(patterns, nouns).items():
        if stated.setdefault(id(modules[name]), value) != value:
            raise InvalidRequest(
                f"dtype gives {quoted(name)} another format than its other name. Give both one."
            )
    return {id(module): stated.get(id(module), "int8") for module in modules.values()}


def _replacement(
    module: Any, name: str, dtype: str, options: RunOptions, tables: dict[object, PackedTable]
) -> QuantizedModule[Any]:
    if _noun(module) != "table":
        weights = quantize_rnn(_rnn_arrays(module), "fp32" if dtype == "fp32" else "int8", name=name)
        drop_in = QuantizedGRUCell if isinstance(module, nn.GRUCell) else QuantizedRNN
        return drop_in(module, name, weights, options)
    tie = (id(module.weight), dtype, module.max_norm, module.norm_type)
    if tie not in tables:
        tables[tie] = _packed(module, name, dtype, resolve_threads(options.threads))
    kind = QuantizedEmbedding if isinstance(module, nn.Embedding) else QuantizedEmbeddingBag
    return kind(module, name, tables[tie], options)


def _packed(module: nn.Embedding | nn.EmbeddingBag, name: str, dtype: str, threads: int) -> PackedTable:
    rows, dim = module.weight.shape
    table = PackedTable.empty(dtype, rows, dim)
    step = max(1, _PIECE_VALUES // dim)
    for start in range(0, rows, step):
        piece = module.weight.detach()[start : start + step].float()
        if module.max_norm is not None:  # torch shortens a row when it is first looked up; all are done now
            piece = piece.renorm(module.norm_type, 0, module.max_norm)
        out = table.data[start : start + step]
        quantize_rows(piece.numpy(), dtype, out, name=name, first_row=start, threads=threads)
    return table
