"""Keys in lookup, encode and top_k, by every way to a model, beside the same requests in rows."""

import asyncio
import json
import re
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("grpc")

import grpc
from support.in_process import run_command
from support.keyed_tables import KEYS, ROWS, SPARSE, UNKNOWN_USER, keys_of, tables
from support.lstms import uniform
from support.server import ServerProcess
from support.shards import Shards

import ragbag
from ragbag import InvalidRequest, KeyedRagged, Ragged
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import open_inference_pb2 as oi
from ragbag.wire.generated import ragbag_pb2 as pb

BAGS = [[1, 2, 3, 39], [], [0, 4, 5, 5]]
QUERIES = uniform(7, (3, 8))
DTYPES = {"item": object, "user": np.uint64, "shop": np.int64}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    tables(keyed=True).save(path := tmp_path_factory.mktemp("keyed") / "m.ragbag")
    return path


@pytest.fixture(scope="module")
def server(bundle):
    with ServerProcess(bundle, "--workers", 2, "--metrics-port", 0, "--name", "model") as server:
        yield server


@pytest.fixture(scope="module", params=["local", "unary", "stream", "async", "sliced", "shards"])
def model(request, bundle, server):
    with ExitStack() as stack:
        if request.param == "local":
            yield tables(keyed=True)
        elif request.param == "shards":
            yield stack.enter_context(Shards(bundle, 7)).router
        elif request.param == "sliced":
            settings = Settings(port=0, max_batch_cost=1e-9, max_inline_cost=0)
            address = stack.enter_context(Server(settings, tables(keyed=True)._engine)).address
            yield stack.enter_context(ragbag.Client(address))
        elif request.param == "async":
            runner, client = stack.enter_context(asyncio.Runner()), ragbag.AsyncClient(server.address)
            stack.callback(lambda: runner.run(client.close()))

            def blocking(name):
                return lambda *arguments, **options: runner.run(getattr(client, name)(*arguments, **options))

            yield SimpleNamespace(
                **{name: blocking(name) for name in ("lookup", "encode", "top_k", "describe")}
            )
        else:
            yield stack.enter_context(server.client(stream=request.param == "stream"))


@pytest.fixture(scope="module")
def rows():
    return tables(keyed=False)


def forms_of(table):
    bags = keys_of(table, BAGS)
    flat, lengths = [key for bag in bags for key in bag], list(map(len, bags))
    yield bags
    yield [list(map(str, bag)) for bag in bags]
    yield [np.array(bag, DTYPES[table]) for bag in bags]
    yield Ragged(np.array(flat, DTYPES[table]), lengths=lengths)
    yield Ragged(np.array(list(map(str, flat)), np.dtypes.StringDType()), lengths=lengths)
    yield Ragged([str(key).encode() if i % 2 else key for i, key in enumerate(flat)], lengths=lengths)


def assert_same_hits(got, expected, table):
    assert got.ids.dtype == DTYPES[table]
    assert got.ids.tolist() == keys_of(table, expected.ids)
    assert (got.scores.tolist(), got.lengths.tolist()) == (
        expected.scores.tolist(),
        expected.lengths.tolist(),
    )


@pytest.mark.parametrize("table", KEYS)
def test_every_form_of_keys_gives_the_bits_of_their_rows(model, rows, table):
    for bags in forms_of(table):
        assert np.array_equal(model.lookup({table: bags})[table], rows.lookup({table: BAGS})[table])
        assert np.array_equal(
            model.encode("rnn", bags, table=table).h, rows.encode("rnn", BAGS, table=table).h
        )
        found = model.top_k(table, QUERIES, k=ROWS, exclude=bags)
        assert_same_hits(found, rows.top_k(table, QUERIES, k=ROWS, exclude=BAGS), table)
        allowed = bags.values if isinstance(bags, Ragged) else bags[0]
        expected = rows.top_k(table, QUERIES, allow=BAGS[0] + BAGS[2] * isinstance(bags, Ragged))
        assert_same_hits(model.top_k(table, QUERIES, allow=allowed), expected, table)


def test_one_lookup_mixes_all_kinds_with_rows(model, rows):
    features = {name: keys_of(name, BAGS) for name in KEYS} | {"clicked": keys_of("item", BAGS), "hour": BAGS}
    expected = rows.lookup(dict.fromkeys(features, BAGS)).matrix
    assert np.array_equal(model.lookup(features).matrix, expected)
    flat = [key for bags in features.values() for bag in bags for key in bag]
    joined = KeyedRagged(features, flat, lengths=[4, 0, 4] * len(features))
    assert np.array_equal(model.lookup(joined).matrix, expected)
    assert model.describe().keys == tables(keyed=True).describe().keys


