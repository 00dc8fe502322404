"""Chooses the formats of a graph's tables and layers by the error of its outputs on real requests."""

import bisect
import dataclasses
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache

from ragbag.accuracy import notes
from ragbag.accuracy.budget import require_fit
from ragbag.accuracy.differences import output_errors
from ragbag.accuracy.keyed_graph import KeyedGraph
from ragbag.accuracy.outputs import expected_outputs
from ragbag.accuracy.records import Requests
from ragbag.accuracy.request_file import read_placed_score_requests
from ragbag.accuracy.summary import format_error
from ragbag.accuracy.trials import DENSE, RECURRENT, TABLE, Formats, Part, Placed, Trials
from ragbag.core.description import COMPONENT_DTYPES, DTYPES
from ragbag.core.errors import CheckpointError, InvalidRequest, listed, quoted
from ragbag.formats.blocks import table_info
from ragbag.formats.bundle.header import build_header
from ragbag.formats.checkpoint import Checkpoint
from ragbag.graph.executor import RemoteBags
from ragbag.graph.layers import dense_layers
from ragbag.loading.graphs import source_graph
from ragbag.loading.options import LoadOptions
from ragbag.loading.planning import choose_dtypes, plan_conversion, stated_dtypes
from ragbag.quant.budget import Choice, Frontier, smallest_that_holds

# With fewer rows, other requests may well show a larger error.
_FEW_ROWS = 256


@dataclass(frozen=True)
class OutputPlan:
    # As the options `dtype` and `dense` take them.
    dtypes: Mapping[str, str]
    dense: Mapping[str, str]
    # The outputs' error when only this table or layer has the format.
    errors: Mapping[str, Mapping[str, float]]
    dense_errors: Mapping[str, Mapping[str, float]]
    # The error of each output under the whole plan, at its worse reduce_range.
    outputs: Mapping[str, float]
    file_size: int
    notes: tuple[str, ...]

    @property
    def max_error(self) -> float:
        return max(self.outputs.values())


def plan_for_outputs(
    checkpoint: Checkpoint,
    options: LoadOptions,
    requests: Requests,
    *,
    max_error: float | None,
    max_size: int | None,
) -> OutputPlan:
    """With `max_error`, the smallest plan within it. Otherwise the most accurate within `max_size`.

    What `options.dtype` and `options.dense` name keeps that format.
    """
    source = source_graph(checkpoint)
    if source.graph is None:
        why = source.fault or "the source has no graph. Give a torch.export archive, or leave the flag out."
        raise InvalidRequest(f"--requests chooses formats by the error of the outputs, but {why}")
    trials = Trials(checkpoint, source.graph)
    keyed = KeyedGraph(trials, checkpoint.keys)
    in_rows = keyed.in_rows(read_placed_score_requests(requests, keyed.info))
    planner = _Planner(checkpoint, options, trials, in_rows)
    plan, count = cache(planner.plan), len(planner.frontier)
    if max_error is None:
        fitting = bisect.bisect_right(range(count), max_size or 0, key=planner.file_size)
        chosen = plan(max(fitting - 1, 0))
    else:
        chosen = plan(smallest_that_holds(planner.frontier, max_error, lambda index: plan(index).max_error))
        if chosen.max_error > max_error:
            worst = max(chosen.outputs, key=chosen.outputs.__getitem__)
            raise InvalidRequest(
                f"no plan has an error within {max_error:g}. The nearest has "
                f"{format_error(chosen.max_error)}, in output {quoted(worst)}. Raise --max-error, or fix "
                "fewer formats with --dtype and --dense."
            )
    require_fit(chosen.file_size, chosen.max_error, max_error, max_size)
    return chosen


