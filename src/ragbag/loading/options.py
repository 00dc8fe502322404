"""From a checkpoint or a bundle to a Model."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragbag.core.description import Feature
from ragbag.core.errors import CheckpointError, InvalidRequest, quoted
from ragbag.formats.blocks import Progress
from ragbag.formats.bundle import Bundle, open_bundle
from ragbag.formats.bundle.targets import file_path
from ragbag.formats.bundle.writer import write_plan
from ragbag.formats.checkpoint import Checkpoint, read_checkpoint
from ragbag.formats.checkpoint.live import is_module
from ragbag.formats.parts import ModelParts
from ragbag.kernels.cpu import resolve_threads
from ragbag.loading.keys import key_files, with_keys
from ragbag.loading.placement import place
from ragbag.loading.planning import Choices, load_warnings, plan_conversion
from ragbag.runtime.engine import check_run_options
from ragbag.runtime.model import Model
from ragbag.runtime.options import RunOptions


def load(
    source: Any,
    *,
    example: Sequence[Any] | None = None,
    method: str | None = None,
    dtype: str | Mapping[str, str] | None = None,
    dense: str | Mapping[str, str] | None = None,
    tables: str | Iterable[str] | None = None,
    features: Mapping[str, Feature] | None = None,
    pooling: str | Mapping[str, str] | None = None,
    padding_id: int | Mapping[str, int | None] | None = None,
    keys: Mapping[str, Any] | None = None,
    unknown_id: int | Mapping[str, int | None] | None = None,
    root: str | None = None,
    layout: str | Mapping[str, str] | None = None,
    mmap: bool | None = None,
    reduce_range: bool | None = None,
    threads: int | None = None,
    backend: str | Mapping[str, str] = "native",
    costs: Mapping[str, Mapping[str, float]] | None = None,
) -> Model:
    """Loads the tables, LSTMs, GRUs and graph of a checkpoint, a bundle, a mapping of arrays or a module.

    Options name a table or a layer by its name, by a unique dotted suffix of it, or by a glob.

    Args:
        source: A path to a file or a folder, a mapping of keys to arrays, a `torch.nn.Module`, or a
            `torch.export.ExportedProgram`.
        example: A module's positional arguments, as a tuple. The module is then exported, so it can score.
        method: The module's method to export, instead of `forward`.
        dtype: `fp32`, `fp16`, `int8` or `int4`, or `{glob: dtype}`. By default, what is bundled or
            already quantized is kept, and the rest becomes int8, or fp32 at width 1. LSTMs and GRUs are fp32
            if asked, else int8.
        dense: `fp32` or `int8`, or `{glob: format}`, for the graph's dense layers. By default, what is
            bundled is kept, and the rest is fp32.
        tables: The matrices to load as tables, instead of those that look like tables. A Linear brings
            its bias, as the table `NAME.bias`.
        features: More features, beyond each table's own, from which they inherit what they do not state.
        pooling: `sum`, `mean`, `max` or `none`, or `{glob: pooling}`, over what the source records.
        padding_id: The id that counts for nothing, or `{glob: id or None}`. It is a row, with keys too.
        keys: `{glob: keys}`, for tables that take keys instead of rows. Each is a sequence in the order of
            the rows, a mapping of keys to rows, or a file's path. None takes the source's own keys away.
        unknown_id: The row that an unknown key reads, or `{glob: row or None}`. Without one, such a key is
            out of range.
        root: The dotted key of the part to load, where a file holds several models.
        layout: What a quantized checkpoint does not record, such as `{"item": "int8:16"}`.
        mmap: Whether to serve tables from disk. By default, only if they do not fit in memory.
        reduce_range: Whether int8 layers use 7-bit activations. The default follows the CPU.
        threads: The most threads to use. The default is the cores that this process may use.
        backend: `native`, `fbgemm` or `reference`, or one for each of `lookup`, `encode` and `top_k`.
        costs: Overrides of the operators' cost estimates.
    """
    return LoadOptions(
        example=example,
        method=method,
        dtype=dtype,
        dense=dense,
        tables=tables,
        features=features,
        pooling=pooling,
        padding_id=padding_id,
        keys=keys,
        unknown_id=unknown_id,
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

    example: Sequence[Any] | None = None
    method: str | None = None
    dtype: str | Mapping[str, str] | None = None
    dense: str | Mapping[str, str] | None = None
    tables: str | Iterable[str] | None = None
    features: Mapping[str, Feature] | None = None
    pooling: str | Mapping[str, str] | None = None
    padding_id: int | Mapping[str, int | None] | None = None
    keys: Mapping[str, Any] | None = None
    unknown_id: int | Mapping[str, int | None] | None = None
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
            dtype=self.dtype,
            features=self.features,
            pooling=self.pooling,
            padding_id=self.padding_id,
            dense=self.dense,
        )

    @property
    def key_files(self) -> list[Path]:
        return key_files(self.keys)

    def read(self, source: Any) -> Checkpoint:
        """The source with its keys. A Checkpoint has been read, and has them already."""
        if isinstance(source, Checkpoint):
            return source
        return with_keys(self._read_any(source), self.keys, self.unknown_id)

    def _read_any(self, source: Any) -> Checkpoint:
        if self.example is not None:
            if not is_module(source):
                raise InvalidRequest(
                    f"example is for a live torch module, but the source is a {type(source).__name__}. Leave "
                    "it out, or pass the module."
                )
            from ragbag.loading.example import read_module  # imports torch

            return read_module(source, self.example, self.method, self._read)
        if self.method is not None:
            raise InvalidRequest("method means nothing without example. Pass its arguments as example=(...).")
        return self._read(source)

    def _read(self, source: Any) -> Checkpoint:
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
        for warning in load_warnings(checkpoint, choices):
            warnings.warn(warning, stacklevel=4)  # the caller of `ragbag.load`
        return place(
            plan_conversion(checkpoint, choices),
            checkpoint,
            self.mmap,
            threads=threads,
            may_be_overwritten=may_be_overwritten,
            progress=progress,
        )

    def convert(
        self, source: Any, path: str | os.PathLike[str], *, progress: Progress | None = None
    ) -> Bundle:
        """Writes the bundle that `load(source).save(path)` would, a block at a time."""
        choices, threads = self.choices, resolve_threads(self.threads)
        checkpoint, target = self.read(source), file_path(path)
        if (
            checkpoint.bundle is None
            and os.path.exists(target)
            and any(map(target.samefile, checkpoint.files))
        ):
            raise CheckpointError(
                f"{quoted(target)} is the checkpoint itself, which would be lost. Write to another file."
            )
        if os.path.exists(target) and any(map(target.samefile, self.key_files)):
            raise CheckpointError(f"{quoted(target)} holds keys, which would be lost. Write to another file.")
        write_plan(plan_conversion(checkpoint, choices), target, threads=threads, progress=progress)
        return open_bundle(target)
