"""From a checkpoint or a bundle to a Model."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ragbag.core.description import Feature
from ragbag.core.errors import InvalidRequest, quoted
from ragbag.kernels.cpu import resolve_threads
from ragbag.runtime.blocks import Progress
from ragbag.runtime.bundle import Bundle
from ragbag.runtime.checkpoint import Checkpoint, read_checkpoint
from ragbag.runtime.conversion import build_parts, write_checkpoint
from ragbag.runtime.engine import check_run_options
from ragbag.runtime.model import Model
from ragbag.runtime.parts import ModelParts, RunOptions
from ragbag.runtime.planning import Choices


def load(
    source: Any,
    *,
    dtype: str | Mapping[str, str] | None = None,
    tables: str | Iterable[str] | None = None,
    features: Mapping[str, Feature] | None = None,
    pooling: str | Mapping[str, str] | None = None,
    padding_id: int | Mapping[str, int | None] | None = None,
    root: str | None = None,
    layout: str | Mapping[str, str] | None = None,
    mmap: bool | None = None,
    reduce_range: bool | None = None,
    threads: int | None = None,
    backend: str | Mapping[str, str] = "native",
    costs: Mapping[str, Mapping[str, float]] | None = None,
) -> Model:
    """Loads the embedding tables and LSTMs of a checkpoint, a bundle, a mapping of arrays or a module.

    Options name a table by its name, by a unique dotted suffix of it, or by a glob.

    Args:
        source: A path to a file or a folder, a mapping of keys to arrays, or a `torch.nn.Module`.
        dtype: `fp32`, `fp16`, `int8` or `int4`, or `{glob: dtype}`. By default, what is bundled or
            already quantized is kept, and the rest becomes int8. LSTMs are fp32 if asked, else int8.
        tables: The matrices to load as tables, instead of those that look like tables.
        features: More features, beyond each table's own, from which they inherit what they do not state.
        pooling: `sum`, `mean`, `max` or `none`, or `{glob: pooling}`, over what the source records.
        padding_id: The id that counts for nothing, or `{glob: id or None}`.
        root: The dotted key of the part to load, where a file holds several models.
        layout: What a quantized checkpoint does not record, such as `{"item": "int8:16"}`.
        mmap: Whether to serve tables from disk. By default, only if they do not fit in memory.
        reduce_range: Whether int8 LSTMs use 7-bit activations. The default follows the CPU.
        threads: The most threads to use. The default is the cores that this process may use.
        backend: `native`, `fbgemm` or `reference`, or one for each of `lookup`, `encode` and `top_k`.
        costs: Overrides of the operators' cost estimates.
    """
    return LoadOptions(
        dtype=dtype,
        tables=tables,
        features=features,
        pooling=pooling,
        padding_id=padding_id,
        root=root,
        layout=layout,
        mmap=mmap,
        reduce_range=reduce_range,
        threads=threads,
        backend=backend,
        costs=costs,
    ).load(source)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The options of `load` as one picklable value. Each method takes what `load` does, or a Checkpoint."""

    dtype: str | Mapping[str, str] | None = None
    tables: str | Iterable[str] | None = None
    features: Mapping[str, Feature] | None = None
    pooling: str | Mapping[str, str] | None = None
    padding_id: int | Mapping[str, int | None] | None = None
    root: str | None = None
    layout: str | Mapping[str, str] | None = None
    mmap: bool | None = None
    reduce_range: bool | None = None
    threads: int | None = None
    backend: str | Mapping[str, str] = "native"
    costs: Mapping[str, Mapping[str, float]] | None = None

    @property
    def run_options(self) -> RunOptions:
        return RunOptions(self.reduce_range, self.threads, self.backend, self.costs)

    @property
    def choices(self) -> Choices:
        return Choices.of(
            dtype=self.dtype, features=self.features, pooling=self.pooling, padding_id=self.padding_id
        )

    def read(self, source: Any) -> Checkpoint:
        if isinstance(source, Checkpoint):
            return source
        return read_checkpoint(source, tables=self.tables, root=self.root, layout=self.layout)

    def load(
        self, source: Any, *, may_be_overwritten: bool = False, progress: Progress | None = None
    ) -> Model:
        """A server passes `may_be_overwritten`, so that it never maps the user's own file."""
        check_run_options(self.run_options)
        return Model(
            self.parts(source, may_be_overwritten=may_be_overwritten, progress=progress), self.run_options
        )

    def parts(
        self, source: Any, *, may_be_overwritten: bool = False, progress: Progress | None = None
    ) -> ModelParts:
        if self.mmap is not None and not isinstance(self.mmap, bool):
            raise InvalidRequest(f"mmap is {quoted(self.mmap)}, but must be True, False or None.")
        choices, threads = self.choices, resolve_threads(self.threads)
        checkpoint = self.read(source)
        for warning in checkpoint.warnings:
            warnings.warn(warning, stacklevel=4)  # the caller of `ragbag.load`
        return build_parts(
            checkpoint,
            choices,
            threads=threads,
            mmap=self.mmap,
            may_be_overwritten=may_be_overwritten,
            progress=progress,
        )

    def convert(
        self, source: Any, path: str | os.PathLike[str], *, progress: Progress | None = None
    ) -> Bundle:
        """Writes the bundle that `load(source).save(path)` would, a block at a time."""
        choices, threads = self.choices, resolve_threads(self.threads)
        return write_checkpoint(self.read(source), choices, path, threads=threads, progress=progress)
