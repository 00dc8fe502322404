"""The inputs of a check: the user's own requests where they have some, else seeded samples."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import Ragged
from ragbag.runtime.names import assign, find_one, no_match, per_name

BAGS, LONGEST_BAG = 1000, 20
SEQUENCES, STEPS = 64, 50
MOST_REQUESTED_SEQUENCES, MOST_REQUESTED_STEPS = 256, 256
NEIGHBOUR_QUERIES = 200


@dataclass(frozen=True)
class Sequences:
    """Ids of a feature, or vectors where no table fits the LSTM."""

    lengths: Ints
    feature: str | None = None
    ids: Ints | None = None
    vectors: Floats | None = None


class Inputs:
    """Each sample depends only on the seed and a name, so adding a table changes no other's figures."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        features: Mapping[str, Feature],
        *,
        seed: int = 0,
        requested: Mapping[str, Ragged] | None = None,
    ) -> None:
        self._shapes = shapes
        self._seed = seed
        self._requested = requested or {}
        self.features = {name: feature for name, feature in features.items() if feature.table in shapes}

    def origin(self, feature: str | None) -> str:
        return "requests" if feature in self._requested else "samples"

    def neighbour_queries(self, table: str) -> Ints:
        """Rows whose neighbours are compared: some of those that the requests name, or of all."""
        named = [self._requested[name].values for name in self._of(table) if name in self._requested]
        rows = np.unique(np.concatenate(named)) if named else None
        count = self._shapes[table][0] if rows is None else len(rows)
        chosen = np.sort(
            self._random("neighbours", table).choice(count, min(count, NEIGHBOUR_QUERIES), False)
        )
        return chosen if rows is None else rows[chosen]

    def for_lstms(
        self, input_sizes: Mapping[str, int], stated: object
    ) -> tuple[dict[str, Sequences], dict[str, str]]:
        """Each LSTM's sequences, and the feeding feature of those for which `stated` names none."""
        patterns = assign(per_name(stated, "lstm_inputs"), input_sizes, "lstm_inputs")
        sequences, guessed = {}, {}
        for lstm, size in input_sizes.items():
            fitting = self._fitting(size)
            feature = next(iter(fitting), None)
            if lstm in patterns:
                if (feature := find_one(str(patterns[lstm]), self.features, "lstm_inputs")) is None:
                    raise no_match(patterns[lstm], self.features, "lstm_inputs")
                if feature not in fitting:
                    raise InvalidRequest(
                        f"LSTM {quoted(lstm)} takes inputs of size {size}, but {quoted(feature)} has dim "
                        f"{self._shapes[self.features[feature].table][1]}. Name a table of that width."
                    )
            elif feature is not None:
                guessed[lstm] = feature
            sequences[lstm] = self._sequences(lstm, size, feature)
        return sequences, guessed

    def fed_by(self, table: str, sequences: Mapping[str, Sequences]) -> dict[str, Ints]:
        """The ids of each LSTM that reads this table."""
        features = self._of(table)
        return {lstm: s.ids for lstm, s in sequences.items() if s.ids is not None and s.feature in features}

    def bags_on(self, table: str) -> dict[str, Ragged]:
        return {feature: self._bags(feature) for feature in self._of(table)}

    def _fitting(self, dim: int) -> list[str]:
        """The features of that width: first those with the longest requested bags, then the largest."""

        def rank(name: str) -> tuple[float, int, str]:
            length = self._requested[name].lengths.mean() if name in self._requested else 0.0
            return -length, -self._shapes[self.features[name].table][0], name

        return sorted((n for n, f in self.features.items() if self._shapes[f.table][1] == dim), key=rank)

    def _sequences(self, lstm: str, input_size: int, feature: str | None) -> Sequences:
        random = self._random("sequences", lstm)
        if feature is not None:
            table, padding = self.features[feature].table, self.features[feature].padding_id
            if feature in self._requested:
                bags = self._requested[feature]
                found = np.split(bags.values, np.cumsum(bags.lengths)[:-1])
            else:
                found = list(random.integers(self._shapes[table][0], size=(SEQUENCES, STEPS)))
            if found := [real for ids in found if len(real := ids[ids != padding][-MOST_REQUESTED_STEPS:])]:
                found = found[:: -(-len(found) // MOST_REQUESTED_SEQUENCES)]
                return Sequences(np.array([len(ids) for ids in found]), feature, np.concatenate(found))
        vectors = random.standard_normal((SEQUENCES * STEPS, input_size), np.float32)
        return Sequences(np.full(SEQUENCES, STEPS), vectors=vectors)

    def _bags(self, feature: str) -> Ragged:
        if feature in self._requested:
            return self._requested[feature]
        table = self.features[feature].table
        random = self._random("bags", table)
        lengths = random.integers(1, LONGEST_BAG + 1, BAGS)
        return Ragged(random.integers(self._shapes[table][0], size=lengths.sum()), lengths=lengths)

    def _of(self, table: str) -> list[str]:
        return [name for name, feature in self.features.items() if feature.table == table]

    def _random(self, purpose: str, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(f"{purpose} {name}".encode(errors="replace"))])


def in_pieces(lengths: Ints, most_items: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole bags with about `most_items` items, as slices of the lengths and of the items."""
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    weight = bounds + np.arange(len(bounds))  # an empty bag still makes a row of output
    start = 0
    while start < len(lengths):
        stop = max(start + 1, int(np.searchsorted(weight, weight[start] + most_items, "right")) - 1)
        yield slice(start, stop), slice(int(bounds[start]), int(bounds[stop]))
        start = stop
