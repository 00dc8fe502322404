"""Decides which shard holds which rows. The plan depends on the model alone, not on the machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ragbag.core.description import Feature, TableInfo
from ragbag.core.errors import InvalidRequest
from ragbag.kernels.cost import CostModel

MAX_SHARDS = 4096
# A shard may pass its even share of the bytes by this factor, to keep a table whole.
_SLACK = 1.2
# A bundle does not record how long its bags are, so every feature is costed at this many ids.
_IDS_A_BAG = 20


@dataclass(frozen=True)
class Piece:
    """Rows `start` to `stop` of a table, on one shard."""

    table: str
    start: int
    stop: int
    shard: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class ShardPlan:
    shards: int
    # Each table's pieces in row order, at most one a shard. Tied names have the pieces of the first name.
    pieces: Mapping[str, tuple[Piece, ...]]
    # Each piece's bytes, and the bytes that one bag of every feature is estimated to access in it.
    nbytes: Mapping[Piece, int]
    cost: Mapping[Piece, float]

    def pieces_of(self, shard: int) -> list[Piece]:
        return [piece for piece in self.nbytes if piece.shard == shard]

    def nbytes_of(self, shard: int) -> int:
        return sum(self.nbytes[piece] for piece in self.pieces_of(shard))


def plan_shards(
    tables: Mapping[str, TableInfo], features: Mapping[str, Feature], ties: Mapping[str, str], shards: int
) -> ShardPlan:
    """Places the largest tables first. `ties` maps each later name of a tied table to its first."""
    stored = {name: info for name, info in tables.items() if name not in ties}
    rows = sum(info.rows for info in stored.values())
    if not rows:
        raise InvalidRequest("the model has no table, so there is nothing to shard. Leave out --shards.")
    if not 1 <= shards <= min(rows, MAX_SHARDS):
        raise InvalidRequest(
            f"--shards is {shards}, but must be from 1 to {MAX_SHARDS}, and at most the model's {rows} rows."
        )
    costs, model = dict.fromkeys(stored, 0.0), CostModel()
    for feature in features.values():
        name = ties.get(feature.table, feature.table)
        costs[name] += model.bags(stored[name], ids=_IDS_A_BAG, bags=1, weighted=False).bytes_accessed
    packer = _Packer(stored, costs, shards)
    for name in sorted(stored, key=lambda name: (-stored[name].nbytes, -costs[name])):
        packer.place(name)
    packer.fill_empty_shards()
    pieces: dict[str, list[Piece]] = {name: [] for name in stored}
    for piece in sorted(packer.pieces, key=lambda piece: piece.start):
        pieces[piece.table].append(piece)
    ordered = [piece for group in pieces.values() for piece in group]
    return ShardPlan(
        shards,
        {name: tuple(pieces[ties.get(name, name)]) for name in tables},
        {piece: packer.nbytes(piece) for piece in ordered},
        {piece: packer.cost(piece) for piece in ordered},
    )


class _Packer:
    def __init__(self, tables: Mapping[str, TableInfo], costs: Mapping[str, float], shards: int) -> None:
        self._tables = tables
        self._costs = costs
        self._shards = range(shards)
        self._byte_share = -(-sum(info.nbytes for info in tables.values()) // shards)
        self._cost_share = sum(costs.values()) / shards or 1.0
        self._bytes_on = [0] * shards
        self._cost_on = [0.0] * shards
        self.pieces: list[Piece] = []

    def nbytes(self, piece: Piece) -> int:
        info = self._tables[piece.table]
        return info.nbytes // info.rows * piece.rows

    def cost(self, piece: Piece) -> float:
        return self._costs[piece.table] * piece.rows / self._tables[piece.table].rows

    def place(self, name: str) -> None:
        info = self._tables[name]
        roomy = [s for s in self._shards if self._bytes_on[s] + info.nbytes <= _SLACK * self._byte_share]
        if not roomy:
            self._split(name)
            return
        # The shard on which the table adds least to the sum of squared loads, in both measures.
        by_bytes, by_cost = info.nbytes / self._byte_share**2, self._costs[name] / self._cost_share**2
        best = min(roomy, key=lambda s: by_bytes * self._bytes_on[s] + by_cost * self._cost_on[s])
        self._add(Piece(name, 0, info.rows, best))

    def fill_empty_shards(self) -> None:
        """The slack, or rows wider than a share, can leave a shard with nothing."""
        for empty in [shard for shard in self._shards if not self._bytes_on[shard]]:
            if movable := [
                piece for piece in self.pieces if self.nbytes(piece) < self._bytes_on[piece.shard]
            ]:
                piece = max(movable, key=lambda piece: (self._bytes_on[piece.shard], self.nbytes(piece)))
                successors = [replace(piece, shard=empty)]
            else:
                piece = max((piece for piece in self.pieces if piece.rows > 1), key=self.nbytes)
                middle = piece.start + piece.rows // 2
                successors = [replace(piece, stop=middle), replace(piece, start=middle, shard=empty)]
            self.pieces.remove(piece)
            self._bytes_on[piece.shard] -= self.nbytes(piece)
            for successor in successors:
                self._add(successor)

    def _split(self, name: str) -> None:
        """Fills the emptiest shards up to their share, which makes the fewest pieces."""
        info, start = self._tables[name], 0
        stride = info.nbytes // info.rows
        for shard in sorted(self._shards, key=self._bytes_on.__getitem__):
            fits = self._bytes_on[shard] + stride * (info.rows - start) <= _SLACK * self._byte_share
            room = -(-(self._byte_share - self._bytes_on[shard]) // stride)
            stop = info.rows if fits else min(start + room, info.rows)
            self._add(Piece(name, start, stop, shard))
            if (start := stop) == info.rows:
                return

    def _add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self._bytes_on[piece.shard] += self.nbytes(piece)
        self._cost_on[piece.shard] += self.cost(piece)
