"""Copies a module, swapping each embedding and LSTM for its drop-in."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from ragbag.core.arrays import as_floats
from ragbag.core.description import DTYPES
from ragbag.core.errors import InvalidRequest, listed, one_of, quoted
from ragbag.kernels.cpu import resolve_threads
from ragbag.kernels.table import PackedTable
from ragbag.quant.lstm import quantize_lstm
from ragbag.quant.tables import quantize_rows
from ragbag.runtime.engine import check_run_options
from ragbag.runtime.names import assign, find_all
from ragbag.runtime.parts import RunOptions
from ragbag.runtime.planning import check_lstm_dtypes
from ragbag.torch._base import QuantizedModule
from ragbag.torch._embedding import QuantizedEmbedding, QuantizedEmbeddingBag
from ragbag.torch._lstm import QuantizedLSTM

_Module = TypeVar("_Module", bound=nn.Module)

_KINDS = (nn.Embedding, nn.EmbeddingBag, nn.LSTM)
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
    """A copy, in eval mode, in which every `nn.Embedding`, `nn.EmbeddingBag` and `nn.LSTM` runs on ragbag.

    `dtype` is "fp32", "fp16", "int8" or "int4", or `{glob: dtype}` with int8 for the rest. An LSTM is fp32
    when that is asked, else int8. Modules that `skip` names, by name or glob, stay in PyTorch. A module whose
    meaning cannot be kept is refused. The original is not changed.
    """
    if not isinstance(module, nn.Module):
        raise InvalidRequest(f"quantize takes an nn.Module, not {type(module).__name__}. See ragbag.load.")
    named = {name or "module": child for name, child in module.named_modules(remove_duplicate=False)}
    found = {name: child for name, child in named.items() if _is_replaceable(child)}
    patterns = [skip] if isinstance(skip, str) else skip
    kept = {id(found[name]) for pattern in patterns for name in find_all(pattern, found, "skip")}
    found = {name: child for name, child in found.items() if id(child) not in kept}
    if not found:
        raise InvalidRequest("the module has no nn.Embedding, nn.EmbeddingBag or nn.LSTM left to quantize.")
    for name, child in found.items():
        if fault := _why_not(child):
            raise InvalidRequest(
                f"module {quoted(name)} cannot be quantized: {fault} To leave it in PyTorch, pass "
                f"skip=[{quoted(name)}]."
            )
    dtypes = _dtypes(dtype, found)
    options = RunOptions(reduce_range=reduce_range, threads=threads)
    check_run_options(options)
    tables: dict[object, PackedTable] = {}
    replacements: dict[int, Any] = {}
    for name, child in found.items():
        if id(child) not in replacements:
            replacements[id(child)] = _replacement(child, name, dtypes[id(child)], options, tables)
    # As deepcopy's memo, these take the originals' places everywhere, and no fp32 table is copied.
    return copy.deepcopy(module, replacements).eval()


def _is_replaceable(module: nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", None)
    return isinstance(module, _KINDS) or scripted in [kind.__name__ for kind in _KINDS]


def _why_not(module: nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "it is compiled by TorchScript. Quantize the Python module."
    if torch.nn.utils.parametrize.is_parametrized(module):
        return "its weight is parametrized. Call remove_parametrizations first."
    base = next(kind for kind in _KINDS if isinstance(module, kind))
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
    own = module._flat_weights_names if isinstance(module, nn.LSTM) else ["weight"]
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
        if not weight.is_floating_point() or not weight.numel():
            return f"its weight is {weight.dtype} of shape {tuple(weight.shape)}, but must hold floats."
    return None


def _dtypes(dtype: str | Mapping[str, str], modules: Mapping[str, nn.Module]) -> dict[int, str]:
    """The format of each module, by its identity, as one module may have several names."""
    stated: dict[int, str] = {}
    patterns = dtype if isinstance(dtype, Mapping) else {"*": dtype}
    for name, value in assign(patterns, modules, "dtype").items():
        if stated.setdefault(id(modules[name]), one_of("dtype", value, DTYPES)) != value:
            raise InvalidRequest(
                f"dtype gives {quoted(name)} another format than its other name. Give both one."
            )
    tables = [name for name, module in modules.items() if not isinstance(module, nn.LSTM)]
    check_lstm_dtypes(patterns, modules, tables)
    return {id(module): stated.get(id(module), "int8") for module in modules.values()}


def _replacement(
    module: Any, name: str, dtype: str, options: RunOptions, tables: dict[object, PackedTable]
) -> QuantizedModule[Any]:
    replacement: QuantizedModule[Any]
    if isinstance(module, nn.LSTM):
        arrays = {
            key: as_floats(weight, key) for key, weight in module.named_parameters(remove_duplicate=False)
        }
        weights = quantize_lstm(arrays, "fp32" if dtype == "fp32" else "int8", name=name)
        replacement = QuantizedLSTM(module, name, weights, options)
    else:
        tie = (id(module.weight), dtype, module.max_norm, module.norm_type)
        if tie not in tables:
            tables[tie] = _packed(module, name, dtype, resolve_threads(options.threads))
        kind = QuantizedEmbedding if isinstance(module, nn.Embedding) else QuantizedEmbeddingBag
        replacement = kind(module, name, tables[tie], options)
    for key, value in vars(module).items():  # what the user's own code attached
        if not key.startswith("_") and not hasattr(replacement, key):
            setattr(replacement, key, copy.deepcopy(value))
    return replacement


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
