"""`ragbag.check`: a model, wherever it runs, against fp32 from its source."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from ragbag.accuracy import notes
from ragbag.accuracy.candidate import Candidate
from ragbag.accuracy.keys import key_mismatches, keys_of_model, on_unreached_rows
from ragbag.accuracy.outputs import OutputCheck, graph_mismatches, output_reference
from ragbag.accuracy.records import Requests, ignoring
from ragbag.accuracy.reference import KeptRows
from ragbag.accuracy.report import FeatureReport, Report, TableReport
from ragbag.accuracy.rnns import GruCheck, LstmCheck
from ragbag.accuracy.samples import Inputs
from ragbag.accuracy.tables import compare_table
from ragbag.accuracy.trials import Trials
from ragbag.accuracy.workload import Workload, choose_workload, for_tables
from ragbag.core.arrays import Ints, as_int
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.protocol import Recommender
from ragbag.formats.checkpoint import Checkpoint, read_checkpoint
from ragbag.formats.components import KINDS
from ragbag.formats.names import assign
from ragbag.loading.graphs import source_graph
from ragbag.loading.options import LoadOptions


class ComponentCheck(Protocol):
    """Compares the components of one kind. Each table is read once, so it says which fp32 rows it needs."""

    notes: list[str]

    @classmethod
    def outlines(cls, model: Checkpoint | Description) -> Iterable[tuple[str, str]]:
        """Each one's name and shape. Only those that are alike on both sides are compared."""

    def __init__(self, source: Checkpoint, names: list[str], inputs: Inputs, feeders: object) -> None: ...

    def wanted_rows(self, table: str) -> Iterable[Ints]: ...

    def take_rows(self, table: str, kept: KeptRows) -> None: ...

    def compare(self, candidate: Candidate) -> Iterable[tuple[str, Any, str | None]]:
        """Each one's name, its report, and its mismatch if it has one."""


_CHECKS: dict[str, type[ComponentCheck]] = {"lstms": LstmCheck, "grus": GruCheck}


def check(
    source: Any,
    model: Recommender | str | os.PathLike[str] | None = None,
    *,
    dtype: str | Mapping[str, str] | None = None,
    dense: str | Mapping[str, str] | None = None,
    example: Sequence[Any] | None = None,
    method: str | None = None,
    requests: Requests | None = None,
    ignore_fields: str | Iterable[str] | None = None,
    lstm_inputs: str | Mapping[str, str] | None = None,
    seed: int = 0,
    tables: str | Iterable[str] | None = None,
    root: str | None = None,
    layout: str | Mapping[str, str] | None = None,
    keys: Mapping[str, Any] | None = None,
    unknown_id: int | Mapping[str, int | None] | None = None,
) -> Report:
    """Compares a model with the fp32 answers of `source`, computed without ragbag's kernels.

    Args:
        source: The original checkpoint, in any form that `load` takes.
        model: A `Model`, a `Client`, or the path of a bundle. By default, what `load` makes of the source.
        dtype: The format to try, where no model is given.
        dense: The dense layers' format to try, where no model is given.
        example: As in `load`.
        method: As in `load`.
        requests: Real inputs, instead of samples, as mappings or a JSON file of them. Each holds the
            `inputs` of `score` with an optional `shared`, or is `{feature: ids}`.
        ignore_fields: Fields of the requests that are no inputs, such as a timestamp.
        lstm_inputs: The feature that feeds the LSTMs and GRUs, or `{layer: feature}`. By default, one whose
            width fits.
        seed: Chooses the samples.
        tables: The tables to compare. By default, a table that either side lacks is a mismatch.
        root: As in `load`.
        layout: As in `load`.
        keys: As in `load`. The model must have the same. A server with keys cannot be checked without them.
        unknown_id: As in `load`.
    """
    for option, value in (("dtype", dtype), ("dense", dense)):
        if model is not None and value is not None:
            raise InvalidRequest(f"give either a model or {option}=. A model's formats are already chosen.")
    options = LoadOptions(
        dtype=dtype,
        dense=dense,
        example=example,
        method=method,
        tables=tables,
        root=root,
        layout=layout,
        keys=keys,
        unknown_id=unknown_id,
    )
    requests = ignoring(requests, ignore_fields)
    return check_with(options, source, model, requests=requests, lstm_inputs=lstm_inputs, seed=seed)


