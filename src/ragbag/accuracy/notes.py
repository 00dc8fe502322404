"""What a reader must know to trust the figures: each assumption, and each limit of the source."""

from collections.abc import Iterator, Mapping, Sequence

from ragbag.accuracy.samples import Inputs
from ragbag.core.description import Description
from ragbag.core.errors import listed, quoted
from ragbag.core.extras import INSTALL_TORCH, has_torch
from ragbag.formats.checkpoint import Checkpoint, SourceTable
from ragbag.formats.checkpoint.contents import SourceWeights
from ragbag.formats.checkpoint.doubts import doubt_messages
from ragbag.graph.layers import dense_layers, recurrent_layers
from ragbag.loading.graphs import SourceGraph, source_graph


def on_doubts(source: Checkpoint, dense: list[str]) -> Iterator[str]:
    yield from (f"Warning: {message}" for message in doubt_messages(source.doubts))
    if dense:
        yield (
            f"? Doubtful tables, which may be dense layers without a bias: {listed(dense, 4)}. They do not "
            "count toward the largest error. Name the real tables with tables= (--tables)."
        )


def without_fp32(source: Checkpoint) -> list[str]:
    narrow: dict[str, list[str]] = {}
    parts: dict[str, SourceTable | SourceWeights] = {**source.tables, **source.weights}
    for name, part in parts.items():
        if part.stored_dtype not in ("float32", "float64", "fp32"):
            narrow.setdefault(part.stored_dtype, []).append(name)
        elif part.quantized:
            narrow.setdefault("values that were already rounded", []).append(name)
    if (graph := source_graph(source).graph) is not None:
        dense = [(name, layer.dtype) for name, layer in dense_layers(graph).items()]
        for name, dtype in (*dense, *recurrent_layers(graph).items()):
            if dtype != "fp32" and name not in narrow.get(dtype, ()):
                narrow.setdefault(dtype, []).append(name)
    return [
        f"The source has no fp32 to compare with for {listed(names)}: it stores {stored}. The errors are "
        "against those values, and leave out what was lost before."
        for stored, names in narrow.items()
    ]


def on_assumptions(pooling: Sequence[str], padding: Sequence[str]) -> Iterator[str]:
    if pooling:
        yield f"Nobody stated the pooling of {listed(pooling)}, so sum was assumed."
    if padding:
        yield f"Nobody stated a padding id for {listed(padding)}, so none was assumed."
    if pooling or padding:
        yield (
            "The reference assumes the same, so a wrong assumption shows no error here. A graph settles "
            "them: check a torch.export archive of the model. Or state them with --pooling and --padding-id."
        )


def on_pooling(source: Checkpoint, held: Description, inputs: Inputs) -> Iterator[str]:
    for name, table in source.tables.items():
        own = None if table.pooling is None or name in held.assumed_pooling else inputs.features.get(name)
        if own is not None and (own.pooling, own.padding_id) != (table.pooling, table.padding_id):
            yield (
                f"The source records pooling {table.pooling} and padding id {table.padding_id} for "
                f"{quoted(name)}. The model has {own.pooling} and {own.padding_id}, which were used."
            )


def on_feeders(guessed: Mapping[str, str], source: Checkpoint) -> list[str]:
    return [
        f"{source.rnns[rnn].cell.upper()} {quoted(rnn)} was fed by {quoted(feature)}, because its width "
        "fits. To choose, pass lstm_inputs= (--lstm-inputs)."
        for rnn, feature in guessed.items()
    ]


def on_outputs(source: Checkpoint, origin: str | None) -> Iterator[str]:
    if source.program is None:
        yield (
            "A bundle has only its own graph, so the outputs are compared with ragbag's fp32 on the stored "
            "weights. To compare with torch, give the archive as the source."
        )
    elif not has_torch():
        yield (
            "torch is not installed, so the outputs are compared with ragbag's own fp32. That shows what "
            "quantizing costs, but not a fault in ragbag's kernels or in its reading of a graph. "
            + INSTALL_TORCH
        )
    if origin == "requests":
        yield "With real requests, only the outputs count toward the largest error."


def on_unchecked_graph(source: SourceGraph, held: Description) -> Iterator[str]:
    if source.fault:
        yield f"The outputs went unchecked, as the source's graph cannot run: {source.fault}"
    elif source.graph and held.graph is None:
        yield "The outputs went unchecked, as the model has no graph. To score, convert the source again."
    elif source.graph is None and held.graph is not None and not held.graph.fault:
        yield (
            "The outputs went unchecked, as the source has no graph. Give the torch.export archive, or the "
            "module with example=."
        )


def on_unchecked_grus(source: Checkpoint, held: Description) -> Iterator[str]:
    if source.grus and not held.grus:
        yield f"The model has no GRU, so {listed(source.grus)} went unchecked. Convert the source again."


def on_unmeasured_outputs(source: Checkpoint, dense: Mapping[str, str]) -> list[str]:
    if source_graph(source).graph is None:
        return []
    kept = "are as --dense says" if dense else "keep their format" if source.bundle else "stay fp32"
    return [
        f"The outputs were not measured: the budget covers the tables and recurrent layers, and dense "
        f"layers {kept}. To choose by the error of the outputs, pass --requests."
    ]
