"""`check` and budgets, on models that speak keys."""

import json

import numpy as np
import pytest
import torch
from support.in_process import assert_refused, run_command
from support.keyed_ranker import ITEMS, KEYS, exported, in_keys, in_rows
from support.recommender import small_state

import ragbag

FILMS = [f"{row:03}" for row in range(300)][::-1]
USERS = [2**64 - 1 - row for row in range(40)]
OWN = {"item": FILMS, "user": USERS}


@pytest.fixture(scope="module")
def state():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return small_state() | torch.nn.GRU(16, 8).state_dict(prefix="gru.")


def figures(report):
    return {name: value for name, value in report.to_dict().items() if name not in ("revision", "source")}


def test_keys_change_no_figure_of_tables_or_recurrent_layers(state):
    in_rows = ragbag.check(state, requests=[{"item": [292, 1, 4], "user": 3}])
    report = ragbag.check(state, keys=OWN, requests=[{"item": ["007", 298, "295"], "user": str(USERS[3])}])
    assert figures(report) == figures(in_rows)
    assert report.grus["gru"].error > 0 < report.lstms["rnn"].error


@pytest.mark.parametrize(("unknown_id", "left_out"), [(None, 100), (0, 99)])
def test_rows_that_no_key_reads_are_left_out_and_counted(state, unknown_id, left_out):
    keys = {"item": [None] * 100 + FILMS[100:]}
    report = ragbag.check(state, ragbag.load(state, keys=keys, unknown_id=unknown_id, padding_id={"item": 1}))
    assert 0 < report.max_error < 0.02
    assert report.tables["item"].neighbour_overlap > 0.95
    assert any(f"left out: {left_out} of the 300 rows" in note for note in report.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no keys in the model, but 300 in the source"),
        ({"keys": {"item": FILMS[::-1]}}, "has other keys in the model"),
        ({"keys": {"item": [None, *FILMS[1:]]}}, "has 299 keys in the model"),
        ({"keys": {"item": FILMS}, "unknown_id": 1}, "has unknown_id 1 in the model, but 0"),
    ],
)
def test_other_keys_make_another_model(state, options, message):
    report = ragbag.check(state, ragbag.load(state, **options), keys={"item": FILMS}, unknown_id=0)
    assert report.max_error == np.inf
    assert message in report.mismatches[0]


@pytest.mark.parametrize(
    ("bag", "message"),
    [(["7"], 'key "7" at position 0 is unknown.*or remove such keys'), ([1.5], "is not a key")],
)
def test_a_bad_key_in_the_requests_is_named(state, bag, message):
    with pytest.raises(ragbag.InvalidRequest, match=message):
        ragbag.check(state, keys=OWN, requests=[{"item": bag}])


def saved_requests(path, spell):
    """The second shares its user and its history."""
    records = []
    for seed in range(2):
        request = spell(in_rows(40, seed))
        tags = request.pop("tags")
        cuts = np.cumsum(tags.lengths)[:-1]
        inputs = {name: np.array(value, object).tolist() for name, value in request.items()}
        inputs["tags"] = {
            part: [bag.tolist() for bag in np.split(values, cuts)]
            for part, values in (("ids", tags.values), ("weights", tags.weights))
        }
        shared = {name: inputs.pop(name)[0] for name in ("user", "seen") if seed}
        records.append(json.dumps({"inputs": inputs, "shared": shared}))
    path.write_text("\n".join(records))
    return path


def test_keys_change_no_figure_of_a_graphs_outputs(tmp_path):
    archive = exported()[1]
    rows, keys = saved_requests(tmp_path / "rows", dict), saved_requests(tmp_path / "keys", in_keys)
    report = ragbag.check(archive, keys=KEYS, requests=keys)
    assert figures(report) == figures(ragbag.check(archive, requests=rows))
    assert (report.outputs["output"].inputs, report.mismatches) == ("requests", ())
    assert ragbag.check(archive, keys=KEYS).outputs == ragbag.check(archive).outputs != {}


def test_made_up_inputs_avoid_the_rows_that_no_key_reads():
    few = [None] * 8 + ITEMS[8:]
    report = ragbag.check(exported()[1], keys=KEYS | {"item": few, "first_order": few})
    assert 0 < report.outputs["output"].error < 0.02
    assert not report.mismatches


def test_a_budget_on_the_outputs_takes_requests_in_keys(tmp_path):
    flags = []
    for name, keys in KEYS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(keys))
        flags += ["--keys", f"{name}={tmp_path / name}.json"]
    archive, bundle = exported()[1], tmp_path / "bundle"
    rows, keys = saved_requests(tmp_path / "rows", dict), saved_requests(tmp_path / "keys", in_keys)
    convert = "convert", archive, "-o", bundle, "--max-error", 0.01, "--json"
    plans = [
        json.loads(run_command(*convert, *more).stdout)["plan"]
        for more in (["--requests", rows], ["--requests", keys, *flags])
    ]
    assert plans[0]["errors"] == plans[1]["errors"]
    # The bundle has the keys, so the check needs no flag for them.
    checked = run_command("check", archive, "--bundle", bundle, "--requests", keys, "--max-error", 0.01)
    assert checked.status == 0, checked
    assert_refused(run_command(*convert, "--requests", rows, *flags), "line 1")
    assert_refused(run_command(*convert, "--requests", keys, *flags[:2]), "Give both the same keys")