def check_with(
    options: LoadOptions,
    source: Any,
    model: Any,
    *,
    requests: Requests | None,
    lstm_inputs: object,
    seed: int,
) -> Report:
    if as_int(seed, "seed") < 0:
        raise InvalidRequest(f"seed is {seed}, but must be 0 or more.")
    checkpoint = options.read(source)
    resolved = _resolved(model, checkpoint, options)
    maps = keys_of_model(resolved, resolved.describe(), checkpoint)
    candidate = Candidate(resolved, maps)
    held = candidate.description
    in_source, in_model = _outlines(checkpoint), _outlines(held)
    alike = [key for key, outline in in_source.items() if in_model.get(key) == outline]
    unasked = [name for name in maps if not candidate.knows_keys(name)]
    alike = [(noun, name) for noun, name in alike if noun != "table" or name not in unasked]
    shapes = {
        name: (held.tables[name].rows, held.tables[name].dim) for noun, name in alike if noun == "table"
    }
    mismatches = list(_structural_mismatches(checkpoint, held, only_some=options.tables is not None))
    mismatches += _lost_padding(checkpoint, held, options)
    mismatches += list(key_mismatches(checkpoint, held, maps)) or [
        f"table {quoted(name)} lacks some of the source's keys in the model." for name in unasked
    ]
    graph = source_graph(checkpoint)
    # A model without a graph, such as a bundle of format 1, is checked on what it does hold.
    trials = held.graph and graph.graph and Trials(checkpoint, graph.graph)
    mismatches += graph_mismatches(trials.info, held.graph) if trials and held.graph else ()
    # On another model, requests and options meant for this source would fail, and hide the mismatch.
    if mismatches:
        workload = Workload()
    elif trials:
        workload = choose_workload(checkpoint, trials, requests, held, maps, seed)
    else:
        workload = for_tables(requests, held, maps, "the model has no graph." if graph.graph else graph.fault)
    reached = {name: keyed.reached for name, keyed in candidate.keyed.items()}
    inputs = Inputs(
        shapes,
        held.features,
        seed=seed,
        requested=workload.bags,
        sequences=workload.sequences,
        reached=reached,
    )
    feeders = None if mismatches else lstm_inputs
    if lstm_inputs is None:
        feeders = {
            name: table
            for name, table in workload.feeders.items()
            if name in held.rnns and name in checkpoint.rnns
        }
    checks = {
        kind: start(checkpoint, [name for noun, name in alike if noun == KINDS[kind].noun], inputs, feeders)
        for kind, start in _CHECKS.items()
    }

    tables: dict[str, TableReport] = {}
    features: dict[str, FeatureReport] = {}
    for name in shapes:
        wanted = [ids for each in checks.values() for ids in each.wanted_rows(name)]
        found = compare_table(name, checkpoint.tables[name], candidate, inputs, wanted)
        tables[name] = found.table
        features |= found.features
        for each in checks.values():
            each.take_rows(name, found.kept)
        if found.foreign_rows:
            mismatches.append(
                f"table {quoted(name)} differs from the source by more than {found.table.dtype} explains "
                f"in {found.foreign_rows:,} of {found.table.rows:,} rows, first in row "
                f"{found.first_foreign_row}."
            )

    components: dict[str, Any] = {kind: {} for kind in checks}
    for kind, each in checks.items():
        for name, report, mismatch in each.compare(candidate):
            components[kind][name] = report
            mismatches += filter(None, [mismatch])

    remarks = [note for each in checks.values() for note in each.notes]
    remarks += [
        *workload.notes,
        *notes.on_unchecked_graph(graph, held),
        *notes.on_unchecked_grus(checkpoint, held),
        *on_unreached_rows(candidate.keyed),
    ]
    outputs = {}
    if trials and workload.scored:
        scored = OutputCheck(checkpoint, trials, candidate, workload)
        outputs, remarks = scored.reports, remarks + scored.notes
        mismatches = mismatches or scored.mismatches()

    without_fp32 = notes.without_fp32(checkpoint)
    pooling, padding = _assumptions(checkpoint, held, inputs, options)
    dense = [name for name in tables if checkpoint.tables[name].may_be_dense]
    return Report(
        source=os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__,
        revision=held.revision,
        source_has_fp32=not without_fp32,
        tables=tables,
        features=features,
        **components,
        mismatches=tuple(mismatches),
        notes=(
            *notes.on_doubts(checkpoint, dense),
            *without_fp32,
            *notes.on_assumptions(pooling, padding),
            *notes.on_pooling(checkpoint, held, inputs),
            *remarks,
        ),
        outputs=outputs,
        dense=dict(held.graph.dense) if held.graph else {},
        reference=output_reference(checkpoint) if outputs else "numpy",
        assumed=tuple(dict.fromkeys([*pooling, *padding])),
        doubted=tuple(dict.fromkeys(doubt.name for doubt in checkpoint.doubts)),
        may_be_dense=tuple(dense),
    )


