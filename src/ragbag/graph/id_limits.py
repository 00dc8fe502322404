"""Which ids each input of a graph may hold."""

from collections.abc import Mapping
from typing import NamedTuple

from ragbag.core.description import TableInfo
from ragbag.graph.id_flows import Reach, id_flows
from ragbag.graph.ir import INT, Graph


class IdRange(NamedTuple):
    """The smallest table that every value of an input is looked up in."""

    table: str
    rows: int


def id_ranges(graph: Graph, tables: Mapping[str, TableInfo]) -> dict[str, IdRange]:
    """Inputs that go whole into a table are checked before they are queued, and other ids when used."""
    ranges = {}
    for name, flows in id_flows(graph).lookups.items():
        whole = [flow.table for flow in flows if flow.reach == Reach.ALL and flow.columns.all()]
        if whole and graph.inputs[name].dtype == INT:
            table = min(whole, key=lambda each: tables[each].rows)
            ranges[name] = IdRange(table, tables[table].rows)
    return ranges


def id_limits(graph: Graph, tables: Mapping[str, TableInfo]) -> dict[str, int]:
    """Ids below these are valid in every column, so a load generator can make up requests."""
    lookups = id_flows(graph).lookups
    limits = {
        name: int(min(min(flow.valid_range(tables[flow.table].rows)[1].min() + 1, 2**62) for flow in flows))
        for name in graph.inputs
        if (flows := lookups.get(name))
    }
    return {name: limit for name, limit in limits.items() if limit > 0}
