"""The contenders for a whole model: ragbag, and torch and ONNX Runtime in each of their forms."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scoring_cases import Case, Request, lengthened
from scoring_models import Inputs
from scoring_onnx import INT8_FORMS, OnnxPeer
from torch import nn

from ragbag.kernels.cpu import default_reduce_range
from ragbag.kernels.table import PackedTable
from ragbag.loading.options import LoadOptions
from ragbag.runtime.model import Model

Tables = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Contender:
    library: str
    dtype: str
    form: str
    # Untimed: puts a request in the contender's own form, and gives the call to time.
    prepare: Callable[[Request], Callable[[], Any]]

    @property
    def group(self) -> str:
        """The forms of a group compete for one column."""
        return f"{self.library} {self.dtype}"

    @property
    def name(self) -> str:
        return f"{self.group} {self.form}".strip()

    @property
    def repeats_answers(self) -> bool:
        """Whether this is only another way to call the same kernels."""
        return self.form.endswith(("frozen", "bound"))

    def answers(self, requests: Sequence[Request]) -> np.ndarray:
        results = (self.prepare(request)() for request in requests)
        return np.concatenate([each["output"] if isinstance(each, Mapping) else each for each in results])


def full_tables(case: Case) -> Tables:
    """One copy, which every contender with fp32 tables reads."""
    short = case.short_model.tables
    return {name: lengthened(short[name].weight.numpy(), rows) for name, rows in case.rows.items()}


def ragbag_model(case: Case, tables: Tables, dtype: str, dense: str) -> Model:
    options = LoadOptions(dtype=dtype, dense=dense, threads=1)
    parts = options.parts(case.archive())
    packed = dict(parts.tables)
    for name, table in tables.items():
        short = packed[f"tables.{name}"]
        data = table.view(np.uint8) if dtype == "fp32" else lengthened(short.data, len(table))
        packed[f"tables.{name}"] = PackedTable(data, dtype, short.dim)
    return Model(replace(parts, tables=packed), options.run_options)


def ragbag_contender(model: Model, dtype: str, form: str = "") -> Contender:
    return Contender("ragbag", dtype, form, lambda request: partial(model.score, request))


def torch_eager(case: Case, tables: Tables) -> Contender:
    """The reference for every other contender's answers."""
    return _torch_contender(case, "fp32", "eager", _torch_model(case, tables))


def peers(case: Case, tables: Tables, *, aot: bool) -> Iterator[Contender]:
    """All but `torch_eager`."""
    fp32, int8 = _torch_model(case, tables), _quantized(case, _torch_model(case, tables))
    yield _torch_contender(case, "fp32", "frozen", _frozen(case, fp32))
    yield _torch_contender(case, "int8", "eager", int8)
    yield _torch_contender(case, "int8", "frozen", _frozen(case, int8))
    if aot:
        yield _ahead_of_time(case, tables)
    for form in (None, *INT8_FORMS):
        peer = OnnxPeer(case, tables, form, default_reduce_range())
        dtype = "int8" if form else "fp32"
        yield Contender("ORT", dtype, form or "run", peer.call)
        yield Contender("ORT", dtype, f"{form}, bound" if form else "bound", peer.bound_call)


def _torch_contender(case: Case, dtype: str, form: str, model: Callable[[Inputs], Any]) -> Contender:
    return Contender("torch", dtype, form, lambda request: partial(model, case.tensors(request)))


def _torch_model(case: Case, tables: Tables) -> nn.Module:
    model = copy.deepcopy(case.short_model)
    for name, table in tables.items():
        model.tables[name].weight = nn.Parameter(torch.from_numpy(table), requires_grad=False)
    return model


class _Int8Bag(nn.Module):
    """The kernel of torch.ao's quantized EmbeddingBag, on rows that are already packed."""

    def __init__(self, short: nn.EmbeddingBag, rows: int) -> None:
        super().__init__()
        block = torch.ops.quantized.embedding_bag_byte_prepack(short.weight).numpy()
        self.register_buffer("packed", torch.from_numpy(lengthened(block, rows)))

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(self.packed, ids, offsets)


def _quantized(case: Case, model: nn.Module) -> nn.Module:
    """Dynamic int8 layers and int8 bags. A table that is read a row at a time stays fp32."""
    for name, short in case.short_model.tables.items():
        if isinstance(short, nn.EmbeddingBag):
            model.tables[name] = _Int8Bag(short, case.rows[name])
    per_channel = torch.ao.quantization.per_channel_dynamic_qconfig
    return torch.ao.quantization.quantize_dynamic(model, {nn.Linear: per_channel}, inplace=True)


def _frozen(case: Case, model: nn.Module) -> Callable[[Inputs], Any]:
    traced = torch.jit.trace(model.eval(), (case.tensors(case.short_request),), check_trace=False)
    return torch.jit.freeze(traced)


class _TablesAsInputs(nn.Module):
    """Keeps the full tables out of a compiled library."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs, weights: Inputs) -> torch.Tensor:
        return torch.func.functional_call(self.model, weights, (inputs,))


def _ahead_of_time(case: Case, tables: Tables) -> Contender:
    """AOTInductor, compiled for each batch size."""
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    weights = {f"tables.{name}.weight": torch.from_numpy(table) for name, table in tables.items()}

    def write(batch: int, path: Path) -> None:
        example = case.tensors(case.request(np.random.default_rng(0), batch))
        with torch.inference_mode(False), torch.no_grad():
            program = torch.export.export(_TablesAsInputs(case.short_model), (example, weights))
            # Inductor's pattern for attention raises at batch 1.
            configs = {"freezing": True, "pattern_matcher": (case.name, batch) != ("SASRec", 1)}
            aoti_compile_and_package(program, package_path=str(path), inductor_configs=configs)

    @cache
    def compiled(batch: int) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
        name = f"aot-{batch}-{max(case.rows.values())}.pt2"
        return aoti_load_package(str(case.cached(name, partial(write, batch)))).loader.run

    def prepare(request: Request) -> Callable[[], torch.Tensor]:
        run = compiled(len(next(iter(request.values()))))
        flat = [*case.tensors(request).values(), *weights.values()]
        return lambda: run(flat)[0]

    return Contender("torch", "fp32", "AOTInductor", prepare)
