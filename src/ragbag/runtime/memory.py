"""How much more memory this process can take."""

import contextlib
import os
from pathlib import Path

from ragbag.kernels.cpu import cgroup_folders

# The limit, the usage, and the entries of memory.stat that the kernel can reclaim.
_CGROUP_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
# The rest is left for requests, and for the rest of the process.
_MEMORY_SHARE = 0.9


def fits_in_memory(nbytes: int) -> bool:
    return nbytes <= _MEMORY_SHARE * available_memory()


def available_memory(root: Path = Path("/")) -> int:
    """The least of what the machine and each enclosing control group has left."""
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, KeyError):
        room.append(_counters(root / "proc/meminfo")["MemAvailable:"] * 1024)
    for folder in cgroup_folders("memory", root):
        for limit, usage, reclaimable in (_CGROUP_V2, _CGROUP_V1):
            with contextlib.suppress(OSError, ValueError):  # the other version, or "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                counters = _counters(folder / "memory.stat")
                room.append(left + sum(counters.get(name, 0) for name in reclaimable))
    return max(0, min(room))


def _counters(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
