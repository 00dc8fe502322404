"""`--keys` and `--unknown-id`, as a user runs them."""

import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.bags import T
from support.in_process import assert_refused, run_command
from support.keyed_ranker import KEYS, exported, ranker
from support.server import ServerProcess, wait_until

import ragbag

ITEMS = ["tt1", "007", "7", "Toy Story, The"]
USERS = [2**64 - 1, 3, 2**53 + 1, 0]


def write_shop(folder):
    """The checkpoint, and the flags for its keys."""
    save_file({"item.weight": T, "user.weight": -T}, folder / "shop.safetensors")
    (folder / "a=b, c.txt").write_text("\n".join(ITEMS))
    np.save(folder / "users.npy", np.array(USERS, np.uint64))
    flags = "--keys", f"item={folder}/a=b, c.txt", "--keys", f"user={folder}/users.npy"
    return folder / "shop.safetensors", *flags, "--unknown-id", "user=1"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="module")
def server(shop):
    with ServerProcess(*shop, "--dtype", "fp32") as running:
        yield running


def printed(*arguments, status=0):
    outcome = run_command(*arguments, "--json")
    assert outcome.status == status, outcome
    return json.loads(outcome.stdout)


def test_inspect_and_convert_show_how_the_files_were_understood(shop, tmp_path):
    keys = printed("inspect", *shop)["keys"]
    assert [(k["kind"], k["count"], k["unknown_id"]) for k in keys.values()] == [
        ("string", 4, None),
        ("uint64", 4, 1),
    ]
    assert '"tt1" at row 0, "007" at row 1' in run_command("inspect", *shop).stdout
    for budget in ([], ["--max-error", 0.01]):
        assert printed("convert", *shop, "-o", tmp_path / "bundle", *budget)["keys"] == keys
        assert printed("inspect", tmp_path / "bundle")["keys"] == keys
    assert list(printed("inspect", tmp_path / "bundle", "--keys", "item=none")["keys"]) == ["user"]


def test_a_variable_may_list_several_files(shop, monkeypatch):
    monkeypatch.setenv("RAGBAG_KEYS", f"{shop[4]},{shop[4].replace('user=', 'item=')}")
    monkeypatch.setenv("RAGBAG_UNKNOWN_ID", "2")
    assert [keys["unknown_id"] for keys in printed("inspect", shop[0])["keys"].values()] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--keys", "item="], "must name a file"),
        (["--keys", "items.json"], "does not say which of"),
        (["--keys", "item=absent.json"], "absent.json"),
        (["--keys", "item=a", "--keys", "item=b"], "two files"),
        (["--unknown-id", "item=<unk>"], "must be a row's number"),
        (["--unknown-id", "0"], "no table has keys"),
    ],
)
def test_bad_flags_exit_2_with_one_message(shop, flags, message):
    assert_refused(run_command("inspect", shop[0], *flags), message)


def test_no_output_replaces_a_key_file(shop):
    path = shop[4].partition("=")[2]
    assert_refused(run_command("convert", *shop, "-o", path), "would be lost")
    assert_refused(run_command("check", *shop, "--html", path), "would be lost")
    assert np.load(path).tolist() == USERS


def test_lookup_sends_keys_as_they_were_typed(server):
    bags = "item=007", 'item=7,"Toy Story, The"', f"user={USERS[0]}", "user=stranger"
    found = printed("lookup", server.address, *bags)["features"]
    assert (found["item"]["values"], found["user"]["values"]) == ([[2, 20], [7, 70]], [[-1, -10], [-2, -20]])
    assert_refused(run_command("lookup", server.address, "item=0"), 'key "0" at position 0 is unknown')


def test_check_needs_a_servers_keys_and_notices_others(shop, server, tmp_path):
    assert printed("check", *shop, "--server", server.address)["max_error"] < 1e-6
    assert_refused(run_command("check", shop[0], "--server", server.address), "Give the server's keys")
    for keys, message in (
        (ITEMS[::-1], "differs from the source"),
        (list("abcd"), "lacks some of the source's"),
    ):
        (tmp_path / "other.json").write_text(json.dumps(keys))
        flags = "--keys", f"item={tmp_path}/other.json", *shop[3:], "--server", server.address
        assert message in printed("check", shop[0], *flags, status=1)["mismatches"][0]


def test_score_bench_and_check_send_a_files_keys_to_a_graph(tmp_path):
    ranker(keyed=True).save(tmp_path / "bundle")
    request = {"user": [str(KEYS["user"][2])], "item": ["007"], "seen": [["größe", "<pad>"]]}
    request |= {"fields": [[5, "tt3", 2, 1]], "tags": {"ids": [[KEYS["tag"][0]]], "weights": [[0.5]]}}
    (tmp_path / "requests").write_text(json.dumps(request))
    rows = {"user": [2], "item": [1], "seen": [[2, 0]], "fields": [[0, 3, 2, 1]]}
    expected = ranker(keyed=False).score(rows | {"tags": ragbag.Ragged([0], lengths=[1], weights=[0.5])})
    with ServerProcess(tmp_path / "bundle") as served:
        answer = json.loads(run_command("score", served.address, tmp_path / "requests").stdout)
        np.testing.assert_array_equal(np.float32(answer["outputs"]["output"]), expected["output"])
        quickly = "--duration", 0.1, "--warmup", 0
        load = printed("bench", served.address, "--requests", tmp_path / "requests", *quickly)
        assert load["answered"] == load["sent"] > 0
        with served.client() as client:
            assert ragbag.check(exported()[1], client, keys=KEYS).outputs["output"].error < 1e-6


def test_watch_follows_a_key_file_and_outlives_a_bad_one(tmp_path):
    with (
        ServerProcess(*write_shop(tmp_path), "--dtype", "fp32", "--watch") as served,
        served.client() as client,
    ):
        first = client.describe().revision
        (tmp_path / "a=b, c.txt").write_text("a\nb\na\nc")
        served.wait_for('reload failed.*key "a" appears twice')
        assert client.lookup({"item": ["tt1"]}).revision == first
        (tmp_path / "a=b, c.txt").write_text("\n".join(ITEMS[::-1]))
        served.wait_for("reloaded")
        result = client.lookup({"item": ["tt1"]})
        assert (result["item"].tolist(), result.revision != first) == ([[4, 40]], True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_copy_of_the_keys(tmp_path):
    def write(rows):
        save_file({"item.weight": np.arange(rows, dtype=np.float32)[:, None]}, tmp_path / "model.safetensors")
        np.save(tmp_path / "keys.npy", np.arange(rows) + 2**60)

    write(10)
    flags = "--keys", tmp_path / "keys.npy", "--dtype", "fp32", "--workers", 2, "--metrics-port", 0
    with ServerProcess(tmp_path / "model.safetensors", *flags) as served, served.client() as client:
        before, rows = served.metric("ragbag_memory_bytes"), 4_000_000
        write(rows)
        assert served.reload().startswith("reloaded")
        assert client.lookup({"item": [2**60 + rows - 1]})["item"].tolist() == [[rows - 1]]
        size = client.describe().keys["item"].nbytes + 4 * rows
        wait_until(lambda: 0.7 < (served.metric("ragbag_memory_bytes") - before) / size < 1.5, timeout=10)
