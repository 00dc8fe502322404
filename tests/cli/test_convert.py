import json

import pytest
import torch
from support.in_process import assert_refused, run_command
from support.recommender import small_state

import ragbag


@pytest.fixture
def source(tmp_path):
    torch.save(small_state(), tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "model.ragbag"


def formats(path):
    model = ragbag.load(path)
    return {name: info.dtype for name, info in (model.tables | model.rnns).items()}


def test_a_gru_is_inspected_converted_under_a_budget_and_checked(source, bundle):
    torch.manual_seed(0)
    torch.save(small_state() | torch.nn.ModuleDict({"gru": torch.nn.GRU(24, 9, 2)}).state_dict(), source)
    lines = [line.split() for line in run_command("inspect", source).stdout.splitlines()]
    assert lines[[line[:1] for line in lines].index(["GRU"]) + 1][:5] == ["gru", "24", "9", "2", "1"]
    for budget, dtype in ((1e-5, "fp32"), (0.05, "int8")):
        assert "GRU 24 to 9" in run_command("convert", source, "-o", bundle, "--max-error", budget).stdout
        assert formats(bundle)["gru"] == dtype
    described = json.loads(run_command("inspect", bundle, "--json").stdout)
    assert (list(described["lstms"]), described["grus"]["gru"]["stored_dtype"]) == (["rnn"], "int8")
    checked = run_command("check", source, "--bundle", bundle, "--max-error", 0.05, "--json")
    assert (checked.status, json.loads(checked.stdout)["grus"]["gru"]["fed_by"]) == (0, "user")
    failed = run_command("check", source, "--bundle", bundle, "--max-error", 1e-4)
    assert failed.status == 1
    assert "gru int8 user (samples)" in " ".join(failed.stdout.split())


def test_the_bundle_is_the_model_that_load_gives(source, bundle):
    flags = ("--dtype", "item=int4", "--pooling", "item=mean")
    printed = json.loads(run_command("convert", source, "-o", bundle, *flags, "--json").stdout)
    expected = ragbag.load(source, dtype={"item": "int4"}, pooling={"item": "mean"})
    assert ragbag.load(bundle).revision == printed["revision"] == expected.revision
    assert printed["assumed_pooling"] == ["user"]


def test_an_error_budget_prints_its_plan_and_passes_the_check(source, bundle):
    outcome = run_command("convert", source, "-o", bundle, "--max-error", "0.001")
    assert outcome.status == 0
    assert ["item", "fp16"] in [line.split()[:2] for line in outcome.stdout.splitlines()]
    assert formats(bundle) == {"item": "fp16", "user": "fp16", "rnn": "fp32"}
    assert run_command("check", source, "--bundle", bundle, "--max-error", "0.001").status == 0


def test_a_size_budget_bounds_the_file(source, bundle):
    plan = json.loads(run_command("convert", source, "-o", bundle, "--max-size", "14kB", "--json").stdout)[
        "plan"
    ]
    assert plan["file_size"] == bundle.stat().st_size <= 14_000
    assert plan["dtypes"] == formats(bundle)
    assert plan["max_error"] < 0.02


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-size", "1kB"], "The nearest takes"),
        (["--max-size", "0"], "The nearest takes"),
        (["--max-size", "large"], "must be a size"),
        (["--max-error", "-0.1"], "must be 0 or more"),
        (["--max-error", "0.01", "--dtype", "int4"], "nothing to choose"),
        (["--lstm-inputs", "item"], "means nothing"),
    ],
)
def test_a_refused_budget_leaves_the_old_bundle(source, bundle, flags, message):
    bundle.write_bytes(b"old")
    assert_refused(run_command("convert", source, "-o", bundle, *flags), message)
    assert bundle.read_bytes() == b"old"


@pytest.mark.parametrize("flags", [[], ["--max-error", "0.1"]])
def test_the_checkpoint_is_never_overwritten(source, flags):
    before = source.read_bytes()
    assert_refused(run_command("convert", source, "-o", source, *flags), "would be lost")
    assert source.read_bytes() == before


def test_widening_is_said_to_restore_nothing(source, bundle, tmp_path):
    assert "Widening" not in run_command("convert", source, "-o", bundle, "--dtype", "int4").stdout
    again = ("convert", bundle, "-o", tmp_path / "wide")
    assert "Widening" not in run_command(*again).stdout
    assert "Widening restores nothing" in run_command(*again, "--dtype", "fp32").stdout
    assert json.loads(run_command(*again, "--dtype", "item=int8", "--json").stdout)["widened"] == ["item"]


@pytest.mark.parametrize("budget", [(), ("--max-error", "0.1")])
def test_an_lstm_cannot_be_pinned_to_fp16(source, bundle, budget):
    assert_refused(
        run_command("convert", source, "-o", bundle, "--dtype", "rnn=fp16", *budget), "cannot be fp16"
    )