def test_an_unknown_key_reads_unknown_id_or_is_skipped(model, rows):
    got = model.lookup({"user": [[5, "nobody"]], "clicked": [["?", "007"]]}, out_of_range="skip")
    assert np.array_equal(got.matrix, rows.lookup({"user": [[UNKNOWN_USER] * 2], "clicked": [[2]]}).matrix)
    for table, keys, kept in ("item", ["?", "007", 0], [2]), ("user", [-1], [UNKNOWN_USER]):
        state = model.encode("rnn", [keys], table=table, out_of_range="skip")
        assert np.array_equal(state.h, rows.encode("rnn", [kept], table=table).h)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m.lookup({"hour": [[1]], "clicked": [["7", "07"]]}),
            'table "item" (feature "clicked"): key "07" at position 1 is unknown',
        ),
        (lambda m: m.lookup({"shop": [2**63]}), f"key {2**63} at position 0 is unknown"),
        (lambda m: m.lookup({"shop": [5]}), "key 5 at position 0 is unknown"),
        (lambda m: m.lookup({"item": ["7"], "hour": ["7"]}), 'feature "hour": ids must be integers'),
        (lambda m: m.lookup({"user": [1.0]}), "must be integers"),
        (lambda m: m.lookup({"item": ["7", np.nan]}), "integers or strings, but position 1 holds a float"),
        (lambda m: m.encode("rnn", [["7"]]), "not text. For keys, pass table="),
        (lambda m: m.encode("rnn", np.array([["7"]])), "not text. For keys, pass table="),
        (lambda m: m.encode("rnn", [["7", "?"]], table="item"), 'key "?" at position 1 is unknown'),
        (lambda m: m.top_k("item", QUERIES[0], exclude=["?"]), '(exclude): key "?" at position 0'),
        (lambda m: m.top_k("item", QUERIES[0], allow=["7", 3]), "(allow): key 3 at position 1"),
        (lambda m: m.top_k("hour", QUERIES[0], allow=["7"]), "allow: ids must be integers"),
        (lambda m: m.top_k("sparse", QUERIES[0], allow=[True] * 3), "allow is a mask of 3 rows"),
        (lambda m: m.top_k("shop", QUERIES[0], allow=np.arange(ROWS) % 2), "Give a mask as bools"),
        (lambda m: m.top_k("user", QUERIES[0], allow=[1] * ROWS), "Give a mask as bools"),
        (lambda m: m.top_k("item", np.full((3, 8), 3e38)), 'the score of key "'),
    ],
)
def test_refusals_name_the_key(model, call, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        call(model)


def test_unknown_id_never_stands_in_for_a_key_in_a_filter(model, rows):
    found = model.top_k("user", QUERIES, k=ROWS, exclude=[["nobody"], [], [7]])
    assert_same_hits(found, rows.top_k("user", QUERIES, k=ROWS), "user")
    known = KEYS["user"][9]
    assert model.top_k("user", QUERIES[0], allow=["nobody", known]).ids.tolist() == [known]
    for table in KEYS:
        nothing = model.top_k(table, QUERIES, allow=["nobody"], out_of_range="skip")
        assert (nothing.ids.dtype, nothing.lengths.tolist()) == (DTYPES[table], [0, 0, 0])


def test_a_search_gives_only_rows_that_have_a_key_and_each_once(model, rows):
    def expected(allow):
        return [f"s{row}" for row in rows.top_k("sparse", QUERIES, k=ROWS, allow=allow).ids]

    def found(**options):
        return model.top_k("sparse", QUERIES, k=ROWS, **options).ids.tolist()

    assert found() == expected(set(SPARSE.values()))
    assert found(allow=np.arange(ROWS) < 8) == expected([0, 3, 6])
    assert found(allow=["alias", "s3", "s9"]) == expected([3, 9])
    assert found(exclude=[["alias"]] * 3) == expected(set(SPARSE.values()) - {3})


def test_a_search_keeps_its_padding_and_its_bias(model, rows):
    options = {"k": ROWS, "bias": "item_bias"}
    found = model.top_k("clicked", QUERIES, **options)
    assert_same_hits(found, rows.top_k("clicked", QUERIES, **options), "item")
    assert "<pad>" not in found.ids


def test_the_metrics_count_unknown_and_skipped_keys_over_all_workers(server):
    names = ("ragbag_unknown_keys_total", "ragbag_skipped_ids_total")
    before = np.array([server.metric(name) for name in names])
    with server.client() as client:
        client.lookup({"user": [[1, 2]], "item": [["?", "7"]]}, out_of_range="skip")
        client.encode("rnn", [["?", "7"]], table="item", out_of_range="skip")
        client.top_k("user", QUERIES[0], exclude=[1], allow=[2, KEYS["user"][0]])
    assert ([server.metric(name) for name in names] - before).tolist() == [6, 2]


def call(server, method, message):
    with grpc.insecure_channel(server.address) as channel:
        return channel.unary_unary(method)(message.SerializeToString(), timeout=30)


def test_a_plain_grpc_client_speaks_keys(server, rows):
    parts = [{"strings": ["007"]}, {"unsigned_values": KEYS["user"][:1]}, {"values": [3]}]
    lookup = pb.LookupRequest(
        features=["item", "user", "hour"], ids={"parts": parts}, lengths={"values": [1] * 3}
    )
    reply = pb.LookupResponse.FromString(call(server, "/ragbag.v1.Recommender/Lookup", lookup))
    assert reply.values == rows.lookup({"item": [2], "user": [0], "hour": [3]}).matrix.tobytes()
    for table, field in ("item", "string_ids"), ("user", "unsigned_ids"), ("shop", "ids"):
        search = pb.TopKRequest(table=table, queries={"values": QUERIES[0]}, k=3)
        reply = pb.TopKResponse.FromString(call(server, "/ragbag.v1.Recommender/TopK", search))
        assert getattr(reply, field) == keys_of(table, rows.top_k(table, QUERIES[0], k=3).ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": {"strings": ["1"]}}, "the lengths must be signed integers"),
        ({"ids": {"packed": {"forms": b"\x09\0\0\0", "text": b"7"}}}, "do not describe"),
        ({"ids": {"packed": {"forms": b"\x01\0\0\0", "text": b"\xff"}}}, "is unknown"),
        ({"ids": {"parts": [{"parts": [{}]}]}}, "has parts of its own"),
    ],
)
def test_malformed_keys_are_refused(server, changes, message):
    fields = {"lstm": "rnn", "table": "item", "ids": {"strings": ["7"]}, "lengths": {"values": [1]}}
    with pytest.raises(grpc.RpcError, match=message):
        call(server, "/ragbag.v1.Recommender/Encode", pb.EncodeRequest(**fields | changes))


