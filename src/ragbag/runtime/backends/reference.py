"""Every operator in plain numpy, on the stored weights. Slow, and independent of our kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.ragged import Ragged
from ragbag.core.requests import EncodeRequest, TopKRequest
from ragbag.core.results import State, TopK, state_bytes, top_k_bytes
from ragbag.core.validation import check_encode_shapes, check_encode_values, check_top_k
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.kernels.table import PackedTable
from ragbag.runtime.backends.fallback import FallbackLookup, OneAtATime, PlainJob

_Doubles = NDArray[np.float64]
_SCAN_ROWS = 1 << 14


def decode_rows(table: PackedTable, rows: Ints | slice) -> Floats:
    stored = table.data[rows]
    if table.dtype in ("fp32", "fp16"):
        return stored.view("<f4" if table.dtype == "fp32" else "<f2").astype(np.float32)
    if table.dtype == "int8":
        codes, tail = stored[:, :-8], stored[:, -8:].copy().view("<f4")
    else:
        nibbles = np.stack([stored[:, :-4] & 15, stored[:, :-4] >> 4], axis=2)
        codes, tail = nibbles.reshape(len(stored), 2 * nibbles.shape[1]), stored[:, -4:].copy().view("<f2")
    scale, bias = tail.astype(np.float64).T[:, :, None]
    return np.asarray(codes[:, : table.dim] * scale + bias, np.float32)


class ReferenceLookup(FallbackLookup):
    def _reduce(self, table: str, bags: Ragged, *, take_max: bool) -> Floats:
        rows = decode_rows(self._context.parts.tables[table], bags.values).astype(np.float64)
        if bags.weights is not None:
            rows *= bags.weights[:, None]
        out = np.zeros((len(bags), rows.shape[1]), np.float32)
        filled = bags.lengths > 0
        starts = np.cumsum(bags.lengths) - bags.lengths
        out[filled] = (np.maximum if take_max else np.add).reduceat(rows, starts[filled])
        return out


class ReferenceEncode(OneAtATime):
    """Activations stay in floating point, so `reduce_range` has no effect."""

    def prepare(self, request: EncodeRequest) -> PlainJob:
        lstm = check_encode_shapes(request, self._context.description)
        check_encode_values(request, self._context.description)
        batch, steps = len(request.lengths), int(request.lengths.sum())
        nbytes = state_bytes(lstm, batch=batch, steps=steps, return_sequences=request.return_sequences)
        cost = self._context.costs.lstm(lstm, steps=steps, batch=batch)
        return PlainJob(request, cost.seconds, nbytes)

    def _answer(self, request: EncodeRequest) -> State:
        model, parts = self._context.description, self._context.parts
        weights = parts.lstms[request.lstm]
        lstm = weights.info
        vectors = request.vectors
        if request.table is not None and request.ids is not None:
            vectors = decode_rows(parts.tables[model.feature(request.table).table], request.ids)
        x = np.asarray(vectors, np.float64).reshape(-1, lstm.input_size)
        shape = (lstm.num_layers * lstm.directions, len(request.lengths))
        h, c = np.zeros((*shape, lstm.output_size)), np.zeros((*shape, lstm.hidden_size))
        if request.initial is not None:
            h[:], c[:] = request.initial
        for layer in range(lstm.num_layers):
            cells = [
                (layer * lstm.directions + d, f"_l{layer}" + "_reverse" * d) for d in range(lstm.directions)
            ]
            x = np.hstack([_run_cell(weights, suffix, x, request.lengths, h[i], c[i]) for i, suffix in cells])
        output = x.astype(np.float32) if request.return_sequences else None
        return State(h.astype(np.float32), c.astype(np.float32), output, model.revision, model.reduce_range)


def _run_cell(
    weights: LstmWeights, suffix: str, x: _Doubles, lengths: Ints, h: _Doubles, c: _Doubles
) -> _Doubles:
    """One direction of one layer. Updates `h` and `c`, and returns h at every step."""
    arrays = weights.arrays

    def matrix(name: str) -> Any:
        return arrays[name + suffix].astype(np.float64).T * arrays.get(f"{name}{suffix}_scale", 1.0)

    from_input = (
        x @ matrix("weight_ih") + arrays.get(f"bias_ih{suffix}", 0.0) + arrays.get(f"bias_hh{suffix}", 0.0)
    )
    recurrent = matrix("weight_hh")
    projection = matrix("weight_hr") if weights.info.proj_size else None
    ends = np.cumsum(lengths)
    out = np.empty((len(x), h.shape[1]))
    for step in range(int(lengths.max(initial=0))):
        live = lengths > step
        at = (ends - 1 - step if suffix.endswith("_reverse") else ends - lengths + step)[live]
        i, f, g, o = np.split(from_input[at] + h[live] @ recurrent, 4, axis=1)
        c[live] = _sigmoid(f) * c[live] + _sigmoid(i) * np.tanh(g)
        hidden = _sigmoid(o) * np.tanh(c[live])
        out[at] = h[live] = hidden if projection is None else hidden @ projection
    return out


def _sigmoid(x: _Doubles) -> _Doubles:
    return 0.5 + 0.5 * np.tanh(x / 2)


class ReferenceTopK(OneAtATime):
    def prepare(self, request: TopKRequest) -> PlainJob:
        table = self._context.description.tables[check_top_k(request, self._context.description).table]
        count = len(request.queries)
        cost = self._context.costs.scan(table, queries=count, k=request.k)
        return PlainJob(request, cost.seconds, top_k_bytes(count, min(request.k, table.rows)))

    def _answer(self, request: TopKRequest) -> TopK:
        model = self._context.description
        feature = model.feature(request.table)
        table = self._context.parts.tables[feature.table]
        exclude = request.exclude
        excluded = np.split(exclude.values, np.cumsum(exclude.lengths)) if exclude is not None else None
        ids, scores = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        for position, query in enumerate(request.queries):
            allowed = np.arange(table.rows) != feature.padding_id
            if excluded is not None:
                allowed[excluded[position]] = False
            score = _scores(table, query, cosine=request.metric == "cosine")
            ranked = np.argsort(-score, kind="stable")
            ids.append(ranked[allowed[ranked]][: request.k])
            scores.append(score[ids[-1]])
        lengths = np.array([len(best) for best in ids[1:]], np.int64)
        return TopK(np.concatenate(ids), np.concatenate(scores), lengths, model.revision)


def _scores(table: PackedTable, query: Floats, *, cosine: bool) -> Floats:
    scores = np.empty(table.rows, np.float32)
    vector = query.astype(np.float64)
    for start in range(0, table.rows, _SCAN_ROWS):
        rows = decode_rows(table, slice(start, start + _SCAN_ROWS)).astype(np.float64)
        norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(vector) if cosine else np.ones(len(rows))
        scores[start : start + _SCAN_ROWS] = (rows * vector).sum(axis=1) / np.where(norms > 0, norms, 1)
    return scores
