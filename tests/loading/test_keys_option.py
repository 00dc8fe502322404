"""`keys=` and `unknown_id=`, from the caller's values to a bundle and back."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from support.bags import T

import ragbag

ITEMS = ["tt1", "007", "NA", "größe"]
USERS = [2**64 - 1, 3, 2**53 + 1, 0]
STATE = {"towers.item.weight": T, "user.weight": -T}


def load(source=STATE, **options):
    return ragbag.load(source, dtype="fp32", **options)


def rows(model, feature, keys):
    """The row that each key reads, told by its first column."""
    return (np.abs(model.lookup({feature: keys})[feature][:, 0]) - 1).tolist()


def version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["ragbag.version"]


@pytest.mark.parametrize("keys", [ITEMS, USERS], ids=["text", "numbers"])
def test_every_form_gives_the_same_rows_and_one_revision(keys, tmp_path):
    (tmp_path / "keys.json").write_text(json.dumps(keys))
    by_key = {key: np.int32(row) for row, key in reversed(list(enumerate(keys)))}
    forms = [
        *(keys, tuple(keys), dict.fromkeys(keys).keys(), by_key),
        *(np.array(keys, object), np.array(keys, str if keys is ITEMS else np.uint64)),
        *(pd.Index(keys), pd.Series(keys), pd.Categorical(keys, categories=keys).categories),
        *(tmp_path / "keys.json", str(tmp_path / "keys.json")),
    ]
    models = [load(keys={"user": form}) for form in forms]
    assert [rows(model, "user", keys[::-1]) for model in models] == [[3, 2, 1, 0]] * len(forms)
    assert len({model.revision for model in models}) == 1


@pytest.mark.parametrize("keys", [range(3, -1, -1), torch.tensor([3, 2, 1, 0]), np.int8([3, 2, 1, 0])])
def test_a_key_below_the_row_count_is_not_taken_for_a_row(keys):
    model = load(keys={"item": keys})
    assert rows(model, "towers.item", [0, "1"]) == [3, 2]
    assert rows(model, "user", [0, 1]) == [0, 1]


def test_the_callers_array_may_change_afterwards():
    keys = np.array([40, 30, 20, 10])
    model = load(keys={"user": keys})
    keys[:] = 0
    assert rows(model, "user", [10]) == [3]


def test_unknown_id_is_for_all_tables_with_keys_or_by_name():
    keys = {"item": [None, *ITEMS[1:]], "user": USERS}
    model = load(keys=keys, unknown_id=0)
    assert (rows(model, "towers.item", ["tt1", "NA"]), rows(model, "user", [1])) == ([0, 2], [0])
    model = load(keys=keys, unknown_id={"*": 0, "user": None})
    with pytest.raises(ragbag.InvalidRequest, match="key 1 at position 0 is unknown"):
        model.lookup({"user": [1]})


def test_the_keys_and_unknown_id_are_part_of_the_revision():
    models = [load(), *(load(keys={"item": keys}) for keys in (ITEMS, ITEMS[::-1]))]
    models += [load(keys={"user": ITEMS}), load(keys={"item": ITEMS}, unknown_id=0)]
    assert len({model.revision for model in models}) == len(models)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_bundle_keeps_its_keys_until_options_replace_them(tmp_path, mmap):
    path, model = tmp_path / "keyed", load(keys={"item": ITEMS, "user": USERS}, unknown_id={"user": 1})
    model.save(path)
    kept = load(path, mmap=mmap)
    assert (version(path), kept.revision) == ("2", model.revision)
    assert (rows(kept, "towers.item", ITEMS), rows(kept, "user", [USERS[0], 9])) == ([0, 1, 2, 3], [0, 1])
    assert rows(load(path, mmap=mmap, keys={"user": ITEMS}), "user", ["NA", USERS[0]]) == [2, 1]
    assert rows(load(path, mmap=mmap, unknown_id=3), "towers.item", ["new"]) == [3]
    assert list(load(path, mmap=mmap, tables="user").describe().keys) == ["user"]

    bare = load(path, mmap=mmap, keys={"*": None})
    bare.save(tmp_path / "bare")
    assert (version(tmp_path / "bare"), bare.revision) == ("1", load().revision)
    assert (
        load(
            tmp_path / "bare", mmap=mmap, keys={"item": ITEMS, "user": USERS}, unknown_id={"user": 1}
        ).revision
        == model.revision
    )


def test_tied_tables_follow_one_another_and_store_their_keys_once(tmp_path):
    tied = torch.tensor(T)
    load({"a.weight": tied, "b.weight": tied}, keys={"a": ITEMS}, unknown_id={"b": 1}).save(tmp_path / "tied")
    model = load(tmp_path / "tied")
    assert rows(model, "a", ["NA", "new"]) == rows(model, "b", ["NA", "new"]) == [2, 1]
    with safe_open(tmp_path / "tied", "numpy") as file:
        assert sum(name.endswith("/buckets") for name in list(file.keys())) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keys": ITEMS}, "does not say which of"),
        ({"keys": {"tt1": 0, "007": 1}}, "must map the names of tables to their keys"),
        ({"keys": {"film": ITEMS}}, '"film"'),
        ({"keys": {"user": set(ITEMS)}}, 'the keys of table "user": keys cannot be a set'),
        ({"keys": {"user": [1, 2, "1", 4]}}, 'key "1" appears twice, at position 0 and position 2'),
        ({"keys": {"user": ITEMS[:2]}}, "2 entries, but the table has 4 rows"),
        ({"keys": {"user": {"a": 4}}}, r'key "a" has row 4, which is out of range \(rows: 4\)'),
        ({"keys": {"user": dict(enumerate(ITEMS))}}, "not rows to keys"),
        ({"keys": {"user": np.arange(4.0)}}, "is a float"),
        ({"keys": {"user": [-1, 2**63, 0, 1]}}, "neither int64 nor uint64"),
        ({"keys": {"user": ["a", "b", "c", "\ud800"]}}, "not valid Unicode"),
        ({"keys": {"user": ["a", "b", "c", "d" * 70_000]}}, "Use shorter keys"),
        ({"keys": {"user": pd.Series(ITEMS, index=[3, 5, 8, 9])}}, "an index of its own"),
        ({"keys": {"user": pd.DataFrame({"key": ITEMS})}}, "which column"),
        ({"keys": {"user": "absent.json"}}, "absent.json"),
        ({"unknown_id": 0}, "no table has keys"),
        ({"keys": {"user": USERS}, "unknown_id": {"item": 0}}, 'table "towers.item" has no keys'),
        ({"keys": {"user": USERS}, "unknown_id": 4}, "It is a row, not a key"),
        ({"keys": {"user": USERS}, "unknown_id": -1}, "unknown_id -1 is out of range"),
        ({"keys": {"user": ITEMS}, "unknown_id": "NA"}, "unknown_id"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ragbag.RagbagError, match=message):
        load(**options)
