"""`ragbag serve a=... b=...`, and reloads that break requests, as real processes."""

import os
import re
import signal
import sys

import numpy as np
import pytest
from safetensors.numpy import save
from support.in_process import assert_refused, run_command
from support.processes import checkpoint_of, needs_proc, served_value, with_one_worker_and_two, workers_of
from support.server import ServerProcess, wait_until

import ragbag

# While a file "hold" exists, a table of 65 rows cannot be opened: by a worker, if there are workers.
HOLDING = """
import os, pathlib, time
from ragbag.runtime.engine import LocalEngine

def held(engine, *arguments, start=LocalEngine.__init__):
    start(engine, *arguments)
    hold = pathlib.Path(os.environ["HOLD"])
    if any(table.rows == 65 for table in engine.description.tables.values()):
        hold.with_name("held").touch()
        while hold.exists():
            time.sleep(0.01)

LocalEngine.__init__ = held
"""


def put(path, data):
    path.with_name("next").write_bytes(data)
    path.with_name("next").replace(path)
    return path


def values(server):
    """What all workers answer, for each model."""
    seen = []
    for model in ("first", "second"):
        with server.client(model=model, connections=8) as client:
            seen += {served_value(client) for _ in range(8)}
    return seen


def reloads(server, **labels):
    samples = [sample for sample in server.samples() if sample.name == "ragbag_reloads_total"]
    return {s.labels["outcome"]: s.value for s in samples if s.value and labels.items() <= s.labels.items()}


@needs_proc
@with_one_worker_and_two
def test_each_model_reloads_by_itself_whether_the_other_is_slow_or_fails(tmp_path, workers):
    first, second = put(tmp_path / "x", checkpoint_of(1)), put(tmp_path / "second.st", checkpoint_of(2))
    (tmp_path / "sitecustomize.py").write_text(HOLDING)
    hold = tmp_path / "hold"
    env = {"HOLD": str(hold), "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    flags = "--workers", workers, "--watch", "--strict-reload", "--metrics-port", 0
    with ServerProcess(f"first={first}", second, *flags, env=env) as server:
        assert re.findall(r'^serving "(\w+)"', server.output, re.MULTILINE) == ["first", "second"]
        assert values(server) == [1, 2]

        hold.touch()
        put(first, checkpoint_of(3, rows=65))
        wait_until(tmp_path.joinpath("held").exists)
        put(second, checkpoint_of(4))
        server.wait_for('model "second": reloaded')
        assert values(server) == [1, 4]
        hold.unlink()
        server.wait_for('model "first": reloaded')

        put(first, b"not a checkpoint")
        put(second, save({"unrelated.weight": np.ones((2, 2), np.float32)}))
        server.wait_for('model "first": reload failed')
        server.wait_for('model "second": reload failed.*--strict-reload refuses.*feature "a" is gone')
        if workers > 1:
            for pid in workers_of(server):
                os.kill(pid, signal.SIGKILL)
            server.wait_for(r"worker \d+ is serving", 2)
        assert values(server) == [3, 4]

        server.process.send_signal(signal.SIGHUP)
        server.wait_for("reload failed", 4)
        assert reloads(server, model="first") == {"ok": 1, "failed": 2}
        assert reloads(server, model="second") == {"ok": 1, "refused": 2}
        assert server.metric("ragbag_requests_total", model="second", status="OK") == 24
        unlabelled = {sample.name for sample in server.samples() if "model" not in sample.labels}
        assert unlabelled == {
            f"ragbag_{name}" for name in ("ready", "workers", "worker_restarts_total", "memory_bytes")
        }
    assert server.process.returncode == 0
    assert "Traceback" not in server.output


@with_one_worker_and_two
def test_an_unrelated_bundle_that_is_renamed_into_place_is_counted_apart(tmp_path, workers):
    path = tmp_path / "lr=0.1.ragbag"
    ragbag.load({"item": np.ones((4, 2))}).save(path)
    ragbag.load({"word": np.ones((4, 2))}).save(tmp_path / "other")
    with ServerProcess(path, "--workers", workers, "--watch", "--metrics-port", 0) as server:
        assert 'serving "lr=0.1" on' in server.output
        (tmp_path / "other").replace(path)
        server.wait_for(r"INFO \[\d+\] reloaded")
        assert re.search(r'WARNING .* feature "item" is gone\. --strict-reload refuses', server.output)
        assert reloads(server) == {"breaking": 1}
        with server.client() as client:
            assert list(client.features) == ["word"]
        assert {sample.name for sample in server.samples() if "model" in sample.labels} == {
            "ragbag_model_info"
        }


def test_a_model_that_fails_its_first_load_ends_the_server(tmp_path):
    good, bad = put(tmp_path / "good", checkpoint_of(1)), put(tmp_path / "bad", b"not a checkpoint")
    with ServerProcess(f"a={good}", f"b={bad}", wait=False) as server:
        assert server.process.wait(60) == 2
    assert re.search(r'^error: model "b": .*bad', server.output, re.MULTILINE)
    assert not re.search("^serving|Traceback", server.output, re.MULTILINE)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a=m.st", "a=m.st"], 'are both named "a"'),
        (["m.st", "./m.st"], 'are both named "m"'),
        (["m.st", "b=m.st", "--name", "c"], "--name is for a lone SOURCE"),
        (["a=m.st", "--name", "c"], "--name is for a lone SOURCE"),
        (["a="], "neither a file nor NAME=SOURCE"),
        (["=m.st"], 'name is "", but must be printable'),
        (["a\n=m.st"], "must be printable"),
        (["a=m.st", "b=missing"], 'model "b": "missing" does not exist'),
        (
            ["a=m.st", "b=m.st", "--dtype", "itme=int4"],
            '--dtype: "itme" matches nothing in any of the models',
        ),
    ],
)
def test_sources_that_cannot_be_served_are_refused_before_anything_starts(
    tmp_path, monkeypatch, words, message
):
    put(tmp_path / "m.st", checkpoint_of(1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ragbag.cli.serve.start_logging", lambda level: None)
    assert_refused(run_command("serve", *words), message)
