"""Compares an LSTM with fp32 at every step, at both values of `reduce_range`."""

from typing import cast

import numpy as np

from ragbag.core.arrays import Floats, Ints
from ragbag.kernels.lstm_weights import LstmWeights
from ragbag.quant.measures import RelativeError, relative_error, root_ratio
from ragbag.runtime.accuracy.candidate import Candidate
from ragbag.runtime.accuracy.reference import run_lstm
from ragbag.runtime.accuracy.report import LstmReport, LstmRun
from ragbag.runtime.accuracy.samples import Sequences
from ragbag.runtime.checkpoint import Checkpoint, SourceLstm
from ragbag.runtime.model import Model
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.runtime.planning import Choices, make_plan


def compare_lstm(
    name: str, source: SourceLstm, candidate: Candidate, sequences: Sequences, exact: Floats, origin: str
) -> tuple[LstmReport, bool]:
    """The report, and whether the model's weights are other ones. `exact` is the fp32 input of each step.

    The error includes that of the table which feeds the LSTM, as a caller's result does.
    """
    info, in_use, lengths = (
        candidate.description.lstms[name],
        candidate.description.reduce_range,
        sequences.lengths,
    )
    arrays = source.arrays
    expected = run_lstm(arrays, exact, lengths)
    fed = exact if sequences.ids is None else candidate.rows(cast(str, sequences.feature), sequences.ids)
    weights = make_plan(Checkpoint("", {}, {name: source}), Choices.of(dtype=info.dtype)).lstms[name]
    outputs = {setting: run_locally(weights, fed, lengths, setting) for setting in (True, False)}
    twin, outputs[in_use] = outputs[in_use], candidate.outputs(name, sequences)
    # The twin normally has the same bits. Another backend or release may round otherwise, but as finely.
    rounding = relative_error(run_lstm(arrays, fed, lengths), twin)
    foreign = not relative_error(twin, outputs[in_use]) <= 2 * rounding + 1e-4
    runs = {
        setting: _run(setting, setting == in_use, expected, outputs[setting], lengths) for setting in outputs
    }
    report = LstmReport(
        dtype=info.dtype,
        fp32_bytes=source.info("fp32").nbytes,
        nbytes=info.nbytes,
        fed_by=sequences.feature,
        inputs=origin,
        sequences=len(lengths),
        error=runs[in_use].error,
        runs=tuple(runs.values()),
    )
    return report, foreign


def run_locally(weights: LstmWeights, vectors: Floats, lengths: Ints, reduce_range: bool) -> Floats:
    model = Model(ModelParts({}, {}, {"lstm": weights}, revision=""), RunOptions(reduce_range=reduce_range))
    return Candidate(model).outputs("lstm", Sequences(lengths, vectors=vectors))


def _run(reduce_range: bool, in_use: bool, expected: Floats, actual: Floats, lengths: Ints) -> LstmRun:
    error = RelativeError()
    wrong, whole = error.add(expected, actual)
    steps = np.arange(len(expected)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    by_step = root_ratio(np.bincount(steps, wrong), np.bincount(steps, whole))
    return LstmRun(reduce_range, in_use, error.value, tuple(by_step.tolist()))
