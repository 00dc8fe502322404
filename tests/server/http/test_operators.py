import json
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.keyed_ranker import ITEMS, TAGS, USERS, in_keys, in_rows, ranker
from support.lstms import uniform
from support.rankers import RANKERS
from support.served import ROWS, served_model
from support.web import assert_error, assert_same_bits, call, http_server, plain

import ragbag

TABLES, KEYED = "/v1/models/tables", "/v1/models/keyed"
BAGS = [[3, 1, 4], [], [5]]
WEIGHTED = ragbag.Ragged([3, 1, 4], lengths=[2, 0, 1], weights=uniform(1, 3))
CALLS = [
    ("lookup", {"features": {"item": BAGS, "wide": [1, 2, 3]}}),
    ("lookup", {"features": {"item": WEIGHTED, "clicked": BAGS}, "pooling": {"clicked": "none"}}),
    ("lookup", {"features": {"item": [[1, 99]]}, "pooling": "max", "out_of_range": "skip"}),
    ("lookup", {"features": {"item": []}}),
    ("encode", {"lstm": "rnn", "sequences": BAGS, "table": "item", "return_sequences": True}),
    ("encode", {"lstm": "both", "sequences": [uniform(1, (2, 8)), uniform(2, (3, 8))]}),
    ("encode", {"lstm": "stacked_gru", "sequences": BAGS, "table": "item", "initial": uniform(3, (2, 3, 3))}),
    ("top_k", {"table": "item", "queries": uniform(4, (3, 8)), "k": 4, "exclude": BAGS, "metric": "cosine"}),
    ("top_k", {"table": "item", "queries": uniform(4, 8), "allow": uniform(5, ROWS) > 0}),
    ("top_k", {"table": "item", "queries": uniform(4, 8), "allow": [1, 2, 99], "out_of_range": "skip"}),
]


def assert_reply_is(answer, wanted):
    assert answer.status == 200, answer.body
    reply = answer.json
    assert reply["revision"] == wanted.revision
    got, fields = (reply["outputs"], dict(wanted)) if "outputs" in reply else (reply, vars(wanted))
    assert got.keys() == fields.keys()
    for name, value in fields.items():
        if isinstance(value, np.ndarray) and value.dtype != object:
            assert_same_bits(got[name], value)
        else:
            assert got[name] == (value.tolist() if isinstance(value, np.ndarray) else value)


@pytest.mark.parametrize(("operator", "arguments"), CALLS)
def test_the_python_arguments_give_the_bits_of_a_local_model(port, operator, arguments):
    wanted = getattr(served_model(), operator)(**arguments)
    assert_reply_is(call(port, f"{TABLES}/{operator}", arguments), wanted)


def test_a_score_takes_keys_weighted_bags_and_shared_inputs(port):
    inputs = in_keys(in_rows())
    shared = {"user": inputs.pop("user")[0], "seen": inputs.pop("seen")[0]}
    wanted = ranker(keyed=True).score(inputs, shared=shared)
    assert_reply_is(call(port, f"{KEYED}/score", {"inputs": inputs, "shared": shared}), wanted)


def test_the_graph_can_compute_the_queries(port):
    arguments = {"table": "item", "queries": in_keys(in_rows()), "k": 3, "exclude": [["007"], [], ["größe"]]}
    assert_reply_is(call(port, f"{KEYED}/top_k", arguments), ranker(keyed=True).top_k(**arguments))


@pytest.mark.parametrize(("table", "keys"), [("user", USERS), ("tag", TAGS), ("item", ITEMS)])
def test_keys_past_2_to_the_53_travel_exactly_both_ways(port, table, keys):
    rows = ranker(keyed=False).lookup({table: list(range(len(keys)))})[table]
    for sent in keys, list(map(str, keys)):
        assert_same_bits(
            call(port, f"{KEYED}/lookup", {"features": {table: sent}}).json["outputs"][table], rows
        )
    search = {"table": table, "queries": [1, 0, 0, 0], "allow": keys[1:3]}
    assert set(call(port, f"{KEYED}/top_k", search).json["ids"]) == set(keys[1:3])
    assert set(call(port, f"{KEYED}/top_k?ids=text", search).json["ids"]) == set(map(str, keys[1:3]))


def test_a_key_that_went_through_a_double_is_refused(port):
    answer = call(port, f"{KEYED}/lookup", {"features": {"tag": [float(TAGS[1])]}})
    assert_error(answer, 400, "INVALID_REQUEST", "is not a key")


def test_a_reply_continues_an_encode_and_a_stale_one_is_warned_of(port):
    step = {"lstm": "rnn", "sequences": BAGS, "table": "item"}
    first = call(port, f"{TABLES}/encode", step).json
    wanted = served_model().encode(**step, initial=served_model().encode(**step))
    for initial in first, [first["h"], first["c"]]:
        assert_reply_is(call(port, f"{TABLES}/encode", step | {"initial": initial}), wanted)
    stale = call(port, f"{TABLES}/encode", step | {"initial": first | {"revision": "old"}})
    assert 'revision "old"' in stale.json["warning"]


def test_models_are_listed_and_described(port):
    revisions = {"tables": served_model().revision, "keyed": ranker(keyed=True).revision}
    listed = [{"name": name, "revision": revision, "ready": True} for name, revision in revisions.items()]
    assert call(port, "/v1/models").json == {"models": listed}
    model = call(port, KEYED).json
    assert model["inputs"]["tags"] | {"ragged": True, "keys": ["tag"]} == model["inputs"]["tags"]
    assert (model["outputs"]["output"]["shape"], model["keys"]["user"]["kind"]) == (["batch", 4], "uint64")
    assert call(port, TABLES).json["features"]["clicked"] == {
        "table": "item",
        "pooling": "mean",
        "padding_id": 0,
    }


