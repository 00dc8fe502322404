"""What one shard holds, and how it reads that and nothing else."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ragbag.cluster.biases import ShardEngine
from ragbag.cluster.planner import ShardPlan
from ragbag.core.description import Feature
from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.bundle import open_bundle
from ragbag.formats.parts import ModelParts
from ragbag.runtime.options import RunOptions

# Every shard holds these components whole. The router holds all kinds.
_KINDS_ON_SHARDS = (
    "lstms",
    "grus",
)


def stored_rows(table: str) -> str:
    """The feature through which the router's graph reads a table: it has no padding id."""
    return f"\0{table}"


def stored_rows_features(tables: Iterable[str]) -> dict[str, Feature]:
    return {stored_rows(table): Feature(table, pooling="sum") for table in tables}


@dataclass(frozen=True)
class ShardSpec:
    path: Path
    revision: str
    plan: ShardPlan
    index: int
    options: RunOptions

    @property
    def tag(self) -> str:
        """What the shard calls its revision. Requests are pinned to it, so that no other revision, and no
        other shard that took over a port, can answer them."""
        bits = 7 if self.options.reduce_range else 8
        return f"{self.revision}/shard {self.index} of {self.plan.shards}/{bits}-bit"

    def load(self) -> ShardEngine:
        """A piece of a split table counts its rows from zero, and leaves padding ids to the router."""
        bundle = open_bundle(self.path)
        if bundle.revision != self.revision:
            raise CheckpointError(
                f"{quoted(self.path)} holds revision {bundle.revision}, not {self.revision}. Put that "
                "revision back on every node, or serve the new one with SIGHUP."
            )
        components = bundle.read_components(_KINDS_ON_SHARDS)
        held = {
            piece: bundle.read_table(piece.table, piece.start, piece.stop, threads=self.options.threads)
            for piece in self.plan.pieces_of(self.index)
        }
        pieces = self.plan.pieces
        own = {name: piece for name in pieces for piece in pieces[name] if piece in held}
        tables = {name: held[piece] for name, piece in own.items()}
        features = {
            name: feature if len(pieces[feature.table]) == 1 else replace(feature, padding_id=None)
            for name, feature in bundle.features.items()
            if feature.table in tables
        }
        features |= stored_rows_features(tables)
        return ShardEngine(ModelParts(tables, features, components, self.tag), self.options, bundle, own)
