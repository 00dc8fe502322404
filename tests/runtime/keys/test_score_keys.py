"""Keys, and ids that are out of range, on their way into a graph."""

import re

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from support.in_process import run_command
from support.keyed_ranker import (
    ITEMS,
    KEYS,
    ROWS,
    TAGS,
    USERS,
    arguments,
    exported,
    in_keys,
    in_rows,
    ranker,
)

import ragbag
from ragbag import InvalidRequest, Ragged
from ragbag.core.requests import score_request
from ragbag.runtime.slicing import SlicedRun

IN_ROWS = in_rows()
IN_KEYS = in_keys(IN_ROWS)
WEIGHTS = IN_ROWS["tags"].weights


def score(request, *, keyed=True, **options):
    return ranker(keyed=keyed).score(request, **options)["output"].tolist()


def test_keys_give_torch_s_answer_for_their_rows():
    np.testing.assert_allclose(score(IN_KEYS), exported()[0](*arguments(IN_ROWS)).detach(), atol=1e-5)
    assert {name: info.keys for name, info in ranker(keyed=True).inputs.items()} == {
        "user": ("user",),
        "item": ("item", "first_order"),
        "seen": ("item",),
        "fields": ("shop", "item"),
        "tags": ("tag",),
    }


@pytest.mark.parametrize(
    "changes",
    [
        {"user": np.array(IN_KEYS["user"], np.uint64), "item": np.array(IN_KEYS["item"])},
        {"user": list(map(str, IN_KEYS["user"])), "item": np.array(IN_KEYS["item"], object)},
        {"seen": np.array(IN_KEYS["seen"], np.dtypes.StringDType()), "fields": np.array(IN_KEYS["fields"])},
        {"seen": [np.array(row) for row in IN_KEYS["seen"]], "fields": np.array(IN_KEYS["fields"], object)},
        {"item": [key.encode() for key in IN_KEYS["item"]], "seen": np.array(IN_KEYS["seen"], order="F")},
        {name: Ragged(np.ravel(IN_KEYS[name]), lengths=[n] * 3) for name, n in (("seen", 3), ("fields", 4))},
    ],
)
def test_every_form_of_keys_gives_the_bits_of_their_rows(changes):
    assert score(IN_KEYS | changes) == score(IN_ROWS, keyed=False)


def test_shared_inputs_take_keys():
    def split(request):
        names = ("user", "seen", "fields")
        return {k: v for k, v in request.items() if k not in names}, {k: request[k][0] for k in names}

    (keys, shared_keys), (rows, shared_rows) = split(IN_KEYS), split(IN_ROWS)
    assert score(keys, shared=shared_keys) == score(rows, keyed=False, shared=shared_rows)
    assert score({name: [] for name in IN_KEYS}) == []


