"""A shard's engine, which can search its pieces with any bias, wherever the plan put that table.

It reads the biases of its own rows from the bundle. Any table of width 1 and equal length could be asked for,
and a DeepFM has many, so only those that are named as biases are read before a search wants them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ragbag.cluster.planner import Piece
from ragbag.core.description import Feature
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Job
from ragbag.core.requests import Request, TopKRequest
from ragbag.core.results import Result
from ragbag.formats.bundle import Bundle
from ragbag.formats.parts import ModelParts
from ragbag.kernels.table import PackedTable
from ragbag.runtime.engine import LocalEngine
from ragbag.runtime.operators.base import CheckedJob
from ragbag.runtime.options import RunOptions


@dataclass(slots=True, eq=False)
class _BiasedJob(CheckedJob):
    engine: LocalEngine
    job: Job


class ShardEngine(LocalEngine):
    """`pieces` says which rows of the bundle each table of `parts` holds."""

    def __init__(
        self, parts: ModelParts, options: RunOptions, bundle: Bundle, pieces: Mapping[str, Piece]
    ) -> None:
        super().__init__(parts, options)
        self._parts, self._options, self._pieces = parts, options, pieces
        self._engines: dict[tuple[str, str], LocalEngine] = {}
        self._biases = {(name, piece.start, piece.stop): parts.tables[name] for name, piece in pieces.items()}
        narrow: defaultdict[int, list[str]] = defaultdict(list)
        for name, info in bundle.tables.items():
            if info.dim == 1:
                narrow[info.rows].append(name)
        self._narrow = {table: narrow[bundle.tables[table].rows] for table in pieces}
        # Open only if it may be needed, since it keeps a replaced file on the disk.
        self._bundle = bundle if any(self._narrow.values()) else None
        for table, names in self._narrow.items():
            for name in names:
                if "bias" in name.lower() and bundle.tables[table].dim > 1:
                    self._biases_for(table, name)

    def _prepare_rows(self, request: Request) -> Job:
        if not isinstance(request, TopKRequest):
            return super()._prepare_rows(request)
        request = replace(request, is_part=True)
        if request.bias is None:
            return super()._prepare_rows(request)
        table = self.description.feature(request.table).table
        if request.bias not in self._narrow[table]:
            return super()._prepare_rows(request)  # to be refused
        engine = self._engines.get((table, request.bias)) or self._engine_for(table, request.bias)
        job = engine.prepare(request)
        return _BiasedJob(request, job.cost, job.reply_bytes, engine, job)

    def _run_rows(self, jobs: Sequence[Any]) -> list[Result | RagbagError]:
        by_engine: defaultdict[LocalEngine | None, dict[int, Job]] = defaultdict(dict)
        for position, job in enumerate(jobs):
            engine, own = (job.engine, job.job) if isinstance(job, _BiasedJob) else (None, job)
            by_engine[engine][position] = own
        outcomes: dict[int, Result | RagbagError] = {}
        for engine, group in by_engine.items():
            run = engine.run if engine else super()._run_rows
            outcomes.update(zip(group, run([*group.values()]), strict=True))
        return [outcomes[position] for position in range(len(jobs))]

    def _engine_for(self, table: str, bias: str) -> LocalEngine:
        """One that holds the piece and its biases, and nothing else."""
        parts = self._parts
        tables = {bias: self._biases_for(table, bias), table: parts.tables[table]}
        features = {bias: Feature(bias)} | {k: f for k, f in parts.features.items() if f.table == table}
        engine = LocalEngine(ModelParts(tables, features, {}, parts.revision), self._options)
        return self._engines.setdefault((table, bias), engine)

    def _biases_for(self, table: str, bias: str) -> PackedTable:
        key = bias, self._pieces[table].start, self._pieces[table].stop
        if key not in self._biases:
            assert self._bundle is not None
            self._biases[key] = self._bundle.read_table(*key, threads=self._options.threads)
        return self._biases[key]
