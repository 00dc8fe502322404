import numpy as np
import pytest
from support.searches import assert_same_answer, brute_force

import ragbag
from ragbag.core.description import DTYPES
from ragbag.core.requests import top_k_request
from ragbag.runtime.operators import top_k

T = np.array([[1, 10], [2, 20], [3, 30], [4, 40]], np.float32)
ITEMS = np.random.default_rng(0).standard_normal((3000, 24)).astype(np.float32)
QUERIES = np.random.default_rng(1).standard_normal((7, 24)).astype(np.float32)


def load(rows=T, dtype="fp32", **options):
    return ragbag.load({"t.weight": np.asarray(rows, np.float32)}, dtype=dtype, **options)


def test_best_rows_come_first():
    model = load()
    best = model.top_k("t", [[1, 1], [-1, 0]], k=2)
    assert best.ids.tolist() == [3, 2, 0, 1]
    assert best.scores.tolist() == [44, 33, -1, -2]
    assert best.lengths.tolist() == [2, 2]
    assert best.revision == model.revision


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_agrees_with_torch_on_the_rows_that_lookup_returns(dtype, metric):
    torch = pytest.importorskip("torch")
    model = load(ITEMS, dtype)
    rows = torch.from_numpy(model.lookup({"t": np.arange(len(ITEMS))})["t"]).double()
    queries = torch.from_numpy(QUERIES).double()
    best = model.top_k("t", queries, metric=metric)
    if metric == "cosine":
        rows, queries = torch.nn.functional.normalize(rows), torch.nn.functional.normalize(queries)
    wanted = (queries @ rows.T).topk(10)
    np.testing.assert_array_equal(best.ids, wanted.indices.flatten())
    np.testing.assert_allclose(best.scores, wanted.values.flatten(), rtol=2**-23)


def test_ties_go_to_the_lower_row():
    assert load([[1], [2], [1], [2], [2]]).top_k("t", [1], k=4).ids.tolist() == [1, 3, 4, 0]


@pytest.mark.parametrize("k", [5, 2**63 - 1])
def test_k_past_the_rows_gives_them_all(k):
    best = load().top_k("t", [[1, 0], [1, 0]], k=k, exclude=[[], [3, 3, 1]])
    assert (best.ids.tolist(), best.lengths.tolist()) == ([3, 2, 1, 0, 2, 0], [4, 2])


def test_a_zero_vector_has_cosine_zero():
    best = load([[-1, 0], [0, 0], [2, 0]]).top_k("t", [[5, 0], [0, 0]], metric="cosine")
    assert (best.ids.tolist(), best.scores.tolist()) == ([2, 1, 0, 0, 1, 2], [1, 0, -1, 0, 0, 0])


def test_a_features_padding_id_is_never_returned():
    model = load(features={"padded": ragbag.Feature("t", padding_id=3)})
    assert model.top_k("padded", [1, 1]).ids.tolist() == [2, 1, 0]
    assert model.top_k("t", [1, 1]).ids.tolist() == [3, 2, 1, 0]


def test_a_score_past_float32_is_refused_only_if_it_would_be_returned():
    model = load([[1, 0], [3e38, 3e38], [3e38, -3e38]])
    with pytest.raises(
        ragbag.InvalidRequest, match=r'table "t": the score of row 1 for query 1 is too large'
    ):
        model.top_k("t", [[0, 0], [2, 2]], k=2)
    assert model.top_k("t", [2, 2], exclude=[[1]]).scores.tolist() == [2, 0]
    assert model.top_k("t", [-2, -2], k=2).ids.tolist() == [2, 0]
    assert model.top_k("t", [3e38, 3e38], k=1, metric="cosine").scores.tolist() == [1]


@pytest.mark.parametrize("queries", [[], np.empty((0, 2))])
def test_no_queries_give_an_empty_answer(queries):
    best = load().top_k("t", queries)
    assert len(best.ids) == len(best.scores) == len(best.lengths) == 0


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        ([1, 2, 3], {}, "has dim 2, but the queries are 3 wide"),
        ([1, np.nan], {}, "not a finite float32"),
        ([1, 2], {"k": 0}, "k must be at least 1"),
        ([1, 2], {"metric": "l2"}, "must be one of dot, cosine"),
        ([1, 2], {"exclude": [[4]]}, "id 4 at position 0 is out of range"),
        ([1, 2], {"exclude": [[0], [1]]}, "2 lists for 1 queries"),
    ],
)
def test_bad_requests_are_refused(queries, options, message):
    with pytest.raises(ragbag.InvalidRequest, match=message):
        load().top_k("t", queries, **options)


def test_jobs_on_one_table_share_a_scan_and_fail_alone(monkeypatch):
    engine = ragbag.load({"a.weight": ITEMS, "b.weight": T})._engine
    requests = [
        top_k_request("a", QUERIES, 3, "dot", None),
        top_k_request("b", [1, 1], 2, "dot", None),
        top_k_request("a", np.full(24, 3e38), 1, "dot", None),
        top_k_request("a", QUERIES[:2], 50, "cosine", [[5, 6], []]),
    ]
    alone = {i: engine.execute(requests[i]) for i in (0, 1, 3)}
    scans, search_table = [], top_k.search_table
    monkeypatch.setattr(top_k, "search_table", lambda *a: scans.append(len(a[1])) or search_table(*a))
    answers = engine.run([engine.prepare(request) for request in requests])
    assert scans == [3, 1]
    assert isinstance(answers[2], ragbag.InvalidRequest)
    for i, wanted in alone.items():
        assert_same_answer(answers[i], wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_rows_score_does_not_depend_on_the_other_rows(dtype):
    whole = load(ITEMS, dtype).top_k("t", QUERIES, exclude=[range(1234)] * len(QUERIES))
    shard = load(ITEMS[1234:], dtype).top_k("t", QUERIES)
    assert_same_answer((shard.ids + 1234, shard.scores, shard.lengths), whole)


def test_flushing_subnormals_in_the_caller_changes_nothing():
    torch = pytest.importorskip("torch")
    rows = ITEMS[:200] * np.float32(1e-40)
    model, wanted = load(rows), brute_force(rows, QUERIES, 10)
    torch.set_flush_denormal(True)
    try:
        best = model.top_k("t", QUERIES)
    finally:
        torch.set_flush_denormal(False)
    assert_same_answer(best, wanted)