@pytest.mark.parametrize("convert", [np.int16, np.int64, torch.tensor, np.ndarray.tolist])
def test_integer_keys_below_the_row_count_are_not_taken_for_rows(convert):
    keys = ROWS - 1 - np.arange(ROWS)
    tables = dict.fromkeys(("item", "first_order", "user", "shop"), keys)
    model = ragbag.load(exported()[1], dtype="fp32", keys=tables)
    request = {name: keys[IN_ROWS[name]] for name in ("user", "item", "seen", "fields")}
    request["fields"][:, 2:] = IN_ROWS["fields"][:, 2:]
    request = IN_ROWS | {name: convert(value) for name, value in request.items()}
    assert model.score(request)["output"].tolist() == score(IN_ROWS, keyed=False)
    with pytest.raises(InvalidRequest, match='input "item": key 99 at position 1 is unknown'):
        model.score(request | {"item": [0, 99, 0]})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"item": ["007", "7", "007"]},
            'key "7" at position 1 is unknown to table "item", and so out of range',
        ),
        ({"item": ["007", "7", "007"]}, 'unknown_id= (--unknown-id), or pass out_of_range="skip"'),
        ({"user": [1, 2, 3]}, "Load the model with unknown_id= (--unknown-id)."),
        ({"fields": [[0, "007", 1, 1]] * 2 + [[0, "?", 1, 1]]}, 'key "?" at position [2, 1] is unknown'),
        ({"fields": [[0, "007", "many", 1]] * 3}, "ids must be integers, but position [0, 2] holds"),
        ({"item": ["007", None, "007"]}, 'input "item": position 1 holds None. Fill in'),
        ({"item": np.array(["007", "007", np.nan], object)}, 'input "item": position 2 holds nan. Fill in'),
        ({"fields": [[0, "007", 1]] * 3}, "has shape (3, 3), but must be (batch, 4)"),
        ({"fields": [[0, "007", 1, 1]] * 2 + [[0]]}, "Give rows of one length"),
        ({"user": [1.0, 2.0, 3.0]}, 'input "user" must be integers'),
        ({"seen": [["007"], [], []]}, 'input "seen" has rows of 0 to 1 values'),
    ],
)
def test_bad_keys_are_refused_by_name(changes, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        score(IN_KEYS | changes)


@pytest.mark.parametrize("name", ["user", "item", "fields"])
def test_a_model_without_keys_refuses_them(name):
    with pytest.raises(InvalidRequest, match=f'input "{name}".* (out of range|holds a str)'):
        score(IN_ROWS | {name: IN_KEYS[name]}, keyed=False)


def test_an_unknown_key_reads_unknown_id():
    model = ragbag.load(exported()[1], dtype="fp32", keys=KEYS, unknown_id={"user": 4})
    expected = score(IN_ROWS | {"user": [4, 1, 4]}, keyed=False)
    for out_of_range in ("error", "skip"):
        request = IN_KEYS | {"user": ["nobody", USERS[1], 5]}
        assert model.score(request, out_of_range=out_of_range)["output"].tolist() == expected


@pytest.mark.parametrize("keyed", [False, True])
def test_a_skipped_id_becomes_padding_or_leaves_its_bag(keyed):
    item, tag, bad = (ITEMS[2], TAGS[2], "?") if keyed else (2, 2, ROWS)
    request = IN_KEYS if keyed else IN_ROWS
    request = request | {
        "item": [item, bad, -1],
        "seen": [[item, bad, item]] * 3,
        "fields": [[shop, bad, -7, hour] for shop, _, _, hour in request["fields"]],
        "tags": Ragged([bad, tag, -1], lengths=[2, 0, 1], weights=WEIGHTS),
    }
    cleaned = IN_ROWS | {
        "item": [2, 0, 0],
        "seen": [[2, 0, 2]] * 3,
        "fields": IN_ROWS["fields"] * [1, 0, 0, 1] + [0, 0, -7, 0],
        "tags": Ragged([2], lengths=[1, 0, 0], weights=WEIGHTS[1:2]),
    }
    assert score(request, keyed=keyed, out_of_range="skip") == score(cleaned, keyed=False)


@pytest.mark.parametrize(
    ("keyed", "changes", "table"),
    [
        (False, {"user": [0, -1, 0]}, "user"),
        (False, {"fields": [[0, 0, 0, ROWS]] * 3}, "hour"),
        (True, {"user": [1, 2, 3]}, "user"),
    ],
)
def test_an_id_whose_table_has_no_padding_cannot_be_skipped(keyed, changes, table):
    request = (IN_KEYS if keyed else IN_ROWS) | changes
    with pytest.raises(InvalidRequest, match=f'cannot apply, because table "{table}" has no padding id'):
        score(request, keyed=keyed, out_of_range="skip")
    with pytest.raises(InvalidRequest, match="out of range") as refusal:
        score(request, keyed=keyed)
    assert "skip" not in str(refusal.value)


@pytest.mark.parametrize("changes", [{"item": [0, -1, 0]}, {"fields": [[0, ROWS, 0, 0]] * 3}])
def test_a_refusal_offers_skip_where_it_helps(changes):
    with pytest.raises(InvalidRequest, match='Pass out_of_range="skip"'):
        score(IN_ROWS | changes, keyed=False)
    assert score(IN_ROWS | changes, keyed=False, out_of_range="skip")


def test_slices_keep_keys_and_skipping():
    engine = ranker(keyed=True)._engine
    request = in_keys(in_rows(64)) | {"item": ["007", "?"] * 32}
    job = engine.prepare(score_request(request, None, "skip"))
    run, slices = SlicedRun(engine, job, job.cost / 4), 1
    while (outcome := run.run_next()) is None:
        slices += 1
    assert slices > 1
    assert outcome["output"].tolist() == score(request, out_of_range="skip")


def test_keys_that_disagree_leave_the_tables_usable_and_say_why(tmp_path):
    with pytest.warns(UserWarning, match='cannot score: .*only "item" has keys'):
        model = ragbag.load(exported()[1], keys={"item": ITEMS})
    assert model.lookup({"item": ["007"]})["item"].shape == (1, 4)
    with pytest.raises(InvalidRequest, match='input "item" feeds the tables "item" and "first_order"'):
        model.score(IN_ROWS)
    model.save(tmp_path / "m.ragbag")
    assert "Give both the same keys" in run_command("inspect", tmp_path / "m.ragbag").stdout


def test_a_bundle_keeps_its_keys_and_inspect_shows_them(tmp_path):
    ranker(keyed=True).save(tmp_path / "m.ragbag")
    assert ragbag.load(tmp_path / "m.ragbag").score(IN_KEYS)["output"].tolist() == score(IN_KEYS)
    assert re.search(r"fields +keys of shop, item", run_command("inspect", tmp_path / "m.ragbag").stdout)


def test_check_takes_requests_in_keys_or_makes_them_up():
    for requests in (None, [IN_KEYS]):
        report = ragbag.check(exported()[1], dtype="fp32", keys=KEYS, requests=requests)
        assert report.outputs["output"].error < 1e-5
