"""Runs a command through its real entry point, but in this process, which saves importing torch again."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from ragbag.cli.main import main


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["ragbag", *map(str, arguments)]),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return Outcome(ending.value.code or 0, stdout.getvalue(), stderr.getvalue())


def assert_refused(outcome, message):
    assert (outcome.status, outcome.stdout, outcome.stderr.count("\n")) == (2, "", 1), outcome
    assert message in outcome.stderr
