"""`ragbag.check`: a model, wherever it runs, against fp32 from its source."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from ragbag.core.arrays import Floats, as_int
from ragbag.core.description import Description, LstmInfo
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.core.protocol import Recommender
from ragbag.runtime.accuracy import notes
from ragbag.runtime.accuracy.candidate import Candidate
from ragbag.runtime.accuracy.lstms import compare_lstm
from ragbag.runtime.accuracy.report import FeatureReport, LstmReport, Report, TableReport
from ragbag.runtime.accuracy.request_file import Requests, read_requests
from ragbag.runtime.accuracy.samples import Inputs
from ragbag.runtime.accuracy.tables import compare_table
from ragbag.runtime.checkpoint import Checkpoint, read_checkpoint
from ragbag.runtime.loading import LoadOptions
from ragbag.runtime.names import assign


def check(
    source: Any,
    model: Recommender | str | os.PathLike[str] | None = None,
    *,
    dtype: str | Mapping[str, str] | None = None,
    requests: Requests | None = None,
    lstm_inputs: str | Mapping[str, str] | None = None,
    seed: int = 0,
    tables: str | Iterable[str] | None = None,
    root: str | None = None,
    layout: str | Mapping[str, str] | None = None,
) -> Report:
    """Compares a model with the fp32 answers that torch computes from `source`.

    Args:
        source: The original checkpoint, in any form that `load` takes.
        model: A `Model`, a `Client`, or the path of a bundle. By default, `load(source, dtype=dtype)`.
        dtype: The format to try, where no model is given.
        requests: Real inputs, instead of samples: `{feature: ids}` mappings, or a JSON file of them.
        lstm_inputs: The feature that feeds the LSTMs, or `{lstm: feature}`. By default, one whose width fits.
        seed: Chooses the samples.
        tables: The tables to compare. By default, a table that either side lacks is a mismatch.
        root: As in `load`.
        layout: As in `load`.
    """
    if model is not None and dtype is not None:
        raise InvalidRequest("give either a model or dtype=. A model's formats are already chosen.")
    options = LoadOptions(dtype=dtype, tables=tables, root=root, layout=layout)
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
    candidate = Candidate(_resolved(model, checkpoint, options))
    held = candidate.description
    shapes, input_sizes = _shared_parts(checkpoint, held)
    mismatches = list(_structural_mismatches(checkpoint, held, only_some=options.tables is not None))
    mismatches += _lost_padding(checkpoint, held, options)
    # On another model, requests and options meant for this source would fail, and hide the mismatch.
    requested = None if requests is None or mismatches else read_requests(requests, held)
    inputs = Inputs(shapes, held.features, seed=seed, requested=requested)
    sequences, guessed = inputs.for_lstms(input_sizes, None if mismatches else lstm_inputs)

    exact_inputs = {name: some.vectors for name, some in sequences.items()}
    tables: dict[str, TableReport] = {}
    features: dict[str, FeatureReport] = {}
    for name in shapes:
        fed = inputs.fed_by(name, sequences)
        found = compare_table(name, checkpoint.tables[name], candidate, inputs, fed.values())
        tables[name] = found.table
        features |= found.features
        exact_inputs |= {lstm: found.kept[ids] for lstm, ids in fed.items()}
        if found.foreign_rows:
            mismatches.append(
                f"table {quoted(name)} differs from the source by more than {found.table.dtype} explains "
                f"in {found.foreign_rows:,} of {found.table.rows:,} rows, first in row "
                f"{found.first_foreign_row}."
            )

    lstms: dict[str, LstmReport] = {}
    for name, some in sequences.items():
        exact, origin = cast(Floats, exact_inputs[name]), inputs.origin(some.feature)
        lstms[name], foreign = compare_lstm(name, checkpoint.lstms[name], candidate, some, exact, origin)
        if foreign:
            mismatches.append(
                f"LSTM {quoted(name)} differs from the source by more than {lstms[name].dtype} explains."
            )

    without_fp32 = notes.without_fp32(checkpoint)
    return Report(
        source=os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__,
        revision=held.revision,
        source_has_fp32=not without_fp32,
        tables=tables,
        features=features,
        lstms=lstms,
        mismatches=tuple(mismatches),
        notes=(*without_fp32, *notes.on_pooling(checkpoint, held, inputs), *notes.on_feeders(guessed)),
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


def _shared_parts(source: Checkpoint, held: Description) -> tuple[dict[str, tuple[int, int]], dict[str, int]]:
    """The shape of each table, and the input size of each LSTM, that is alike on both sides."""
    ours, theirs = _outlines(source), _outlines(held)
    alike = {key for key, outline in ours.items() if theirs.get(key) == outline}
    return (
        {name: (table.rows, table.dim) for name, table in source.tables.items() if ("table", name) in alike},
        {name: held.lstms[name].input_size for name in source.lstms if ("LSTM", name) in alike},
    )


def _structural_mismatches(source: Checkpoint, held: Description, *, only_some: bool) -> Iterator[str]:
    ours, theirs = _outlines(source), _outlines(held)
    for kind, name in ours | theirs:
        part, key = f"{kind} {quoted(name)}", (kind, name)
        remedy = " To compare only some tables, name them with tables= (--tables)." if kind == "table" else ""
        if key not in theirs:
            yield f"the model has no {part}.{remedy}"
        elif key not in ours:
            if not (only_some and kind == "table"):
                yield f"the source has no {part}.{remedy}"
        elif ours[key] != theirs[key]:
            yield f"{part} is {theirs[key]} in the model, but {ours[key]} in the source."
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


def _outlines(model: Checkpoint | Description) -> dict[tuple[str, str], str]:
    outlines = {("table", name): f"{table.rows} × {table.dim}" for name, table in model.tables.items()}
    for name, lstm in model.lstms.items():
        info = lstm if isinstance(lstm, LstmInfo) else lstm.info("fp32")
        settings = ", ".join(
            f"{key}={value}" for key, value in vars(info).items() if key not in ("dtype", "nbytes")
        )
        outlines["LSTM", name] = f"({settings})"
    return outlines
