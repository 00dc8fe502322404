"""A checkpoint as a flat list of what was saved, before tables are told from the rest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ragbag.runtime.checkpoint.tensors import Tensor
from ragbag.runtime.extents import Extent, File

# The submodules in which torch.ao keeps a layer's weights.
PACKING = re.compile(r"(^|\.)(_packed_params|_all_weight_values(\.\d+)?)$")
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
    # Code of a live module that may change its result, such as "forward hooks".
    own_code: str | None = None


@dataclass(frozen=True)
class Entry:
    # The dict keys above the state dict, and the key in it.
    root: tuple[str, ...]
    key: str
    # A Tensor; a tuple for torch.ao's packed parameters; otherwise a description.
    value: Any
    layer: Layer | None = None
    # Why its place in the file makes it no table.
    aside: str | None = None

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

    def open(self, path: Path) -> Extent:
        self.paths.append(path)
        # A sharded checkpoint may have more files than a process has descriptors.
        return File(path, keep_open=len(self.paths) <= 16).whole()


def layer_of(attributes: Mapping[str, Any]) -> Layer | None:
    """Goes by attributes, because a subclass has a name of its own."""
    if "num_embeddings" in attributes and "embedding_dim" in attributes:
        mode, padding, max_norm = (attributes.get(name) for name in ("mode", "padding_idx", "max_norm"))
        return Layer(
            "embedding",
            pooling=mode if mode in ("sum", "mean", "max") else None,
            padding_id=padding if type(padding) is int else None,
            max_norm=float(max_norm) if isinstance(max_norm, int | float) else None,
            norm_type=float(attributes.get("norm_type") or 2.0),
            records_padding="padding_idx" in attributes,
        )
    if "hidden_size" in attributes and "bidirectional" in attributes and "batch_first" in attributes:
        return Layer("recurrent layer", bidirectional=bool(attributes["bidirectional"]))
    if "in_features" in attributes and "out_features" in attributes:
        return Layer("Linear")
    if "normalized_shape" in attributes:
        return Layer("LayerNorm")
    return Layer("MultiheadAttention") if "num_heads" in attributes and "kdim" in attributes else None
