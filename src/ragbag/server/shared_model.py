"""One copy of a model's tables for all workers: a bundle in a nameless file, which each of them maps.

Inheriting the tables through `fork` would serve only until the first reload, since workers swap in place.
"""

import os
import warnings
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

from ragbag.formats.blocks import Progress
from ragbag.kernels.cpu import available_threads, resolve_threads
from ragbag.loading.options import LoadOptions
from ragbag.loading.placement import Placement, choose_placement, map_copy, write_copy
from ragbag.loading.planning import load_warnings, plan_conversion
from ragbag.runtime.engine import LocalEngine, check_run_options
from ragbag.runtime.options import RunOptions


@dataclass(frozen=True)
class Recipe:
    """What a worker needs beside the file."""

    options: RunOptions
    placement: Placement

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
    checkpoint = options.read(source)
    for warning in load_warnings(checkpoint, options.choices):
        warnings.warn(warning, stacklevel=2)
    plan = plan_conversion(checkpoint, options.choices)
    placement = choose_placement(plan, options.mmap, for_workers=True)
    descriptor = write_copy(plan, placement, source, resolve_threads(options.threads), progress)
    return SharedModel(descriptor, Recipe(options.run_options, placement))


def open_engine(descriptor: int, recipe: Recipe) -> LocalEngine:
    """Closes `descriptor`."""
    return LocalEngine(map_copy(descriptor, recipe.placement), recipe.options)
