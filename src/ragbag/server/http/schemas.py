"""The JSON Schemas of the bodies, for the OpenAPI description."""

from typing import Any

from ragbag.core.description import DTYPES, GATES, KEY_KINDS, POOLINGS
from ragbag.core.requests.top_k import METRICS
from ragbag.server.http.errors import STATUS_OF_REASON

_Schema = dict[str, Any]


def named(name: str) -> _Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _of(*types: str) -> _Schema:
    return {"type": types[0] if len(types) == 1 else list(types)}


def _enum(*choices: str, **more: Any) -> _Schema:
    return {"type": "string", "enum": list(choices), **more}


def _list(item: _Schema) -> _Schema:
    return {"type": "array", "items": item}


def _by_name(item: _Schema) -> _Schema:
    return {"type": "object", "additionalProperties": item}


def _either(*choices: _Schema) -> _Schema:
    return {"anyOf": list(choices)}


def _object(optional: _Schema | None = None, /, **required: _Schema) -> _Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _request(optional: _Schema, /, **required: _Schema) -> _Schema:
    out_of_range = {"out_of_range": _enum("error", "skip", default="error")}
    return _object(optional | out_of_range, **required) | {"additionalProperties": False}


def _about(meaning: str, schema: _Schema) -> _Schema:
    return {"description": meaning} | schema


_TEXT, _INTEGER, _FLAG, _NULL = map(_of, ("string", "integer", "boolean", "null"))
_ID, _FLOAT, _TENSOR, _BAGS, _INPUTS = map(named, ("Id", "Float", "Tensor", "Bags", "Inputs"))
_MATRIX = _list(_list(_FLOAT))
_STATE = _about("(layers × directions, batch, size)", _list(_MATRIX))
_POOLING = _enum(*POOLINGS)
_PARAMETERS = {"parameters": _by_name(_of("string", "number", "boolean"))}
_V2_TENSOR = {"name": _TEXT, "datatype": _TEXT, "shape": _list(_INTEGER)}
_V2_CONTENTS = _object(_PARAMETERS | {"data": _TENSOR}, **_V2_TENSOR)
_CONFIG_TENSOR = _object({"optional": _FLAG}, name=_TEXT, data_type=_TEXT, dims=_list(_INTEGER))
_TENSOR_INFO = _object(
    dtype=_enum("float32", "int64", "bool"),
    shape=_about("A size that is free has a name.", _list(_of("integer", "string"))),
    ragged=_FLAG,
    weighted=_FLAG,
    group=_of("string", "null"),
    keys=_about("The tables whose keys it takes.", _list(_TEXT)),
)

