"""How this process runs a model."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `load` that do not change what is stored, as the caller gave them."""

    reduce_range: bool | None = None
    threads: int | None = None
    # One backend, or {"lookup" | "encode" | "top_k": backend}.
    backend: str | Mapping[str, str] = "native"
    # {operator: {"flops" | "bytes_accessed": value}}, where -1 means automatic.
    costs: Mapping[str, Mapping[str, float]] | None = None
