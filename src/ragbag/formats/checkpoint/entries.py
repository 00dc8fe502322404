"""A checkpoint as a flat list of what was saved, before tables are told from the rest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.formats.extents import Extent, File
from ragbag.formats.limits import allowance

# The submodules in which torch.ao keeps a layer's weights.
PACKING = re.compile(r"(^|\.)(_packed_params|_all_weight_values(\.\d+)?)$")
# The kind of layer of an exported weight about which the graph tells no more.
NOT_LOOKED_UP = "the graph does not look it up"
# The kind of a TorchRec managed-collision module that has an input_hash_func.
HASHES_ITS_IDS = "managed-collision module that hashes its ids"
# As torch's operators number them.
BAG_MODES = {0: "sum", 1: "mean", 2: "max"}


@dataclass(frozen=True)
class Layer:
    """What a file records about the module that owns a weight."""

    # "embedding", or the name of a class whose weights are no tables.
    kind: str
    pooling: str | None = None
    padding_id: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    records_padding: bool = True
    bidirectional: bool | None = None
    dim: int | None = field(default=None, compare=False)


class TableConfig(NamedTuple):
    """What a TorchRec collection records about one of its tables."""

    features: tuple[str, ...]
    pooling: str | None


class Owner(NamedTuple):
    """The module that holds a tensor, where the source has modules."""

    # Code that may change its result, such as "forward hooks".
    own_code: str | None = None
    config: TableConfig | None = None


@dataclass(frozen=True)
class Entry:
    # The dict keys above the state dict, and the key in it.
    root: tuple[str, ...]
    key: str
    # A Tensor; a tuple for torch.ao's packed parameters; otherwise a description.
    value: Any
    layer: Layer | None = None
    # Why its place in the file makes it no table.
    skip_reason: str | None = None
    owner: Owner | None = None

    @property
    def path(self) -> str:
        return ".".join(part for part in (*self.root, self.key) if part)

    @property
    def shape(self) -> tuple[int, ...] | None:
        return self.value.shape if isinstance(self.value, Tensor) else None


@dataclass
class Files:
    """Opens the files of one checkpoint, and remembers them."""

    paths: list[Path] = field(default_factory=list)
    _counted: set[tuple[int, int]] = field(default_factory=set)

    def open(self, path: Path) -> Extent:
        self.paths.append(path)
        # A sharded checkpoint may have more files than a process has descriptors.
        file = File(path, keep_open=len(self.paths) <= 16)
        if file.identity not in self._counted:
            self._counted.add(file.identity)
            allowance().add_file(file.size)
        return file.whole()


def foreign_class(name: str) -> str | None:
    """The code that a module of that class may have, where only the class's full name is known."""
    name = name.removeprefix("__torch__.")
    return (
        None if is_known_class(name) else f"a class that is not torch's ({quoted(name.rpartition('.')[2])})"
    )


def is_known_class(name: str) -> bool:
    return name.startswith(("torch.", "ragbag.torch."))


def layer_of(attributes: Mapping[str, Any]) -> Layer | None:
    """Goes by attributes, because a subclass has a name of its own."""
    if "num_embeddings" in attributes and "embedding_dim" in attributes:
        mode, padding, max_norm, norm_type = map(
            attributes.get, ("mode", "padding_idx", "max_norm", "norm_type")
        )
        return Layer(
            "embedding",
            pooling=mode if mode in ("sum", "mean", "max") else None,
            padding_id=padding if type(padding) is int else None,
            max_norm=float(max_norm) if isinstance(max_norm, int | float) else None,
            norm_type=float(norm_type or 2) if isinstance(norm_type, int | float) else 2.0,
            records_padding="padding_idx" in attributes,
            dim=dim if type(dim := attributes["embedding_dim"]) is int else None,
        )
    if "hidden_size" in attributes and "bidirectional" in attributes and "batch_first" in attributes:
        return Layer("recurrent layer", bidirectional=bool(attributes["bidirectional"]))
    if attributes.get("_input_hash_func") is not None:
        return Layer(HASHES_ITS_IDS)
    if "in_features" in attributes and "out_features" in attributes:
        return Layer("Linear")
    if "normalized_shape" in attributes:
        return Layer("LayerNorm")
    return Layer("MultiheadAttention") if "num_heads" in attributes and "kdim" in attributes else None
