"""A search's filter, bias and graph queries, by every way to a model."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("tritonclient.grpc")

import grpc
import torch
import tritonclient.grpc as triton
from support.in_process import run_command
from support.lstms import uniform
from support.next_item import DIM, EXAMPLE, INPUTS, ITEMS, TABLES, archive, net
from support.searches import assert_same_answer, brute_force
from support.server import ServerProcess
from support.shards import Shards, save
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import ragbag
from ragbag import InvalidRequest
from ragbag.core.requests import top_k_request
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.operators.top_k import TOP_K

pytestmark = pytest.mark.filterwarnings('ignore:table "head" has a bias')

QUERIES = uniform(1, (5, DIM))
MASK = np.random.default_rng(2).random(ITEMS) < 0.3
IDS = np.flatnonzero(MASK)
SLICING = Settings(port=0, max_batch_cost=2e-5, max_inline_cost=0)
WAYS = ["local", "reference", "unary", "stream", "async", "async stream", "sliced", "shards", "sliced shards"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return save(tmp_path_factory.mktemp("search") / "m.ragbag", archive(), tables=TABLES, dtype="fp32")


@pytest.fixture(scope="module")
def local():
    return ragbag.load(archive(), tables=TABLES, dtype="fp32")


@pytest.fixture(scope="module")
def server(bundle):
    with ServerProcess(bundle, "--name", "m", "--metrics-port", 0) as server:
        yield server


@pytest.fixture(scope="module")
def router(bundle):
    with Shards(bundle, 3) as shards:
        assert len(shards.router.specs[0].plan.pieces["head"]) == 3
        yield shards.router


@pytest.fixture(scope="module", params=WAYS)
def model(request, bundle, local, server, router):
    way = request.param
    with ExitStack() as stack:
        if way in ("local", "shards"):
            yield local if way == "local" else router
        elif way == "reference":
            yield ragbag.load(bundle, backend="reference")
        elif way.startswith("sliced"):
            front = stack.enter_context(Server(SLICING, local._engine if way == "sliced" else router))
            yield stack.enter_context(ragbag.Client(front.address))
        elif way.startswith("async"):
            runner = stack.enter_context(asyncio.Runner())
            client = ragbag.AsyncClient(server.address, stream="stream" in way)
            stack.callback(lambda: runner.run(client.close()))
            yield SimpleNamespace(top_k=lambda *given, **options: runner.run(client.top_k(*given, **options)))
        else:
            yield stack.enter_context(server.client(stream=way == "stream"))


def expected(queries, k=10, *, bias=False, **options):
    head = net().head
    return brute_force(head.weight.numpy(), queries, k, biases=head.bias.numpy() if bias else None, **options)


def test_allow_takes_ids_or_a_mask_in_any_form(model):
    wanted = expected(QUERIES, allow=IDS)
    masks = MASK, MASK.tolist(), torch.from_numpy(MASK)
    for allow in (*masks, IDS[::-1], [*IDS, *IDS], set(IDS.tolist()), torch.from_numpy(IDS).int()):
        assert_same_answer(model.top_k("head", QUERIES, allow=allow), wanted)


@pytest.mark.parametrize("allow", [[], [ITEMS - 1], [5, 2000, 5], range(1500, 1520)])
def test_few_allowed_rows_give_a_short_answer(model, allow):
    wanted = expected(QUERIES, allow=list(allow), cosine=True)
    for form in (allow, np.isin(np.arange(ITEMS), allow)):
        assert_same_answer(model.top_k("head", QUERIES, metric="cosine", allow=form), wanted)


def test_a_bias_and_both_filters_work_together(model):
    exclude = expected(QUERIES, 3, bias=True, allow=IDS)[0].reshape(-1, 3).tolist()
    found = model.top_k("head", QUERIES, k=200, bias="head.bias", allow=MASK, exclude=exclude)
    assert_same_answer(found, expected(QUERIES, 200, bias=True, allow=IDS, exclude=exclude))


def test_the_graphs_queries_and_the_bias_rank_as_the_module_does(model, local):
    found, wanted = model.top_k("head", INPUTS, bias="head.bias"), net().head(net()(*EXAMPLE)).topk(10)
    np.testing.assert_array_equal(found.ids, wanted.indices.flatten())
    np.testing.assert_allclose(found.scores, wanted.values.flatten(), rtol=1e-5)
    assert_same_answer(found, expected(local.score(INPUTS)["output"], bias=True))
    assert found.revision == local.revision


@pytest.mark.parametrize("rows", [0, 300])
def test_the_graph_may_give_many_queries_or_none(model, local, rows):
    inputs = {"user": np.arange(rows) % 20, "hist": np.arange(2 * rows).reshape(rows, 2) % 50}
    exclude = [[IDS[row]] for row in range(rows)]
    found = model.top_k("head", inputs, k=2, exclude=exclude, allow=MASK)
    assert len(found.lengths) == rows
    assert_same_answer(
        found, local.top_k("head", local.score(inputs)["output"], k=2, exclude=exclude, allow=MASK)
    )


def test_skip_ignores_ids_that_are_no_row(model, local):
    inputs = {"user": [7, 2], "hist": [[3, 1, 50, 4], [-1, 5]]}
    found = model.top_k(
        "head", inputs, exclude=[[-1, 9], [2**40]], allow=[9, ITEMS, 2900, -7], out_of_range="skip"
    )
    assert_same_answer(found, expected(local.score(INPUTS)["output"], exclude=[[9], []], allow=[9, 2900]))


def test_one_query_takes_a_flat_list_to_exclude(model):
    best = expected(QUERIES[:1], 3)[0]
    wanted = expected(QUERIES[:1], exclude=[best])
    for exclude in (best.tolist(), best, set(best.tolist()), torch.from_numpy(best), [best.tolist()]):
        assert_same_answer(model.top_k("head", QUERIES[0], exclude=exclude), wanted)
    assert_same_answer(model.top_k("head", QUERIES[0], exclude=[]), expected(QUERIES[:1]))


def test_an_overflow_names_the_query_of_the_whole_request(model):
    queries = np.tile(QUERIES, (100, 1))
    queries[450] = 3e38 * np.sign(net().head.weight[2500].numpy())
    with pytest.raises(InvalidRequest, match=r"the score of row 2500 for query 450 is too large"):
        model.top_k("head", queries, allow=range(2500, ITEMS))


def test_an_overflow_that_is_not_returned_is_no_fault(model):
    # Each shard holds one of these rows, and the last scores minus infinity.
    query = -3e38 * np.sign(net().head.weight[2500].numpy())
    scores = net().head.weight.double().numpy() @ query
    tame = np.flatnonzero(np.abs(scores) < 1e38)
    assert scores[2500] < -np.finfo(np.float32).max
    assert model.top_k("head", query, k=1, allow=[tame[0], 2500]).ids.tolist() == [tame[0]]


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        (QUERIES, {"allow": [3, ITEMS]}, "id 3001 at position 1 is out of range .* Remove it from allow"),
        (QUERIES, {"allow": MASK[:-1]}, 'a mask of 3000 rows, but table "head" has 3001'),
        (QUERIES, {"allow": MASK.astype(int)}, "integers are ids"),
        (QUERIES, {"allow": np.ones((5, 2), int)}, "must be flat"),
        (QUERIES, {"allow": [[1, 2], [3]]}, "must be flat"),
        (QUERIES, {"allow": [True, 3]}, "mixes bools"),
        (QUERIES, {"allow": [0.5]}, "must be integers"),
        (QUERIES, {"allow": 7}, "must be a list or an array"),
        (QUERIES, {"bias": "user"}, 'has 20 rows of width 8, but table "head" needs 3001 of width 1'),
        (QUERIES, {"bias": "bias"}, 'no table of biases "bias". Did you mean "head.bias"'),
        (QUERIES, {"bias": "head.bias", "metric": "cosine"}, "no meaning beside a cosine"),
        (QUERIES, {"out_of_range": "clip"}, "must be one of error, skip"),
        ({"user": [7]}, {}, '"hist"'),
        ({**INPUTS, "user": [7, 20]}, {}, "id 20 at position 1 is out of range"),
        (INPUTS, {"exclude": [[1]]}, "1 lists for 2 queries"),
    ],
)
def test_a_bad_search_is_refused_in_the_same_words(model, local, queries, options, message):
    errors = []
    for each in (local, model):
        with pytest.raises(ragbag.RagbagError, match=message) as caught:
            each.top_k("head", queries, **options)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_the_graphs_output_must_be_as_wide_as_the_table(model):
    with pytest.raises(InvalidRequest, match=r"queries of shape \(batch, 1\), but .* \(batch, 8\)"):
        model.top_k("head.bias", INPUTS)


def test_a_mapping_needs_a_graph():
    with pytest.raises(InvalidRequest, match="has no graph to compute them"):
        ragbag.load(net()).top_k("user", INPUTS)


@pytest.mark.parametrize("way", ["local", "shards"])
def test_searches_in_one_batch_keep_their_bits_and_fail_alone(local, router, way):
    engine = local._engine if way == "local" else router
    requests = [
        top_k_request("head", INPUTS, 5, "dot", None, MASK, "head.bias"),
        top_k_request("head", QUERIES, 7, "cosine", None, IDS[:9]),
        top_k_request("head", np.full(DIM, 3e38), ITEMS, "dot", None),
        top_k_request("seen", INPUTS, 3, "dot", [[1], []]),
        top_k_request("head", QUERIES, 7, "dot", None, None, "head.bias"),
    ]
    answers = engine.run([engine.prepare(request) for request in requests])
    assert isinstance(answers[2], InvalidRequest)
    for i in (0, 1, 3, 4):
        assert_same_answer(answers[i], local._engine.execute(requests[i]))


def test_a_mask_travels_as_bits():
    parts = TOP_K.serialize_request(top_k_request("head", QUERIES[0], 5, "dot", None, MASK), "", "")
    data = b"".join(parts)
    assert len(data) < ITEMS / 8 + 100
    assert pb.TopKRequest.FromString(data).allow_mask.bits == np.packbits(MASK, bitorder="little").tobytes()


def test_skipped_ids_of_the_graph_are_counted(server):
    before = server.metric("ragbag_skipped_ids_total")
    with server.client() as client:
        client.top_k("head", {"user": [7], "hist": [[50, 3, 51]]}, out_of_range="skip")
    assert server.metric("ragbag_skipped_ids_total") == before + 2


def send(server, **fields):
    with grpc.insecure_channel(server.address) as channel:
        message = pb.TopKRequest(table="head", k=10, **fields).SerializeToString()
        return pb.TopKResponse.FromString(channel.unary_unary("/ragbag.v1.Recommender/TopK")(message))


PLAIN_INPUTS = {
    "inputs": [
        {"name": "user", "shape": [2], "ints": [7, 2]},
        {"name": "hist", "ints": [3, 1, 4, 5], "lengths": [3, 1]},
    ]
}


def test_a_plain_message_searches_too(server, local):
    found = send(server, graph_inputs=PLAIN_INPUTS, bias="head.bias", allow_ids={"values": IDS})
    assert found.ids == local.top_k("head", INPUTS, bias="head.bias", allow=IDS).ids.tolist()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"graph_inputs": PLAIN_INPUTS}, "both queries and graph_inputs"),
        ({"allow_ids": {"values": [1]}, "allow_mask": {}}, "both allow_ids and allow_mask"),
        ({"allow_mask": {"rows": ITEMS, "bits": b"\1"}}, "cannot take 1 bytes"),
        ({"allow_mask": {"rows": 2**64 - 1}}, "cannot take 0 bytes"),
        ({"allow_mask": {"rows": ITEMS, "bits": b"\xff" * 376}}, "bits set past its last row"),
    ],
)
def test_a_contradictory_message_is_refused(server, fields, message):
    with pytest.raises(grpc.RpcError, match=message) as caught:
        send(server, queries={"values": QUERIES[0]}, **fields)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture(scope="module")
def triton_client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


def infer(client, inputs, **parameters):
    arrays = {name: np.asarray(values) for name, values in inputs.items()}
    tensors = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    result = client.infer("m", tensors, parameters=parameters)
    return tuple(result.as_numpy(f"head.{part}") for part in ("ids", "scores", "lengths"))


@pytest.mark.parametrize(
    ("part", "allow"), [("ids", IDS), ("mask", MASK), ("bits", np.packbits(MASK, bitorder="little"))]
)
def test_open_inference_searches_with_filters(triton_client, part, allow):
    best = expected(QUERIES[:2], 1, bias=True, allow=IDS)[0]
    inputs = {"head.queries": QUERIES[:2], f"head.allow.{part}": allow}
    inputs |= {"head.exclude.ids": [*best, ITEMS], "head.exclude.lengths": [1, 2]}
    found = infer(triton_client, inputs, k=4, bias="head.bias", out_of_range="skip")
    assert_same_answer(found, expected(QUERIES[:2], 4, bias=True, allow=IDS, exclude=best[:, None].tolist()))


def test_open_inference_searches_for_the_graphs_output(triton_client, local):
    inputs = {"user": [7, 2], "hist": [3, 1, 4, 5], "hist.lengths": [3, 1], "head.allow.ids": IDS}
    found = infer(triton_client, inputs, top_k="head", metric="cosine")
    assert_same_answer(found, local.top_k("head", INPUTS, metric="cosine", allow=IDS))


def test_open_inference_lists_the_tensors_of_a_search(triton_client):
    metadata = triton_client.get_model_metadata("m")
    tensors = {each.name: (each.datatype, each.shape) for each in (*metadata.inputs, *metadata.outputs)}
    assert tensors["head.queries"] == ("FP32", [-1, DIM])
    assert tensors["head.allow.bits"] == ("UINT8", [376])
    assert tensors["head.scores"] == ("FP32", [-1])


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ({"head.allow.ids": IDS, "head.allow.mask": MASK}, {}, "has both"),
        ({"head.allow.mask": MASK.astype(np.int32)}, {}, "must be BOOL"),
        ({"head.allow.bits": np.full(376, 256)}, {}, "must be UINT8"),
        ({"head.allow.bits": np.array([b"x"] * 376, object)}, {}, "must be UINT8"),
        ({"head.exclude.ids": [1]}, {}, 'lacks the input "head.exclude.lengths"'),
        ({"head.queries": np.array([b"x"] * DIM, object)}, {}, "queries must be real numbers"),
        ({"user": [1]}, {}, "has no meaning in a search"),
        ({}, {"k": "3"}, "must be set as int64_param"),
        ({}, {"top_k": 3}, 'number of results in "k"'),
        ({}, {"k": 0}, "k must be at least 1"),
        ({}, {"pooling": "sum"}, "has no meaning in this request"),
    ],
)
def test_open_inference_refuses_a_bad_search(triton_client, inputs, parameters, message):
    with pytest.raises(InferenceServerException, match=message) as caught:
        infer(triton_client, {"head.queries": QUERIES, **inputs}, **parameters)
    assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"


def test_bench_searches_a_lone_linear_and_not_its_bias():
    with Server(Settings(port=0), ragbag.load(net(), tables="head")._engine) as front:
        outcome = run_command("bench", front.address, "--top-k", 3, "--duration", 0.1, "--warmup", 0)
    assert outcome.status == 0, outcome
    assert '"head"' in outcome.stdout


def test_check_compares_a_served_bias_with_its_source(server):
    outcome = run_command(
        "check", archive(), "--tables", ",".join(TABLES), "--server", server.address, "--max-error", 1e-5
    )
    assert outcome.status == 0, outcome
    assert "head.bias" in outcome.stdout


def test_a_server_logs_that_a_search_leaves_the_bias_out(server):
    with server.client() as client:
        client.top_k("head", QUERIES)
    server.wait_for(r'WARNING \[\d+\] table "head" has a bias')


@pytest.mark.filterwarnings("default:the padding_id given")
def test_a_command_warns_in_one_line():
    outcome = run_command("check", archive(), "--padding-id", 1)
    assert outcome.stderr.startswith("Warning: the padding_id given"), outcome
    assert outcome.stderr.count("\n") == 1
