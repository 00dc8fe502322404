"""Score through a server: the same as a local model, merged and sliced."""

import asyncio
import shutil

import numpy as np
import pytest

pytest.importorskip("torch")

from support.held import HeldEngine
from support.rankers import RANKERS, RUNNABLE, export_archive
from support.scored import mixed_model, mixed_request, ranker_model
from support.served import assert_same_result, served_model
from support.server import PATIENCE, ServerProcess, wait_until

import ragbag
from ragbag import InvalidRequest, RagbagError
from ragbag.core.requests import score_request
from ragbag.server.counters import QUEUED
from ragbag.server.server import Server
from ragbag.server.settings import Settings
from ragbag.wire.limits import Limits

DIN = RANKERS["din"]


def serving(engine, **settings):
    return Server(Settings(port=0, **settings), engine)


@pytest.fixture(scope="module")
def server():
    with serving(mixed_model()._engine) as server:
        yield server


@pytest.fixture(params=["sync unary", "sync stream", "async unary", "async stream"])
def score(request, server):
    stream = request.param.endswith("stream")
    if request.param.startswith("sync"):
        with ragbag.Client(server.address, stream=stream) as client:
            yield client.score
    else:
        with asyncio.Runner() as runner:
            client = ragbag.AsyncClient(server.address, stream=stream)
            yield lambda inputs, shared=None: runner.run(client.score(inputs, shared=shared))
            runner.run(client.close())


def outcome(score, inputs, shared=None):
    try:
        return score(inputs, shared=shared)
    except RagbagError as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_served_ranker_has_the_local_description_and_bits(name):
    model, request = ranker_model(name), RANKERS[name].request(7)
    with serving(model._engine) as server, ragbag.Client(server.address) as client:
        assert client.describe() == model.describe()
        assert client.describe().graph.id_limits == model.describe().graph.id_limits
        assert (list(client.inputs.items()), client.outputs) == (list(model.inputs.items()), model.outputs)
        assert_same_result(client.score(request), model.score(request))


def test_every_client_gives_the_local_bits_for_every_form_of_input(score):
    request = mixed_request()
    shared = {"seen": [3, 0, 5], "price": 2.5, "fresh": True}
    for inputs, once in (
        (request, None),
        (mixed_request(1), None),
        (request | {"item": request["item"].astype(np.uint8), "price": [0.1, 2, 3, 1e-3]}, None),
        (request | {"seen": np.asfortranarray(request["seen"]), "price": np.float16([1, 2, 3, 4])}, None),
        (request | {"seen": request["seen"].astype(object), "item": request["item"].astype(">i4")}, None),
        ({"item": [1, 2, 3, 4], "tags": request["tags"]}, shared),
        ({"item": range(9)}, shared | {"tags": ragbag.Ragged([4, 5], lengths=[2], weights=[0.5, 2])}),
    ):
        assert_same_result(score(inputs, shared=once), mixed_model().score(inputs, shared=once))


def test_every_client_is_refused_in_the_local_words(score):
    request = mixed_request()
    changes = [
        {"item": [1, 2, 3, 40]},
        {"item": [1, 2, 3]},
        {"item": [1.5, 2, 3, 4]},
        {"item": np.uint64([1, 2, 3, 2**63])},
        {"item": ["a", "b", "c", "d"]},
        {"item": [[1], [2, 3], [], [4]]},
        {"item": None},
        {"itme": [1, 2, 3, 4]},
        {"price": [1, 2, np.nan, 4]},
        {"price": [1, 2, 1e300, 4]},
        {"price": np.ones(4, complex)},
        {"price": np.ones((4, 2))},
        {"fresh": np.array(["yes"] * 4)},
        {"tags": ragbag.KeyedRagged(["tags"], [1], lengths=[1, 1, 0, 0])},
    ]
    cases = [(request | change, None) for change in changes]
    for inputs, shared in (*cases, ({}, None), ({"item": [1]}, None), (request, {"item": 1}), ([1], None)):
        wanted = outcome(mixed_model().score, inputs, shared)
        assert isinstance(wanted, tuple), inputs
        assert outcome(score, inputs, shared) == wanted


@pytest.mark.parametrize("model", [served_model, lambda: ranker_model("unsupported")])
def test_a_model_that_cannot_score_says_why_to_a_client(model):
    with serving(model()._engine) as server, ragbag.Client(server.address) as client:
        assert (client.describe(), client.inputs) == (model().describe(), {})
        refusal = outcome(client.score, {"item": [1]})
        assert refusal == outcome(model().score, {"item": [1]})
        assert refusal[0] is InvalidRequest


@pytest.mark.parametrize(
    ("limits", "message"),
    [(Limits(max_ids=21), "22 ids.*--max-ids"), (Limits(max_reply_size=83), "84 bytes.*--max-reply-size")],
)
def test_the_limits_bound_a_score(limits, message):
    with serving(mixed_model()._engine, limits=limits) as server, ragbag.Client(server.address) as client:
        client.score(mixed_request(3))
        with pytest.raises(InvalidRequest, match=message):
            client.score(mixed_request(4))


