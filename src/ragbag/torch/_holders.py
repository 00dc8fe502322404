"""What else in a model holds the weights that are being replaced, or counts on finding them."""

import gc
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import nn

from ragbag.core.errors import quoted
from ragbag.torch._base import QuantizedModule

_LEAVES = (type, types.ModuleType, types.BuiltinFunctionType, str, bytes, int, float)


@dataclass(frozen=True)
class ReplacedWeight:
    module_name: str
    original: torch.Tensor
    stand_in: torch.Tensor


def redirect_holders(
    modules: Mapping[str, nn.Module], weights: list[ReplacedWeight], memo: dict[int, Any]
) -> list[str]:
    """Puts stand-ins in deepcopy's `memo`, and returns a warning for each holder that cannot take one.

    `modules` are all of the model's, by name. Those that have a drop-in are in `memo` already.
    """
    finder = _Finder(weights, modules)
    notices: dict[str, str] = {}
    keeps_floats = set()
    for name, module in modules.items():
        is_replaced = id(module) in memo
        for key, value in _attributes(module, is_replaced).items():
            for held, weight, is_copied in finder.search(value):
                is_registered = key in module._parameters or key in module._buffers
                if is_copied and not is_registered and _is_all_of(held, weight.original):
                    if id(held) not in keeps_floats:
                        memo.setdefault(id(held), weight.stand_in)
                    continue
                if is_registered:
                    keeps_floats.add(id(held))
                    memo.pop(id(held), None)
                holder = f"{name}.{key}" if name else key
                notices.setdefault(holder, _notice(holder, weight.module_name, is_copied))
    return list(notices.values())


def _notice(holder: str, module_name: str, is_copied: bool) -> str:
    if not is_copied:
        return (
            f"{quoted(holder)} holds a function that refers to the original module {quoted(module_name)}, "
            "whose float weights therefore stay in memory, and may be used. Make the function a method."
        )
    return (
        f"{quoted(holder)} keeps a float copy of the weights of module {quoted(module_name)}, so quantizing "
        f"that module saves no memory. Delete the copy if nothing reads it, or pass "
        f"skip=[{quoted(module_name)}]."
    )


def _attributes(module: nn.Module, is_replaced: bool) -> dict[str, Any]:
    """What a copy of the module will hold."""
    if is_replaced:
        return {key: value for key, value in vars(module).items() if not key.startswith("_")}
    if isinstance(module, torch.jit.ScriptModule):  # TorchScript copies it, and holds no Python objects
        return {}
    state = module.__getstate__() if hasattr(module, "_orig_mod") else vars(module)  # type: ignore[no-untyped-call]
    own = {key: value for key, value in state.items() if key not in ("_parameters", "_buffers", "_modules")}
    return {**module._parameters, **module._buffers, **own}


def _is_all_of(held: Any, weight: torch.Tensor) -> bool:
    return isinstance(held, torch.Tensor) and held.dtype == weight.dtype and held.is_set_to(weight)


def _bounds(array: Any) -> tuple[int, int]:
    if isinstance(array, np.ndarray):
        return byte_bounds(array)
    is_plain = type(array) in (torch.Tensor, nn.Parameter) and array.layout == torch.strided
    if not (is_plain and array.is_cpu and not array.is_nested and array.numel()):
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    return array.data_ptr(), array.data_ptr() + (last + 1) * array.element_size()


class _Finder:
    """Finds the tensors and arrays that share memory with a replaced weight. It visits each object once."""

    def __init__(self, weights: list[ReplacedWeight], modules: Mapping[str, nn.Module]) -> None:
        self._weights = weights
        self._starts, self._ends = np.array([_bounds(weight.original) for weight in weights], np.uint64).T
        # Each is kept alive, so that its id is not reused. The model's modules are searched on their own.
        self._seen: dict[tuple[int, bool], Any] = {(id(module), True): module for module in modules.values()}

    def search(self, root: Any) -> Iterator[tuple[Any, ReplacedWeight, bool]]:
        """Yields each find with its weight, and whether deepcopy reaches it: it does not enter functions."""
        pending = [(root, True)]
        while pending:
            value, is_copied = pending.pop()
            if isinstance(value, torch.Tensor | np.ndarray):
                if weight := self._weight_under(value):
                    yield value, weight, is_copied
            elif not isinstance(value, _LEAVES) and (id(value), is_copied) not in self._seen:
                self._seen[id(value), is_copied] = value
                if isinstance(value, types.FunctionType):
                    captured = (value.__closure__, value.__defaults__, value.__kwdefaults__)
                    pending += [(part, False) for part in captured]
                else:
                    pending += [(part, is_copied) for part in gc.get_referents(value)]

    def _weight_under(self, array: Any) -> ReplacedWeight | None:
        start, end = _bounds(array)
        overlaps = [self._weights[i] for i in np.flatnonzero((self._starts < end) & (start < self._ends))]
        # Tables that are slices of one block may interleave.
        overlaps.sort(key=lambda weight: not _is_all_of(array, weight.original))
        return overlaps[0] if overlaps else None


def list_weights_where_none_are_left(model: nn.Module) -> None:
    """Keeps `next(module.parameters())` working in each module whose parameters were all quantized."""
    for module in model.modules():
        lists_as_usual = type(module).named_parameters is nn.Module.named_parameters
        if (
            lists_as_usual
            and next(module.parameters(), None) is None
            and any(isinstance(child, QuantizedModule) for child in module.modules())
        ):
            vars(module)["named_parameters"] = _WithWeights(module).named_parameters


class _WithWeights(nn.Module):
    """Shares a module's members, since holding the module would leave its tables to the cycle collector."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self).update(_parameters=module._parameters, _modules=module._modules)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        def members(module: nn.Module) -> Any:
            return (module._weights if isinstance(module, QuantizedModule) else module._parameters).items()

        yield from self._named_members(members, prefix, recurse, remove_duplicate)
