"""Runs other people's programs. One that is missing fails the test."""

import os
import shutil
import subprocess
from pathlib import Path

from support.server import PATIENCE

REPO = Path(__file__).parents[2]
TOOLS = REPO / "build" / "tools"


def tool(name):
    path = shutil.which(name, path=os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"]]))
    assert path, f"{name} is not installed. CONTRIBUTING.md lists what these tests need."
    return path


def run(name, *arguments, env=None, timeout=PATIENCE, **options):
    """Returns the finished process, whatever its status."""
    return subprocess.run(
        [tool(str(name)), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "NODE_PATH": str(TOOLS / "node_modules"), **(env or {})},
        **options,
    )


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
