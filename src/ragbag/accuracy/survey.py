"""Measures what every format would cost each table and layer, on the inputs that a check uses by default."""

import math
from collections.abc import Mapping
from typing import cast

from ragbag.accuracy import notes
from ragbag.accuracy.candidate import run_locally
from ragbag.accuracy.reference import KeptRows, run_rnn
from ragbag.accuracy.samples import Inputs
from ragbag.core.arrays import Floats
from ragbag.core.description import DTYPES
from ragbag.core.errors import CheckpointError
from ragbag.formats.blocks import Progress, RowSource, each_block, empty_rows
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.components import rnns_in
from ragbag.kernels.table import PackedTable
from ragbag.loading.planning import Choices, plan_conversion
from ragbag.quant.measures import relative_error, root_ratio, squared_lengths


class Survey:
    """A table's error is the largest that it causes: in its rows, its bags, or a layer that it feeds."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        choices: Choices,
        lstm_inputs: object,
        threads: int,
        progress: Progress | None,
    ) -> None:
        self._checkpoint = checkpoint
        self.plans = {
            dtype: plan_conversion(checkpoint, Choices.of(**vars(choices) | {"dtype": dtype}))
            for dtype in DTYPES
        }
        shapes = {name: (table.rows, table.dim) for name, table in checkpoint.tables.items()}
        self._inputs = inputs = Inputs(shapes, self.plans["fp32"].features)
        infos = {name: rnn.info("fp32") for name, rnn in checkpoint.rnns.items()}
        self._sequences, guessed = inputs.for_rnns(infos, lstm_inputs, infos)
        self.notes = (
            *notes.without_fp32(checkpoint),
            *notes.on_feeders(guessed, checkpoint),
        )
        # The table that feeds each recurrent layer, and the layer's input at each format of it.
        self._feeders: dict[str, str] = {}
        self._fed = {name: {"fp32": cast(Floats, some.vectors)} for name, some in self._sequences.items()}
        self._rnn_errors: dict[tuple[str, str], dict[str, float]] = {}

        # Infinite where the format cannot hold the table.
        self.table_errors: dict[str, dict[str, float]] = {}
        done, total = 0, sum(source.info.nbytes for source in self.plans["fp32"].tables.values())
        for name, source in self.plans["fp32"].tables.items():
            self.table_errors[name] = self._measure(name, threads, _shifted(progress, done, total))
            done += source.info.nbytes

    def rnn_errors(self, name: str, table_dtypes: Mapping[str, str]) -> dict[str, float]:
        """At int8 and fp32, when tables have these formats. A bundle must hold at either `reduce_range`."""
        fed_at = table_dtypes.get(self._feeders[name], "fp32") if name in self._feeders else "fp32"
        if (name, fed_at) not in self._rnn_errors:
            self._rnn_errors[name, fed_at] = self._measure_rnn(name, self._fed[name][fed_at])
        return self._rnn_errors[name, fed_at]

    def _measure_rnn(self, name: str, fed: Floats) -> dict[str, float]:
        lengths, arrays = self._sequences[name].lengths, self._checkpoint.rnns[name].arrays
        expected = run_rnn(arrays, self._fed[name]["fp32"], lengths)
        weights = rnns_in(self.plans["int8"].components)[name]
        coded = (run_locally(weights, fed, lengths, setting) for setting in (True, False))
        return {
            "int8": max(relative_error(expected, actual) for actual in coded),
            "fp32": relative_error(expected, run_rnn(arrays, fed, lengths)),
        }

    def _measure(self, name: str, threads: int, progress: Progress | None) -> dict[str, float]:
        table, bags = self._checkpoint.tables[name], self._inputs.bags_on(name)
        fed = self._inputs.fed_by(name, self._sequences)
        wanted = [*fed.values(), *(some.values for some in bags.values())]
        kept = {dtype: KeptRows(wanted, table.dim) for dtype in DTYPES}
        errors = self._scan(name, kept, threads, progress)
        holding = [dtype for dtype in DTYPES if math.isfinite(errors[dtype])]
        outputs = [
            {dtype: kept[dtype].pool(some, self._inputs.features[feature]) for dtype in holding}
            for feature, some in bags.items()
        ]
        for rnn, ids in fed.items():
            self._feeders[rnn], self._fed[rnn] = name, {dtype: kept[dtype][ids] for dtype in holding}
            arrays, lengths = self._checkpoint.rnns[rnn].arrays, self._sequences[rnn].lengths
            outputs.append({dtype: run_rnn(arrays, rows, lengths) for dtype, rows in self._fed[rnn].items()})
        for dtype in holding:
            errors[dtype] = max(errors[dtype], *(relative_error(o["fp32"], o[dtype]) for o in outputs))
        return errors

    def _scan(
        self, name: str, kept: Mapping[str, KeptRows], threads: int, progress: Progress | None
    ) -> dict[str, float]:
        """The error over all rows, of the very bytes that a conversion would write."""
        table = self._checkpoint.tables[name]
        sums: dict[str, list[tuple[float, float]]] = {dtype: [] for dtype in DTYPES}

        def scan_block(_: RowSource, start: int, stop: int) -> str:
            expected = table.read(start, stop)
            whole = float(squared_lengths(expected).sum())
            for dtype in DTYPES:
                source = self.plans[dtype].tables[name]
                packed = empty_rows(source.info, stop - start)
                try:
                    source.fill(start, packed)
                except CheckpointError:
                    if dtype == "fp32":
                        raise
                    sums[dtype].append((math.inf, 0.0))
                    continue
                actual = PackedTable(packed, dtype, table.dim).dequantize()
                kept[dtype].keep(start, actual)
                actual -= expected  # in place: a float64 copy would cost more than the quantizing
                sums[dtype].append((float(squared_lengths(actual).sum()), whole))
            return ""

        each_block([self.plans["fp32"].tables[name]], scan_block, threads=threads, progress=progress)
        # fsum gives one answer whichever thread came first.
        return {dtype: float(root_ratio(*map(math.fsum, zip(*sums[dtype], strict=True)))) for dtype in DTYPES}


def _shifted(progress: Progress | None, before: int, total: int) -> Progress | None:
    return progress and (lambda done, _: progress(before + done, total))
