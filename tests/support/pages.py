"""Runs the blocks of a page of docs/ in order, in the current folder, with its server on a free port."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

import torch

from support.in_process import run_command
from support.server import ServerProcess
from support.web import http_port_of

DOCS = Path(__file__).parents[2] / "docs"
QUICKLY = {"bench": ["--duration", 0.1, "--warmup", 0]}


def steps(page):
    text = (DOCS / page).read_text()
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            yield language, block
        elif language == "sh":
            yield from (
                (language, line) for line in block.splitlines() if line and not line.startswith("pip ")
            )


def run_page(page, names, after_python=lambda: None):
    """What each command printed. The Python blocks run in `names`."""
    printed, server, http_port = {}, None, None
    with torch.random.fork_rng(), contextlib.ExitStack() as stack:
        torch.manual_seed(0)
        for language, step in steps(page):
            assert server or "localhost" not in step
            text = re.sub(r"localhost:\d+", server.address, step) if server else step
            if language == "python":
                exec(text, names)
                after_python()
            elif text.startswith("curl "):
                address = f"127.0.0.1:{http_port_of(server)}"
                words = shlex.split(step.replace(f"localhost:{http_port}", address))
                printed["curl"] = subprocess.check_output([*words, "--noproxy", "*"], text=True)
            elif not text.startswith("ragbag "):
                subprocess.run(text, shell=True, check=True)
            else:
                _, command, *arguments = shlex.split(text, comments=True)
                if command == "serve":
                    if "--http-port" in arguments:
                        at = arguments.index("--http-port") + 1
                        http_port, arguments[at] = arguments[at], "0"
                    server = stack.enter_context(ServerProcess(*arguments))
                    continue
                outcome = run_command(command, *arguments, *QUICKLY.get(command, ()))
                assert outcome.status == 0, outcome
                printed[command] = outcome.stdout
    return printed | ({"serve": server.output} if server else {})
