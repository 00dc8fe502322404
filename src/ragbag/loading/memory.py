"""How much more memory this process can take."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from ragbag.kernels.cpu import cgroup_folders

# The limit, the usage, and the entries of memory.stat that the kernel can reclaim.
_CGROUP_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
# Past this one a process is not killed, but throttled until it hardly runs.
_CGROUP_V2_HIGH = ("memory.high", *_CGROUP_V2[1:])
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
# The rest is left for requests, and for the rest of the process.
_MEMORY_SHARE = 0.9

# For each thread in `beside_other_loads`, the room that will be left once its load has filled its memory.
_room_after: dict[int, float] = {}
_load_ended = threading.Condition()


@contextlib.contextmanager
def beside_other_loads() -> Iterator[None]:
    """What this thread claims in the block is kept from other such threads until the block ends."""
    with _load_ended:
        _room_after[threading.get_ident()] = math.inf
    try:
        yield
    finally:
        with _load_ended:
            del _room_after[threading.get_ident()]
            _load_ended.notify_all()


def claim_memory(nbytes: int) -> bool:
    """As `fits_in_memory`, but it first waits for any other loads that it would not fit beside."""
    thread = threading.get_ident()
    with _load_ended:
        if thread not in _room_after:
            return fits_in_memory(nbytes)
        _room_after[thread] = math.inf
        _load_ended.wait_for(lambda: nbytes <= _MEMORY_SHARE * min(_room_after.values()))
        if fits := fits_in_memory(nbytes):
            _room_after[thread] = min(available_memory(), *_room_after.values()) - nbytes
        return fits


def fits_in_memory(nbytes: int) -> bool:
    return nbytes <= _MEMORY_SHARE * available_memory()


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the machine and each enclosing control group has left."""
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, KeyError):
        room.append(_counters(root / "proc/meminfo")["MemAvailable:"] * 1024)
    for folder in cgroup_folders("memory", root):
        for limit, usage, reclaimable in (_CGROUP_V2, _CGROUP_V2_HIGH, _CGROUP_V1):
            with contextlib.suppress(OSError, ValueError):  # the other version, or "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = _counters(folder / "memory.stat")
                room.append(left + sum(counters.get(name, 0) for name in reclaimable))
    return max(0, min(room))


def _counters(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
