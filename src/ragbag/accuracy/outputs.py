"""Compares the outputs of a graph with fp32, and finds out whether the graph is the source's."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice, product

import numpy as np

from ragbag.accuracy import notes
from ragbag.accuracy.candidate import Candidate
from ragbag.accuracy.differences import Difference, Outputs, output_errors
from ragbag.accuracy.placeholders import Placeholders
from ragbag.accuracy.records import naming
from ragbag.accuracy.report import OutputReport
from ragbag.accuracy.rows import read_rows
from ragbag.accuracy.trials import DENSE, RECURRENT, TABLE, Formats, Placed, Trials
from ragbag.accuracy.workload import Workload
from ragbag.core.arrays import Floats, Ints
from ragbag.core.description import COMPONENT_DTYPES, Description, GraphInfo
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.extras import has_torch
from ragbag.formats.checkpoint import Checkpoint
from ragbag.graph.describe import tables_in
from ragbag.graph.layers import recurrent_layers
from ragbag.quant.measures import explainable_error

_MOST_GUESSES = 16
_OTHER_ROUNDINGS = 8
# What fp32's own rounding may move an output by.
_ROUNDING = 1e-4


def expected_outputs(source: Checkpoint, trials: Trials, requests: Placed) -> Iterator[Outputs]:
    """The fp32 answers to requests that `trials` has run, and so found valid.

    Once they are all read, it refuses requests on which every format would seem exact.
    """
    filled, measured = set(), set()
    for outputs in _fp32_outputs(source, trials, requests):
        filled |= {name for name, values in outputs.items() if values.size}
        measured |= {name for name, values in outputs.items() if not np.isnan(values).all()}
        yield outputs
    if not filled:
        raise InvalidRequest("the requests have no rows, so they measure nothing. Give some with candidates.")
    if blank := sorted(filled - measured):
        raise InvalidRequest(
            f"at fp32, every request gives only NaN for output {listed(blank)}, so no error can be measured. "
            "Give requests that the model has numbers for, and look for NaN among its weights."
        )


def output_reference(source: Checkpoint) -> str:
    """What computes the fp32 outputs."""
    return "torch" if source.program is not None and has_torch() else "ragbag"


def _fp32_outputs(source: Checkpoint, trials: Trials, requests: Placed) -> Iterator[Outputs]:
    if source.program is None or not has_torch():
        yield from trials.run(requests, {})
        return
    from ragbag.accuracy.interpreter import Interpreter

    interpreter = Interpreter(source, source.program, trials.exact_rows)
    placeholders = Placeholders(source.program, trials.info)
    for place, request in requests.items():
        with naming(place):
            arrays = placeholders.of(request)
        yield interpreter.run(arrays)


def graph_mismatches(source: GraphInfo, held: GraphInfo) -> Iterator[str]:
    """What the descriptions show. Other operators or weights show only in the outputs."""
    if held.fault:
        yield f"the model's graph cannot run: {held.fault}"
        return
    ours, theirs = _outlines(source), _outlines(held)
    for key in ours | theirs:
        part = f"{key[0]} {quoted(key[1])}"
        if key not in ours or key not in theirs:
            yield f"the {'model' if key in ours else 'source'} has no {part}."
        elif ours[key] != theirs[key]:
            yield f"{part} is {theirs[key]} in the model, but {ours[key]} in the source."


def _outlines(graph: GraphInfo) -> dict[tuple[str, str], str]:
    outlines = {(DENSE, name): f"{layer.inputs} to {layer.outputs}" for name, layer in graph.dense.items()}
    for role, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        for name, info in tensors.items():
            form = " weighted bags" if info.weighted else " bags" if info.ragged else ""
            group = f" in {quoted(info.group)}" if info.group else ""
            outlines[role, name] = f"{info.dtype}{form} ({', '.join(map(str, info.shape))}){group}"
    return outlines


class OutputCheck:
    def __init__(self, source: Checkpoint, trials: Trials, candidate: Candidate, workload: Workload) -> None:
        requests, origin = workload.scored, workload.origin
        self._source, self._trials, self._candidate = source, trials, candidate
        self._sample = trials.sample(requests)
        self._answers: list[Outputs] = []  # to the sample
        self._reads_hidden_rows = False
        differences = {name: Difference() for name in trials.info.outputs}
        expected = expected_outputs(source, trials, requests)
        for (place, request), exact in zip(workload.sent.items(), expected, strict=True):
            with naming(place):
                actual = candidate.scores(request)
            if place in self._sample:
                self._answers.append(actual)
            for name, difference in differences.items():
                difference.add(exact[name], actual[name])
                difference.add_ranking(exact[name], actual[name])
        rows = sum(map(trials.rows_in, requests.values()))
        self.reports = {
            name: OutputReport(origin, len(requests), rows, each.error, each.largest, each.overlap)
            for name, each in differences.items()
        }
        self.notes = list(notes.on_outputs(source, origin))

    def mismatches(self) -> list[str]:
        """Runs the source's graph at the model's formats. That twin normally gives the model's very bits."""
        held = self._candidate.description
        guesses = list(islice(self._possible_formats(held), _MOST_GUESSES))
        for formats in guesses:
            if max(self._against(self._trials, formats).values()) <= _ROUNDING:
                return []
        # Its tables may have been rounded twice, or by another tool. So take its own rows, and allow for
        # the int8 activations that their last bits can tip.
        twin = Trials(self._source, self._trials.graph, self._held_rows)
        exact, foreign = list(twin.run(self._sample, {})), []
        unseen = self._unseen_rounding(exact)
        for formats in guesses:
            layers = {part: dtype for part, dtype in formats.items() if part[0] != TABLE}
            rounding = output_errors(exact, twin.run(self._sample, layers, reduce_range=held.reduce_range))
            errors = self._against(twin, layers)
            allowed = {name: 2 * rounding[name] + 3 * unseen[name] + _ROUNDING for name in errors}
            foreign = [name for name, error in errors.items() if not error <= allowed[name]]
            if not foreign:
                return []
        return [
            f"the graph has other weights or operators than the source's: its formats do not explain "
            f"the error of {listed(foreign)}."
        ]

    def _against(self, twin: Trials, formats: Formats) -> dict[str, float]:
        reduce_range = self._candidate.description.reduce_range
        return output_errors(twin.run(self._sample, formats, reduce_range=reduce_range), self._answers)

    def _possible_formats(self, held: Description) -> Iterator[Formats]:
        """A description has the formats of `encode`'s recurrent layers, but of no others."""
        known = {(TABLE, name): held.tables[name].dtype for name in tables_in(self._trials.graph)}
        known |= {(DENSE, name): layer.dtype for name, layer in held.runnable_graph().dense.items()}
        known |= {(RECURRENT, name): rnn.dtype for name, rnn in held.rnns.items()}
        unknown = [
            (RECURRENT, name) for name in recurrent_layers(self._trials.graph) if name not in held.rnns
        ]
        for dtypes in product(COMPONENT_DTYPES[::-1], repeat=len(unknown)):
            yield known | dict(zip(unknown, dtypes, strict=True))

    def _unseen_rounding(self, exact: Sequence[Outputs]) -> dict[str, float]:
        """How far the outputs move when the rows that the model does not show are rounded some other way."""
        largest = dict.fromkeys(self._trials.info.outputs, 0.0)
        for seed in range(_OTHER_ROUNDINGS if self._reads_hidden_rows else 0):
            read = partial(self._held_rows, random=np.random.default_rng(seed))
            moved = Trials(self._source, self._trials.graph, read).run(self._sample, {})
            for name, error in output_errors(exact, moved).items():
                if math.isfinite(error):
                    largest[name] = max(largest[name], error)
        return largest

    def _held_rows(self, table: str, ids: Ints, random: np.random.Generator | None = None) -> Floats:
        """Hidden rows come from the source. With `random`, they are moved as far as their format could."""
        reader, feature = self._candidate.reader(table)
        rows = np.array(read_rows(self._source.tables[table].tensor, ids))
        # `lookup` hides the padding row and those that no key reads, which a graph may read.
        is_shown = ids != feature.padding_id
        if keyed := self._candidate.keyed.get(table):
            is_shown &= keyed.is_reached[ids]
        if is_shown.any():
            rows[is_shown] = self._candidate.rows(reader, ids[is_shown])
        self._reads_hidden_rows |= not is_shown.all()
        if random is not None:
            hidden = rows[~is_shown]
            reach = explainable_error(hidden, self._candidate.description.tables[table].dtype)
            directions = random.standard_normal(hidden.shape)
            rows[~is_shown] += directions * (reach / np.linalg.norm(directions, axis=1))[:, None]
        return rows
