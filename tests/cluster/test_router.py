"""The router gives a Model's answers and a Model's errors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("grpc")

from support.lstms import assert_same_bits, gru_arrays, lstm_arrays, named, uniform
from support.shards import Shards, T, save

import ragbag
from ragbag import Feature, KeyedRagged, Ragged
from ragbag.cluster.report import plan_report
from ragbag.core.requests import encode_request, lookup_request, top_k_request
from ragbag.loading.options import LoadOptions
from ragbag.server.server import Server
from ragbag.server.settings import Settings

# The features of the table that three shards split, and those of whole tables.
SPLIT = {"item": 90, "tied": 90, "seen": 90, "clicked": 90}
WHOLE = {"user": 7, "genre": 5, "liked": 5}
ROWS = SPLIT | WHOLE


@pytest.fixture(scope="module", params=["fp32", "int4"])
def path(request, tmp_path_factory):
    item = uniform(1, (90, 8)) - 1  # negative throughout, so that a stray zero would win a max
    item[[10, 50, 80]] = item[0]  # ties across shards
    arrays = {"item.weight": item, "tied.weight": item, "user.weight": uniform(2, (7, 3))}
    arrays |= {"genre.weight": uniform(3, (5, 8))}
    for name, shape in (("rnn", {"layers": 2, "projection": 3}), ("both", {"bidirectional": True})):
        arrays |= {f"{name}.{key}": array for key, array in lstm_arrays(8, 6, **shape).items()}
    arrays |= named("gru", gru_arrays(8, 5, layers=2))
    features = {
        "seen": Feature("item", pooling="mean", padding_id=0),
        "clicked": Feature("tied", pooling="max", padding_id=50),
        "liked": Feature("genre", pooling="mean", padding_id=2),
    }
    return save(
        tmp_path_factory.mktemp("router") / "model.ragbag", arrays, dtype=request.param, features=features
    )


@pytest.fixture(scope="module")
def model(path):
    return ragbag.load(path)


@pytest.fixture(scope="module")
def shards(path):
    with Shards(path, 3) as shards:
        yield shards


@pytest.fixture(scope="module")
def router(shards):
    return shards.router


def same_bits(got, wanted):
    assert (got.shape, got.dtype, got.tobytes()) == (wanted.shape, wanted.dtype, wanted.tobytes())


def ids_of(rows, margin=0):
    return st.lists(st.integers(-margin, rows - 1 + margin) | st.sampled_from([0, 2, 50 % rows]), max_size=8)


def test_a_mean_over_a_split_table_is_not_a_sum_of_means(tmp_path):
    with Shards(save(tmp_path / "T.ragbag", {"T": T}, dtype="fp32"), 2) as shards:
        assert [engine.description.tables["T"].rows for engine in shards.engines.values()] == [2, 2]
        same_bits(shards.router.lookup({"T": [[0, 1, 3]]}, pooling="mean")["T"], np.float32([[7, 70]]) / 3)


def test_the_router_describes_the_whole_model(router, model):
    assert router.describe() == model.describe()
    assert router.describe().placement == "shards"


def test_shards_hold_what_inspect_shows_and_tied_tables_once(shards, path):
    options = LoadOptions()
    report = plan_report(options.read(path), options.choices, 3)
    for entry, engine in zip(report, shards.engines.values(), strict=True):
        held = {name: table.rows for name, table in engine.description.tables.items()}
        assert held.pop("tied") == held["item"] < 90
        assert held == {piece["table"]: piece["stop"] - piece["start"] for piece in entry["pieces"]}
    assert {piece["table"] for entry in report for piece in entry["pieces"] if piece["whole"]} == {
        "user",
        "genre",
    }


def test_a_shard_reads_only_its_own_rows(tmp_path):
    tables = {"first": np.full((64, 64), 1, np.float32), "second": np.full((64, 64), 2, np.float32)}
    with Shards(path := save(tmp_path / "two.ragbag", tables, dtype="fp32"), 2) as shards:
        first, second = shards.router.specs
    path.write_bytes(path.read_bytes().replace(tables["second"].tobytes(), bytes(64 * 64 * 4)))
    assert list(first.load().description.tables) == ["first"]
    with pytest.raises(ragbag.CheckpointError, match="checksum"):
        second.load()


@settings(max_examples=120)
@given(data=st.data(), batch=st.integers(0, 4), skip=st.booleans())
def test_lookups_match_one_process(router, model, data, batch, skip):
    features, pooling = {}, {}
    for key in data.draw(st.lists(st.sampled_from(list(ROWS)), min_size=1, unique=True)):
        bags = data.draw(st.lists(ids_of(ROWS[key], 3 * skip), min_size=batch, max_size=batch))
        if mode := data.draw(st.sampled_from([None, "sum", "mean", "max", "none"])):
            pooling[key] = mode
        ids = np.array([i for bag in bags for i in bag], data.draw(st.sampled_from([np.int32, np.int64])))
        weighted = (mode or model.features[key].pooling) != "max" and data.draw(st.booleans())
        weights = uniform(len(ids), (len(ids),)) if weighted else None
        features[key] = Ragged(ids, lengths=list(map(len, bags)), weights=weights)
    options = {"pooling": pooling, "out_of_range": "skip" if skip else "error"}
    got, wanted = router.lookup(features, **options), model.lookup(features, **options)
    assert (list(got), got.revision) == (list(wanted), wanted.revision)
    for key in wanted:
        if key in SPLIT and pooling.get(key, model.features[key].pooling) in ("sum", "mean"):
            np.testing.assert_allclose(got[key], wanted[key], rtol=0, atol=4e-6, strict=True)
        else:
            same_bits(got[key], wanted[key])


@settings(max_examples=120)
@given(data=st.data(), table=st.sampled_from(["item", "seen", "clicked", "genre", "liked", None]))
def test_encodes_have_the_same_bits(router, model, data, table):
    skip = data.draw(st.booleans())
    sequences = data.draw(st.lists(ids_of(ROWS.get(table, 5), 30 * skip), max_size=3))
    if table is None:
        sequences = [uniform(len(ids), (len(ids), 8)) for ids in sequences]
    name = data.draw(st.sampled_from(["rnn", "both", "gru"]))
    options = {"table": table, "out_of_range": "skip" if skip else "error"}
    if name != "both" and data.draw(st.booleans()):
        options["initial"] = model.encode(name, sequences, **options)
    options["return_sequences"] = data.draw(st.booleans())
    got, wanted = router.encode(name, sequences, **options), model.encode(name, sequences, **options)
    assert (got.revision, got.reduce_range) == (wanted.revision, wanted.reduce_range)
    assert_same_bits(got, wanted)


@settings(max_examples=120)
@given(data=st.data(), table=st.sampled_from(["item", "seen", "clicked", "liked"]), count=st.integers(0, 3))
def test_searches_have_the_same_rows_and_bits(router, model, data, table, count):
    queries = uniform(data.draw(st.integers(0, 99)), (count, 8)) * data.draw(st.sampled_from([1, 1, 0]))
    options = {
        "k": data.draw(st.sampled_from([1, 3, 40, 1000])),
        "metric": data.draw(st.sampled_from(["dot", "cosine"])),
        "exclude": data.draw(st.none() | st.lists(ids_of(ROWS[table]), min_size=count, max_size=count)),
    }
    got, wanted = router.top_k(table, queries, **options), model.top_k(table, queries, **options)
    assert got.revision == wanted.revision
    for part in ("ids", "scores", "lengths"):
        same_bits(getattr(got, part), getattr(wanted, part))


BAD_CALLS = [
    lambda m: m.lookup({"user": [1], "seen": [90]}),
    lambda m: m.lookup({"item": [[]], "user": [7]}),
    lambda m: m.lookup({"item": [[3, -1]]}),
    lambda m: m.lookup({"itme": [1]}),
    lambda m: m.lookup({"clicked": Ragged([1], lengths=[1], weights=[1])}),
    lambda m: m.lookup({"item": Ragged([1], lengths=[1], weights=[np.nan])}, out_of_range="skip"),
    lambda m: m.lookup(KeyedRagged(["item", "user"], [1, 2], lengths=[3, -1])),
    lambda m: m.lookup(KeyedRagged(["item", "item"], [1, 2], lengths=[1, 1])),
    lambda m: m.encode("rnn", [[90]], table="item"),
    lambda m: m.encode("rnn", [[1]], table="user"),
    lambda m: m.encode("gru", [[1]], table="item", initial=(np.zeros((2, 1, 5)),) * 2),
    lambda m: m.encode("rnn", np.full((1, 1, 8), np.inf)),
    lambda m: m.top_k("item", np.ones(3)),
    lambda m: m.top_k("item", np.ones(8), exclude=[[90]]),
    lambda m: m.top_k("item", np.full(8, -3e38)),
]


@pytest.mark.parametrize("call", BAD_CALLS)
def test_errors_read_as_a_models_do(router, model, call):
    errors = []
    for recommender in (model, router):
        with pytest.raises(ragbag.RagbagError) as caught:
            call(recommender)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def test_a_batch_is_one_message_to_each_shard_and_shards_pool(shards, model):
    router, everywhere = shards.router, [[1, 2, 45, 46, 88, 89]]
    requests = [
        lookup_request({"seen": everywhere, "user": [3]}, None, "error"),
        encode_request("rnn", everywhere, "item", None, True),
        top_k_request("item", np.ones(8), 5, "dot", None),
        lookup_request({"item": everywhere}, "none", "error"),
    ]
    jobs = [router.prepare(request) for request in requests]
    assert [job.reply_bytes for job in jobs] == [model._engine.prepare(r).reply_bytes for r in requests]
    for engine in shards.engines.values():
        engine.batches.clear()
    assert {result.revision for result in router.run(jobs)} == {model.revision}
    for engine in shards.engines.values():
        (batch,) = engine.batches
        assert len(batch) == 4
        assert (batch[0].pooling if isinstance(batch[0].pooling, str) else batch[0].pooling[0]) == "sum"


def test_a_client_sees_no_difference_even_when_its_request_is_sliced(router):
    bags = {"seen": np.arange(600).reshape(30, 20) % 90, "user": np.arange(30) % 7}
    with (
        Server(Settings(port=0, max_batch_cost=3e-6), router) as front,
        ragbag.Client(front.address) as client,
    ):
        assert client.describe() == router.describe()
        same_bits(client.lookup(bags).matrix, router.lookup(bags).matrix)
        for name in ("rnn", "gru"):
            assert_same_bits(
                *(side.encode(name, bags["seen"][:2], table="item") for side in (client, router))
            )


@pytest.mark.parametrize("reduce_range", [False, True])
def test_every_shard_uses_the_routers_reduce_range(path, reduce_range):
    with Shards(path, 1, reduce_range=reduce_range) as shards:
        got = shards.router.encode("rnn", [[1, 2]], table="item")
    same_bits(got.h, ragbag.load(path, reduce_range=reduce_range).encode("rnn", [[1, 2]], table="item").h)
    assert got.reduce_range is reduce_range
