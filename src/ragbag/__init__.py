"""Quantized embedding-bag and LSTM inference for recommenders on CPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from ragbag.core.description import Feature
from ragbag.core.errors import (
    CheckpointError,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    RagbagError,
    Unavailable,
)
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.results import LookupResult, State, TopK

if TYPE_CHECKING:
    from ragbag.client import AsyncClient, Client
    from ragbag.runtime.accuracy import check
    from ragbag.runtime.loading import load
    from ragbag.runtime.model import Model

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "CheckpointError",
    "Client",
    "DeadlineExceeded",
    "Feature",
    "InvalidRequest",
    "KeyedRagged",
    "LookupResult",
    "Model",
    "NotFound",
    "Overloaded",
    "RagbagError",
    "Ragged",
    "State",
    "TopK",
    "Unavailable",
    "check",
    "load",
]

# Resolved on first use, so that importing the package loads neither torch nor grpc.
_LAZY_NAMES = {
    "AsyncClient": "ragbag.client",
    "Client": "ragbag.client",
    "Model": "ragbag.runtime.model",
    "check": "ragbag.runtime.accuracy",
    "load": "ragbag.runtime.loading",
}
_LAZY_MODULES = ("kernels", "torch")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return _import_module(f"ragbag.{name}")
    if name in _LAZY_NAMES:
        globals()[name] = value = getattr(_import_module(_LAZY_NAMES[name]), name)
        return value
    raise AttributeError(f"module 'ragbag' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, "__version__"})
