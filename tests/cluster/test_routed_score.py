"""The router runs the graph on rows that it fetches from shards."""

import gc
import weakref

import numpy as np
import pytest

pytest.importorskip("torch")

from support.rankers import RANKERS, RUNNABLE
from support.scored import mixed_model, mixed_request, ranker_model
from support.served import assert_same_result
from support.shards import Shards

import ragbag
from ragbag import InvalidRequest, Unavailable
from ragbag.cluster.links import Replica
from ragbag.cluster.router import Router
from ragbag.cluster.serving import front_settings
from ragbag.core.requests import lookup_request, score_request
from ragbag.formats.bundle import open_bundle
from ragbag.runtime.options import RunOptions
from ragbag.server.server import Server
from ragbag.server.settings import Settings


@pytest.fixture
def bundle(tmp_path):
    def save(model):
        model.save(tmp_path / "model.ragbag")
        return tmp_path / "model.ragbag"

    return save


def split_tables(cluster):
    return {name for name, pieces in cluster.router.specs[0].plan.pieces.items() if len(pieces) > 1}


@pytest.mark.parametrize("name", RUNNABLE)
def test_whole_tables_give_the_bits_of_one_process(name, bundle):
    model, request = ranker_model(name), RANKERS[name].request(9)
    with Shards(bundle(model), 1) as cluster:
        assert cluster.router.describe() == model.describe()
        assert_same_result(cluster.router.score(request), model.score(request))


@pytest.mark.filterwarnings("ignore:the padding_id given")
def test_tied_tables_repeated_lookups_and_a_padding_row_take_one_message_a_shard(bundle, monkeypatch):
    model = ragbag.load(bundle(mixed_model()), padding_id={"item": 0})
    request, sent, send = mixed_request(9), [], Replica.submit
    assert (model.features["item"].padding_id, request["item"][0]) == (0, 0)
    monkeypatch.setattr(Replica, "submit", lambda to, *each: sent.append(to.address) or send(to, *each))
    with Shards(bundle(model), 2) as cluster:
        assert not split_tables(cluster)
        assert_same_result(cluster.router.score(request), model.score(request))
        assert sorted(sent) == sorted(server.address for server in cluster.servers.values())


@pytest.mark.parametrize("name", ["mixed", "dlrm"])
def test_sums_over_split_tables_differ_only_by_rounding(name, bundle):
    model = mixed_model() if name == "mixed" else ranker_model(name)
    request = mixed_request(30) if name == "mixed" else RANKERS[name].request(30)
    with Shards(bundle(model), 7) as cluster:
        assert split_tables(cluster) == set(model.tables)
        got = cluster.router.score(request)
    for output, wanted in model.score(request).items():
        np.testing.assert_allclose(got[output], wanted, rtol=1e-5, atol=1e-5)


def test_single_rows_of_split_tables_keep_their_bits_through_a_front_server_that_slices(bundle):
    model, request = ranker_model("din"), RANKERS["din"].request(50)
    shared = {"user": 3, "history": [5, 119, 0]}
    budget = model._engine.prepare(score_request(request, None)).cost / 3
    with (
        Shards(bundle(model), 3, threads=1) as cluster,
        Server(front_settings(Settings(port=0, max_batch_cost=budget)), cluster.router) as front,
        ragbag.Client(front.address) as client,
    ):
        assert "item" in split_tables(cluster)
        assert_same_result(client.score(request), model.score(request))
        assert len(cluster.engines[0, 0].batches) > 1
        candidates = {"item": request["item"]}
        assert_same_result(client.score(candidates, shared=shared), model.score(candidates, shared=shared))


def test_scores_merge_beside_lookups_and_a_bad_one_reaches_no_shard(bundle):
    model, ranker = ranker_model("two_tower"), RANKERS["two_tower"]
    requests = [score_request(ranker.request(rows, seed=rows), None) for rows in (1, 2, 3)]
    requests.insert(1, lookup_request({"item": [3]}, None, "error"))
    with Shards(bundle(model), 1) as cluster:
        router = cluster.router
        for got, request in zip(router.run(list(map(router.prepare, requests))), requests, strict=True):
            assert_same_result(got, model._execute(request))
        refusals = []
        for each in (router, model):
            with pytest.raises(InvalidRequest) as refusal:
                each.score({"user": [1], "item": [10**6]})
            refusals.append(str(refusal.value))
        assert refusals[0] == refusals[1]
        fetched = [request for batch in cluster.engines[0, 0].batches for request in batch]
    assert [request.bags.batch_size for request in fetched] == [1, 6]


def test_a_dead_shard_makes_a_score_unavailable_until_it_is_back(bundle):
    model, request = mixed_model(), mixed_request()
    with Shards(bundle(model), 2) as cluster:
        cluster.servers[1, 0].stop()
        with pytest.raises(Unavailable, match="needs shard 1, which is down"):
            cluster.router.score(request)
        cluster.start(1)
        assert_same_result(cluster.router.score(request), model.score(request))


def test_a_router_with_a_graph_is_freed_without_the_collector(bundle):
    """Its shards stop when it is freed."""
    path = bundle(mixed_model())
    gc.disable()
    try:
        router = weakref.ref(Router(open_bundle(path), 2, RunOptions()))
        assert router() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:The bundle has no graph")
def test_a_graph_that_cannot_run_leaves_the_sharded_tables(bundle):
    with Shards(bundle(ranker_model("unsupported")), 2) as cluster:
        assert cluster.router.lookup({"item": [1]})["item"].shape == (1, 8)
        with pytest.raises(InvalidRequest, match="fft_fft"):
            cluster.router.score({"user": [1], "item": [1]})
