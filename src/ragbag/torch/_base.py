"""What the drop-in modules share: packed buffers, and the kernel that reads them."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ragbag.core.arrays import Floats, as_floats
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.runtime.options import RunOptions
from ragbag.torch._weights import DecodedOnUse, Decoder

_Kernel = TypeVar("_Kernel")


class QuantizedModule(nn.Module, Generic[_Kernel]):
    """Weights are uint8 buffers, which `state_dict` saves and `.half()` leaves alone."""

    # The attributes of the original that callers read.
    SETTINGS: ClassVar[tuple[str, ...]]
    _like: torch.Tensor

    def __init__(self, original: nn.Module, name: str, dtype: str, options: RunOptions) -> None:
        super().__init__()
        for setting in self.SETTINGS:
            setattr(self, setting, getattr(original, setting))
        self._name = name
        self._format = dtype
        self._options = options
        self._running: _Kernel | None = None
        # Under the original's names. They are no registered parameters, so nothing saves or trains them.
        self._weights: dict[str, DecodedOnUse] = {}
        # Empty. It gives results the original's float type, and follows `.to(dtype)`.
        self.register_buffer("_like", next(original.parameters()).new_empty(0), persistent=False)

    def extra_repr(self) -> str:
        return ", ".join(
            [*(f"{key}={getattr(self, key)}" for key in self.SETTINGS), f"format={self._format}"]
        )

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        for key, weight in self._weights.items():
            yield f"{prefix}.{key}" if prefix else key, weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_weights", ()):
            if value is self._weights[name]:
                return
            raise self._refusal("its weights cannot be changed or exported. Use the original for that.")
        super().__setattr__(name, value)
        if name in self.SETTINGS:
            self._running = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": None}  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._running = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._running = None
        for weight in self._weights.values():
            weight.follow(self._like.dtype)
        return self

    def _build(self) -> _Kernel:
        raise NotImplementedError

    def _kernel(self) -> _Kernel:
        if torch._C._is_tracing():
            raise self._refusal("a trace would record its result as a constant. Trace the original module.")
        kernel = self._running
        if kernel is None:
            kernel = self._running = self._build()
        return kernel

    def _store(self, key: str, array: NDArray[Any]) -> None:
        # With the format in the key, a state dict of another format is refused even if its shapes agree.
        self.register_buffer(f"{key}_{self._format}", torch.from_numpy(array.view(np.uint8)))

    def _stand_in(self, key: str, shape: tuple[int, ...], decoder: Decoder) -> None:
        vars(self)[key] = self._weights[key] = DecodedOnUse(decoder, shape, self._like.dtype)

    def _stored(self, key: str) -> NDArray[np.uint8]:
        return on_cpu(self._buffers[f"{key}_{self._format}"], self._name).numpy()

    def _result(self, result: torch.Tensor, inputs: Sequence[torch.Tensor | None] = ()) -> torch.Tensor:
        like = self._buffers["_like"]
        if like is not None and like.dtype is not torch.float32:
            result = result.to(like.dtype)
        if inputs and torch.is_grad_enabled():
            tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
            if tracked:
                result = _NoGradient.apply(self._name, result, *tracked)  # type: ignore[no-untyped-call]
        return result

    def _refusal(self, fault: str) -> InvalidRequest:
        return InvalidRequest(f"module {quoted(self._name)}: {fault}")


def floats_of(tensor: torch.Tensor, what: str) -> Floats:
    return as_floats(with_memory(tensor, what), what)


def with_memory(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """torch would give numpy a wild pointer for a tensor that has no memory behind it."""
    try:
        is_hollow = tensor.data_ptr() == tensor.storage_offset() * tensor.element_size()
    except RuntimeError:  # it has no storage at all, which the conversion reports
        return tensor
    if is_hollow and tensor.numel() and type(tensor) in (torch.Tensor, nn.Parameter):
        raise InvalidRequest(f"{what}: cannot be read as an array (it holds no values). Pass a real tensor.")
    return tensor


def on_cpu(buffer: Any, module_name: str) -> torch.Tensor:
    if not buffer.is_cpu:
        raise InvalidRequest(
            f"module {quoted(module_name)}: it runs on the CPU, but was moved to {buffer.device}. "
            "Call .cpu() on it."
        )
    return with_memory(buffer, f"the weights of module {quoted(module_name)}")


class _NoGradient(torch.autograd.Function):
    """Fails in `backward`. A plain tensor would silently cut the gradient of the layers before."""

    @staticmethod
    def forward(context: Any, name: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        context.module_name = name
        return result.clone()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise InvalidRequest(
            f"module {quoted(context.module_name)} is quantized, so no gradient passes through it. "
            "Train the original, or detach this module's inputs."
        )
