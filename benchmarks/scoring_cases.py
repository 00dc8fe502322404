"""The whole models that the benchmarks score: their shapes, their requests, and their exported files.

A model is built, exported and quantized with short tables. Each contender's tables are then lengthened by
repeating their rows, which is quick to build and no quicker to read.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import scoring_models as models
import torch
from bag_shapes import SHAPES
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ragbag.kernels.table import allocate

BUILD = Path(__file__).resolve().parents[1] / "build"
SHORT_ROWS = 2039
STEPS = 50

Request = dict[str, np.ndarray]


@dataclass(frozen=True)
class Ids:
    """Uniform ids of a table: one a row, a bag of `count`, or a history of up to `count` padded with 0."""

    table: str
    count: int = 1
    padded: bool = False

    @property
    def is_bag(self) -> bool:
        return self.count > 1 and not self.padded


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[Mapping[str, int]], nn.Module]
    rows: Mapping[str, int]
    ids: Mapping[str, Ids]
    dense: int = 0
    # Whether the input "length" gives the real steps of the padded history.
    takes_length: bool = False
    # The inputs that describe the user, where the case is also run with one user shared.
    user: frozenset[str] = field(default_factory=frozenset)

    def capped(self, max_rows: int) -> "Case":
        return replace(self, rows={name: min(rows, max_rows) for name, rows in self.rows.items()})

    def request(self, rng: np.random.Generator, batch: int) -> Request:
        request = {"dense": rng.random((batch, self.dense), np.float32)} if self.dense else {}
        for name, ids in self.ids.items():
            shape = (batch,) if ids.count == 1 else (batch, ids.count)
            request[name] = rng.integers(int(ids.padded), self.rows[ids.table], shape)
            if ids.padded:
                lengths = rng.integers(ids.count // 2, ids.count + 1, batch)
                request[name][np.arange(ids.count) >= lengths[:, None]] = 0
                if self.takes_length:
                    request["length"] = lengths
        return request

    def tensors(self, request: Request) -> models.Inputs:
        """The argument of `forward`, in which a bag is flat ids and offsets."""
        tensors = {name: torch.from_numpy(value) for name, value in request.items()}
        for name, ids in self.ids.items():
            if ids.is_bag:
                tensors[name] = tensors[name].flatten()
                tensors[f"{name}_offsets"] = torch.arange(0, len(tensors[name]), ids.count)
        return tensors

    @cached_property
    def short_model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build(self.capped(SHORT_ROWS).rows).eval().requires_grad_(False)

    @cached_property
    def short_request(self) -> Request:
        return self.capped(SHORT_ROWS).request(np.random.default_rng(0), 5)

    @cached_property
    def multiplies_a_row(self) -> float:
        """The multiply-adds of the matrix products, as the model is written."""
        with FlopCounterMode(display=False) as counter:
            rows = len(self.short_model(self.tensors(self.short_request)))
        return counter.get_total_flops() / 2 / rows

    def cached(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file made from the short model. It is written again only when the benchmark or torch changes."""
        key = hashlib.sha256(repr((torch.__version__, self.capped(SHORT_ROWS).rows)).encode())
        for part in ("cases", "models", "onnx"):
            key.update(Path(__file__).with_name(f"scoring_{part}.py").read_bytes())
        path = BUILD / "scoring" / f"{self.name}-{key.hexdigest()[:12]}" / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(unfinished := path.with_name(f"{os.getpid()}-{name}"))
            unfinished.replace(path)
        return path

    def archive(self) -> Path:
        """The short model's `torch.export` archive, with a free batch."""

        def export(path: Path) -> None:
            example = self.tensors(self.short_request)
            free = {name: {0: torch.export.Dim.AUTO} for name in example}
            torch.export.save(torch.export.export(self.short_model, (example,), dynamic_shapes=(free,)), path)

        return self.cached("model.pt2", export)


def repeat_rows(block: np.ndarray, start: int, out: np.ndarray) -> None:
    """Fills `out` with the rows, from row `start`, of a table that repeats `block` without end."""
    block = np.roll(block, -start, axis=0)
    for first in range(0, len(out), len(block)):
        out[first : first + len(block)] = block[: len(out) - first]


def lengthened(block: np.ndarray, rows: int) -> np.ndarray:
    """Every contender's tables come from here, so all are aligned alike and all get huge pages."""
    table = allocate(rows * block[0].nbytes).view(block.dtype).reshape(rows, -1)
    repeat_rows(block, 0, table)
    return table


def _dlrm(name: str, shape_name: str, bottom: tuple, interaction: type, top: tuple) -> Case:
    shape = SHAPES[shape_name]
    return Case(
        name,
        partial(models.Dlrm, bag_sizes=shape.bag_sizes, bottom=bottom, interaction=interaction, top=top),
        dict(zip(shape.keys, shape.rows, strict=True)),
        {key: Ids(key, size) for key, size in zip(shape.keys, shape.bag_sizes, strict=True)},
        dense=bottom[0],
    )


def _deepfm() -> Case:
    criteo = SHAPES["Criteo"]
    rows = dict(zip(criteo.keys, criteo.rows, strict=True))
    return Case(
        "DeepFM",
        models.DeepFm,
        rows | {f"{key}_linear": count for key, count in rows.items()},
        {key: Ids(key) for key in rows},
        dense=13,
        user=frozenset({"dense", *criteo.keys[:13]}),
    )


def _two_towers() -> Case:
    """Rows, and ids a bag."""
    user = {"user": (1_000_000, 1), "history": (1_000_000, 20), "region": (1000, 1), "age": (10, 1)}
    item = {"item": (1_000_000, 1), "tags": (100_000, 5), "brand": (10_000, 1), "category": (1000, 1)}
    fields = user | item
    return Case(
        "two-tower",
        partial(models.TwoTowers, bag_sizes=[size for _, size in fields.values()]),
        {name: rows for name, (rows, _) in fields.items()},
        {name: Ids(name, size) for name, (_, size) in fields.items()},
        user=frozenset(user),
    )


_HISTORY = {"history": Ids("item", STEPS, padded=True), "item": Ids("item")}
_CASES = (
    _dlrm("RMC1", "RMC1", (128, 64, 32), models.Concatenation, (256, 64, 1)),
    _dlrm("RMC3", "RMC3", (2560, 1024, 256, 32), models.Concatenation, (512, 256, 1)),
    _dlrm("DLRM", "Criteo", (13, 512, 256, 64, 16), models.PairwiseDots, (512, 256, 1)),
    _dlrm("DCNv2", "MLPerf", (13, 512, 256, 128), models.LowRankCrosses, (1024, 1024, 512, 256, 1)),
    _deepfm(),
    Case(
        "DIN",
        models.Din,
        {"user": 1_000_000, "item": 1_000_000},
        {"user": Ids("user"), **_HISTORY},
        user=frozenset({"user", "history"}),
    ),
    Case("SASRec", partial(models.SasRec, steps=STEPS), {"item": 1_000_000}, _HISTORY, takes_length=True),
    _two_towers(),
)
CASES = {case.name: case for case in _CASES}
