"""`check` and `convert` on a source with a graph."""

import json

import numpy as np
import pytest
import torch
from support.in_process import assert_refused, run_command
from support.rankers import RANKERS, export_archive, mlp
from support.server import ServerProcess
from torch import nn

import ragbag

TOWERS = RANKERS["two_tower"]


def write_requests(path, requests):
    lines = (json.dumps({"inputs": request}, default=np.ndarray.tolist) for request in requests)
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def requests(tmp_path):
    return lambda ranker: write_requests(tmp_path / "r.jsonl", [ranker.request(40, seed=s) for s in range(8)])


def as_json(*arguments, status=0):
    outcome = run_command(*arguments, "--json")
    assert outcome.status == status, outcome
    return json.loads(outcome.stdout)


def test_the_limit_applies_to_the_outputs(requests):
    flags = "check", TOWERS.archive, "--dense", "int8", "--requests", requests(TOWERS)
    error = as_json(*flags)["outputs"]["output"]["error"]
    assert as_json(*flags, "--max-error", error)["passed"]
    outcome = run_command(*flags, "--max-error", error * 0.99)
    assert outcome.status == 1
    assert all(text in outcome.stdout for text in ("largest difference", "FAILED", 'in output "output"'))


def test_formats_a_bundle_and_a_server_give_one_report(requests, tmp_path):
    ranker, bundle = RANKERS["dlrm"], tmp_path / "m.ragbag"
    ragbag.load(ranker.archive, dense="int8").save(bundle)
    flags = "check", ranker.archive, "--requests", requests(ranker)
    expected = as_json(*flags, "--dense", "int8")
    assert as_json(*flags, "--bundle", bundle) == expected
    with ServerProcess(bundle) as server:
        assert as_json(*flags, "--server", server.address) == expected
    assert_refused(run_command(*flags, "--bundle", bundle, "--dense", "int8"), "--dense means nothing")


@pytest.mark.parametrize("name", ["two_tower", "lstm", "multi_task", "listwise"])
def test_a_bundle_made_within_a_limit_passes_a_check_at_it(name, requests, tmp_path):
    archive, path, bundle = RANKERS[name].archive, requests(RANKERS[name]), tmp_path / "m.ragbag"
    sizes = []
    for limit in (0.0002, 0.005, 0.3):
        made = as_json("convert", archive, "-o", bundle, "--max-error", limit, "--requests", path)
        flags = "check", archive, "--bundle", bundle, "--requests", path, "--max-error", limit
        errors = [as_json(*flags, flag)["max_error"] for flag in ("--reduce-range", "--no-reduce-range")]
        assert (max(errors), made["bytes"]) == (made["plan"]["max_error"], made["plan"]["file_size"])
        sizes.append(made["bytes"])
    assert sizes[0] > sizes[2]
    assert sizes == sorted(sizes, reverse=True)


class Counting(nn.Module):
    """An unnormalised count swamps the activations of `mixed`, and the table `faint` hardly matters."""

    def __init__(self):
        super().__init__()
        self.item, self.faint, self.idle = (nn.Embedding(200, 64) for _ in range(3))
        self.mixed, self.clean = nn.Linear(64, 64), mlp(64, 64, 64)
        self.register_buffer("column", torch.eye(64)[0])
        self.mixed.weight.data[:, 0] = 0

    def forward(self, item, count):
        x = self.item(item) + 0.01 * self.faint(item)
        return self.clean(self.mixed(x + count[:, None] * self.column))


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("counting"), np.random.default_rng(0)
    torch.manual_seed(0)
    archive = export_archive(Counting(), (torch.arange(3), torch.ones(3)), folder / "m.pt2")
    lines = [
        {"item": random.integers(200, size=50), "count": random.integers(2000, size=50)} for _ in range(6)
    ]
    return (
        "convert",
        archive,
        "-o",
        folder / "m.ragbag",
        "--requests",
        write_requests(folder / "r.jsonl", lines),
    )


def formats(report):
    return {name: part["dtype"] for kind in ("tables", "dense") for name, part in report[kind].items()}


def test_a_budget_spends_its_bytes_on_the_parts_that_move_the_outputs(counting):
    made = as_json(*counting, "--max-error", 0.02, "--tables", "item,faint,idle")
    assert made["skipped"] == []
    assert formats(made) == {
        **{"item": "int8", "faint": "int4", "idle": "int8"},
        **{"mixed": "fp32", "clean.0": "int8", "clean.2": "int8"},
    }
    assert 'No request reaches "idle"' in "".join(made["plan"]["notes"])


def test_pinned_formats_are_kept(counting):
    made = formats(
        as_json(*counting, "--max-error", 0.02, "--dtype", "faint=fp16", "--dense", "clean.0=fp32")
    )
    assert (made["faint"], made["clean.0"], made["clean.2"]) == ("fp16", "fp32", "int8")
    assert_refused(run_command(*counting, "--max-error", 0.02, "--dense", "int8"), "no plan has an error")
    assert_refused(
        run_command(*counting, "--max-error", 1, "--dense", "int8", "--dtype", "int8"), "nothing to"
    )


def test_a_size_budget_gives_the_lowest_error_of_the_outputs_that_fits(counting):
    made = as_json(*counting, "--max-error", 0.02)
    assert formats(as_json(*counting, "--max-size", made["bytes"])) == formats(made)
    assert_refused(run_command(*counting, "--max-size", "1kB"), "no plan fits")


def test_convert_prints_the_plan_and_the_dense_layers(counting):
    stdout = run_command(*counting, "--max-error", 0.02).stdout
    assert all(text in stdout for text in ("one part alone", "whole plan's error", "dense, 64 to 64"))


def test_without_requests_a_budget_leaves_dense_layers_at_fp32_and_says_so(tmp_path):
    made = as_json("convert", RANKERS["lstm"].archive, "-o", tmp_path / "m.ragbag", "--max-error", 0.05)
    assert (made["dense"]["head"]["dtype"], made["recurrent"]) == ("fp32", {"rnn": "int8"})
    assert made["plan"]["file_size"] == made["bytes"]
    assert "dense layers stay fp32" in made["plan"]["notes"][-1]


def test_convert_says_when_a_graph_was_left_out(requests, tmp_path):
    ranker = RANKERS["unsupported"]
    flags = "convert", ranker.archive, "-o", tmp_path / "m.ragbag"
    assert "fft_fft" in run_command(*flags).stdout
    assert_refused(run_command(*flags, "--max-error", 0.1, "--requests", requests(ranker)), "fft_fft")


def test_requests_need_a_budget_and_a_graph_and_are_never_replaced(requests, tmp_path):
    path, bundle = requests(TOWERS), tmp_path / "m.ragbag"
    torch.save(TOWERS.net.state_dict(), tmp_path / "m.pt")
    flags = "--requests", path, "--max-error", 0.1
    assert_refused(run_command("convert", TOWERS.archive, "-o", bundle, *flags[:2]), "means nothing without")
    assert_refused(run_command("convert", tmp_path / "m.pt", "-o", bundle, *flags), "has no graph")
    assert_refused(run_command("convert", TOWERS.archive, "-o", path, *flags), "would be lost")
    path.write_text('{"user": [1], "item": [2]}\n{"user": [1], "item": [999]}\n')
    assert_refused(run_command("convert", TOWERS.archive, "-o", bundle, *flags), "line 2")
    assert not bundle.exists()
