"""One copy of a model's tables for all workers: a bundle in a nameless file, which each of them maps.

Inheriting the tables through `fork` would serve only until the first reload, since workers swap in place.
"""

import ctypes
import logging
import mmap
import os
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ragbag.core.arrays import Bytes
from ragbag.core.errors import CheckpointError
from ragbag.kernels.cpu import available_threads, resolve_threads
from ragbag.kernels.table import HUGE_PAGE, PackedTable, huge_pages_wanted
from ragbag.runtime.blocks import Progress
from ragbag.runtime.bundle import open_bundle
from ragbag.runtime.bundle.files import private_file
from ragbag.runtime.bundle.header import build_header
from ragbag.runtime.bundle.writer import stream_plan
from ragbag.runtime.engine import LocalEngine, check_run_options
from ragbag.runtime.loading import LoadOptions
from ragbag.runtime.memory import available_memory, fits_in_memory
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.runtime.planning import make_plan

log = logging.getLogger(__name__)

# Linux's numbers for two flags that the mmap module does not name.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


@dataclass(frozen=True)
class Recipe:
    """What a worker needs beside the file."""

    options: RunOptions
    in_memory: bool

    def for_each_of(self, workers: int) -> "Recipe":
        threads = self.options.threads or max(available_threads() // workers, 1)
        return replace(self, options=replace(self.options, threads=threads))


class SharedModel:
    """Owns the file. Its memory is freed once this is dropped and no worker maps it."""

    def __init__(self, descriptor: int, recipe: Recipe) -> None:
        self.descriptor = descriptor
        self.recipe = recipe
        weakref.finalize(self, os.close, descriptor)


def share_model(source: Path, options: LoadOptions, progress: Progress | None = None) -> SharedModel:
    """Converts a block at a time, straight into the shared file, so there is never a second copy."""
    check_run_options(options.run_options)
    plan = make_plan(options.read(source), options.choices)
    size = build_header(plan).file_size
    fits = fits_in_memory(size)
    if options.mmap is False and not fits:
        raise CheckpointError(f"the model's {size} bytes do not fit in memory. Pass --mmap to use the disk.")
    if hasattr(os, "memfd_create") and fits and not options.mmap:
        model = SharedModel(os.memfd_create("ragbag-model"), Recipe(options.run_options, in_memory=True))
        os.ftruncate(model.descriptor, size)
        _back_with_huge_pages(model.descriptor, size)
    else:
        with private_file(source, size) as descriptor:
            model = SharedModel(os.dup(descriptor), Recipe(options.run_options, in_memory=False))
    stream_plan(plan, model.descriptor, threads=resolve_threads(options.threads), progress=progress)
    return model


def open_engine(descriptor: int, recipe: Recipe) -> LocalEngine:
    """A worker's view of the shared model. Closes `descriptor`."""
    bundle = open_bundle("the shared model", descriptor=descriptor)
    if recipe.in_memory:
        memory = _map_aligned(descriptor, bundle.nbytes)[2]
        memory[:: mmap.PAGESIZE].max()  # takes the page faults now, and not in the first requests
        mapped = {}
        for table in bundle.stored.values():
            info, start = table.info, table.data.start
            rows = memory[start : start + info.nbytes].reshape(info.rows, -1)
            mapped[table] = PackedTable(rows, info.dtype, info.dim)
    else:
        mapped = bundle.map_tables(read_ahead=bundle.nbytes <= available_memory())
    tables = {name: mapped[table] for name, table in bundle.stored.items()}
    return LocalEngine(ModelParts(tables, bundle.features, bundle.lstms, bundle.revision), recipe.options)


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
    if (
        map_at(address, ctypes.c_size_t(size), mmap.PROT_READ, flags, descriptor, ctypes.c_int64(0))
        != address.value
    ):
        raise CheckpointError(f"cannot map the shared model: {os.strerror(ctypes.get_errno())}.")
    return region, start, memory[start : start + size]
