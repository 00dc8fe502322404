"""What a bundle stores, held in this process."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from ragbag.core.description import Feature
from ragbag.formats.components import Components, rnns_in
from ragbag.kernels.keys import KeyMap
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.kernels.table import PackedTable


@dataclass(frozen=True, eq=False)
class ModelParts:
    # Tied tables are one object under several names.
    tables: Mapping[str, PackedTable]
    # Includes each table's own feature. A pooling of None means that nobody stated it.
    features: Mapping[str, Feature]
    components: Components
    revision: str
    # Where the tables are: one of PLACEMENTS.
    placement: str = "memory"

    @property
    def keys(self) -> Mapping[str, KeyMap]:
        """By table."""
        return cast(Mapping[str, KeyMap], self.components.get("keys", {}))

    @property
    def rnns(self) -> Mapping[str, RnnWeights]:
        return rnns_in(self.components)
