"""What this CPU can do, and how much of it this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ragbag.core.arrays import as_int
from ragbag.core.errors import InvalidRequest
from ragbag.kernels import _native

MAX_THREADS = 1024

# These add pairs of u8*s8 products in 16 bits, which full-range activations would saturate.
_SATURATING_ISAS = ("avx2", "avx512")


def supported_isas() -> list[str]:
    """Slowest first."""
    return list(_native.supported_isas())


def left_out_isas() -> list[str]:
    """Those that the compiler which built this package does not know, whatever the CPU has."""
    return str(_native.LEFT_OUT_ISAS).split()


def detected_isa() -> str:
    return supported_isas()[-1]


def active_isa() -> str:
    """The detected ISA, or the one in RAGBAG_ISA, which is refused if unknown or unsupported."""
    return str(_native.active_isa())


@contextlib.contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Switches the whole process, for tests and benchmarks."""
    before = active_isa()
    _native.set_active_isa(name)
    try:
        yield
    finally:
        _native.set_active_isa(before)


def default_reduce_range() -> bool:
    """True on x86 without VNNI. Scalar follows its family, to agree with the CPUs most like it."""
    isa = active_isa()
    return isa in _SATURATING_ISAS or (isa == "scalar" and "neon" not in supported_isas())


def resolve_threads(threads: int | None) -> int:
    if threads is None:
        return available_threads()
    if not 1 <= as_int(threads, "threads") <= MAX_THREADS:
        raise InvalidRequest(f"threads is {threads}, but must be from 1 to {MAX_THREADS}.")
    return int(threads)


def use_pool(number: int) -> None:
    """Gives this thread's kernels a numbered pool of threads, which serves one call at a time."""
    _native.use_pool(number)


def available_threads(root: Path = Path("/")) -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min(cores, _cpu_quota(root), MAX_THREADS)))


@cache
def _cpu_quota(root: Path) -> float:
    """The tightest quota, in cores, from this process's cgroup up to the top."""
    quota = math.inf
    for folder in cgroup_folders("cpu", root):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # No limit reads as "max" in version 2, and as -1 in version 1.
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                allowed, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders that may hold this process's limits, in cgroup version 1 or 2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        lines = ["0::/"]
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents))
