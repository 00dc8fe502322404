"""The Open Inference REST API, with Triton's client and with what KServe's was recorded to send."""

import json

import numpy as np
import pytest

pytest.importorskip("tritonclient.http")

import tritonclient.http as triton
from support.keyed_ranker import USERS, in_keys, in_rows, ranker
from support.lstms import uniform
from support.served import served_model
from support.web import assert_error, call
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ragbag

HEADER = "Inference-Header-Content-Length"
INFER = "/v2/models/tables/infer"


@pytest.fixture(scope="module")
def client(port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield client


def tensors(arrays, raw):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, raw)
        for name, array in arrays.items()
    ]


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    asked = ("tables", ""), ("tables", "1"), ("tables", "2"), ("absent", "")
    assert [client.is_model_ready(*model) for model in asked] == [True, True, False, False]
    assert client.get_server_metadata()["version"] == ragbag.__version__
    assert client.get_model_metadata("keyed")["inputs"][0] == {
        "name": "user",
        "datatype": "UINT64",
        "shape": [-1],
    }
    output = client.get_model_config("keyed", "1")["output"][0]
    assert output == {"name": "output", "data_type": "TYPE_FP32", "dims": [-1, 4]}
    with pytest.raises(InferenceServerException, match=r'\[404\] there is no model "absent"'):
        client.get_model_metadata("absent")


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_a_score_has_the_same_bits_however_it_travels(client, raw, compression):
    request = in_keys(in_rows())
    tags = request["tags"]
    arrays = {"user": np.uint64(request["user"]), "tags": tags.values, "tags.weights": tags.weights}
    arrays |= {name: np.array(request[name], object) for name in ("item", "seen", "fields")}
    arrays["tags.lengths"] = tags.lengths.astype(np.int8)
    result = client.infer(
        "keyed",
        tensors(arrays, raw),
        outputs=None if raw else [triton.InferRequestedOutput("output", binary_data=False)],
        request_id="é",
        priority=1,
        timeout=60_000_000,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    wanted = ranker(keyed=True).score(request)
    assert result.as_numpy("output").tobytes() == wanted["output"].tobytes()
    assert ("data" in result.get_output("output")) != raw
    assert result.get_response()["id"] == "é"
    assert result.get_response()["parameters"] == {"revision": wanted.revision}


@pytest.mark.parametrize("rows", [0, 2, 3000])
def test_raw_and_json_outputs_may_be_mixed_at_any_size(client, rows):
    ids = np.arange(rows) % 40
    arrays = {
        f"{name}.{part}": array
        for name in ("item", "wide")
        for part, array in (("ids", ids), ("lengths", ids * 0 + 1))
    }
    outputs = [triton.InferRequestedOutput(name, binary_data=name == "wide") for name in ("item", "wide")]
    result = client.infer("tables", tensors(arrays, True), outputs=outputs)
    for name, wanted in served_model().lookup({"item": ids, "wide": ids}).items():
        assert (result.as_numpy(name).shape, result.as_numpy(name).tobytes()) == (
            wanted.shape,
            wanted.tobytes(),
        )


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("table", ["user", "item"])
def test_a_search_answers_in_keys(client, table, raw):
    queries, outputs = uniform(1, (2, 4)), [triton.InferRequestedOutput(f"{table}.ids", raw)]
    result = client.infer(
        "keyed", tensors({f"{table}.queries": queries}, raw), outputs=outputs, parameters={"k": 12}
    )
    ids = [key.decode() if type(key) is bytes else key for key in result.as_numpy(f"{table}.ids").tolist()]
    assert ids == ranker(keyed=True).top_k(table, queries, k=12).ids.tolist()
    assert (USERS[0] in ids) == (table == "user")


_HEAD = b'{"id":"7","model_name":"tables","inputs":[{"name":"T.ids","shape":[3],"datatype":"INT64",'
_RAW_IDS = b'"parameters":{"binary_data_size":24}},'
_LENGTHS = b'{"name":"T.lengths","shape":[2],"datatype":"INT64",'
# Recorded from KServe 0.21's InferenceRESTClient: the JSON, and the raw integers that follow it.
RECORDED = {
    "lists": (_HEAD + b'"data":[0,1,2]},' + _LENGTHS + b'"data":[2,1]}]}', []),
    "mixed": (_HEAD + _RAW_IDS + _LENGTHS + b'"data":[2,1]}],"parameters":{"pooling":"sum"}}', [0, 1, 2]),
    "raw": (
        _HEAD + _RAW_IDS + _LENGTHS + b'"parameters":{"binary_data_size":16}}],"outputs":[{"name":"T",'
        b'"parameters":{"binary_data":true}}],"parameters":{"binary_data_output":true}}',
        [0, 1, 2, 2, 1],
    ),
}


@pytest.mark.parametrize("name", RECORDED)
def test_kserves_requests_are_answered_with_the_fields_that_it_reads(port, name):
    text, raw = RECORDED[name]
    answer = call(port, INFER, text + np.int64(raw).tobytes(), {HEADER: len(text)} if raw else {})
    size = int(answer.headers.get(HEADER, len(answer.body)))
    reply = json.loads(answer.body[:size])
    (output,) = reply["outputs"]
    assert (reply["model_name"], reply["id"], output["shape"], output["datatype"]) == (
        "tables",
        "7",
        [2, 2],
        "FP32",
    )
    values = np.frombuffer(answer.body[size:], np.float32).tolist() if name == "raw" else output["data"]
    assert values == [3, 30, 3, 30]


def lookup(**ids):
    lengths = {"name": "T.lengths", "shape": [1], "datatype": "INT64", "data": [2]}
    return {"inputs": [{"name": "T.ids", "shape": [2], "datatype": "INT64", "data": [1, 2]} | ids, lengths]}


def test_data_may_be_nested_and_integers_may_be_text(port):
    assert call(port, INFER, lookup(shape=[1, 2], data=[[1, "2"]])).json["outputs"][0]["data"] == [5, 50]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lookup(data=[1]), "shape [2] holds 2 values, but it has 1"),
        (lookup(data=[1, 2.5]), "2.5 is not a whole number"),
        (lookup(data=[1, True]), "must be INT64 values"),
        (lookup(data=[[1], 2]), "lists of equal length"),
        (lookup(datatype="UINT8", data=[1, 257]), "out of range for UINT8"),
        (lookup(datatype="BF16"), "with JSON data"),
        (lookup(data=None), 'either "data" or'),
        (lookup(data=None, parameters={"binary_data_size": 16}), "0 bytes are left"),
        (lookup(parameters={"shared_memory_region": "a"}), "is not supported"),
        (lookup() | {"parameters": {"k": 1}}, "has no meaning"),
    ],
)
def test_a_bad_tensor_is_refused(port, body, words):
    assert_error(call(port, INFER, body), 400, "INVALID_REQUEST", words)


def test_the_size_of_the_json_must_fit_the_body(port):
    text = json.dumps(lookup()).encode()
    for size, words in ("-1", "must be a size"), (9999, "the body has"), (len(text), "belong to no input"):
        assert_error(call(port, INFER, text + b"12", {HEADER: size}), 400, "INVALID_REQUEST", words)
