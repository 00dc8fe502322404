"""The `/v1` routes' JSON: the Python methods' arguments in, and their results out."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from ragbag.accuracy.json_values import KEYS, read_bags, read_inputs, read_numbers
from ragbag.core.description import Description, TensorInfo
from ragbag.core.errors import quoted
from ragbag.core.requests import Request, encode_request, lookup_request, score_request, top_k_request
from ragbag.core.results import State, TopK
from ragbag.server.http.reading import Body, fields_of, typed
from ragbag.server.http.writing import AsText, Reply, json_pieces
from ragbag.wire.limits import Limits
from ragbag.wire.operators import METHOD_OF_FIELD
from ragbag.wire.requests import serialize_request


class Context(NamedTuple):
    """What reading a request and writing its reply need to know. It may travel to another process."""

    operator: str
    model: Description
    name: str
    revision: str
    ids_as_text: bool


class Operator(NamedTuple):
    required: tuple[str, ...]
    optional: tuple[str, ...]
    # Takes the fields, the model and the choice for ids that are out of range.
    read: Callable[[dict[str, Any], Description, str], Request]


# A lookup's features, and the revision of the state that an encode continues.
_Notes = tuple[tuple[str, ...], Any]


def to_message(body: Body, context: Context) -> tuple[bytes, _Notes]:
    operator = OPERATORS[context.operator]
    fields = fields_of(body.parse(), f"a request to {context.operator}", *operator[:2])
    request = operator.read(fields, context.model, fields.get("out_of_range", "error"))
    serialized, initial = serialize_request(request, context.name, context.revision), fields.get("initial")
    return serialized.payload, (serialized.keys, initial.get("revision") if type(initial) is dict else None)


def to_reply(data: bytes, context: Context, notes: _Notes) -> Reply:
    method, (features, earlier) = METHOD_OF_FIELD[context.operator], notes
    result = method.decode_result(method.response_type.FromString(data), features)
    reply: dict[str, Any] = {"revision": result.revision}
    if isinstance(result, State):
        reply |= {"h": result.h, "c": result.c, "output": result.output, "reduce_range": result.reduce_range}
        if earlier and earlier != result.revision:
            reply["warning"] = (
                f'"initial" is a state of revision {quoted(earlier)}, so the result may mean nothing. '
                "Encode the whole history again."
            )
    elif isinstance(result, TopK):
        ids = AsText(result.ids) if context.ids_as_text else result.ids
        reply |= {"ids": ids, "scores": result.scores, "lengths": result.lengths}
    else:
        reply["outputs"] = dict(result)
    return Reply(json_pieces(reply))


def described(model: Description, name: str, limits: Limits) -> dict[str, Any]:
    """For orjson, which reads dataclasses."""
    graph = model.graph
    return {
        "name": name,
        "revision": model.revision,
        "isa": model.isa,
        "reduce_range": model.reduce_range,
        "placement": model.placement,
        "inputs": dict(graph.inputs) if graph else {},
        "outputs": dict(graph.outputs) if graph else {},
        "graph_fault": graph and graph.fault,
        "tables": dict(model.tables),
        "features": dict(model.features),
        "keys": dict(model.keys),
        "rnns": dict(model.rnns),
        "limits": {name: limit for name, limit in asdict(limits).items() if name != "counted"},
    }


def _score(fields: dict[str, Any], model: Description, out_of_range: str) -> Request:
    inputs = model.runnable_graph().inputs
    own, shared = (_inputs(fields.get(part, {}), part, inputs) for part in ("inputs", "shared"))
    return score_request(own, shared, out_of_range)


def _lookup(fields: dict[str, Any], model: Description, out_of_range: str) -> Request:
    features = {
        name: read_bags(bags, f"feature {quoted(name)}", _id_type(name, model))
        for name, bags in typed(fields["features"], '"features"', dict).items()
    }
    return lookup_request(features, fields.get("pooling"), out_of_range)


def _encode(fields: dict[str, Any], model: Description, out_of_range: str) -> Request:
    table, initial = fields.get("table"), fields.get("initial")
    dtype = "float32" if table is None else _id_type(typed(table, '"table"', str), model)
    if type(initial) is dict:  # an earlier reply
        state = fields_of(initial, '"initial"', ["h"], ["c", "revision", "output", "reduce_range", "warning"])
        initial = state["h"], state.get("c")
    return encode_request(
        typed(fields["lstm"], '"lstm"', str),
        read_numbers(fields["sequences"], '"sequences"', dtype),
        table,
        initial,
        typed(fields.get("return_sequences", False), '"return_sequences"', bool),
        out_of_range,
    )


def _top_k(fields: dict[str, Any], model: Description, out_of_range: str) -> Request:
    table, queries = typed(fields["table"], '"table"', str), fields["queries"]
    dtype = _id_type(table, model)
    if type(queries) is dict:
        queries = _inputs(queries, "queries", model.runnable_graph().inputs)
    else:
        queries = read_numbers(queries, '"queries"', "float32")
    exclude, allow = (
        read_numbers(fields[name], f'"{name}"', dtype) if name in fields else None
        for name in ("exclude", "allow")
    )
    k, metric = read_numbers(fields.get("k", 10), '"k"', "int64"), fields.get("metric", "dot")
    return top_k_request(table, queries, k, metric, exclude, allow, fields.get("bias"), out_of_range)


def _inputs(given: Any, what: str, inputs: Mapping[str, TensorInfo]) -> dict[str, Any]:
    return read_inputs(typed(given, f'"{what}"', dict), what, inputs)


def _id_type(feature: str, model: Description) -> str:
    return KEYS if model.feature(feature).table in model.keys else "int64"


OPERATORS = {
    "score": Operator(("inputs",), ("shared", "out_of_range"), _score),
    "lookup": Operator(("features",), ("pooling", "out_of_range"), _lookup),
    "encode": Operator(
        ("lstm", "sequences"), ("table", "initial", "return_sequences", "out_of_range"), _encode
    ),
    "top_k": Operator(
        ("table", "queries"), ("k", "metric", "exclude", "allow", "bias", "out_of_range"), _top_k
    ),
}
