import json
import subprocess
import sys

import pytest
import torch
from support.in_process import assert_refused, run_command
from support.recommender import small_state
from support.server import ServerProcess

import ragbag


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("check") / "model.pt"
    torch.save(small_state(), path)
    return path


@pytest.fixture(scope="module")
def server(source):
    with ServerProcess(source, "--dtype", "int8") as running:
        yield running


def report(*arguments, status=0):
    outcome = run_command("check", *arguments, "--json")
    assert outcome.status == status, outcome
    return json.loads(outcome.stdout)


def test_the_command_prints_tables_and_exits_1_past_the_limit(source):
    command = [sys.executable, "-m", "ragbag", "check", source, "--dtype", "int4", "--max-error", "0.02"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, "")
    assert "errors exceed the limit of 0.02" in done.stdout  # a state dict has no outputs to count
    for text in ("lowest cosine", "top-10 overlap", "Pooled bags", "(in use)", "sum was assumed", "FAILED"):
        assert text in done.stdout


def test_the_limit_is_inclusive(source):
    error = report(source)["max_error"]
    assert report(source, "--max-error", error)["passed"]
    assert not report(source, "--max-error", error * 0.999, status=1)["passed"]


def test_a_dtype_a_bundle_and_a_server_give_one_report(source, server, tmp_path):
    ragbag.load(source).save(tmp_path / "model.ragbag")
    expected = report(source, "--dtype", "int8")
    assert 0.002 < expected["max_error"] < 0.02
    assert report(source, "--bundle", tmp_path / "model.ragbag") == expected
    assert report(source, "--server", server.address) == expected


def test_a_server_that_holds_another_model_fails_without_a_limit(server, tmp_path):
    torch.save(small_state(seed=1), tmp_path / "other.pt")
    outcome = run_command("check", tmp_path / "other.pt", "--server", server.address)
    assert outcome.status == 1
    assert "another model" in outcome.stdout
    assert "300 of 300 rows" in outcome.stdout


@pytest.mark.parametrize(("flag", "message"), [("--model", "no model"), ("--revision", "pinned to revision")])
def test_a_check_can_name_the_servers_model_and_revision(source, server, flag, message):
    outcome = run_command("check", source, "--server", server.address, flag, "other")
    assert outcome.status == 2
    assert f'{message} "other"' in outcome.stderr


def test_a_variable_that_is_meant_for_the_server_is_no_conflict(source, server, monkeypatch):
    monkeypatch.setenv("RAGBAG_DTYPE", "int4")
    assert report(source, "--server", server.address)["tables"]["item"]["dtype"] == "int8"


def test_requests_and_html_are_files(source, tmp_path):
    requests, page = tmp_path / "requests.jsonl", tmp_path / "report.html"
    requests.write_text('{"item": [3, 1, 4]}\n{"item": [1, 5]}\n')
    assert report(source, "--requests", requests, "--html", page)["features"]["item"]["bags"] == 2
    assert "<svg" in page.read_text(encoding="utf-8")
    requests.write_text('{"item": [3]}\n{"item": [300]}\n')
    assert_refused(run_command("check", source, "--requests", requests), "line 2")


def test_fields_of_the_requests_can_be_ignored(source, tmp_path):
    requests = tmp_path / "requests.jsonl"
    requests.write_text('{"item": [3, 1, 4], "ts": "2031-01-05", "label": 0.5}')
    assert_refused(run_command("check", source, "--requests", requests), "--ignore-fields")
    found = report(source, "--requests", requests, "--ignore-fields", "ts, label")
    assert found["features"]["item"]["bags"] == 1
    assert_refused(run_command("check", source, "--ignore-fields", "ts"), "means nothing without requests")


@pytest.mark.parametrize(
    ("flags", "assumed"),
    [
        ([], ["item", "user"]),
        (["--pooling", "mean", "--padding-id", "item=0"], ["user"]),
        (["--pooling", "user=mean", "--padding-id", "0"], ["item"]),
        (["--pooling", "sum", "--padding-id", "none"], []),
    ],
)
def test_a_pass_says_that_assumptions_went_unchecked(source, flags, assumed):
    assert report(source, *flags)["assumed"] == assumed
    text = run_command("check", source, "--max-error", 0.1, *flags).stdout
    assert text.splitlines()[-1].startswith("Passed")
    assert ("went unchecked" in text.splitlines()[-1]) == ("A graph settles them" in text) == bool(assumed)


def test_names_cannot_drive_the_terminal(tmp_path):
    torch.save({"\x1b[2J[bold]x.weight": torch.ones(3, 2)}, tmp_path / "model.pt")
    stdout = run_command("check", tmp_path / "model.pt").stdout
    assert "\x1b" not in stdout
    assert "[bold]x" in stdout


def test_the_page_never_replaces_an_input(source):
    before = source.read_bytes()
    assert_refused(run_command("check", source, "--html", source), "would be lost")
    assert source.read_bytes() == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-error", "-1"], "must be 0 or more"),
        (["--max-error", "nan"], "must be 0 or more"),
        (["--dtype", "int3"], "must be one of"),
        (["--bundle", "absent.ragbag"], "absent.ragbag"),
        (["--bundle", "any", "--dtype", "int4"], "--dtype means nothing with --bundle"),
        (["--timeout", "5"], "--timeout means nothing without --server"),
        (["--html", "absent/report.html"], "a folder that exists"),
        (["--lstm-inputs", "rnn=user"], "has dim 24"),
    ],
)
def test_bad_flags_exit_2_with_one_message(source, flags, message):
    assert_refused(run_command("check", source, *flags), message)


@pytest.mark.parametrize("flags", [["--bundle", "any"], ["--dtype", "int4"], ["--pooling", "mean"]])
def test_a_flag_that_a_server_would_ignore_is_refused(source, server, flags):
    assert_refused(run_command("check", source, "--server", server.address, *flags), "nothing with --server")
