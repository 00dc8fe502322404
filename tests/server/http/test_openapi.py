import json
import re

import pytest
from jsonschema import Draft202012Validator, ValidationError
from openapi_spec_validator import validate
from support.keyed_ranker import in_keys, in_rows
from support.web import call, http_server, plain

from ragbag.server.http.operators import OPERATORS

_IDS = [
    {"name": f"item.{part}", "shape": [1], "datatype": "INT64", "data": [1]} for part in ("ids", "lengths")
]
BODIES = {
    "score": {"inputs": in_keys(in_rows()), "shared": {}, "out_of_range": "skip"},
    "lookup": {"features": {"item": [[1, "2"], []], "clicked": [1, 2]}, "pooling": {"item": "max"}},
    "encode": {"lstm": "stacked_gru", "sequences": [[1, 2]], "table": "item", "return_sequences": True},
    "top_k": {"table": "item", "queries": [[0.5] * 8], "k": 2, "exclude": [[1]], "allow": [1, 2, 3]},
    "infer": {"id": "1", "inputs": _IDS, "outputs": [{"name": "item"}], "parameters": {"pooling": "sum"}},
}


@pytest.fixture(scope="module")
def description(port):
    return call(port, "/openapi.json").json


def closed(value):
    """The same description, but a reply may have no field that it leaves out."""
    if isinstance(value, dict):
        return {name: closed(item) for name, item in value.items()} | (
            {"additionalProperties": False} if "properties" in value else {}
        )
    return list(map(closed, value)) if isinstance(value, list) else value


def check(value, part, description):
    if "$ref" in part:
        part = description["components"]["responses"][part["$ref"].rpartition("/")[2]]
    schema = part["content"]["application/json"]["schema"] | {"components": closed(description["components"])}
    Draft202012Validator(schema).validate(value)


def test_the_description_is_valid_and_has_exactly_the_routes_and_their_fields(description):
    validate(description)
    with http_server(None) as server:
        served = {path: [method.lower()] for path, (method, _) in server._http.routes.table.items()}
    assert {path: list(item) for path, item in description["paths"].items()} == served
    for name, operator in OPERATORS.items():
        schema = description["components"]["schemas"][f"{name.title().replace('_', '')}Request"]
        assert tuple(schema["required"]) == operator.required
        assert schema["properties"].keys() == {*operator.required, *operator.optional}


def test_each_route_takes_and_gives_what_is_described(port, description):
    for path, item in description["paths"].items():
        if path == "/metrics":
            continue
        (operation,) = item.values()
        body = json.loads(json.dumps(BODIES.get(path.rpartition("/")[2]), default=plain))
        if body:
            check(body, operation["requestBody"], description)
        names = ["keyed"] if path.endswith("score") else ["tables"] if body else ["keyed", "tables"]
        for name in [*names, "absent"]:
            answer = call(port, path.format(model=name, version=1), body)
            assert answer.status == (404 if name == "absent" and re.search("{model}", path) else 200), path
            check(answer.json, operation["responses"][str(answer.status)], description)


def test_the_schemas_can_refuse(description):
    lookup = description["paths"]["/v1/models/{model}/lookup"]["post"]
    with pytest.raises(ValidationError):
        check({"features": {"item": [[0.5]]}}, lookup["requestBody"], description)
    with pytest.raises(ValidationError):
        check({"revision": "", "outputs": {}, "more": 1}, lookup["responses"]["200"], description)
