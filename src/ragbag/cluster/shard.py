"""What one shard holds, and how it reads that and nothing else."""

from dataclasses import dataclass, replace
from pathlib import Path

from ragbag.cluster.planner import ShardPlan
from ragbag.core.errors import CheckpointError, quoted
from ragbag.runtime.bundle import open_bundle
from ragbag.runtime.engine import LocalEngine
from ragbag.runtime.parts import ModelParts, RunOptions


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

    def load(self) -> LocalEngine:
        """A piece of a split table counts its rows from zero, and leaves padding ids to the router."""
        bundle = open_bundle(self.path)
        if bundle.revision != self.revision:
            raise CheckpointError(
                f"{quoted(self.path)} holds revision {bundle.revision}, not {self.revision}. Put that "
                "revision back on every node, or serve the new one with SIGHUP."
            )
        held = {
            piece: bundle.read_table(piece.table, piece.start, piece.stop, threads=self.options.threads)
            for piece in self.plan.pieces_of(self.index)
        }
        pieces = self.plan.pieces
        tables = {name: held[piece] for name in pieces for piece in pieces[name] if piece in held}
        features = {
            name: feature if len(pieces[feature.table]) == 1 else replace(feature, padding_id=None)
            for name, feature in bundle.features.items()
            if feature.table in tables
        }
        return LocalEngine(ModelParts(tables, features, bundle.lstms, self.tag), self.options)
