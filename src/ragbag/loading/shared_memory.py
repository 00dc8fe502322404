"""A nameless file in memory, which several processes map, on huge pages where the system allows."""

import contextlib
import ctypes
import logging
import mmap
import os
from collections.abc import Iterator

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError
from ragbag.kernels.table import HUGE_PAGE, huge_pages_wanted

log = logging.getLogger(__name__)

# Linux's numbers for two flags that the mmap module does not name.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


@contextlib.contextmanager
def create_shared_memory(size: int) -> Iterator[int]:
    with open(os.memfd_create("ragbag-model"), "rb+", buffering=0) as file:
        file.truncate(size)
        _back_with_huge_pages(file.fileno(), size)
        yield file.fileno()


def map_shared_memory(descriptor: int, size: int) -> Bytes:
    memory = _map_aligned(descriptor, size)[2]
    memory[:: mmap.PAGESIZE].max()  # takes the page faults now, and not in the first requests
    return memory


def _back_with_huge_pages(descriptor: int, size: int) -> None:
    """Shared memory ignores MADV_HUGEPAGE on most systems, but Linux 6.1 and later will collapse it."""
    whole = size - size % HUGE_PAGE
    if not whole or not huge_pages_wanted():
        return
    region, start, memory = _map_aligned(descriptor, size)
    memory[:whole:HUGE_PAGE].max()  # a range with no page at all is not collapsed
    try:
        region.madvise(_MADV_COLLAPSE, start, whole)
    except OSError as error:
        log.warning("the shared tables are not all on huge pages (%s), which slows lookups", error.strerror)


def _map_aligned(descriptor: int, size: int) -> tuple[mmap.mmap, int, Bytes]:
    """Maps a file at a huge page's border, which Python cannot do, inside a region that owns the mapping."""
    region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    address = ctypes.c_void_p(memory.ctypes.data + start)
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.restype = ctypes.c_void_p
    flags = mmap.MAP_SHARED | _MAP_FIXED
    mapped = map_at(address, ctypes.c_size_t(size), mmap.PROT_READ, flags, descriptor, ctypes.c_int64(0))
    if mapped != address.value:
        raise CheckpointError(f"cannot map the shared model: {os.strerror(ctypes.get_errno())}.")
    return region, start, memory[start : start + size]