def _resolved(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> Recommender:
    if model is None:
        return options.load(checkpoint)
    if isinstance(model, str | os.PathLike):
        stored = read_checkpoint(model)
        if stored.bundle is None:
            raise InvalidRequest(
                f"{quoted(model)} is a checkpoint, not a bundle. Make one with ragbag convert."
            )
        return options.load(stored)
    if not isinstance(model, Recommender):
        raise InvalidRequest(f"check takes a Model, a Client or a bundle's path, not {type(model).__name__}.")
    return model


def _structural_mismatches(source: Checkpoint, held: Description, *, only_some: bool) -> Iterator[str]:
    in_source, in_model = _outlines(source), _outlines(held)
    for kind, name in in_source | in_model:
        part, key = f"{kind} {quoted(name)}", (kind, name)
        remedy = " To compare only some tables, name them with tables= (--tables)." if kind == "table" else ""
        if key not in in_model:
            # A bundle of release 1 has none of its source's GRUs, and is checked on what it does hold.
            if kind != "GRU" or held.grus:
                yield f"the model has no {part}.{remedy}"
        elif key not in in_source:
            if not (only_some and kind == "table"):
                # A Linear is a table only where tables= names it.
                hint = " If the model was loaded with that option, repeat it here." if remedy else ""
                yield f"the source has no {part}.{remedy}{hint}"
        elif in_source[key] != in_model[key]:
            yield f"{part} is {in_model[key]} in the model, but {in_source[key]} in the source."
    for name, table in source.tables.items():
        if name in held.assumed_pooling and table.pooling not in (None, "sum"):
            yield f"feature {quoted(name)} assumes sum pooling, but the source records {table.pooling}."


def _lost_padding(source: Checkpoint, held: Description, options: LoadOptions) -> Iterator[str]:
    """A model does not record why it has no padding id, so only this check's own options excuse that."""
    stated = assign(options.choices.padding_id, held.features, "padding_id")
    for name, table in source.tables.items():
        own = None if name in stated else held.features.get(name)
        if own is not None and own.padding_id is None and table.padding_id is not None:
            yield (
                f"feature {quoted(name)} has no padding id, but the source records {table.padding_id}. "
                "Build the model with padding_id= (--padding-id)."
            )


def _assumptions(
    source: Checkpoint, held: Description, inputs: Inputs, options: LoadOptions
) -> tuple[list[str], list[str]]:
    """The features whose pooling nobody stated, and those whose padding. A graph has its own of both."""
    if held.can_score:
        return [], []
    stated = assign(options.choices.padding_id, held.features, "padding_id")
    return [name for name in inputs.features if name in held.assumed_pooling], [
        name
        for name, feature in inputs.features.items()
        if feature.padding_id is None
        and not (name in stated or feature.table in stated or source.tables[feature.table].records_padding)
    ]


def _outlines(model: Checkpoint | Description) -> dict[tuple[str, str], str]:
    outlines = {("table", name): f"{table.rows} × {table.dim}" for name, table in model.tables.items()}
    for kind, each in _CHECKS.items():
        outlines |= {(KINDS[kind].noun, name): outline for name, outline in each.outlines(model)}
    return outlines
