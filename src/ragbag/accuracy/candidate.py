"""The model under check, asked in pieces that any server will take, and held to one revision."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ragbag.accuracy.keys import KeyedTable
from ragbag.accuracy.samples import SampledSequences, features_by_table, in_pieces
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest, Unavailable
from ragbag.core.protocol import Recommender
from ragbag.core.ragged import Ragged
from ragbag.core.requests import ScoreRequest
from ragbag.core.results import Result, Scores
from ragbag.formats.components import RNN_KINDS
from ragbag.formats.parts import ModelParts
from ragbag.kernels.keys import KeyMap
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions

_Result = TypeVar("_Result", bound=Result)

# The floats in one piece of a table, and so in one reply from a server.
PIECE_VALUES = 1 << 18
_QUERIES_A_CALL = 16
_STEPS_A_CALL = 512
_KEYS_A_CALL = 1024


class Candidate:
    """It takes and gives rows, also where the model speaks the keys that `keys` has for a table."""

    def __init__(self, model: Recommender, keys: Mapping[str, KeyMap] | None = None) -> None:
        self._model = model
        self.description = model.describe()
        self._features_of = features_by_table(self.description.features)
        self.keyed = {name: KeyedTable(each) for name, each in (keys or {}).items()}

    def knows_keys(self, table: str) -> bool:
        """Whether the model takes each row's key, which a server with other keys would refuse."""
        rows = self.keyed[table].reached
        lengths = np.diff(np.arange(0, len(rows), _KEYS_A_CALL), append=len(rows))
        try:
            return all(self.pooled(self.reader(table)[0], Ragged(rows, lengths=lengths), "sum"))
        except InvalidRequest:
            return False

    def reader(self, table: str) -> tuple[str, Feature]:
        """The feature through which to read a table. Padding hides a row, so one without is preferred."""
        features = [(name, self.description.features[name]) for name in self._features_of[table]]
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
            asked = Ragged(self._spoken(feature, piece.values), lengths=piece.lengths)
            yield piece, self._current(self._model.lookup({feature: asked}, pooling=pooling))[feature]

    def neighbours(self, feature: str, ids: Ints, k: int) -> Ints:
        """The k rows nearest by cosine to each of these, itself and the padding aside."""
        padding = self.description.features[feature].padding_id
        keyed = self.keyed.get(self.description.features[feature].table)
        if keyed and padding is not None and not keyed.has_key[padding]:
            padding = None  # a search returns no row without a key
        found = []
        for start in range(0, len(ids), _QUERIES_A_CALL):
            some = ids[start : start + _QUERIES_A_CALL]
            rows = some[:, None] if padding is None else np.stack([some, np.full_like(some, padding)], 1)
            left_out = Ragged(self._spoken(feature, rows.ravel()), lengths=np.full(len(some), rows.shape[1]))
            best = self._model.top_k(
                feature, self.rows(feature, some), k=k, metric="cosine", exclude=left_out
            )
            found.append(self._current(best).ids)
        best_ids = np.concatenate(found)
        if keyed is None:
            return best_ids
        # A key that the source lacks counts as a miss. The comparison of rows reports it.
        return np.maximum(keyed.keys.rows_of(best_ids.ravel()), 0).reshape(best_ids.shape)

    def outputs(self, rnn: str, sequences: SampledSequences) -> Floats:
        """The recurrent layer's output at every step."""
        found = []
        for some, steps in in_pieces(sequences.lengths, _STEPS_A_CALL):
            lengths = sequences.lengths[some]
            inputs: object
            if sequences.ids is not None:
                inputs = Ragged(
                    self._spoken(cast(str, sequences.feature), sequences.ids[steps]), lengths=lengths
                )
            else:
                inputs = np.split(cast(Floats, sequences.vectors)[steps], np.cumsum(lengths)[:-1])
            state = self._model.encode(rnn, inputs, table=sequences.feature, return_sequences=True)
            found.append(cast(Floats, self._current(state).output))
        return np.concatenate(found)

    def scores(self, request: ScoreRequest) -> Scores:
        return self._current(self._model.score(request.inputs, shared=request.shared))

    def _spoken(self, feature: str, rows: Ints) -> NDArray[Any]:
        keyed = self.keyed.get(self.description.features[feature].table)
        return rows if keyed is None else keyed.keys_for(rows)

    def _current(self, result: _Result) -> _Result:
        if result.revision != self.description.revision:
            raise Unavailable(
                f"the model changed during the check, from revision {self.description.revision} to "
                f"{result.revision}. Check again once the reload is over."
            )
        return result


def run_locally(weights: RnnWeights, vectors: Floats, lengths: Ints, reduce_range: bool) -> Floats:
    parts = ModelParts({}, {}, {RNN_KINDS[weights.info.cell]: {"rnn": weights}}, revision="")
    model = Model(parts, RunOptions(reduce_range=reduce_range))
    return Candidate(model).outputs("rnn", SampledSequences(lengths, vectors=vectors))
