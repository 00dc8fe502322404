"""A checkpoint's graph, and what the options of `load` make of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

from ragbag.core.description import Feature
from ragbag.core.errors import CheckpointError, InvalidRequest, listed, quoted
from ragbag.formats.checkpoint import Checkpoint, Skipped
from ragbag.formats.checkpoint.contents import KeptComponent
from ragbag.formats.components import Components
from ragbag.formats.names import EVERY, assign
from ragbag.graph.describe import describe_graph, tables_in
from ragbag.graph.errors import InvalidGraph, UnsupportedGraph
from ragbag.graph.exported import lower
from ragbag.graph.exported.signature import input_names
from ragbag.graph.ir import Graph
from ragbag.graph.keyed_inputs import key_warnings, with_keyed_inputs
from ragbag.graph.layers import dense_layers, recurrent_layers, with_formats
from ragbag.graph.operators import LOOKUPS
from ragbag.graph.simplify import simplify
from ragbag.graph.stored import (
    GRAPH_KINDS,
    fault_components,
    fault_in,
    graph_components,
    graph_in,
    require_tables,
)


@dataclass(frozen=True)
class SourceGraph:
    """Has a graph, or the reason why it cannot run, or neither if the source has none."""

    graph: Graph | None = None
    fault: str | None = None
    # A bundle's, which is stored again as it is unless an option changes it.
    stored: Components | None = None

    @property
    def recurrent(self) -> dict[str, str]:
        return recurrent_layers(self.graph) if self.graph else {}

    def choose_dense(self, dense: Mapping[str, str]) -> dict[str, str]:
        """The format of each dense layer that `dense` names."""
        if dense and not self.graph and not self.fault:
            raise InvalidRequest(
                "dense sets the format of a graph's layers, but the source has no graph. Leave it out, or "
                "load a torch.export archive, or a module with example=."
            )
        layers = dense_layers(self.graph) if self.graph else {}
        return {} if self.fault or (not layers and set(dense) == {EVERY}) else assign(dense, layers, "dense")

    def converted(self, dense: Mapping[str, str], dtypes: Mapping[str, str]) -> Graph | None:
        """`dense` is the option, and `dtypes` has a format for each recurrent layer."""
        asked = self.choose_dense(dense)
        if self.graph is None:
            return None
        layers = dense_layers(self.graph)
        asked = {name: dtype for name, dtype in asked.items() if dtype != layers[name].dtype}
        recurrent = {name: dtypes[name] for name, dtype in self.recurrent.items() if dtypes[name] != dtype}
        if not asked and not recurrent:
            return self.graph
        try:
            return with_formats(self.graph, dense=asked, recurrent=recurrent)
        except (InvalidGraph, UnsupportedGraph) as error:
            raise CheckpointError(
                f"the graph's layers cannot take these formats: {str(error).rstrip('.')}. Load them as fp32."
            ) from None

    def build(self, dense: Mapping[str, str], dtypes: Mapping[str, str]) -> Components:
        graph = self.converted(dense, dtypes)
        if graph is None:
            return fault_components(self.fault) if self.fault else {}
        return self.stored if self.stored and graph is self.graph else graph_components(graph)


_sources: WeakKeyDictionary[Checkpoint, SourceGraph] = WeakKeyDictionary()


def source_graph(checkpoint: Checkpoint) -> SourceGraph:
    """Reads the dense weights, once for each checkpoint, and no table that is only looked up."""
    if checkpoint not in _sources:
        _sources[checkpoint] = _of_bundle(checkpoint) if checkpoint.bundle else _of_program(checkpoint)
    return _sources[checkpoint]


def _of_program(checkpoint: Checkpoint) -> SourceGraph:
    if checkpoint.program is None:
        return SourceGraph()
    try:
        return SourceGraph(simplify(lower(checkpoint)))
    except UnsupportedGraph as error:
        return SourceGraph(fault=str(error))
    except InvalidGraph as error:
        owner = quoted(checkpoint.files[0]) if checkpoint.files else "the program"
        raise CheckpointError(f"the graph of {owner} is not valid: {error}. Export it again.") from None


def _of_bundle(checkpoint: Checkpoint) -> SourceGraph:
    assert checkpoint.bundle
    stored = {
        kind: {name: cast(KeptComponent, source).component for name, source in named.items()}
        for kind, named in checkpoint.components.items()
        if kind in GRAPH_KINDS
    }
    graph = graph_in(stored)
    if graph is None:
        return SourceGraph(fault=fault_in(stored))
    require_tables(graph, checkpoint.bundle.tables)
    if missing := [name for name in tables_in(graph) if name not in checkpoint.tables]:
        return SourceGraph(
            fault=f"the graph cannot run without {listed(missing)}, which tables= left out. "
            "Add them, or load the whole bundle."
        )
    return SourceGraph(graph, stored=stored)


def skipped_entries(checkpoint: Checkpoint) -> list[Skipped]:
    """What is neither a table nor a recurrent layer is still loaded if the graph uses it."""
    program = checkpoint.program
    if program is None or source_graph(checkpoint).graph is None:
        return list(checkpoint.skipped)
    operands = (value for call in program.calls for value in call.operands)
    used = {program.prefix + program.keys[value] for value in operands if value in program.keys}
    return [entry for entry in checkpoint.skipped if entry.key not in used]


def graph_warnings(checkpoint: Checkpoint, features: Mapping[str, Feature]) -> list[str]:
    graph = source_graph(checkpoint).graph
    if graph is None:
        return []
    notes = [*_contradictions(checkpoint, features), *_lost_precision(checkpoint)]
    if checkpoint.keys:
        info = with_keyed_inputs(describe_graph(graph), graph, checkpoint.keys)
        if info.fault:
            return [*notes, f"The model cannot score: {info.fault}"]
        notes += key_warnings(info, graph, checkpoint.keys)
    return notes


def _lost_precision(checkpoint: Checkpoint) -> list[str]:
    names = input_names(checkpoint.program)[0] if checkpoint.program else {}
    wide = [name for value, name in names.items() if value.dtype == "float64"]
    if not wide:
        return []
    return [
        f"input {listed(wide, 4)} was exported as float64, but is computed as float32, which keeps 7 digits: "
        "a Unix time is rounded to 128 seconds. Pass such values as int64, or subtract a base "
        "before you score."
    ]


def _contradictions(checkpoint: Checkpoint, features: Mapping[str, Feature]) -> list[str]:
    """Warnings for the options that make `lookup` treat a table otherwise than the graph does."""
    graph = source_graph(checkpoint).graph
    lookups = [node.attrs for node in graph.nodes if node.op in LOOKUPS] if graph else []
    # A plain lookup pools nothing, and reads the row of every id.
    used = {
        "pooling": {(each["table"], each["pooling"]) for each in lookups if "pooling" in each},
        "padding_id": {(each["table"], each.get("padding_id")) for each in lookups},
    }
    notes = []
    for field, pairs in used.items():
        differing = [
            name
            for name in sorted({name for name, _ in pairs})
            for value in [getattr(features[name], field)]
            if value != getattr(checkpoint.tables[name], field) and (name, value) not in pairs
        ]
        if differing:
            skipping = ' and to out_of_range="skip"' if field == "padding_id" else ""
            notes.append(
                f"the {field} given for {listed(differing, 4)} differs from the graph's. It applies to "
                f"lookup{skipping}, and score still follows the graph. To change the scores, change the "
                "module and export it again."
            )
    return notes
