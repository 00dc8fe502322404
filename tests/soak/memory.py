"""What a server's processes hold: bytes, descriptors and models."""

import gc
import os
import re
import signal
from pathlib import Path
from time import monotonic, sleep
from typing import NamedTuple

from support.processes import read

MB = 1_000_000
PROBE_LINE = r"^process {} holds (\d+) (\d+)$"


class Usage(NamedTuple):
    allocated_bytes: int
    objects: int
    resident_bytes: int


# What a process at rest may have gained since the warm-up, however long the soak. This leaves room for
# bounded caches to fill, for the scratch of threads that come and go, and for what malloc keeps.
MAX_GAIN = Usage(16 * MB, 10_000, 250 * MB)


def probe_environment():
    folders = str(Path(__file__).parent / "probe"), os.getenv("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders)), "PYTHONMALLOC": "malloc"}


class Meter:
    """Follows the processes `pids` of a server that runs in `probe_environment`, from before any call."""

    def __init__(self, server, pids):
        self._server = server
        self._at_first = {pid: _handles(pid) for pid in pids}
        self.warm, self.last = {}, {}

    def usage(self, pid):
        pattern = PROBE_LINE.format(pid)
        before = len(re.findall(pattern, self._server.output, re.MULTILINE))
        os.kill(pid, signal.SIGUSR1)
        allocated, objects = map(int, self._server.wait_for(pattern, before + 1).groups())
        return Usage(
            allocated, objects, 1024 * int(re.search(r"VmRSS:\s*(\d+)", read(f"/proc/{pid}/status"))[1])
        )

    def check_handles(self, open_connections):
        deadline = monotonic() + 10
        for pid, (descriptors, mappings) in self._at_first.items():
            while (now := _handles(pid))[0] > descriptors + open_connections or now[1] > mappings:
                assert monotonic() < deadline, (
                    f"process {pid} had {descriptors, mappings} descriptors and mappings, and now {now}"
                )
                gc.collect()  # a failed call lies in a cycle here, and keeps its closed channel connected
                sleep(0.02)

    def check_usage(self, *, is_warm):
        self.last = {pid: self.usage(pid) for pid in self._at_first}
        if not is_warm:
            self.warm = self.last
        for pid, usage in self.last.items():
            for name, now, warm, limit in zip(Usage._fields, usage, self.warm[pid], MAX_GAIN, strict=True):
                assert now - warm < limit, f"the {name} of process {pid} went from {warm:,} to {now:,}"

    def report(self):
        for field in Usage._fields:
            warm, last = (sum(getattr(each, field) for each in at.values()) for at in (self.warm, self.last))
            yield f"{field}: {warm:,} after the warm-up, {last:,} at the end"


def _handles(pid):
    return len(os.listdir(f"/proc/{pid}/fd")), read(f"/proc/{pid}/maps").count("/memfd:")
