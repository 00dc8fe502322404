"""`ragbag score`, and `ragbag bench` on a graph."""

import json
import subprocess
import sys

import grpc
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from support.in_process import assert_refused, run_command
from support.rankers import ITEMS, RUNNABLE, USERS, export_archive
from support.scored import as_json, mixed_model, mixed_request, ranker_model
from support.served import served_model

import ragbag
from ragbag.client.workloads import Workload
from ragbag.server.server import Server
from ragbag.server.settings import Settings

SHARED = {"seen": [3, 0, 5], "fresh": True}
OWN = {name: value for name, value in mixed_request(3, seed=1).items() if name not in SHARED}
RECORDS = [
    as_json(mixed_request()),
    {"inputs": as_json(OWN), "shared": SHARED},
    as_json(OWN) | {"shared": SHARED},
]
QUICKLY = ("--duration", 0.1, "--warmup", 0, "--json")


@pytest.fixture(scope="module")
def address():
    with Server(Settings(port=0), mixed_model()._engine) as server:
        yield server.address


@pytest.fixture
def file(tmp_path):
    def write(*values):
        (tmp_path / "requests.json").write_text("".join(json.dumps(value) + "\n" for value in values))
        return tmp_path / "requests.json"

    return write


def answers(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def assert_answers(text, count):
    model = mixed_model()
    wanted = [model.score(mixed_request()), *[model.score(OWN, shared=SHARED)] * 2][:count]
    for answer, scores in zip(answers(text), wanted, strict=True):
        assert (answer["revision"], list(answer["outputs"])) == (model.revision, list(scores))
        for name, values in scores.items():
            assert np.array_equal(np.array(answer["outputs"][name], values.dtype), values)


@pytest.mark.parametrize(("values", "count"), [(RECORDS[:1], 1), (RECORDS, 3), ([RECORDS], 3)])
def test_an_object_lines_and_a_list_give_a_line_each_with_the_exact_values(address, file, values, count):
    outcome = run_command("score", address, file(*values))
    assert (outcome.status, outcome.stderr) == (0, "")
    assert_answers(outcome.stdout, count)


def test_a_dash_reads_standard_input(address):
    command = [sys.executable, "-m", "ragbag", "score", address, "-"]
    ended = subprocess.run(
        command, input=json.dumps(RECORDS, indent=1), capture_output=True, text=True, check=True
    )
    assert_answers(ended.stdout, 3)


def test_outputs_that_are_not_finite_are_still_valid_json(address, file):
    outcome = run_command("score", address, file(RECORDS[0] | {"price": [0, 1, -1, 1]}))
    logits = answers(outcome.stdout)[0]["outputs"]["logits"]
    assert (logits[0], logits[2]) == (["-inf"] * 3, ["nan"] * 3)


def test_a_refused_request_is_named_by_its_line_after_the_earlier_answers(address, file):
    outcome = run_command(
        "score", address, file(RECORDS[0], RECORDS[0] | {"item": [1, 2, 3, 99]}, RECORDS[0])
    )
    assert_answers(outcome.stdout, 1)
    assert outcome.status == 2
    assert all(words in outcome.stderr for words in ("line 2: ", "99", "out of range"))


def test_a_bad_file_and_a_model_without_a_graph_are_refused(address, file, tmp_path):
    assert_refused(run_command("score", address, tmp_path / "absent"), "cannot read")
    assert_refused(run_command("score", address, file()), "holds no requests")
    assert_refused(run_command("score", address, file({"itme": [1]})), 'Did you mean "item"')
    with Server(Settings(port=0), served_model()._engine) as server:
        assert_refused(run_command("score", server.address, file(*RECORDS)), "has no graph")
        assert_refused(run_command("bench", server.address, "--requests", file(*RECORDS)), "has no graph")


@pytest.mark.parametrize(
    ("flags", "request_line"),
    [
        (["--batch", 5], "score of 5 inputs, batch 5"),
        (
            ["--shared", "seen", "--shared", "t*", "--shared", "price", "--unary"],
            "score of 5 inputs, 3 shared",
        ),
        (["--feature", "*"], "lookup of"),
        (["--requests"], "score of the 3 requests"),
    ],
)
def test_bench_scores_unless_asked_for_something_else(address, file, flags, request_line):
    flags = [*flags, file(*RECORDS)] if flags == ["--requests"] else flags
    report = json.loads(run_command("bench", address, *QUICKLY, *flags).stdout)
    assert report["request"].startswith(request_line)
    assert (report["errors"], report["answered"] > 0) == ({}, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--requests", "x", "--batch", 2], "leave out --batch"),
        (["--shared", "seen", "--top-k", 2], "are for score"),
        (["--shared", "sean"], '"seen"'),
        (["--batch", 10**9], "does not fit a message"),
    ],
)
def test_bench_refuses_flags_that_do_not_fit(address, flags, message):
    assert_refused(run_command("bench", address, *flags), message)


@pytest.mark.parametrize("name", RUNNABLE)
def test_made_up_requests_are_valid_and_cover_each_table(name):
    model = ranker_model(name)
    request = Workload(batch=2000, length=2).fit(model.describe(), {})[0](np.random.default_rng(0))
    assert all(len(values) == 2000 for values in model._execute(request).values())
    for key, rows in {"user": USERS, "item": ITEMS, "items": ITEMS, "history": ITEMS}.items():
        if key in request.inputs:
            assert getattr(request.inputs[key], "values", request.inputs[key]).max() == rows - 1


def test_the_ids_of_fields_that_share_a_table_leave_room_for_their_offsets(tmp_path):
    class Fields(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(100, 4)
            self.register_buffer("offsets", torch.tensor([0, 30, 80]))

        def forward(self, x, count):
            return self.table(x + self.offsets).sum((1, 2)) / count

    example = torch.zeros(5, 3, dtype=torch.int64), torch.ones(5, dtype=torch.int64)
    model = ragbag.load(export_archive(Fields(), example, tmp_path / "fields.pt2"))
    assert model.describe().graph.id_limits == {"x": 20}


def test_weighted_bags_need_weights_only_where_they_have_ids(address, file):
    request = mixed_request(2)
    empty = request | {"tags": ragbag.Ragged([], lengths=[0, 0], weights=[])}
    [answer] = answers(run_command("score", address, file(as_json(request) | {"tags": [[], []]})).stdout)
    for name, wanted in mixed_model().score(empty).items():
        np.testing.assert_array_equal(np.array(answer["outputs"][name], wanted.dtype), wanted)
    outcome = run_command("score", address, file(as_json(request) | {"tags": [[1], []]}))
    assert_refused(outcome, '{"ids": ..., "weights": ...} in a file')


@pytest.mark.parametrize("command", [["score", "-"], ["bench"], ["lookup", "item=1"]])
def test_a_file_in_place_of_the_address_is_refused_before_any_connection(command, file, monkeypatch):
    for channels in (grpc, grpc.aio):
        monkeypatch.setattr(channels, "insecure_channel", lambda *_, **__: pytest.fail("it connected"))
    assert_refused(run_command(command[0], file({}), *command[1:]), "is a file, but ADDRESS is a server's")