SCHEMAS: dict[str, _Schema] = {
    "Id": _about("A row or a key. An integer may be sent as its decimal string.", _of("integer", "string")),
    "Float": _about("A float32.", _either(_of("number"), _enum("inf", "-inf", "nan"))),
    "Tensor": _about("A value, or nested lists.", _of("number", "string", "boolean", "array")),
    "Bags": _about(
        "A list of ids for each row, or one id a row.",
        _either(_list(_either(_ID, _list(_ID))), named("WeightedBags")),
    ),
    "WeightedBags": _object(ids=_TENSOR, weights=_about("Shaped as the ids.", _TENSOR)),
    "Inputs": _about("The graph's inputs, by name.", _by_name(_either(_TENSOR, _of("object")))),
    "ScoreRequest": _request(
        {"shared": _about("Inputs that are the same for all rows, without the batch axis.", _INPUTS)},
        inputs=_INPUTS,
    ),
    "ScoreReply": _object(revision=_TEXT, outputs=_by_name(_TENSOR)),
    "LookupRequest": _request({"pooling": _either(_POOLING, _by_name(_POOLING))}, features=_by_name(_BAGS)),
    "LookupReply": _object(revision=_TEXT, outputs=_by_name(_MATRIX)),
    "EncodeRequest": _request(
        {
            "table": _about("The feature whose ids the sequences hold. Without it they hold vectors.", _TEXT),
            "initial": _about(
                "An earlier reply, an LSTM's pair [h, c], or a GRU's h.",
                _either(_object({"c": _either(_STATE, _NULL)}, h=_STATE), _list(_STATE), _STATE),
            ),
            "return_sequences": _FLAG,
        },
        lstm=_about("An LSTM or a GRU.", _TEXT),
        sequences=_either(_BAGS, _list(_MATRIX)),
    ),
    "EncodeReply": _object(
        {"warning": _about("Says that the initial state was of another revision.", _TEXT)},
        revision=_TEXT,
        h=_STATE,
        c=_either(_STATE, _NULL),
        output=_about("With return_sequences, one row a step.", _either(_MATRIX, _NULL)),
        reduce_range=_FLAG,
    ),
    "TopKRequest": _request(
        {
            "k": _INTEGER | {"default": 10},
            "metric": _enum(*METRICS, default="dot"),
            "exclude": _BAGS,
            "allow": _about("Ids, or one flag a row.", _either(_list(_ID), _list(_FLAG))),
            "bias": _about("A table of width 1.", _TEXT),
        },
        table=_TEXT,
        queries=_either(_MATRIX, _list(_FLOAT), _INPUTS),
    ),
    "TopKReply": _about(
        "Flat and best first, with one length a query.",
        _object(revision=_TEXT, ids=_list(_ID), scores=_list(_FLOAT), lengths=_list(_INTEGER)),
    ),
    "Models": _object(models=_list(_object(name=_TEXT, revision=_of("string", "null"), ready=_FLAG))),
    "Model": _object(
        name=_TEXT,
        revision=_TEXT,
        isa=_TEXT,
        reduce_range=_FLAG,
        placement=_TEXT,
        inputs=_by_name(_TENSOR_INFO),
        outputs=_by_name(_TENSOR_INFO),
        graph_fault=_about("Why the graph cannot run.", _of("string", "null")),
        tables=_by_name(_object(rows=_INTEGER, dim=_INTEGER, dtype=_enum(*DTYPES), nbytes=_INTEGER)),
        features=_by_name(_object(table=_TEXT, pooling=_POOLING, padding_id=_of("integer", "null"))),
        keys=_by_name(
            _object(
                kind=_enum(*KEY_KINDS), count=_INTEGER, unknown_id=_of("integer", "null"), nbytes=_INTEGER
            )
        ),
        rnns=_by_name(
            _object(
                **dict.fromkeys(("input_size", "hidden_size", "num_layers", "proj_size", "nbytes"), _INTEGER),
                cell=_enum(*GATES),
                bidirectional=_FLAG,
                bias=_FLAG,
                dtype=_TEXT,
            )
        ),
        limits=_object(
            max_message_size=_INTEGER, max_reply_size=_INTEGER, max_ids=_INTEGER, max_steps=_INTEGER
        ),
    ),
    "InferRequest": _object(
        _PARAMETERS | {"id": _TEXT, "outputs": _list(_object(_PARAMETERS, name=_TEXT))},
        inputs=_list(_V2_CONTENTS),
    ),
    "InferReply": _object(
        {"id": _TEXT}, model_name=_TEXT, model_version=_TEXT, outputs=_list(_V2_CONTENTS), **_PARAMETERS
    ),
    "ModelMetadata": _object(
        name=_TEXT,
        versions=_list(_TEXT),
        platform=_TEXT,
        inputs=_list(_object(**_V2_TENSOR)),
        outputs=_list(_object(**_V2_TENSOR)),
    ),
    "ModelConfig": _object(
        name=_TEXT,
        platform=_TEXT,
        max_batch_size=_INTEGER,
        input=_list(_CONFIG_TENSOR),
        output=_list(_CONFIG_TENSOR),
    ),
    "ServerMetadata": _object(name=_TEXT, version=_TEXT, extensions=_list(_TEXT)),
    "Liveness": _object(live=_FLAG),
    "Readiness": _object({"name": _TEXT}, ready=_FLAG),
    "OpenApi": _of("object"),
    "Error": _object(error=_about("For people.", _TEXT), reason=_enum(*STATUS_OF_REASON)),
}