@pytest.mark.parametrize("name", ["dlrm", "din", "listwise"])
def test_callers_share_one_execution_and_a_bad_request_fails_alone(name):
    model, ranker = ranker_model(name), RANKERS[name]
    requests = [ranker.request(rows, seed=rows, length=2 + rows % 2) for rows in range(1, 7)]
    bad = requests[0] | ({"items": [[10**6]]} if name == "dlrm" else {"item": [10**6]})
    engine = HeldEngine(model)

    async def call(server):
        clients = [ragbag.AsyncClient(server.address, stream=stream) for stream in (False, True)]
        first = asyncio.create_task(clients[0].score(requests[0]))
        await asyncio.to_thread(engine.wait_until_held)
        rest = [asyncio.create_task(clients[i % 2].score(each)) for i, each in enumerate(requests[1:])]
        with pytest.raises(InvalidRequest, match="1000000"):
            await clients[1].score(bad)
        await asyncio.to_thread(wait_until, lambda: server.counts[QUEUED] == len(requests))
        engine.release()
        results = await asyncio.gather(first, *rest)
        await asyncio.gather(*(client.close() for client in clients))
        return results

    with serving(engine) as server:
        results = asyncio.run(call(server))
    assert engine.sizes == [1, 5]
    for result, request in zip(results, requests, strict=True):
        assert_same_result(result, model.score(request))


@pytest.mark.parametrize(("name", "rows"), [("din", [20, 1, 20, 20, 20]), ("listwise", [80, 1])])
def test_a_costly_request_is_sliced_if_its_rows_are_independent(name, rows):
    model, ranker = ranker_model(name), RANKERS[name]
    large, small = score_request(ranker.request(80), None), score_request(ranker.request(1), None)
    engine = HeldEngine(model, lambda request: len(request.inputs["item"]) / 1024)
    with serving(engine, max_batch_cost=20 / 1024) as server, ragbag.Client(server.address) as client:
        pending = client._submit([large])
        engine.wait_until_held()
        pending += client._submit([small])
        wait_until(lambda: server.counts[QUEUED] == 2)
        engine.release()
        for reply, request in zip(pending, (large, small), strict=True):
            assert_same_result(reply.result(PATIENCE).result, model._execute(request))
    assert [len(request.inputs["item"]) for (request,) in engine.executions] == rows


def test_slices_of_weighted_bags_beside_shared_inputs_join_to_the_bits_of_the_whole():
    model, request, shared = mixed_model(), mixed_request(100), {"seen": [3, 0, 5]}
    del request["seen"]
    engine = HeldEngine(model, lambda request: len(request.inputs["item"]) / 1000).release()
    with serving(engine, max_batch_cost=0.03) as server, ragbag.Client(server.address) as client:
        assert_same_result(client.score(request, shared=shared), model.score(request, shared=shared))
    assert len(engine.executions) >= 4


def test_workers_score_count_and_reload_the_whole_model(tmp_path):
    source, request = shutil.copy(DIN.archive, tmp_path / "din.pt2"), DIN.request(300)
    with (
        ServerProcess(source, "--workers", 2, "--metrics-port", 0, "--max-batch-cost", 1e-4) as server,
        server.client(stream=True) as client,
    ):
        assert 'score takes "user", "item", "history", and gives "output"' in server.output
        assert "assumed" not in server.output
        for _ in range(10):
            assert_same_result(client.score(request), ranker_model("din").score(request))
        with pytest.raises(InvalidRequest):
            client.score({"item": [1]})
        assert server.metric("ragbag_requests_total", method="score", status="OK") == 10
        assert server.metric("ragbag_requests_total", method="score", status="INVALID_ARGUMENT") == 1
        assert server.metric("ragbag_request_seconds_count", method="score") == 10

        export_archive(DIN.build(seed=1), DIN.example, source)
        assert server.reload().startswith("reloaded")
        retrained = ragbag.load(source).score(request)
        assert not np.array_equal(retrained["output"], ranker_model("din").score(request)["output"])
        for _ in range(10):
            assert_same_result(client.score(request), retrained)
        assert "cannot merge" not in server.output

        shutil.copy(RANKERS["listwise"].archive, source)
        server.reload()
        assert "cannot merge" in server.output
        assert ranker_model("listwise").describe().graph.runs_alone in server.output
        assert 'input "history" of score is gone' in server.output


def test_the_start_up_log_names_every_unsupported_operator_and_the_tables_serve():
    with ServerProcess(RANKERS["unsupported"].archive) as server, server.client() as client:
        assert all(word in server.output for word in ("cannot score", "fft_fft", "mixer", "lgamma"))
        assert client.lookup({"item": [1]})["item"].shape == (1, 8)
