"""The model under check, asked in pieces that any server will take, and held to one revision."""

from collections.abc import Iterator
from typing import TypeVar, cast

import numpy as np

from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Feature
from ragbag.core.errors import Unavailable
from ragbag.core.protocol import Recommender
from ragbag.core.ragged import Ragged
from ragbag.core.results import Result
from ragbag.runtime.accuracy.reference import PIECE_VALUES
from ragbag.runtime.accuracy.samples import Sequences, in_pieces

_Result = TypeVar("_Result", bound=Result)

_QUERIES_A_CALL = 16
_STEPS_A_CALL = 512


class Candidate:
    def __init__(self, model: Recommender) -> None:
        self._model = model
        self.description = model.describe()

    def reader(self, table: str) -> tuple[str, Feature]:
        """The feature through which to read a table. Padding hides a row, so one without is preferred."""
        features = [item for item in self.description.features.items() if item[1].table == table]
        return min(features, key=lambda item: (item[1].padding_id is not None, item[0] != table))

    def rows(self, feature: str, ids: Ints) -> Floats:
        pieces = self.pooled(feature, Ragged(ids, lengths=np.ones(len(ids), np.int32)), "none")
        return np.concatenate([rows for _, rows in pieces])

    def pooled(
        self, feature: str, bags: Ragged, pooling: str | None = None
    ) -> Iterator[tuple[Ragged, Floats]]:
        """Runs of the bags, each with its answer."""
        dim = self.description.tables[self.description.features[feature].table].dim
        for some, their_ids in in_pieces(bags.lengths, 2 * max(1, PIECE_VALUES // dim)):
            piece = Ragged(bags.values[their_ids], lengths=bags.lengths[some])
            yield piece, self._current(self._model.lookup({feature: piece}, pooling=pooling))[feature]

    def neighbours(self, feature: str, ids: Ints, k: int) -> Ints:
        """The k rows nearest by cosine to each of these, itself and the padding aside."""
        padding = self.description.features[feature].padding_id
        found = []
        for start in range(0, len(ids), _QUERIES_A_CALL):
            some = ids[start : start + _QUERIES_A_CALL]
            left_out = some if padding is None else [[row, padding] for row in some.tolist()]
            best = self._model.top_k(
                feature, self.rows(feature, some), k=k, metric="cosine", exclude=left_out
            )
            found.append(self._current(best).ids)
        return np.concatenate(found)

    def outputs(self, lstm: str, sequences: Sequences) -> Floats:
        """The LSTM's output at every step."""
        found = []
        for some, steps in in_pieces(sequences.lengths, _STEPS_A_CALL):
            lengths = sequences.lengths[some]
            inputs: object
            if sequences.ids is not None:
                inputs = Ragged(sequences.ids[steps], lengths=lengths)
            else:
                inputs = np.split(cast(Floats, sequences.vectors)[steps], np.cumsum(lengths)[:-1])
            state = self._model.encode(lstm, inputs, table=sequences.feature, return_sequences=True)
            found.append(cast(Floats, self._current(state).output))
        return np.concatenate(found)

    def _current(self, result: _Result) -> _Result:
        if result.revision != self.description.revision:
            raise Unavailable(
                f"the model changed during the check, from revision {self.description.revision} to "
                f"{result.revision}. Check again once the reload is over."
            )
        return result
