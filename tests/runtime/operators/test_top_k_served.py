"""top_k through a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.searches import assert_same_answer

import ragbag

pytest.importorskip("grpc")

ROWS = np.random.default_rng(0).standard_normal((5000, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    features = {"padded": ragbag.Feature("item", padding_id=0)}
    return ragbag.load({"item.weight": ROWS}, features=features)


@pytest.fixture(scope="module")
def client(model, tmp_path_factory):
    from support.server import ServerProcess

    path = tmp_path_factory.mktemp("top_k") / "model.ragbag"
    model.save(path)
    with ServerProcess(path) as server, server.client(timeout=60) as client:
        yield client


def test_concurrent_callers_get_the_bits_of_the_local_model(model, client):
    def ask(recommender, i):
        count = i % 4
        exclude = [[i + j, 7] for j in range(count)] if i % 2 else None
        options = {"k": [1, 10, 6000][i % 3], "metric": "cosine" if i % 5 < 2 else "dot", "exclude": exclude}
        return recommender.top_k("item", ROWS[i : i + count], **options)

    with ThreadPoolExecutor(8) as callers:
        answers = list(callers.map(lambda i: ask(client, i), range(60)))
    for i, answer in enumerate(answers):
        assert_same_answer(answer, ask(model, i))
        assert answer.revision == model.revision


def test_the_padding_id_is_left_out(client):
    assert client.top_k("item", ROWS[0], k=1, metric="cosine").ids.tolist() == [0]
    assert 0 not in client.top_k("padded", ROWS[0], k=5000).ids


@pytest.mark.parametrize(
    ("table", "query", "options"),
    [
        ("items", ROWS[0], {}),
        ("item", ROWS[0, :3], {}),
        ("item", ROWS[0], {"k": 0}),
        ("item", ROWS[0], {"k": -1}),
        ("item", ROWS[0], {"k": 2**70}),
        ("item", ROWS[0], {"exclude": [[5000]]}),
        ("item", np.full(16, np.nan), {}),
        ("item", np.full(16, 3e38), {}),
    ],
)
def test_refusals_are_those_of_the_local_model(model, client, table, query, options):
    with pytest.raises(ragbag.RagbagError) as local:
        model.top_k(table, query, **options)
    with pytest.raises(type(local.value)) as remote:
        client.top_k(table, query, **options)
    assert str(local.value) in str(remote.value)
    assert client.top_k("item", ROWS[1], k=2**40).lengths.tolist() == [5000]