@pytest.mark.parametrize(("table", "datatype"), [("item", "BYTES"), ("user", "UINT64"), ("shop", "INT64")])
def test_triton_s_client_sends_and_gets_keys(server, rows, table, datatype):
    triton = pytest.importorskip("tritonclient.grpc")
    from tritonclient.utils import np_to_triton_dtype

    def infer(arrays, **parameters):
        tensors = [
            triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        return client.infer("model", tensors, parameters=parameters).as_numpy

    keys, lengths = np.array(keys_of(table, BAGS[0] + BAGS[2]), DTYPES[table]), np.array([4, 0, 4])
    with triton.InferenceServerClient(server.address) as client:
        described = client.get_model_metadata("model")
        for tensors, parts in (described.inputs, ("", ".exclude", ".allow")), (described.outputs, ("",)):
            names = [f"{table}{part}.ids" for part in parts]
            assert [each.datatype for each in tensors if each.name in names] == [datatype] * len(names)
        for sent in (keys, np.array([str(key) for key in keys], object).reshape(2, 4)):
            bags = {
                f"{table}.ids": sent,
                f"{table}.lengths": lengths,
                "rnn.ids": sent,
                "rnn.lengths": lengths,
            }
            result = infer(bags, table=table)
            assert np.array_equal(result(table), rows.lookup({table: BAGS})[table])
            assert np.array_equal(result("rnn.h"), rows.encode("rnn", BAGS, table=table).h)
            search = {"queries": QUERIES, "allow.ids": sent, "exclude.ids": sent, "exclude.lengths": lengths}
            result = infer({f"{table}.{part}": array for part, array in search.items()})
            found = [key.decode() if table == "item" else int(key) for key in result(f"{table}.ids")]
            expected = rows.top_k(table, QUERIES, exclude=BAGS, allow=BAGS[0] + BAGS[2])
            assert found == keys_of(table, expected.ids)


def test_open_inference_reads_typed_bytes_and_refuses_malformed_ones(server, rows):
    def infer(ids, lengths=None, raw=()):
        lengths = lengths or {"datatype": "INT64", "contents": None if raw else {"int64_contents": [2]}}
        inputs = [
            {"name": "item.ids", "datatype": "BYTES", "shape": [2], **ids},
            {"name": "item.lengths", "shape": [1], **lengths},
        ]
        message = oi.ModelInferRequest(model_name="model", inputs=inputs, raw_input_contents=raw)
        return oi.ModelInferResponse.FromString(
            call(server, "/inference.GRPCInferenceService/ModelInfer", message)
        )

    typed = {"contents": {"bytes_contents": [b"", b"007"]}}
    assert infer(typed).raw_output_contents == [rows.lookup({"item": [[1, 2]]}).matrix.tobytes()]
    with pytest.raises(grpc.RpcError, match="its 9 bytes are not 2 strings"):
        infer({}, raw=[b"\x01\0\0\x007\x01\0\0\0", np.int64(2).tobytes()])
    with pytest.raises(grpc.RpcError, match="lengths must be integers"):
        infer(typed, {"datatype": "BYTES", "contents": {"bytes_contents": [b"2"]}})
    with pytest.raises(grpc.RpcError, match="--max-ids"):
        infer({"shape": [10**7]})


@pytest.mark.parametrize(
    "flags", [[], ["--lstm", "rnn", "--feature", "user"], ["--top-k", 3, "--feature", "item"]]
)
def test_bench_sends_keys_that_the_server_knows(server, flags):
    before = server.metric("ragbag_unknown_keys_total")
    done = run_command("bench", server.address, "--duration", 0.1, "--warmup", 0, "--json", *flags)
    report = json.loads(done.stdout)
    assert report["sent"] == report["answered"] > 0
    assert server.metric("ragbag_unknown_keys_total") == before
