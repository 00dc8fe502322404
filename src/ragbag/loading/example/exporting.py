"""Exports a module with its batch and lengths left free."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ragbag.core.errors import CheckpointError, InvalidRequest, quoted
from ragbag.loading.example.batches import Batch
from ragbag.loading.example.sizes import Axis, fields, possible_lengths

# A larger buffer is a table, and is not copied to guard it against the module's own writes.
_MAX_COPIED_BUFFER = 16 << 20

# Words in an error, and what to change.
_REMEDIES = {
    "pack_padded_sequence": "Give the recurrent layer the padded batch, and gather each row's last step.",
    "ScriptModule": "Pass the module as it was before torch.jit.script or torch.jit.trace.",
    "numpy": "Compute with torch instead of numpy, or move that work out of the module.",
    "data-dependent": "Replace a branch on a tensor's values with torch.where, a selection by a mask with a "
    "product, and a loop over rows with indexing. Do not call .item() or .tolist().",
    "input type": "Pass only tensors, in tuples, lists and dicts. If the module takes another class, wrap "
    "it in one whose forward builds that class from tensors.",
}
_GENERAL_REMEDY = "Change that code until torch.export.export accepts the module."


@contextlib.contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Puts the module in eval mode, and afterwards undoes that and whatever its calls assigned.

    `eval()` is not called, since a subclass's may change weights.
    """
    saved = [(each, dict(vars(each))) for each in module.modules()]
    # With max_norm, each call rescales the rows that it reads.
    copies = {
        id(each.weight): nn.Parameter(each.weight.detach().clone(), requires_grad=False)
        for each, _ in saved
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None
    }
    for buffer in module.buffers():
        if type(buffer) is Tensor and buffer.layout == torch.strided and buffer.nbytes <= _MAX_COPIED_BUFFER:
            copies[id(buffer)] = buffer.detach().clone()  # type: ignore[assignment]
    try:
        for each, state in saved:
            vars(each)["training"] = False
            for field in ("_parameters", "_buffers"):
                vars(each)[field] = {name: copies.get(id(old), old) for name, old in state[field].items()}
        yield
    finally:
        for each, state in saved:
            for added in vars(each).keys() - state.keys():
                del vars(each)[added]
            vars(each).update(state)


def with_method(module: nn.Module, method: str | None) -> nn.Module:
    """A module with the same weights under the same names, whose forward is that method."""
    if method in (None, "forward"):
        return module
    call = getattr(module, method, None) if isinstance(method, str) else None
    if not callable(call):
        raise InvalidRequest(
            f"method is {quoted(method)}, but {type(module).__name__} has no such method. Give the name of "
            "one, or leave it out for forward."
        )
    stand_in = nn.Module()
    for field in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training"):
        vars(stand_in)[field] = vars(module)[field]
    stand_in.forward = call.forward if isinstance(call, nn.Module) else call
    return stand_in


def export(module: nn.Module, batch: Batch, *, free_lengths: bool = True) -> ExportedProgram:
    """Leaves free every axis that could be a length, and then fixes those that the graph treats as fields."""
    lengths = possible_lengths(_tensors(batch.arguments())) if free_lengths else set()
    program = _export(module, batch, lengths)
    fixed = fields(program, lengths)
    return _export(module, batch, lengths - fixed) if fixed else program


def has_lengths(batch: Batch) -> bool:
    return bool(possible_lengths(_tensors(batch.arguments())))


def _tensors(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _export(module: nn.Module, batch: Batch, lengths: set[Axis]) -> ExportedProgram:
    arguments = batch.arguments()
    shapes: Any = ShapesCollection()  # type: ignore[no-untyped-call]
    for index, tensor in enumerate(_tensors(arguments)):
        free = [axis for axis in range(tensor.ndim) if axis == 0 or (index, axis) in lengths]
        shapes[tensor] = dict.fromkeys(free, Dim.AUTO)
    try:
        with warnings.catch_warnings(action="ignore"), free_steps() if lengths else contextlib.nullcontext():
            try:
                return torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)
            except RuntimeError as error:
                if "fake tensor in the exported" not in str(error):
                    raise
            with _DataAsDetach():
                return torch.export.export(module, arguments, dynamic_shapes=shapes, strict=False)
    except Exception as error:
        raise _not_exported(error) from error


class _DataAsDetach(TorchFunctionMode):
    """torch loses track of `x.data`, which older models write for `x.detach()`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            return args[0].detach()
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def free_steps() -> Iterator[None]:
    """torch works out a recurrent layer's shapes step by step, which freezes the length, unless patched."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):  # they are private
            from torch.export import _patches

            # An operator remembers the kernel that an earlier export used, and the patches leave that be.
            for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                operator._dispatch_cache.clear()
                stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def remedy_for(fault: str) -> str | None:
    return next((remedy for words, remedy in _REMEDIES.items() if words in fault), None)


def _not_exported(error: Exception) -> CheckpointError:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    text = " ".join([str(error), *(frame.f_code.co_name for frame in frames)])
    # Packing may succeed, and the layer that takes the result then fails with an error about sizes.
    if any(isinstance(value, PackedSequence) for frame in frames for value in frame.f_locals.values()):
        text = "pack_padded_sequence"
    remedy = remedy_for(text) or _GENERAL_REMEDY
    return CheckpointError(f"torch cannot export the module{failure(error)}. {remedy}")


def failure(error: BaseException) -> str:
    """Completes a sentence with the first line of an error, and the user's line that raised it."""
    ours = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep, "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    place = f" at {quoted(os.path.basename(frames[-1].filename))}, line {frames[-1].lineno}" if frames else ""
    return f"{place}: {type(error).__name__}: {quoted(str(error).strip().partition(chr(10))[0])}"
