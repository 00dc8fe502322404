"""Starts `ragbag serve` for a benchmark, with one kernel thread."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

RAGBAG = (sys.executable, "-m", "ragbag")


class Served(NamedTuple):
    address: str
    pid: int
    shard_pids: dict[int, int]


def serve(stack: ExitStack, bundle: Path, *flags: object) -> Served:
    command = [*RAGBAG, "serve", *map(str, (bundle, "--port", 0, "--threads", 1, *flags))]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    stack.callback(process.communicate)
    stack.callback(process.terminate)
    shard_pids, line = {}, ""
    for line in process.stdout:
        if shard := re.search(r"shard (\d+),.*\(pid (\d+)", line):
            shard_pids[int(shard[1])] = int(shard[2])
        elif ready := re.match(r"serving .* on (\S+) \(revision", line):
            return Served(ready[1], process.pid, shard_pids)
    raise SystemExit(f"the server ended: {line}")
