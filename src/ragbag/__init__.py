"""Quantized inference for recommenders on CPUs: ids in, scores out."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from ragbag.core.errors import (
    CheckpointError,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    Overloaded,
    RagbagError,
    Unavailable,
)

if TYPE_CHECKING:
    from ragbag.accuracy.compare import check
    from ragbag.client import AsyncClient, Client
    from ragbag.core.description import Feature
    from ragbag.core.ragged import KeyedRagged, Ragged
    from ragbag.core.results import LookupResult, Scores, State, TopK
    from ragbag.loading.options import load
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
    "Scores",
    "State",
    "TopK",
    "Unavailable",
    "check",
    "load",
]

# Resolved on first use, so that importing the package loads neither torch nor grpc. Nor numpy:
# until `ragbag serve` has imported the package, it cannot protect itself from SIGHUP.
_LAZY_NAMES = {
    "AsyncClient": "ragbag.client",
    "Client": "ragbag.client",
    "Feature": "ragbag.core.description",
    "KeyedRagged": "ragbag.core.ragged",
    "LookupResult": "ragbag.core.results",
    "Model": "ragbag.runtime.model",
    "Ragged": "ragbag.core.ragged",
    "Scores": "ragbag.core.results",
    "State": "ragbag.core.results",
    "TopK": "ragbag.core.results",
    "check": "ragbag.accuracy.compare",
    "load": "ragbag.loading.options",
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
    from ragbag.core.extras import has_torch

    # help() and the like fetch every name that is listed.
    return sorted({*__all__, *_LAZY_MODULES, "__version__"} - (set() if has_torch() else {"torch"}))
