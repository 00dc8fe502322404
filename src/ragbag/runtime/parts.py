"""The two halves of a model: what a bundle stores, and how this process runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ragbag.core.description import Feature
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.kernels.table import PackedTable


@dataclass(frozen=True, eq=False)
class ModelParts:
    # Tied tables are one object under several names.
    tables: Mapping[str, PackedTable]
    # Includes each table's own feature. A pooling of None means that nobody stated it.
    features: Mapping[str, Feature]
    lstms: Mapping[str, LstmWeights]
    revision: str


@dataclass(frozen=True)
class RunOptions:
    """The arguments of `load` that do not change what is stored, as the caller gave them."""

    reduce_range: bool | None = None
    threads: int | None = None
    # One backend, or {"lookup" | "encode" | "top_k": backend}.
    backend: str | Mapping[str, str] = "native"
    # {operator: {"flops" | "bytes_accessed": value}}, where -1 means automatic.
    costs: Mapping[str, Mapping[str, float]] | None = field(default=None)
