"""Keys and skipping in score, by every way to a served graph."""

import asyncio
import json

import grpc
import numpy as np
import pytest

pytest.importorskip("torch")

from support.in_process import assert_refused, run_command
from support.keyed_ranker import ITEMS, KEYS, TAGS, exported, in_keys, in_rows, ranker
from support.scored import as_json
from support.server import ServerProcess
from support.shards import Shards

import ragbag
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import ragbag_pb2 as pb

KNOWN = in_keys(in_rows())
REQUEST = KNOWN | {
    "item": ["007", "?", "größe"],
    "tags": ragbag.Ragged([TAGS[0], 5, TAGS[2]], lengths=[2, 0, 1], weights=[1, 2, 3]),
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    ranker(keyed=True).save(path := tmp_path_factory.mktemp("keyed") / "m.ragbag")
    return path


@pytest.fixture(scope="module")
def server(bundle):
    with ServerProcess(bundle, "--metrics-port", 0, "--name", "model") as server:
        yield server


@pytest.fixture(scope="module")
def expected():
    return ranker(keyed=True).score(REQUEST, out_of_range="skip")["output"].tolist()


@pytest.mark.parametrize("stream", [False, True])
def test_both_clients_give_the_local_bits(server, expected, stream):
    async def scored():
        async with ragbag.AsyncClient(server.address, stream=stream) as client:
            return await client.score(REQUEST, out_of_range="skip")

    assert asyncio.run(scored())["output"].tolist() == expected
    with server.client(stream=stream) as client:
        assert client.inputs == ranker(keyed=True).inputs
        assert client.score(REQUEST, out_of_range="skip")["output"].tolist() == expected
        with pytest.raises(ragbag.InvalidRequest, match=r'key "\?" at position 1 is unknown'):
            client.score(REQUEST)


def test_the_metrics_count_what_was_skipped(server):
    names = ("ragbag_skipped_ids_total", "ragbag_unknown_keys_total")
    before = [server.metric(name) for name in names]
    with server.client() as client:
        client.score(REQUEST, out_of_range="skip")
    assert [server.metric(name) for name in names] == [count + 2 for count in before]


def test_the_readable_form_takes_keys(server, expected):
    tags = {"ids": {"strings": list(map(str, REQUEST["tags"].values))}, "lengths": [2, 0, 1]}
    inputs = [
        {"name": "user", "shape": [3], "ids": {"unsigned_values": REQUEST["user"]}},
        {"name": "tags", "weights": [1, 2, 3], **tags},
    ]
    for name in ("item", "seen", "fields"):
        text = np.array(REQUEST[name])
        inputs.append({"name": name, "shape": text.shape, "ids": {"strings": text.ravel().tolist()}})
    message = pb.ScoreRequest(inputs=inputs, out_of_range=pb.OUT_OF_RANGE_SKIP)
    with grpc.insecure_channel(server.address) as channel:
        reply = channel.unary_unary("/ragbag.v1.Recommender/Score")(message.SerializeToString(), timeout=30)
    assert pb.ScoreResponse.FromString(reply).outputs[0].floats == np.ravel(expected).tolist()


def test_triton_s_client_sends_the_datatypes_that_the_metadata_names(server, expected):
    triton = pytest.importorskip("tritonclient.grpc")
    arrays = {name: np.char.encode(REQUEST[name]).astype(object) for name in ("item", "seen")} | {
        "fields": np.char.encode(np.array(REQUEST["fields"])).astype(object),
        "user": np.array(REQUEST["user"], np.uint64),
        "tags": REQUEST["tags"].values,
        "tags.lengths": REQUEST["tags"].lengths,
        "tags.weights": REQUEST["tags"].weights,
    }
    with triton.InferenceServerClient(server.address) as client:
        types = {each.name: each.datatype for each in client.get_model_metadata("model").inputs}
        assert [types[name] for name in ("user", "item", "tags")] == ["UINT64", "BYTES", "INT64"]
        tensors = [triton.InferInput(n, a.shape, types[n]).set_data_from_numpy(a) for n, a in arrays.items()]
        result = client.infer("model", tensors, parameters={"out_of_range": "skip"})
    assert result.as_numpy("output").tolist() == expected


def test_the_command_sends_keys_exactly(server, expected, tmp_path):
    (file := tmp_path / "requests.json").write_text(json.dumps(as_json(REQUEST)))
    printed = run_command("score", server.address, file, "--out-of-range", "skip").stdout
    assert np.float32(json.loads(printed)["outputs"]["output"]).tolist() == expected
    assert "--out-of-range skip" in run_command("score", server.address, file).stderr


def test_shards_give_the_local_bits(bundle, expected):
    with Shards(bundle, 2) as shards:
        assert shards.router.score(REQUEST, out_of_range="skip")["output"].tolist() == expected


def test_a_search_takes_the_graph_s_inputs_in_keys(server, bundle):
    in_row = ranker(keyed=False).top_k("item", in_rows(), k=4, exclude=[[1], [2], []])
    with server.client() as client, Shards(bundle, 2) as shards:
        for model in (ranker(keyed=True), client, shards.router):
            found = model.top_k("item", KNOWN, k=4, exclude=[["007"], ["größe"], []])
            assert found.ids.tolist() == [ITEMS[row] for row in in_row.ids]
            assert found.scores.tolist() == in_row.scores.tolist()


def test_bench_draws_keys_for_each_input_unless_its_columns_differ(server):
    brief = ["--duration", 0.1, "--warmup", 0, "--json"]
    assert_refused(run_command("bench", server.address, *brief), 'input "fields" takes the keys of')
    keys = {name: KEYS[name] for name in ("user", "tag")}
    with Server(Settings(port=0), ragbag.load(exported()[1], keys=keys)._engine) as other:
        report = json.loads(run_command("bench", other.address, "--shared", "user", *brief).stdout)
    assert report["sent"] == report["answered"] > 0
