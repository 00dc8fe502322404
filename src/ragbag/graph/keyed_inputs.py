"""Which inputs of a graph take keys: those that go unchanged into a table with keys.

They become rows on entry, so the graph runs on what it was trained on. Where that has no exact meaning, the
graph cannot run.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from ragbag.core.description import GraphInfo, KeyColumns
from ragbag.core.errors import listed, quoted
from ragbag.graph.errors import UnsupportedGraph
from ragbag.graph.id_flows import Flow, Reach, columns_of, id_flows
from ragbag.graph.ir import INT, Graph, Node, input_names_of
from ragbag.graph.operators import LOOKUPS, VIEWS
from ragbag.graph.skipping import Skipper
from ragbag.kernels.keys import KeyMap

_LEAVE_OUT = "or load that table without keys and send rows."
_APART = f"Export the model with the ids as an input of their own, {_LEAVE_OUT}"


def with_keyed_inputs(
    info: GraphInfo, graph: Graph, maps: Mapping[str, KeyMap], skipper: Skipper | None = None
) -> GraphInfo:
    """Marks the inputs that take keys, or gives the fault."""
    try:
        found = _KeyedInputs(graph, maps, skipper).find()
    except UnsupportedGraph as error:
        return GraphInfo({}, {}, {}, fault=f"the graph cannot take keys: {error}")
    lookups = id_flows(graph).lookups
    inputs = dict(info.inputs)
    for name in found:
        tables = dict.fromkeys(flow.table for flow in _unchanged(lookups[name]) if flow.table in maps)
        inputs[name] = replace(inputs[name], keys=tuple(tables))
    return replace(
        info,
        inputs=MappingProxyType(inputs),
        id_limits={name: limit for name, limit in info.id_limits.items() if name not in found},
        key_columns=found,
    )


def key_warnings(info: GraphInfo, graph: Graph, maps: Mapping[str, KeyMap]) -> Iterator[str]:
    """Where a graph that takes keys probably still takes or gives the rows of a table with keys."""
    flows, by_size = id_flows(graph), {keys.table_rows: name for name, keys in maps.items()}
    indexed = {
        flow.input: by_size[size]
        for flow in flows.indices
        if (size := flow.reader.inputs[0].shape[flow.reader.attrs["axis"]]) in by_size
        and isinstance(size, int)
        and flow.input not in flows.lookups
    }
    for name, table in indexed.items():
        yield (
            f"input {quoted(name)} picks among as many values as table {quoted(table)} has rows, but is not "
            "looked up in it. So it takes positions, and not that table's keys."
        )
    for name, node in graph.outputs.items():
        if node.dtype != INT:
            continue
        tables = [table for flow in flows.sources_of(node) for table in info.inputs[flow.input].keys]
        while node.op in VIEWS:
            node = node.inputs[0]
        if node.op == "argsort" or node.function in ("argmax", "argmin"):
            tables += [
                table for size, table in by_size.items() if node.inputs[0].shape[node.attrs["axis"]] == size
            ]
        if tables:
            yield (
                f"output {quoted(name)} seems to hold rows of table {quoted(tables[0])}. They stay rows, and "
                "are not its keys. For the keys of the best items, return the query vectors and use top_k."
            )


class _KeyedInputs:
    def __init__(self, graph: Graph, maps: Mapping[str, KeyMap], skipper: Skipper | None) -> None:
        self._graph, self._maps, self._skipper = graph, maps, skipper
        self._flows = id_flows(graph)
        self._agreements: dict[tuple[str, str], bool] = {}

    def find(self) -> dict[str, KeyColumns]:
        lookups = [node for node in self._graph.nodes if node.op in LOOKUPS and self._has_keys(node)]
        if not lookups:
            return {}
        found = {
            name: self._columns(name, flows)
            for name in self._graph.inputs
            if any(self._has_keys(flow.reader) for flow in _unchanged(self._flows.lookups.get(name, ())))
            for flows in [_unchanged(self._flows.lookups[name])]
        }
        for node in lookups:
            self._refuse_computed(node, found)
        for name, keyed in found.items():
            self._refuse_unclear(name, keyed)
        if not self._flows.is_complete:
            raise UnsupportedGraph(
                "its ids take too many ways to follow. Load its tables without keys, and send rows."
            )
        return found

    def _has_keys(self, lookup: Node) -> bool:
        return lookup.attrs["table"] in self._maps

    def _columns(self, name: str, flows: Sequence[Flow]) -> KeyColumns:
        # For each column, the first of its flows.
        first = np.full(np.broadcast_shapes(*{flow.columns.shape for flow in flows}), -1)
        for number, flow in enumerate(flows):
            for earlier in np.unique(first[(first >= 0) & flow.columns]):
                self._refuse_different(name, flows[earlier].table, flow.table)
            first[(first < 0) & flow.columns] = number
        tables = np.array([*(flow.table if flow.table in self._maps else None for flow in flows), None])
        if self._graph.inputs[name].dtype != INT:
            raise UnsupportedGraph(
                f"input {quoted(name)} holds floats, which cannot carry the keys of "
                f"{listed(dict.fromkeys(filter(None, tables)), 4)}. Export the model with those ids as an "
                "integer input, or load those tables without keys and send rows."
            )
        reasons = self._skipper.reasons(name) if self._skipper else None
        chosen, reasons = np.broadcast_arrays(np.asarray(tables[first], object), np.asarray(reasons, object))
        for axis in range(chosen.ndim):
            heads = chosen.take([0], axis), reasons.take([0], axis)
            if (chosen == heads[0]).all() and (reasons == heads[1]).all():
                chosen, reasons = heads
        return KeyColumns(chosen.shape, tuple(chosen.ravel().tolist()), tuple(reasons.ravel().tolist()))

    def _refuse_different(self, name: str, first: str, second: str) -> None:
        if first == second or (first, second) in self._agreements:
            return
        self._agreements[first, second] = True
        ours, theirs = self._maps.get(first), self._maps.get(second)
        feeds = f"input {quoted(name)} feeds the tables {quoted(first)} and {quoted(second)}"
        if ours is None or theirs is None:
            if ours is not theirs:
                raise UnsupportedGraph(
                    f"{feeds}, but only {quoted(first if ours else second)} has keys. "
                    "Give both the same keys."
                )
        elif not ours.same_keys(theirs):
            raise UnsupportedGraph(f"{feeds}, whose keys differ. Give both the same keys.")
        elif ours.unknown_id != theirs.unknown_id:
            raise UnsupportedGraph(f"{feeds}, whose unknown_id differs. Give both the same.")

    def _refuse_computed(self, lookup: Node, found: Mapping[str, KeyColumns]) -> None:
        for node in self._flows.computed.get(lookup, ()):
            names = input_names_of(node)
            # Stored rows that keys choose, such as an item's neighbours, are as they were in training.
            if node.op == "gather" and all(name in found and all(found[name].tables) for name in names):
                continue
            place = f" in module {quoted(node.module)}" if node.module else ""
            raise UnsupportedGraph(
                f"table {quoted(lookup.attrs['table'])} has keys, but is read with ids that are "
                f"computed{place} from input {listed(names, 4)}. Export the model so that it looks the input "
                f"up as it is, {_LEAVE_OUT}"
            )

    def _refuse_unclear(self, name: str, keyed: KeyColumns) -> None:
        """Refuses values that may be keys, although no table reads them, and the other way round."""
        flows = self._flows.lookups[name]
        is_keyed = np.array([table is not None for table in keyed.tables]).reshape(keyed.shape)
        tables = f"table {listed(dict.fromkeys(filter(None, keyed.tables)), 4)}"
        if (self._flows.unclear_columns(name, flows) & is_keyed).any():
            raise UnsupportedGraph(
                f"a part of input {quoted(name)} goes into {tables} and a part is used otherwise, along an "
                f"axis that cannot be told apart. {_APART}"
            )
        unread = ~columns_of(flows)
        for read in self._flows.comparisons.get(name, ()):
            if not (read.columns & is_keyed).any():
                continue
            if (read.columns & unread).any():
                raise UnsupportedGraph(
                    f"the graph makes one mask of the columns of input {quoted(name)} that go into {tables} "
                    f"and of others, which go into none. {_APART}"
                )
            for operand in read.reader.inputs if read.reader.function in ("eq", "ne") else ():
                for other in self._flows.sources_of(operand):
                    if (other.columns & ~columns_of(self._flows.lookups.get(other.input, ()))).any():
                        raise UnsupportedGraph(
                            f"input {quoted(name)} takes the keys of {tables}, and is compared with input "
                            f"{quoted(other.input)}, which no table reads. Compare them outside the model, "
                            f"{_LEAVE_OUT}"
                        )


def _unchanged(flows: Sequence[Flow]) -> list[Flow]:
    return [flow for flow in flows if Reach.COMPUTED not in flow.reach]
