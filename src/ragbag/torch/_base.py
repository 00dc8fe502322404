"""What the drop-in modules share: packed buffers, and the kernel that reads them."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ragbag.core.errors import InvalidRequest, quoted
from ragbag.runtime.parts import RunOptions

_Kernel = TypeVar("_Kernel")
_Function = TypeVar("_Function")

# torch.compile cannot trace native calls, so it must compile around them.
outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable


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
        # Empty. It gives results the original's float type, and follows `.to(dtype)`.
        self.register_buffer("_like", next(original.parameters()).new_empty(0), persistent=False)

    def extra_repr(self) -> str:
        return ", ".join(
            [*(f"{key}={getattr(self, key)}" for key in self.SETTINGS), f"format={self._format}"]
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": None}  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._running = None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._running = None  # moving a buffer, even to shared memory, frees what the kernel points to
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _build(self) -> _Kernel:
        raise NotImplementedError

    def _kernel(self) -> _Kernel:
        if torch._C._is_tracing():
            raise self._refusal("a trace would record its result as a constant. Trace the original module.")
        if self._running is None:
            self._running = self._build()
        return self._running

    def _store(self, key: str, array: NDArray[Any]) -> None:
        # With the format in the key, a state dict of another format is refused even if its shapes agree.
        self.register_buffer(f"{key}_{self._format}", torch.from_numpy(array.view(np.uint8)))

    def _stored(self, key: str) -> NDArray[np.uint8]:
        buffer = self.get_buffer(f"{key}_{self._format}")
        if not buffer.is_cpu:
            raise self._refusal(f"it runs on the CPU, but was moved to {buffer.device}. Call .cpu() on it.")
        return buffer.numpy()

    def _result(self, array: NDArray[Any], inputs: Sequence[torch.Tensor | None] = ()) -> torch.Tensor:
        result, like = torch.from_numpy(array), self._buffers["_like"]
        if like is not None and like.dtype is not torch.float32:
            result = result.to(like.dtype)
        tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
        if tracked and torch.is_grad_enabled():
            result = _NoGradient.apply(self._name, result, *tracked)  # type: ignore[no-untyped-call]
        return result

    def _refusal(self, fault: str) -> InvalidRequest:
        return InvalidRequest(f"module {quoted(self._name)}: {fault}")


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
