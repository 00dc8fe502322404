"""Loads that share one set of options, and one machine's memory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.scored import mixed_model

import ragbag
from ragbag.loading import memory
from ragbag.loading.narrowing import narrowed, require_all_used
from ragbag.loading.options import LoadOptions


@pytest.fixture
def sources(tmp_path):
    """Both have a table "item"."""
    paths = tmp_path / "shop.safetensors", tmp_path / "news.ragbag"
    save_file({f"net.{name}.weight": np.ones((3, 4), np.float32) for name in ("item", "buyer")}, paths[0])
    ragbag.load({name: np.ones((3, 4)) for name in ("item", "reader")}, dtype="fp32").save(paths[1])
    return paths


def loaded(sources, **given):
    options = LoadOptions(**given)
    shares = [narrowed(options, source) for source in sources]
    require_all_used(options, shares)
    return [share.load(source).describe() for share, source in zip(shares, sources, strict=True)]


def test_a_pattern_applies_to_each_source_that_it_matches(sources, tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps(["x", "y", "z"]))
    shop, news = loaded(
        sources,
        root="net",
        dtype={"item": "fp16", "buy*": "int4"},
        features={"seen": ragbag.Feature("reader")},
        pooling={"seen": "max", "buyer": "mean"},
        padding_id={"reader": 1},
        keys={"buyer": keys},
        unknown_id=2,
    )
    assert {name: table.dtype for name, table in shop.tables.items()} == {"item": "fp16", "buyer": "int4"}
    assert {name: table.dtype for name, table in news.tables.items()} == {"item": "fp16", "reader": "fp32"}
    assert shop.features["buyer"].pooling == "mean"
    assert news.features["seen"] == ragbag.Feature("reader", pooling="max", padding_id=1)
    assert (shop.keys["buyer"].unknown_id, news.keys) == (2, {})
    assert narrowed(LoadOptions(keys={"buyer": keys}), sources[1]).key_files == []


def test_a_source_that_no_chosen_table_is_in_keeps_its_own(sources):
    shop, news = loaded(sources, tables=["buyer"])
    assert (len(shop.tables), len(news.tables)) == (1, 2)


def test_dense_passes_over_a_source_without_a_graph(sources, tmp_path):
    mixed_model().save(tmp_path / "graph.ragbag")
    shares = [
        narrowed(LoadOptions(dense="int8"), source) for source in (sources[0], tmp_path / "graph.ragbag")
    ]
    assert [share.dense for share in shares] == [None, {"*": "int8"}]


@pytest.mark.parametrize(
    "given",
    [
        {"root": "nte"},
        {"tables": ["item", "nte"]},
        {"layout": {"nte": "int8:4"}},
        {"dtype": {"nte": "int4"}},
        {"dense": {"nte": "int8"}},
        {"features": {"nte": ragbag.Feature("missing")}},
        {"pooling": {"nte": "max"}},
        {"padding_id": {"nte": 0}},
        {"keys": {"nte": "keys.json"}},
        {"unknown_id": {"nte": 0}},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_pattern_that_matches_no_source_is_refused(sources, given):
    flag = next(iter(given)).replace("_", "-")
    with pytest.raises(ragbag.NotFound, match=f'--{flag}: "nte" matches nothing in any'):
        loaded(sources, **given)


def test_keys_must_name_their_table(sources):
    with pytest.raises(ragbag.InvalidRequest, match="must name its table"):
        loaded(sources, keys="keys.json")


def test_a_load_waits_for_another_only_if_memory_cannot_hold_both(monkeypatch):
    room, has_claimed, may_end = [1000], threading.Event(), threading.Event()
    monkeypatch.setattr(memory, "available_memory", lambda: room[0])

    def load(nbytes, is_slow=False):
        with memory.beside_other_loads():
            fits = memory.claim_memory(nbytes)
            if is_slow:
                has_claimed.set()
                may_end.wait(60)
            return fits

    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(load, 700, is_slow=True)
        has_claimed.wait(60)
        room[0] = 650  # it has filled half, which must not count twice
        assert load(200)
        large = threads.submit(load, 500)
        assert not wait([large], 0.1).done
        room[0] = 1000  # the revision that it replaced is freed
        may_end.set()
        assert [slow.result(), large.result(), load(950)] == [True, True, False]
