"""The native backend against torch, FBGEMM and the reference backend."""

import numpy as np
import pytest
import torch
from support.bags import T, model_of

import ragbag
from ragbag import Feature, InvalidRequest, Ragged
from ragbag.core.description import DTYPES
from ragbag.core.requests import lookup_request, top_k_request


def draw(rng, rows, batch=9, weighted=False):
    lengths = rng.integers(0, 7, batch)
    ids = rng.integers(rows, size=lengths.sum())
    return Ragged(ids, lengths=lengths, weights=rng.random(len(ids)) if weighted else None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
@pytest.mark.parametrize("padding", [None, 2, -1])
def test_native_matches_torch_on_the_stored_rows(isa, dtype, mode, weighted, padding):
    rng = np.random.default_rng(0)
    features = {"f": Feature("t", pooling=mode, padding_id=padding)}
    model = model_of({"t": rng.normal(size=(6, 37))}, dtype, features)
    bags = draw(rng, 6, weighted=weighted)
    expected = torch.nn.functional.embedding_bag(
        torch.from_numpy(bags.values),
        torch.from_numpy(model.lookup({"t": range(6)})["t"]),
        torch.from_numpy(np.cumsum(bags.lengths) - bags.lengths),
        mode=mode,
        per_sample_weights=torch.from_numpy(bags.weights) if weighted else None,
        padding_idx=padding,
    )
    np.testing.assert_allclose(model.lookup({"f": bags})["f"], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("backend", ["reference", "fbgemm"])
@pytest.mark.parametrize("pooling", ["sum", "mean", "none", None])
def test_other_backends_serve_the_same_bags(backend, pooling):
    rng = np.random.default_rng(1)
    source = {dtype: rng.normal(size=(20, 8 * (i + 1))) for i, dtype in enumerate(DTYPES)}
    features = {"shared": Feature("int4", pooling="none", padding_id=3)}
    options = {"dtype": {dtype: dtype for dtype in DTYPES}, "features": features}
    request = {name: draw(rng, 23, weighted=i % 2) for i, name in enumerate([*DTYPES, "shared"])}
    native, other = (ragbag.load(source, backend=name, **options) for name in ("native", backend))
    for bags in (request, {"int8": []}, {"int8": [[]], "shared": [[]]}):
        expected = native.lookup(bags, pooling=pooling, out_of_range="skip")
        actual = other.lookup(bags, pooling=pooling, out_of_range="skip")
        assert list(actual) == list(expected)
        for name in bags:
            # FBGEMM rounds an int8 row's scale and bias to fp16.
            tolerance = 1e-2 if (backend, name) == ("fbgemm", "int8") else 1e-5
            np.testing.assert_allclose(actual[name], expected[name], atol=tolerance, strict=True)
    with pytest.raises(InvalidRequest, match=r'table "int8": id 20 at position 0'):
        other.lookup({"int8": [20]})


def test_the_reference_has_max_pooling():
    out = model_of({"t": -T}, backend="reference").lookup({"t": [[1, 2], [], [3]]}, pooling="max")
    assert out["t"].tolist() == [[-2, -20], [0, 0], [-4, -40]]


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_reference_encodes_and_searches_like_native(dtype):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(8, 12, num_layers=2, bidirectional=True, proj_size=5)
    module = torch.nn.ModuleDict({"item": torch.nn.Embedding(30, 8, padding_idx=0), "rnn": lstm})
    native, other = (ragbag.load(module, dtype=dtype, backend=name) for name in ("native", "reference"))
    a, b = (
        m.encode("rnn", [[3, 1, 4], [], [5]], table="item", return_sequences=True) for m in (native, other)
    )
    for part in ("h", "c", "output"):
        tolerance = 1e-5 if dtype == "fp32" else 2e-2
        np.testing.assert_allclose(getattr(b, part), getattr(a, part), atol=tolerance, strict=True)
    queries = torch.randn(2, 8)
    for metric in ("dot", "cosine"):
        a, b = (m.top_k("item", queries, k=40, metric=metric, exclude=[[1, 2], []]) for m in (native, other))
        assert (b.ids.tolist(), b.lengths.tolist()) == (a.ids.tolist(), [27, 29])
        np.testing.assert_allclose(b.scores, a.scores, atol=1e-5)


def test_backends_mix_by_operator_within_one_batch():
    engine = model_of({"t": np.hstack([T, T])}, backend={"lookup": "fbgemm", "top_k": "reference"})._engine
    search = top_k_request("t", [1, 0, 0, 0], 1, "dot", None)
    requests = [lookup_request({"t": [0]}, None, "error"), search, lookup_request({"t": [1]}, None, "error")]
    first, best, second = engine.run([engine.prepare(request) for request in requests])
    assert (first["t"][0, 0], best.ids.tolist(), second["t"][0, 0]) == (1, [3], 2)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (np.ones((2, 7)), {"backend": "fbgemm"}, "multiple of"),
        (np.ones((2, 8)), {"backend": "fbgemm", "pooling": "max"}, 'no "max"'),
        (np.array([[0.0] * 8, [1e6] * 8]), {"backend": "fbgemm"}, "row 1"),
        (np.arange(16.0).reshape(2, 8) * 1e-9, {"backend": "fbgemm"}, "fp16"),
        (np.ones((2, 8)), {"backend": {"encode": "fbgemm"}}, "cannot run encode"),
        (np.ones((2, 8)), {"backend": {"bags": "native"}}, "lookup, encode, top_k"),
        (np.ones((2, 8)), {"backend": "cuda"}, "native, fbgemm, reference"),
    ],
)
def test_what_a_backend_cannot_do_is_refused_at_load(table, options, message):
    with pytest.raises(InvalidRequest, match=message):
        ragbag.load({"t": table}, **options)


def test_fbgemm_refuses_a_request_for_max():
    with pytest.raises(InvalidRequest, match='no "max"'):
        ragbag.load({"t": np.ones((2, 8))}, backend="fbgemm").lookup({"t": [0]}, pooling="max")
