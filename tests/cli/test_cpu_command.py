import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from ragbag.kernels import cpu

X86 = platform.machine() == "x86_64"


def ragbag(*arguments, isa=""):
    command = [sys.executable, "-m", "ragbag", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | {"RAGBAG_ISA": isa}, capture_output=True, text=True)


def test_it_shows_what_was_found_and_used_and_why():
    lines = ragbag("cpu").stdout.splitlines()
    assert lines[0].startswith(f"ISA found     {cpu.detected_isa()} (")
    assert lines[1].startswith(f"ISA used      {cpu.detected_isa()} (the best")
    assert lines[2].startswith(
        f"reduce_range  {str(cpu.detected_isa() in ('avx2', 'avx512', 'scalar')).lower()} ("
    )


@pytest.mark.parametrize("name", cpu.supported_isas())
def test_the_variable_chooses_the_isa_and_reduce_range_follows(name):
    report = json.loads(ragbag("cpu", "--json", isa=name).stdout)
    assert (report["isa"], report["detected_isa"]) == (name, cpu.detected_isa())
    assert "RAGBAG_ISA" in report["isa_reason"]
    assert report["reduce_range"] is (X86 and not name.endswith("vnni"))


@pytest.mark.parametrize(
    ("name", "fault"),
    [("avx-2", "not the name of an ISA"), ("neon" if X86 else "avx2", "this CPU lacks")],
)
@pytest.mark.parametrize("command", ["cpu", "serve"])
def test_a_misspelt_or_missing_isa_is_one_clear_error(command, name, fault):
    model = Path(__file__).parents[1] / "kernels/stored_lstm/model.npz"
    result = ragbag(command, *([model, "--port", 0] if command == "serve" else []), isa=name)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert f'RAGBAG_ISA is "{name}"' in line
    assert fault in line
    assert ", ".join(cpu.supported_isas()) in line


@pytest.mark.parametrize("value", [True, False])
def test_a_pinned_reduce_range_is_shown(value, monkeypatch):
    monkeypatch.setenv("RAGBAG_REDUCE_RANGE", str(value).lower())
    report = json.loads(ragbag("cpu", "--json").stdout)
    assert report["reduce_range"] is value
    assert "RAGBAG_REDUCE_RANGE" in report["reduce_range_reason"]
