"""The inputs of a check: the user's own requests where they have some, else seeded samples."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Feature, RnnInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.ragged import Ragged
from ragbag.formats.names import assign, find_one, no_match, per_name, select_one

BAGS, LONGEST_BAG = 1000, 20
SEQUENCES, STEPS = 64, 50
MOST_REQUESTED_SEQUENCES, MOST_REQUESTED_STEPS = 256, 256
NEIGHBOUR_QUERIES = 200


@dataclass(frozen=True)
class SampledSequences:
    """Ids of a feature, or vectors where no table fits the layer."""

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
        sequences: Mapping[str, Ragged] | None = None,
        reached: Mapping[str, Ints] | None = None,
    ) -> None:
        """`requested` has real bags by feature. They feed recurrent layers too, without `sequences`.

        `reached` has the rows to sample from, for a table that has others which no request can reach.
        """
        self._reached = reached or {}
        self._shapes = shapes
        self._seed = seed
        self._requested = requested or {}
        self._sequenced = self._requested if sequences is None else sequences
        self.features = {name: feature for name, feature in features.items() if feature.table in shapes}
        self._by_table = features_by_table(self.features)

    def origin(self, feature: str) -> str:
        return "requests" if feature in self._requested else "samples"

    def sequence_origin(self, feature: str | None) -> str:
        return "requests" if feature in self._sequenced else "samples"

    def neighbour_queries(self, table: str) -> Ints:
        """Rows whose neighbours are compared: some of those that the requests name, or of all."""
        named = [self._requested[name].values for name in self._of(table) if name in self._requested]
        rows = np.unique(np.concatenate(named)) if named else self._reached.get(table)
        count = self._shapes[table][0] if rows is None else len(rows)
        chosen = np.sort(
            self._random("neighbours", table).choice(count, min(count, NEIGHBOUR_QUERIES), False)
        )
        return chosen if rows is None else rows[chosen]

    def for_rnns(
        self, layers: Mapping[str, RnnInfo], stated: object, wanted: Iterable[str]
    ) -> tuple[dict[str, SampledSequences], dict[str, str]]:
        """Each wanted layer's sequences, and the feeding feature of those for which `stated` names none."""
        given = per_name(stated, "lstm_inputs")
        grus = [name for name, info in layers.items() if info.cell == "gru"]
        patterns = assign(given, layers, "lstm_inputs", grus)
        # In release 1, a glob spoke only of LSTMs. It still need not fit a GRU beside them.
        named = {select_one(pattern, layers, "lstm_inputs", grus) for pattern in given}
        excused = set(grus) - named if patterns.keys() - grus else set()
        sequences, guessed = {}, {}
        for rnn in wanted:
            size = layers[rnn].input_size
            fitting = self._fitting(size)
            feature = None
            if rnn in patterns:
                if (feature := find_one(str(patterns[rnn]), self.features, "lstm_inputs")) is None:
                    raise no_match(patterns[rnn], self.features, "lstm_inputs")
                if feature not in fitting and rnn not in excused:
                    raise InvalidRequest(
                        f"{layers[rnn].cell.upper()} {quoted(rnn)} takes inputs of size {size}, but "
                        f"{quoted(feature)} has dim {self._shapes[self.features[feature].table][1]}. "
                        "Name a table of that width."
                    )
            if feature not in fitting and (feature := next(iter(fitting), None)) is not None:
                guessed[rnn] = feature
            sequences[rnn] = self._sequences(rnn, size, feature)
        return sequences, guessed

    def fed_by(self, table: str, sequences: Mapping[str, SampledSequences]) -> dict[str, Ints]:
        """The ids of each recurrent layer that reads this table."""
        features = self._of(table)
        return {rnn: s.ids for rnn, s in sequences.items() if s.ids is not None and s.feature in features}

    def bags_on(self, table: str) -> dict[str, Ragged]:
        return {feature: self._bags(feature) for feature in self._of(table)}

    def _fitting(self, dim: int) -> list[str]:
        """The features of that width: first those with the longest requested bags, then the largest."""

        def rank(name: str) -> tuple[float, int, str]:
            length = self._sequenced[name].lengths.mean() if name in self._sequenced else 0.0
            return -length, -self._shapes[self.features[name].table][0], name

        return sorted((n for n, f in self.features.items() if self._shapes[f.table][1] == dim), key=rank)

    def _sequences(self, rnn: str, input_size: int, feature: str | None) -> SampledSequences:
        random = self._random("sequences", rnn)
        if feature is not None:
            table, padding = self.features[feature].table, self.features[feature].padding_id
            if feature in self._sequenced:
                bags = self._sequenced[feature]
                found = np.split(bags.values, np.cumsum(bags.lengths)[:-1])
            else:
                found = list(self._draw(random, table, (SEQUENCES, STEPS)))
            if found := [real for ids in found if len(real := ids[ids != padding][-MOST_REQUESTED_STEPS:])]:
                found = found[:: -(-len(found) // MOST_REQUESTED_SEQUENCES)]
                return SampledSequences(np.array([len(ids) for ids in found]), feature, np.concatenate(found))
        vectors = random.standard_normal((SEQUENCES * STEPS, input_size), np.float32)
        return SampledSequences(np.full(SEQUENCES, STEPS), vectors=vectors)

    def _bags(self, feature: str) -> Ragged:
        if feature in self._requested:
            return self._requested[feature]
        table = self.features[feature].table
        random = self._random("bags", table)
        lengths = random.integers(1, LONGEST_BAG + 1, BAGS)
        return Ragged(self._draw(random, table, (lengths.sum(),)), lengths=lengths)

    def _draw(self, random: np.random.Generator, table: str, shape: tuple[int, ...]) -> Ints:
        rows = self._reached.get(table)
        drawn = random.integers(self._shapes[table][0] if rows is None else len(rows), size=shape)
        return drawn if rows is None else rows[drawn]

    def _of(self, table: str) -> list[str]:
        return self._by_table.get(table, [])

    def _random(self, purpose: str, name: str) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(f"{purpose} {name}".encode(errors="replace"))])


def features_by_table(features: Mapping[str, Feature]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, feature in features.items():
        found.setdefault(feature.table, []).append(name)
    return found


def in_pieces(lengths: Ints, most_items: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole bags with about `most_items` items, as slices of the lengths and of the items."""
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    weight = bounds + np.arange(len(bounds))  # an empty bag still makes a row of output
    start = 0
    while start < len(lengths):
        stop = max(start + 1, int(np.searchsorted(weight, weight[start] + most_items, "right")) - 1)
        yield slice(start, stop), slice(int(bounds[start]), int(bounds[stop]))
        start = stop
