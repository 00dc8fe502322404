"""Carries out the Dockerfile in a folder, as root:  python -m image.dockerfile FOLDER

Each stage gets a root of its own under bubblewrap. In the place of the base image, it has this machine's
/usr and /etc, read-only, and an empty virtualenv.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from docker.utils.build import exclude_paths
from dockerfile_parse import DockerfileParser

REPO = Path(__file__).parents[2]
BASE_ENVIRONMENT = {"PATH": "/base/bin:/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8"}


@dataclass
class Stage:
    root: Path
    # Each RUN and COPY, with its arguments and its environment.
    steps: list = field(default_factory=list)
    environment: dict = field(default_factory=BASE_ENVIRONMENT.copy)
    user: str = "0:0"
    ports: list = field(default_factory=list)
    entrypoint: list = field(default_factory=list)
    command: list = field(default_factory=list)

    def sandbox(self):
        """The start of a bubblewrap command."""
        command = ["bwrap", "--die-with-parent", "--unshare-pid", "--bind", self.root, "/", "--chdir", "/"]
        for folder in "/usr", "/etc", "/sys", "/bin", "/sbin", "/lib", "/lib64", sys.base_prefix:
            command += ["--ro-bind-try", folder, folder]
        return [*command, "--proc", "/proc", "--dev", "/dev"]


def read_stages(folder):
    """By name. The last, which is the image, is called "image" if it has none."""
    stages = {}
    with (REPO / "Dockerfile").open("rb") as file:
        lines = DockerfileParser(fileobj=file).structure
    for kind, value in ((line["instruction"], line["value"]) for line in lines):
        if kind == "FROM":
            assert value.startswith("python:"), f"nothing stands in for {value}"
            name = value.partition(" AS ")[2] or "image"
            stage = stages[name] = Stage(folder / name)
        elif kind in ("RUN", "COPY"):
            stage.steps.append((kind, value, dict(stage.environment)))
        elif kind == "ENV":
            stage.environment |= dict(pair.split("=", 1) for pair in shlex.split(value))
        elif kind == "USER":
            stage.user = value
        elif kind == "EXPOSE":
            stage.ports += map(int, value.split())
        elif kind == "ENTRYPOINT":
            stage.entrypoint = json.loads(value)
        elif kind == "CMD":
            stage.command = json.loads(value)
        else:
            assert kind == "COMMENT", f"{kind} is not imitated"
        assert kind != "RUN" or stage.user == "0:0", "RUN after USER is not imitated"
    return stages


def build(folder):
    os.umask(0o022)
    stages, context = read_stages(folder), _context(folder / "context")
    # How this machine reaches its packages, and compiles.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("PIP_") or name.lower().endswith("_proxy") or name == "CXXFLAGS"
    }
    for stage in stages.values():
        for name in "tmp", sys.base_prefix.lstrip("/"):
            (stage.root / name).mkdir(parents=True)
        python = Path(sys.base_prefix, "bin/python3")
        subprocess.run([*stage.sandbox(), python, "-m", "venv", "/base"], check=True)
        for kind, value, environment in stage.steps:
            print(kind, value, flush=True)
            if kind == "RUN":
                subprocess.run([*stage.sandbox(), "sh", "-c", value], env=inherited | environment, check=True)
            else:
                _copy(value.split(), context, stages, stage.root)


def _context(folder):
    for name in exclude_paths(str(REPO), (REPO / ".dockerignore").read_text().splitlines()):
        if (REPO / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, folder / name)
    return folder


def _copy(arguments, context, stages, root):
    *options, source, target = arguments
    for option in options:
        context = stages[option.removeprefix("--from=")].root
    target = root / target.lstrip("/")
    if source == ".":
        shutil.copytree(context, target)
        return
    files = list(context.glob(source.lstrip("/")))
    assert files, f"nothing matches {source}"
    target.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, target)


if __name__ == "__main__":
    build(Path(sys.argv[1]).absolute())
