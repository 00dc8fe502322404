"""What a reader must know to trust the figures: each assumption, and each limit of the source."""

from collections.abc import Iterator, Mapping

from ragbag.core.description import Description
from ragbag.core.errors import listed, quoted
from ragbag.runtime.accuracy.samples import Inputs
from ragbag.runtime.checkpoint import Checkpoint, SourceLstm, SourceTable


def without_fp32(source: Checkpoint) -> list[str]:
    narrow: dict[str, list[str]] = {}
    parts: dict[str, SourceTable | SourceLstm] = {**source.tables, **source.lstms}
    for name, part in parts.items():
        if part.stored_dtype not in ("float32", "float64", "fp32"):
            narrow.setdefault(part.stored_dtype, []).append(name)
        elif part.quantized:
            narrow.setdefault("values that were already rounded", []).append(name)
    return [
        f"The source has no fp32 to compare with for {listed(names)}: it stores {stored}. The errors are "
        "against those values, and leave out what was lost before."
        for stored, names in narrow.items()
    ]


def on_pooling(source: Checkpoint, held: Description, inputs: Inputs) -> Iterator[str]:
    if assumed := [name for name in inputs.features if name in held.assumed_pooling]:
        yield f"Nobody stated the pooling of {listed(assumed)}, so sum was assumed."
    for name, table in source.tables.items():
        own = None if table.pooling is None or name in held.assumed_pooling else inputs.features.get(name)
        if own is not None and (own.pooling, own.padding_id) != (table.pooling, table.padding_id):
            yield (
                f"The source records pooling {table.pooling} and padding id {table.padding_id} for "
                f"{quoted(name)}. The model has {own.pooling} and {own.padding_id}, which were used."
            )


def on_feeders(guessed: Mapping[str, str]) -> list[str]:
    return [
        f"LSTM {quoted(lstm)} was fed by {quoted(feature)}, because its width fits. To choose, pass "
        "lstm_inputs= (--lstm-inputs)."
        for lstm, feature in guessed.items()
    ]
