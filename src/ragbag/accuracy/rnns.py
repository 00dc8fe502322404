"""Compares a recurrent layer with fp32 at every step, at both values of `reduce_range`."""

from collections.abc import Iterable, Iterator
from typing import ClassVar, cast

import numpy as np

from ragbag.accuracy import notes
from ragbag.accuracy.candidate import Candidate, run_locally
from ragbag.accuracy.reference import KeptRows, run_rnn
from ragbag.accuracy.report import RnnReport, RnnRun
from ragbag.accuracy.samples import Inputs, SampledSequences
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import Description, RnnInfo
from ragbag.core.errors import quoted
from ragbag.formats.checkpoint import Checkpoint, SourceRnn
from ragbag.formats.components import KINDS
from ragbag.quant.measures import RelativeError, relative_error, root_ratio


class _RnnCheck:
    kind: ClassVar[str]

    @classmethod
    def outlines(cls, model: Checkpoint | Description) -> Iterator[tuple[str, str]]:
        for name, rnn in getattr(model, cls.kind).items():
            info = vars(rnn if isinstance(rnn, RnnInfo) else rnn.info("fp32"))
            settings = ", ".join(
                f"{key}={info[key]}" for key in info if key not in ("dtype", "nbytes", "cell")
            )
            yield name, f"({settings})"

    def __init__(self, source: Checkpoint, names: list[str], inputs: Inputs, feeders: object) -> None:
        self._rnns, self._inputs = source.rnns, inputs
        infos = {name: rnn.info("fp32") for name, rnn in source.rnns.items()}
        self._sequences, guessed = inputs.for_rnns(infos, feeders, names)
        self._exact = {name: cast(Floats, some.vectors) for name, some in self._sequences.items()}
        self.notes = notes.on_feeders(guessed, source)

    def wanted_rows(self, table: str) -> Iterable[Ints]:
        return self._inputs.fed_by(table, self._sequences).values()

    def take_rows(self, table: str, kept: KeptRows) -> None:
        self._exact |= {name: kept[ids] for name, ids in self._inputs.fed_by(table, self._sequences).items()}

    def compare(self, candidate: Candidate) -> Iterator[tuple[str, RnnReport, str | None]]:
        for name, some in self._sequences.items():
            exact, origin = self._exact[name], self._inputs.sequence_origin(some.feature)
            report, foreign = _compare_rnn(name, self._rnns[name], candidate, some, exact, origin)
            noun = KINDS[self.kind].noun
            mismatch = f"{noun} {quoted(name)} differs from the source by more than {report.dtype} explains."
            yield name, report, mismatch if foreign else None


class LstmCheck(_RnnCheck):
    kind = "lstms"


class GruCheck(_RnnCheck):
    kind = "grus"


def _compare_rnn(
    name: str,
    source: SourceRnn,
    candidate: Candidate,
    sequences: SampledSequences,
    exact: Floats,
    origin: str,
) -> tuple[RnnReport, bool]:
    """The report, and whether the model's weights are other ones. `exact` is the fp32 input of each step.

    The error includes that of the table which feeds the layer, as a caller's result does.
    """
    info, in_use = candidate.description.rnns[name], candidate.description.reduce_range
    arrays, lengths = source.arrays, sequences.lengths
    expected = run_rnn(arrays, exact, lengths)
    fed = exact if sequences.ids is None else candidate.rows(cast(str, sequences.feature), sequences.ids)
    weights = source.build(name, info.dtype)
    outputs = {setting: run_locally(weights, fed, lengths, setting) for setting in (True, False)}
    twin, outputs[in_use] = outputs[in_use], candidate.outputs(name, sequences)
    # The twin normally has the same bits. Another backend or release may round otherwise, but as finely.
    rounding = relative_error(run_rnn(arrays, fed, lengths), twin)
    foreign = not relative_error(twin, outputs[in_use]) <= 2 * rounding + 1e-4
    runs = {
        setting: _run(setting, setting == in_use, expected, outputs[setting], lengths) for setting in outputs
    }
    report = RnnReport(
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


def _run(reduce_range: bool, in_use: bool, expected: Floats, actual: Floats, lengths: Ints) -> RnnRun:
    error = RelativeError()
    wrong, whole = error.add(expected, actual)
    steps = np.arange(len(expected)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    by_step = root_ratio(np.bincount(steps, wrong), np.bincount(steps, whole))
    return RnnRun(reduce_range, in_use, error.value, tuple(by_step.tolist()))
