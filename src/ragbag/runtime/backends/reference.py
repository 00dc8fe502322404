"""Every operator in plain numpy, on the stored weights. Slow, and independent of our kernels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.masks import RowMask
from ragbag.core.ragged import Ragged
from ragbag.core.requests import EncodeRequest, TopKRequest
from ragbag.core.results import State, TopK
from ragbag.kernels.rnn import check_rnn_rows
from ragbag.kernels.rnn_weights import RnnWeights
from ragbag.kernels.table import PackedTable
from ragbag.runtime.backends.fallback import FallbackLookup, OneAtATime
from ragbag.runtime.operators.base import CheckedJob
from ragbag.runtime.operators.encode import check_encode, kept_steps, rnn_label
from ragbag.runtime.operators.search_checks import check_top_k, query_vectors, refusing_overflow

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

    def prepare(self, request: EncodeRequest) -> CheckedJob:
        return check_encode(request, self._context.description, self._context.costs)

    def _answer(self, request: EncodeRequest) -> State:
        model, parts = self._context.description, self._context.parts
        request = kept_steps(request, model)
        weights = parts.rnns[request.lstm]
        rnn = weights.info
        vectors = request.vectors
        if request.table is not None and request.ids is not None:
            vectors = decode_rows(parts.tables[model.feature(request.table).table], request.ids)
            check_rnn_rows(request.ids, vectors, rnn_label(request, model))
        x, h, c = run_layers(weights, vectors, request.lengths, request.initial or ())
        output = x.astype(np.float32) if request.return_sequences else None
        last_c = c.astype(np.float32) if rnn.cell == "lstm" else None
        return State(h.astype(np.float32), last_c, output, model.revision, model.reduce_range)


def run_layers(
    weights: RnnWeights, vectors: Floats | None, lengths: Ints, initial: Iterable[Floats | None] = ()
) -> tuple[_Doubles, _Doubles, _Doubles]:
    """The output at every step, and the last h and c."""
    rnn = weights.info
    x = np.asarray(vectors, np.float64).reshape(-1, rnn.input_size)
    shape = (rnn.num_layers * rnn.directions, len(lengths))
    h, c = np.zeros((*shape, rnn.output_size)), np.zeros((*shape, rnn.hidden_size))
    for state, given in zip((h, c), initial, strict=False):
        state[:] = 0 if given is None else given
    for layer in range(rnn.num_layers):
        cells = [(layer * rnn.directions + d, f"_l{layer}" + "_reverse" * d) for d in range(rnn.directions)]
        x = np.hstack([_run_cell(weights, suffix, x, lengths, h[i], c[i]) for i, suffix in cells])
    return x, h, c


def _run_cell(
    weights: RnnWeights, suffix: str, x: _Doubles, lengths: Ints, h: _Doubles, c: _Doubles
) -> _Doubles:
    """One direction of one layer. Updates `h` and `c`, and returns h at every step."""
    arrays = weights.arrays

    def matrix(name: str) -> Any:
        return arrays[name + suffix].astype(np.float64).T * arrays.get(f"{name}{suffix}_scale", 1.0)

    from_input = x @ matrix("weight_ih") + arrays.get(f"bias_ih{suffix}", 0.0)
    recurrent = matrix("weight_hh")
    projection = matrix("weight_hr") if weights.info.proj_size else None
    ends = np.cumsum(lengths)
    out = np.empty((len(x), h.shape[1]))
    for step in range(int(lengths.max(initial=0))):
        live = lengths > step
        at = (ends - 1 - step if suffix.endswith("_reverse") else ends - lengths + step)[live]
        from_state = h[live] @ recurrent + arrays.get(f"bias_hh{suffix}", 0.0)
        if weights.info.cell == "gru":
            hidden = _gru_step(from_input[at], from_state, h[live])
        else:
            hidden, c[live] = _lstm_step(from_input[at] + from_state, c[live])
        out[at] = h[live] = hidden if projection is None else hidden @ projection
    return out


def _lstm_step(gates: _Doubles, c: _Doubles) -> tuple[_Doubles, _Doubles]:
    i, f, g, o = np.split(gates, 4, axis=1)
    c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(g)
    return _sigmoid(o) * np.tanh(c), c


def _gru_step(from_input: _Doubles, from_state: _Doubles, h: _Doubles) -> _Doubles:
    r, z, _ = np.split(_sigmoid(from_input + from_state), 3, axis=1)
    last = 2 * h.shape[1]
    return (1 - z) * np.tanh(from_input[:, last:] + r * from_state[:, last:]) + z * h


def _sigmoid(x: _Doubles) -> _Doubles:
    return 0.5 + 0.5 * np.tanh(x / 2)


class ReferenceTopK(OneAtATime):
    def prepare(self, request: TopKRequest) -> CheckedJob:
        return check_top_k(request, self._context.description, self._context.costs)

    def _answer(self, request: TopKRequest) -> TopK:
        model = self._context.description
        feature = model.feature(request.table)
        tables = self._context.parts.tables
        table, exclude = tables[feature.table], request.exclude
        rows = np.arange(table.rows)
        searched = rows != feature.padding_id
        if (allow := request.allow) is not None:
            searched &= allow.to_bools() if isinstance(allow, RowMask) else np.isin(rows, allow)
        biases = np.zeros(table.rows, np.float32)
        if request.bias is not None:
            biases = decode_rows(tables[model.feature(request.bias).table], slice(None))[:, 0]
        excluded = np.split(exclude.values, np.cumsum(exclude.lengths)) if exclude is not None else None
        ids, scores = [np.empty(0, np.int64)], [np.empty(0, np.float32)]
        for position, query in enumerate(query_vectors(request)):
            allowed = searched if excluded is None else searched & ~np.isin(rows, excluded[position])
            score = _scores(table, query, biases, cosine=request.metric == "cosine")
            ranked = np.argsort(-score, kind="stable")
            ids.append(ranked[allowed[ranked]][: request.k])
            scores.append(score[ids[-1]])
        lengths = np.array([len(best) for best in ids[1:]], np.int64)
        found = TopK(np.concatenate(ids), np.concatenate(scores), lengths, model.revision)
        return refusing_overflow(found, request)


def _scores(table: PackedTable, query: Floats, biases: Floats, *, cosine: bool) -> Floats:
    scores = np.empty(table.rows, np.float32)
    vector = query.astype(np.float64)
    for start in range(0, table.rows, _SCAN_ROWS):
        some = slice(start, start + _SCAN_ROWS)
        rows = decode_rows(table, some).astype(np.float64)
        norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(vector) if cosine else np.ones(len(rows))
        with np.errstate(over="ignore"):
            scores[some] = (rows * vector).sum(axis=1) / np.where(norms > 0, norms, 1) + biases[some]
    return scores
