"""The graph as a model's component: nodes in JSON, constants as arrays. docs/bundle.md specifies it."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ragbag.core.description import TableInfo, TensorInfo
from ragbag.core.errors import quoted
from ragbag.formats.components import Component, Components, PlainComponent
from ragbag.graph.builder import MAX_NODES, Builder
from ragbag.graph.errors import InvalidGraph, damaged
from ragbag.graph.ir import BOOL, Graph, Node
from ragbag.graph.operators import LOOKUPS, expect
from ragbag.graph.sizes import Symbolic, from_json, to_json

# The kinds of component for a graph, and for the reason why a source's graph was left out.
GRAPH_KINDS = GRAPHS, GRAPH_FAULTS = "graphs", "graph_faults"
_NAME = "graph"
_INPUT_FIELDS = ("dtype", "shape", "ragged", "weighted", "group")

_restored: WeakKeyDictionary[Component, Graph] = WeakKeyDictionary()


def graph_components(graph: Graph) -> Components:
    """Copies the constants, so a model does not change with the module that it came from."""
    index = {node: position for position, node in enumerate(graph.nodes)}
    arrays = {str(index[n]): np.array(n.value, order="C") for n in graph.nodes if n.value is not None}
    settings = {
        "inputs": [
            {"name": name, **{field: _written(getattr(info, field)) for field in _INPUT_FIELDS}}
            for name, info in graph.inputs.items()
        ],
        "nodes": [
            {
                "op": node.op,
                "inputs": [index[operand] for operand in node.inputs],
                "attrs": {name: _written(value) for name, value in sorted(node.attrs.items())},
                "module": node.module,
            }
            for node in graph.nodes
        ],
        "outputs": [{"name": name, "node": index[node]} for name, node in graph.outputs.items()],
        "conditions": [{"margin": to_json(margin), "text": text} for margin, text in graph.conditions],
    }
    return {GRAPHS: {_NAME: PlainComponent(arrays, settings)}}


def fault_components(fault: str) -> Components:
    return {GRAPH_FAULTS: {_NAME: PlainComponent({}, fault)}}


def graph_in(components: Components) -> Graph | None:
    """None if there is no graph that can run. A component is verified and rebuilt only once."""
    named = components.get(GRAPHS)
    if not named:
        return None
    if list(named) != [_NAME] or components.get(GRAPH_FAULTS):
        raise damaged("there is more than one")
    component = named[_NAME]
    if component not in _restored:
        try:
            _restored[component] = _restore(component.arrays, component.settings)
        except InvalidGraph as error:
            raise damaged(str(error)) from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError):
            raise damaged("its description is malformed") from None
    return _restored[component]


def fault_in(components: Components) -> str | None:
    """Why the source's graph was left out, if it was."""
    for note in components.get(GRAPH_FAULTS, {}).values():
        if not isinstance(note.settings, str) or not note.settings:
            raise damaged("the reason why it was left out is not text")
        return "".join(character if character.isprintable() else " " for character in note.settings)
    return None


def require_tables(graph: Graph, tables: Mapping[str, TableInfo]) -> None:
    """Refuses a graph whose lookups do not fit the tables stored with it."""
    for node in graph.nodes:
        if node.op in LOOKUPS:
            name, dim = node.attrs["table"], node.attrs["dim"]
            if name not in tables:
                raise damaged(f"it reads the table {quoted(name)}, which is missing")
            if tables[name].dim != dim:
                raise damaged(f"it takes table {quoted(name)} to be {dim} wide, not {tables[name].dim}")
            if (node.attrs.get("padding_id") or 0) >= tables[name].rows:
                raise damaged(f"its padding id is no row of table {quoted(name)}")


def left_out(fault: str) -> str:
    return f"The bundle has no graph, so it cannot score: {fault}"


def _written(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_written(item) for item in value]
    return to_json(value) if isinstance(value, Symbolic) else value


def _read(value: Any) -> Any:
    if isinstance(value, list):
        expect(all(type(item) in (int, str, dict) for item in value), "a list of settings is not valid")
        return tuple(map(_read, value))
    return from_json(value) if isinstance(value, dict) else value


def _of_type(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError
    return value


def _text(value: Any) -> str:
    """Messages and the wire carry it, so it must be valid Unicode."""
    return str(_of_type(str, value).encode(), "utf-8")


def _by_name(entries: Any, what: str) -> dict[str, Any]:
    named = {_text(entry["name"]): entry for entry in _of_type(list, entries)}
    expect(len(named) == len(entries), f"two {what} have one name")
    return named


def _input(entry: Mapping[str, Any]) -> TensorInfo:
    return TensorInfo(
        _text(entry["dtype"]),
        tuple(size if type(size) is int else _text(size) for size in _of_type(list, entry["shape"])),
        _of_type(bool, entry["ragged"]),
        _of_type(bool, entry["weighted"]),
        None if entry["group"] is None else _text(entry["group"]),
    )


def _restore(arrays: Mapping[str, NDArray[Any]], settings: Any) -> Graph:
    """The builder checks each node as it checked the original, and works out every shape anew."""
    builder = Builder({name: _input(entry) for name, entry in _by_name(settings["inputs"], "inputs").items()})
    entries, conditions = _of_type(list, settings["nodes"]), _of_type(list, settings["conditions"])
    expect(max(len(entries), len(conditions)) <= MAX_NODES, f"it has more than {MAX_NODES:,} operators")
    for condition in conditions:
        builder.require(from_json(condition["margin"]), _text(condition["text"]))
    nodes: list[Node] = []

    def earlier(index: Any) -> Node:
        expect(type(index) is int and 0 <= index < len(nodes), "it uses a node that it has not made")
        return nodes[int(index)]

    for entry in entries:
        builder.module = _text(entry["module"])
        attrs = {name: _read(value) for name, value in entry["attrs"].items()}
        for value in attrs.values():
            if isinstance(value, str):
                _text(value)
        if entry["op"] == "constant":
            nodes.append(builder.constant(arrays[str(len(nodes))], **attrs))
        else:
            nodes.append(builder.make(entry["op"], *map(earlier, _of_type(list, entry["inputs"])), **attrs))
    outputs = _by_name(settings["outputs"], "outputs")
    graph = builder.finish({name: earlier(entry["node"]) for name, entry in outputs.items()})
    for node in graph.nodes:
        _check_constants(node)
    return graph


def _check_constants(node: Node) -> None:
    """What the builder leaves to the passes that made the graph."""
    if node.value is not None and node.dtype == BOOL:
        expect(node.value.view(np.uint8).max(initial=0) <= 1, "a bool is neither 0 nor 1")
    if node.op == "recurrent":
        weights = node.inputs[-len(node.attrs["weights"]) :]
        expect(all(each.op == "constant" for each in weights), "a recurrent layer's weights vary")
