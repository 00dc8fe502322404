import os
import re
import subprocess
import sys

import pytest
from support.in_process import run_command

from ragbag.cli.app import COMMANDS

COMMAND = [sys.executable, "-m", "ragbag"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_is_one_message():
    with open("/dev/full", "w") as full:
        result = subprocess.run([*COMMAND, "cpu"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "error: [Errno 28] No space left on device\n")


def test_a_protobuf_too_old_for_the_health_service_names_the_repair(tmp_path):
    package = tmp_path / "grpc_health"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "v1.py").write_text(
        "from google.protobuf.runtime_version import VersionError\nraise VersionError('newer gencode')"
    )
    result = subprocess.run([*COMMAND, "serve", "model.pt"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: gRPC's health and reflection packages need a newer protobuf")


def test_bench_refuses_a_length_for_queries():
    arguments = ["bench", "localhost:1", "--top-k", "3", "--length", "9"]
    result = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True)
    assert (result.returncode, "no --length" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", [(), *zip(COMMANDS)], ids=str)
def test_help_shows_no_placeholder_after_a_switch(command):
    outcome = run_command(*command, "--help")
    assert (outcome.status, "Show this message" in outcome.stdout) == (0, True)
    assert not re.search("<bool|BOOL", outcome.stdout)


@pytest.mark.parametrize("arguments", [["convert", "model.pt"], ["check"], ["serve"], ["score"]], ids=str)
def test_a_missing_argument_is_named(arguments):
    outcome = run_command(*arguments)
    assert (outcome.status, "Missing" in outcome.stderr) == (2, True)