ONE = {"features": {"item": [1]}}


@pytest.mark.parametrize(
    ("path", "body", "status", "reason", "words"),
    [
        ("/v1/models/other/lookup", ONE, 404, "NOT_FOUND", 'no model "other"'),
        (f"{TABLES}/predict", ONE, 404, "NOT_FOUND", "/openapi.json"),
        (f"{TABLES}/lookup", None, 405, "INVALID_REQUEST", "takes POST"),
        (f"{TABLES}/lookup", {"features": {"iten": [1]}}, 404, "NOT_FOUND", 'Did you mean "item"'),
        (f"{TABLES}/lookup", {"features": {"item": [40]}}, 400, "INVALID_REQUEST", "id 40 at position 0"),
        (f"{TABLES}/lookup", ONE | {"pool": "sum"}, 400, "INVALID_REQUEST", 'no field "pool"'),
        (f"{TABLES}/lookup", {}, 400, "INVALID_REQUEST", 'lacks the field "features"'),
        (f"{TABLES}/lookup", [ONE], 400, "INVALID_REQUEST", "must be an object, not a list"),
        (f"{TABLES}/lookup?revision=old", ONE, 412, "REVISION_MISMATCH", '"old"'),
        (f"{TABLES}/lookup?pooling=max", ONE, 400, "INVALID_REQUEST", 'no parameter "pooling"'),
        (f"{TABLES}/lookup?timeout=nan", ONE, 400, "INVALID_REQUEST", "must be seconds"),
        (f"{TABLES}/score", {"inputs": {}}, 400, "INVALID_REQUEST", "has no graph"),
        (f"{KEYED}/score", {"inputs": {"item": ["007"]}}, 400, "INVALID_REQUEST", '"user"'),
        (
            f"{TABLES}/top_k",
            {"table": "item", "queries": [np.nan] * 8},
            400,
            "INVALID_REQUEST",
            "not a finite",
        ),
        (f"{TABLES}/encode", CALLS[4][1] | {"return_sequences": "false"}, 400, "INVALID_REQUEST", "true or"),
    ],
)
def test_a_refusal_has_a_status_a_reason_and_a_message(port, path, body, status, reason, words):
    assert_error(call(port, path, body), status, reason, words)


_ODD = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2**63, 2**64, -(10**30), 10**390, 0.5, 1e300, np.nan, np.inf])
    | st.sampled_from(["", "item", "7", "\ud800", "\0", "skip", "BYTES", "FP16", "BOOL", "UINT8"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["item", "ids", "weights", "h", "c", "\ud800"]), inner, max_size=2)
    ),
    max_leaves=4,
)


def _mutated(value, data):
    if not value or type(value) not in (dict, list) or not data.draw(st.integers(0, 3)):
        return data.draw(_ODD)
    place = data.draw(st.sampled_from(list(value) if type(value) is dict else range(len(value))))
    value[place] = _mutated(value[place], data)
    return value


@settings(max_examples=150)
@given(st.data())
def test_no_json_makes_the_server_fail(port, data):
    tensors = [
        {"name": f"item.{part}", "shape": [1], "datatype": "INT32", "data": [1]}
        for part in ("ids", "lengths")
    ]
    infer = {"id": "a", "inputs": tensors, "outputs": [{"name": "item"}], "parameters": {"pooling": "sum"}}
    calls = [(f"{TABLES}/{operator}", arguments) for operator, arguments in CALLS]
    calls += [
        (f"{KEYED}/score", {"inputs": in_keys(in_rows()), "shared": {}}),
        ("/v2/models/tables/infer", infer),
    ] * 4
    path, valid = data.draw(st.sampled_from(calls))
    body = json.dumps(_mutated(json.loads(json.dumps(valid, default=plain)), data)).encode()
    assert call(port, path, body).status in (200, 400, 404), body


def test_curl_needs_no_headers_and_a_name_may_be_any_text(tmp_path):
    model, request = ragbag.load(RANKERS["multi_task"].archive), RANKERS["multi_task"].request(150_000)
    (tmp_path / "large.json").write_text(json.dumps({"inputs": request}, default=plain))
    with http_server(model._engine, name="a/b é") as server:
        url = f"http://127.0.0.1:{server.http_port}/v1/models/a%2Fb%20%C3%A9/score"

        def curl(data):
            command = ["curl", "-sS", "--noproxy", "*", "--fail-with-body", "--expect100-timeout", "600"]
            return subprocess.run([*command, "-d", data, url], capture_output=True, timeout=60)

        small = json.loads(curl('{"inputs": {"item": [12, 7]}, "shared": {"user": 7}}').stdout)
        wanted = model.score({"item": [12, 7]}, shared={"user": 7})
        assert_same_bits(small["outputs"]["rating"], wanted["rating"])
        large = json.loads(curl(f"@{tmp_path / 'large.json'}").stdout)
        assert_same_bits(large["outputs"]["rating"], model.score(request)["rating"])
        refused = curl("{'inputs': {}}")
        assert (refused.returncode, json.loads(refused.stdout)["reason"]) == (22, "INVALID_REQUEST")
