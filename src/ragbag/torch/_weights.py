"""Stand-ins for the weights of a quantized module, for code that reads them."""

import copy
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from ragbag.core.errors import InvalidRequest

_Function = TypeVar("_Function")

# torch.compile cannot trace native calls, so it must compile around them.
outside_graphs: Callable[[_Function], _Function] = torch.compiler.disable

_aten = torch.ops.aten
# These take only a device and a type from their tensor.
_FACTORIES = {_aten.new_empty, _aten.new_zeros, _aten.new_ones, _aten.new_full}
_UNCHANGEABLE = "a quantized weight cannot be changed. Change the original, and quantize again."


class Decoder(Protocol):
    def __call__(self, pick_rows: Callable[[torch.Tensor], torch.Tensor] | None = None) -> torch.Tensor:
        """All the values, or those that `pick_rows` takes from any tensor with the same first axis."""


class DecodedOnUse(torch.Tensor):
    """Holds no values. Its shape, dtype and device are free, as models ask for those on every call."""

    decoder: Decoder
    _is_param = True  # makes it an instance of nn.Parameter
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, decoder: Decoder, shape: tuple[int, ...], dtype: torch.dtype) -> "DecodedOnUse":
        with torch.inference_mode(False):  # or it could not take part in training the layers after it
            tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.decoder = decoder
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DecodedOnUse, (self.decoder, tuple(self.shape), self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodedOnUse":
        return DecodedOnUse(copy.deepcopy(self.decoder, memo), self.shape, self.dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.decoded())

    def __setitem__(self, index: Any, value: Any) -> None:
        raise InvalidRequest(_UNCHANGEABLE)

    @property
    def data(self) -> torch.Tensor:
        return self.decoded()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:
            raise InvalidRequest(_UNCHANGEABLE)

    def requires_grad_(self, mode: bool = True) -> torch.Tensor:
        """Unfreezing a whole model leaves this weight frozen."""
        return self

    def follow(self, dtype: torch.dtype) -> None:
        """Changes the float type in place, as `Module.to` does, so that whoever holds this weight sees it."""
        if dtype != self.dtype:
            vars(torch._C.TensorBase)["data"].__set__(self, DecodedOnUse(self.decoder, self.shape, dtype))

    def decoded(self) -> torch.Tensor:
        return self.decoder().to(self.dtype)

    def numpy(self, *, force: bool = False) -> Any:
        return self.decoded().numpy()

    def tolist(self) -> Any:
        return self.decoded().tolist()

    @classmethod
    @outside_graphs
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        if operator._schema.is_mutable and _holds_stand_in(kwargs.get("out", first)):
            raise InvalidRequest(_UNCHANGEABLE)
        rest, kwargs = _decoded(rest), {key: _decoded(value) for key, value in kwargs.items()}
        if isinstance(first, cls) and operator.overloadpacket in _FACTORIES:
            return operator(torch.empty(0, dtype=first.dtype, device="cpu"), *rest, **kwargs)
        if isinstance(first, cls) and _picks_rows(operator, rest):
            return first.decoder(lambda rows: operator(rows, *rest, **kwargs)).to(first.dtype)
        return operator(_decoded(first), *rest, **kwargs)


def _decoded(argument: Any) -> Any:
    """An operator's arguments nest only in lists. torch's own tree walk costs more than a small decoding."""
    if isinstance(argument, list):
        return list(map(_decoded, argument))
    return argument.decoded() if isinstance(argument, DecodedOnUse) else argument


def _holds_stand_in(target: Any) -> bool:
    return any(isinstance(one, DecodedOnUse) for one in (target if isinstance(target, list) else [target]))


def _picks_rows(operator: Any, arguments: list[Any]) -> bool:
    if operator is _aten.index.Tensor:
        indices = arguments[0]
        return len(indices) == 1 and (indices[0].dim() == 1 or indices[0].dtype in (torch.int32, torch.int64))
    if operator in (_aten.index_select.default, _aten.select.int, _aten.slice.Tensor):
        return arguments[:1] == [0]
    return operator is _aten.embedding.default