class _Planner:
    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, trials: Trials, requests: Placed
    ) -> None:
        self._checkpoint, self._options, self._trials, self._requests = checkpoint, options, trials, requests
        source, choices = source_graph(checkpoint), options.choices
        tables, layers = choose_dtypes(checkpoint, choices.dtype)
        self._defaults = tables | layers
        named = stated_dtypes(checkpoint, choices.dtype)
        pinned = {(TABLE if name in tables else RECURRENT, name): self._defaults[name] for name in named}
        pinned |= {(DENSE, name): dtype for name, dtype in source.choose_dense(choices.dense).items()}

        fetched: list[RemoteBags] = []
        for _ in trials.run(requests, {}, fetched=fetched):
            pass
        self._expected = list(expected_outputs(checkpoint, trials, requests))
        reached = {lookup.table for lookup in fetched if len(lookup.bags.values)}
        # Tied tables are stored once if they share a format, so they choose together.
        groups: dict[Hashable, list[Part]] = {}
        for name, table in checkpoint.tables.items():
            groups.setdefault((table.tensor.identity, pinned.get((TABLE, name))), []).append((TABLE, name))
        self._groups = [group for group in groups.values() if any(name in reached for _, name in group)]
        self._groups += [[(RECURRENT, name)] for name in source.recurrent]
        self._groups += [[(DENSE, name)] for name in trials.info.dense]
        if not self._groups:
            raise InvalidRequest("no request reaches a table, so a budget has nothing to choose. Give ids.")
        if all(group[0] in pinned for group in self._groups):
            raise InvalidRequest(
                "--dtype and --dense fix every format, so a budget has nothing to choose. Name only the "
                "parts to fix, as in --dtype item=fp32."
            )
        measured = {name for group in self._groups for kind, name in group if kind != DENSE}
        self._unmeasured = [name for name in self._defaults if name not in measured and name not in named]

        self._sample = trials.sample(requests)
        self._exact = list(trials.run(self._sample, {}))
        self._menu = [self._choices(group, pinned.get(group[0])) for group in self._groups]
        self.frontier = Frontier({str(number): choices for number, choices in enumerate(self._menu)})

    def plan(self, index: int) -> OutputPlan:
        """Measures it on all the requests. A bundle must hold at either `reduce_range`."""
        formats = self._formats(index)
        has_int8 = any(kind != TABLE and dtype == "int8" for (kind, _), dtype in formats.items())
        runs = [
            output_errors(self._expected, self._trials.run(self._requests, formats, reduce_range=setting))
            for setting in (True, False)[: 1 + has_int8]
        ]
        errors = {
            part: {choice.dtype: choice.error for choice in choices}
            for group, choices in zip(self._groups, self._menu, strict=True)
            for part in group
        }
        dtypes, dense = self._as_options(formats)
        return OutputPlan(
            dtypes=dtypes,
            dense=dense,
            errors={name: each for (kind, name), each in errors.items() if kind != DENSE},
            dense_errors={name: each for (kind, name), each in errors.items() if kind == DENSE},
            outputs={name: max(run[name] for run in runs) for name in runs[0]},
            file_size=self.file_size(index),
            notes=self._notes(),
        )

    def file_size(self, index: int) -> int:
        dtypes, dense = self._as_options(self._formats(index))
        choices = dataclasses.replace(self._options.choices, dtype=dtypes, dense=dense)
        return build_header(plan_conversion(self._checkpoint, choices)).file_size

    def _formats(self, index: int) -> Formats:
        chosen = zip(self._groups, self.frontier[index].values(), strict=True)
        return {part: choice.dtype for group, choice in chosen for part in group}

    def _as_options(self, formats: Formats) -> tuple[dict[str, str], dict[str, str]]:
        dtypes = self._defaults | {name: dtype for (kind, name), dtype in formats.items() if kind != DENSE}
        return dtypes, {name: dtype for (kind, name), dtype in formats.items() if kind == DENSE}

    def _choices(self, group: list[Part], pinned: str | None) -> list[Choice]:
        kind, name = group[0]
        choices: dict[str, Choice] = {}
        for asked in [pinned] if pinned else DTYPES if kind == TABLE else COMPONENT_DTYPES:
            dtype, nbytes = self._stored(group[0], asked)
            error = 0.0 if dtype == "fp32" else self._alone(dict.fromkeys(group, dtype))
            if math.isfinite(error):
                choices[dtype] = Choice(dtype, nbytes, error)
        if not choices:
            raise InvalidRequest(f"{pinned} cannot hold {quoted(name)}. Leave its format to the budget.")
        return list(choices.values())

    def _stored(self, part: Part, dtype: str) -> tuple[str, int]:
        """The format that it gets, as a narrow layer stays fp32, and a size to compare its formats by."""
        kind, name = part
        if kind == TABLE:
            table = self._checkpoint.tables[name]
            return dtype, table_info(dtype, table.rows, table.dim).nbytes
        graph = self._trials.converted({part: dtype})
        if kind == DENSE:
            layer = dense_layers(graph)[name]
            return layer.dtype, layer.nbytes
        # An LSTM or a GRU is stored a second time, for `encode`.
        rnn = self._checkpoint.rnns.get(name)
        constants = sum(node.value.nbytes for node in graph.nodes if node.value is not None)
        return dtype, constants + (rnn.info(dtype).nbytes if rnn else 0)

    def _alone(self, formats: Formats) -> float:
        """7-bit activations, as they are the coarser. Infinite if the format cannot hold the values."""
        try:
            actual = self._trials.run(self._sample, formats, reduce_range=True)
            return max(output_errors(self._exact, actual).values())
        except (CheckpointError, InvalidRequest):
            return math.inf

    def _notes(self) -> tuple[str, ...]:
        found = notes.without_fp32(self._checkpoint)
        found += notes.on_outputs(self._checkpoint, origin=None)
        if self._unmeasured:
            found.append(f"No request reaches {listed(self._unmeasured)}, so the default format stays.")
        if (rows := sum(map(self._trials.rows_in, self._requests.values()))) < _FEW_ROWS:
            found.append(
                f"The requests have only {rows} row{'s' * (rows != 1)}, so other traffic may show a larger "
                f"error. Give {_FEW_ROWS} or more."
            )
        return tuple(found)
