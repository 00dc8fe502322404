"""What `out_of_range="skip"` means for each input of a graph, or why it means nothing.

An id of a bag is dropped. Any other becomes its table's padding id, before the graph's masks see it.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ragbag.core.arrays import Ints
from ragbag.core.description import Description, TableInfo
from ragbag.core.errors import listed, quoted
from ragbag.core.ragged import KeyedRagged, Ragged, as_ragged
from ragbag.graph.id_flows import Columns, Flow, Reach, columns_of, fits_columns, id_flows
from ragbag.graph.ir import INT, Graph, Node, ids_symbol, input_names_of
from ragbag.graph.sizes import symbols_in

_NO_LIMIT = np.iinfo(np.int64).max
_HINT = ' Pass out_of_range="skip" to ignore such ids.'


class _Rule(NamedTuple):
    """For each column: whether it can be skipped, the rows of its smallest table, and its padding id."""

    applies: Columns
    rows: Ints
    padding: Ints


def padding_ids(model: Description) -> dict[str, int]:
    """Of the tables that have one. A table's own feature bears its name."""
    return {
        name: feature.padding_id
        for name, feature in model.features.items()
        if feature.table == name and feature.padding_id is not None
    }


class Skipper:
    """`padding` has the padding id of each table that has one."""

    def __init__(self, graph: Graph, tables: Mapping[str, TableInfo], padding: Mapping[str, int]) -> None:
        self._graph, self._tables, self._padding = graph, tables, padding
        self._flows = id_flows(graph)
        self._rules: dict[str, _Rule] = {}
        # Why the ids that take a way to a lookup cannot be skipped.
        self._reasons: dict[tuple[str, Node], str] = {}
        self._column_reasons: dict[str, NDArray[np.object_]] = {}
        for name, flows in self._flows.lookups.items():
            self._add_rule(name, flows)

    def apply(
        self, inputs: Mapping[str, Any], shared: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], int]:
        """Both without such ids, and how many there were. A value of a wrong form is left as it is."""
        kept, count = (dict(inputs), dict(shared)), 0
        for is_shared, values in ((False, inputs), (True, shared)):
            for name, value in values.items():
                if isinstance(value, Ragged | KeyedRagged):
                    kept[is_shared][name], skipped = self._from_bags(name, value)
                elif name in self._bag_rows:
                    kept[is_shared][name], skipped = self._from_equal_bags(name, value, is_shared)
                elif name in self._rules:
                    kept[is_shared][name], skipped = self._from_array(name, value, is_shared)
                else:
                    continue
                count += skipped
        return *kept, count

    def reasons(self, name: str) -> NDArray[np.object_]:
        """For each column of an input that is looked up: why it cannot be skipped, or None."""
        return self._column_reasons[name]

    def covers_more_than(self, ranges: Mapping[str, Any]) -> bool:
        """Whether ids that are within these limits for whole inputs may still need skipping."""
        return any(
            name not in ranges or rule.rows.min() < ranges[name].rows for name, rule in self._rules.items()
        )

    def advice(self, name: str, *, asked: bool) -> str:
        """Ends the refusal of an id of an input that goes whole into a table."""
        return _advice([self._reasons.get((name, flow.reader)) for flow in self._flows.lookups[name]], asked)

    def advice_on_lookup(self, node: Node, *, asked: bool) -> str:
        """Ends the refusal of an id by a lookup, which is a compiled copy of some of the graph's."""
        names = set(input_names_of(node.inputs[0]))

        def is_alike(other: Node) -> bool:
            return bool(other.attrs["table"] == node.attrs["table"])

        reasons: list[str | None] = [
            self._reasons.get((name, flow.reader))
            for name in sorted(names)
            for flow in self._flows.lookups.get(name, ())
            if is_alike(flow.reader)
        ]
        for lookup in filter(is_alike, self._flows.computed):
            if names.intersection(input_names_of(lookup.inputs[0])):
                reasons.append("the graph computes the ids that it looks up in this table")
        return _advice(reasons, asked)

    def _add_rule(self, name: str, flows: list[Flow]) -> None:
        direct = [flow for flow in flows if flow.reach in Reach.PART]
        shape = np.broadcast_shapes(*{flow.columns.shape for flow in flows})
        rows, low, high = np.full(shape, _NO_LIMIT), np.full(shape, _NO_LIMIT), np.full(shape, -1)
        for flow in direct:
            padding = self._padding_of(flow)
            np.minimum(rows, self._tables[flow.table].rows, out=rows, where=flow.columns)
            np.minimum(low, padding, out=low, where=flow.columns)
            np.maximum(high, padding, out=high, where=flow.columns)
        applies, reasons = np.asarray(rows < _NO_LIMIT), np.full(shape, None)
        for columns, reason in self._obstacles(name, flows, np.asarray(low < 0), np.asarray(low != high)):
            applies = applies & ~columns
            reasons = np.where(columns & ~reasons.astype(bool), np.array(reason, object), reasons)
            for flow in flows if columns.any() else ():
                if (flow.columns & columns).any():
                    self._reasons.setdefault((name, flow.reader), reason)
        self._column_reasons[name] = reasons
        if applies.any():
            self._rules[name] = _Rule(*np.broadcast_arrays(applies, np.where(applies, rows, _NO_LIMIT), low))

    def _obstacles(
        self, name: str, flows: list[Flow], unpadded: Columns, differs: Columns
    ) -> Iterator[tuple[Columns, str]]:
        what, every, info = f"input {quoted(name)}", np.asarray(True), self._graph.inputs[name]
        if info.dtype != INT:
            yield every, f"{what} holds floats. Give the model its ids as integers"
        direct = columns_of(flow for flow in flows if flow.reach in Reach.PART)
        if any(flow.reach not in Reach.PART for flow in flows):
            yield ~direct, f"the graph computes, or chooses, the ids that it takes from {what}"
        yield self._flows.unclear_columns(name, flows), f"only a part of a free axis of {what} holds ids"
        if info.ragged:
            if name in self._bags_in_step:
                yield every, f"the graph needs the bags of {what} to keep their number of ids"
            return
        lacking = {flow.table: flow for flow in flows if self._padding_of(flow) < 0}
        for table, flow in lacking.items():
            remedy = (
                "Load it with padding_id=" if flow.reader.op == "lookup" else "Give its bag a padding_idx"
            )
            yield flow.columns & unpadded, f"table {quoted(table)} has no padding id to stand in. {remedy}"
        tables = dict.fromkeys(flow.table for flow in flows)
        yield differs & direct, f"{what} feeds tables whose padding ids differ: {listed(tables, 4)}"

    def _padding_of(self, flow: Flow) -> int:
        """A bag leaves out its own padding id, and a plain lookup reads the row of the table's."""
        padding = flow.reader.attrs.get("padding_id", self._padding.get(flow.table))
        return -1 if padding is None else int(padding)

    @cached_property
    def _bags_in_step(self) -> set[str]:
        """Ragged inputs whose number of ids is frozen, or is tied to another's."""
        bound = symbols_in(*(margin for margin, _ in self._graph.conditions))
        found = {name for name in self._graph.inputs if ids_symbol(name) in bound}
        for node in self._graph.nodes:
            if node.op == "ragged_bag":
                ids, lengths = node.inputs[:2]
                while lengths.op == "reshape":
                    lengths = lengths.inputs[0]
                owner = lengths.attrs["name"] if lengths.op == "input" else ""
                if symbols_in(*ids.shape) != {ids_symbol(owner)}:
                    found |= {owner, *(s.removeprefix(ids_symbol("")) for s in symbols_in(*ids.shape))}
        return found

    def _from_array(self, name: str, ids: Any, is_shared: bool) -> tuple[Any, int]:
        rule = self._rules[name]
        if not isinstance(ids, np.ndarray) or ids.dtype.kind != "i":
            return ids, 0
        if is_shared and rule.rows.shape[:1] == (1,):
            rule = _Rule(*(part[0] for part in rule))
        if not fits_columns(rule.rows.shape, ids.shape):
            return ids, 0
        outside = (ids >= rule.rows) | (ids < 0)
        outside &= rule.applies
        count = int(np.count_nonzero(outside))
        return np.where(outside, rule.padding, ids) if count else ids, count

    def _from_equal_bags(self, name: str, ids: Any, is_shared: bool) -> tuple[Any, int]:
        if not isinstance(ids, np.ndarray) or ids.dtype.kind != "i" or not ids.size:
            return ids, 0
        if not 1 <= ids.ndim + is_shared <= 2:
            return ids, 0
        return self._from_bags(name, as_ragged(ids.reshape(1, -1) if is_shared else ids, name))

    def _from_bags(self, name: str, bags: Ragged | KeyedRagged) -> tuple[Ragged | KeyedRagged, int]:
        names = bags.keys if isinstance(bags, KeyedRagged) else (name,)
        limits = [self._bag_rows.get(each, 0) for each in names]
        ids, lengths = bags.values, bags.lengths
        if not any(limits) or not isinstance(ids, np.ndarray) or ids.dtype.kind != "i" or not len(lengths):
            return bags, 0
        if lengths.min() < 0 or lengths.max() > len(ids) or (ends := lengths.cumsum())[-1] != len(ids):
            return bags, 0
        rows = np.repeat(limits, lengths.reshape(len(names), -1).sum(1)) if len(names) > 1 else limits[0]
        outside = ((ids >= rows) | (ids < 0)) & (rows > 0)
        places = np.flatnonzero(outside)
        if not len(places):
            return bags, 0
        kept = copy(bags)
        kept.values = ids[~outside]
        kept.lengths = lengths - np.bincount(ends.searchsorted(places, "right"), minlength=len(lengths))
        kept.weights = None if bags.weights is None else bags.weights[~outside]
        return kept, len(places)

    @cached_property
    def _bag_rows(self) -> dict[str, int]:
        inputs = self._graph.inputs
        return {name: int(rule.rows.min()) for name, rule in self._rules.items() if inputs[name].ragged}


def _advice(reasons: list[str | None], asked: bool) -> str:
    if not asked:
        return _HINT if reasons and not any(reasons) else ""
    reason = next(filter(None, reasons), "the id does not come straight from an input")
    return f' out_of_range="skip" cannot apply, because {reason}.'
