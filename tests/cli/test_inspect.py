import json
import struct
import subprocess
import sys

from support.checkpoints import Net, T, saved

import ragbag


def inspect(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "ragbag", "inspect", *arguments], capture_output=True, text=True
    )


def test_json_gives_the_sizes_that_loading_does(tmp_path):
    path = saved(Net(), tmp_path / "model.pt")
    report = json.loads(inspect(path, "--json", "--dtype", "item=int4").stdout)
    for dtype in ("fp32", "fp16", "int8", "int4"):
        model = ragbag.load(path, dtype=dtype)
        assert {n: t["bytes"][dtype] for n, t in report["tables"].items()} == {
            n: t.nbytes for n, t in model.tables.items()
        }
        assert report["lstms"]["rnn"]["bytes"][model.lstms["rnn"].dtype] == model.lstms["rnn"].nbytes
    assert [table["dtype"] for table in report["tables"].values()] == ["int8", "int4", "int8"]
    recorded = {"pooling": "mean", "pooling_assumed": False, "padding_id": 2, "padding_assumed": False}
    assert report["features"]["history"] == {"table": "history", **recorded}
    assert {"key": "head.weight", "reason": "weight of a Linear", "shape": [3, 17]} in report["skipped"]


def test_text_shows_what_is_assumed_and_the_flags_that_set_it(tmp_path):
    path = saved(Net().state_dict(), tmp_path / "model.pt")
    text = inspect(path, "--pooling", "history=mean").stdout
    assert 'sum pooling for "user", "item". Set it with --pooling' in text
    assert "--padding-id" in text
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in text.splitlines() if line}
    assert rows["history"] == "11 8 float32 352 B 352 B 176 B 176 B 88 B int8 mean none?"
    assert rows["rnn"].startswith("6 5 1 1 none float32")
    assert rows["head.weight"] == "3 × 17 weight of a Linear (it has a bias)"
    assert "Assumed" not in inspect(path, "--pooling", "sum", "--padding-id", "none").stdout


def test_a_bundle_shows_its_revision_ties_and_features(tmp_path):
    model = ragbag.load({"a": T, "b": T}, features={"seen": ragbag.Feature("a", pooling="max")})
    model.save(tmp_path / "bundle")
    text = inspect(tmp_path / "bundle").stdout
    assert f"bundle, revision {model.revision}" in text
    assert "b is tied to a" in text
    assert ["seen", "a", "max", "none"] in [line.split() for line in text.splitlines()]


def test_shards_shows_where_each_row_would_go(tmp_path):
    path = saved(Net(), tmp_path / "model.pt")
    shards = json.loads(inspect(path, "--shards", "2", "--json").stdout)["shards"]
    assert len(shards) == 2
    assert sum(piece["stop"] - piece["start"] for shard in shards for piece in shard["pieces"]) == 7 + 11 + 11
    assert "\nshard " in inspect(path, "--shards", "2").stdout


def test_names_stay_text(tmp_path):
    text = inspect(saved({"[bold]a\x1b[2J\n": T, "\x07": 1}, tmp_path / "model.pt")).stdout
    assert r"[bold]a\x1b[2J\n" in text
    assert text.replace("\n", "").isprintable()


def test_no_rows_are_read(tmp_path):
    nbytes = 10**12
    header = json.dumps(
        {"item": {"dtype": "F32", "shape": [nbytes // 400, 100], "data_offsets": [0, nbytes]}}
    )
    with (tmp_path / "sparse").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(file.tell() + nbytes)
    assert "1.0 TB" in inspect(tmp_path / "sparse").stdout


def test_bad_input_exits_2_with_one_line(tmp_path):
    (tmp_path / "model.pt").touch()
    result = inspect(tmp_path / "model.pt")
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert "is empty" in result.stderr


def test_many_entries_skipped_for_one_reason_share_a_line(tmp_path):
    optimizer = {"state": {i: {"exp_avg": T} for i in range(40)}}
    path = saved({"model": {"item.weight": T, "item.scale": T[0]}, "optimizer": optimizer}, tmp_path / "a.pt")
    lines = inspect(path).stdout.splitlines()
    (line,) = [line for line in lines if "optimizer state" in line]
    assert "optimizer.state.0.exp_avg and 39 more" in line
    assert any("model.item.scale" in line for line in lines)
    assert len(json.loads(inspect(path, "--json").stdout)["skipped"]) == 41
