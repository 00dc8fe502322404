"""Tries one model: as an archive, and as a live module with an example."""

import copy
import inspect
import re
import tempfile
import textwrap
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

import ragbag

LENGTH = 6
_EXAMPLE_ROWS, _TIMED_ROWS = 5, 64
_SIZES = ((1, LENGTH), (3, LENGTH), (37, LENGTH), (3, LENGTH - 2), (2, LENGTH + 3))


@dataclass
class Case:
    module: nn.Module
    # The positional arguments, for a number of rows and a length of history.
    arguments: Callable[[int, int], tuple[Any, ...]]
    method: str = "forward"

    def expected(self, arguments: tuple[Any, ...]) -> list[np.ndarray]:
        with torch.no_grad():
            result = getattr(self.module, self.method)(*copy.deepcopy(arguments))
        return [leaf.numpy() for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]

    def request(self, arguments: tuple[Any, ...]) -> dict[str, Any]:
        named = {}
        names = inspect.signature(getattr(self.module, self.method)).parameters
        for name, value in zip(names, arguments, strict=False):
            named |= value if isinstance(value, dict) else {name: value}
        return {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in named.items()}


class NotExported(Exception):
    pass


def histories(rows: int, length: int, items: int) -> torch.Tensor:
    """Ids padded with 0 on the right. The first row is full."""
    lengths = torch.randint(1, length + 1, (rows, 1))
    lengths[0] = length
    return torch.randint(1, items, (rows, length)) * (torch.arange(length) < lengths)


def changed(build: Callable[[], Case], method: str, *edits: tuple[str, str]) -> Callable[[], Case]:
    """The model with a few words of one method replaced. The method may be a submodule's, as "a.forward"."""

    def build_changed() -> Case:
        case = build()
        path, _, name = method.rpartition(".")
        owner = case.module.get_submodule(path)
        function = getattr(type(owner), name)
        source = textwrap.dedent(inspect.getsource(function))
        for pattern, replacement in edits:
            source, count = re.subn(pattern, replacement, source, flags=re.DOTALL)
            assert count, f"{method} has no {pattern}"
        scope = dict(function.__globals__)
        exec(source, scope)
        setattr(owner, name, types.MethodType(scope[name], owner))
        return case

    return build_changed


def try_model(name: str, build: Callable[[], Case], *, timed: bool) -> int:
    """Prints a line for each road, and returns the number of faults."""
    torch.manual_seed(0)
    try:
        case = build()
        _perturb(case.module.eval())
        _spread(case)
        example = case.arguments(_EXAMPLE_ROWS, LENGTH)
        case.expected(example)
    except Exception as error:
        print(f"{name:28} does not run in torch: {error!r}", flush=True)
        return 0
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        for road in ("archive", "example"):
            try:
                if road == "archive":
                    source = _export(case, example, Path(folder, "model.pt2"))
                    model = ragbag.load(source, dtype="fp32", threads=1)
                else:
                    model = ragbag.load(
                        case.module, example=example, method=case.method, dtype="fp32", threads=1
                    )
                if fault := model.describe().graph.fault:
                    raise ragbag.CheckpointError(fault)
            except (NotExported, ragbag.CheckpointError) as error:
                print(f"{name:28} {road}: refused: {error}", flush=True)
                continue
            try:
                notes = _compare(case, model)
                notes += _try_options(case, model, source) if road == "archive" else []
                notes += [_race(case, model)] if timed and road == "example" else []
                print(f"{name:28} {road}: ok, {', '.join(notes)}", flush=True)
            except (AssertionError, ragbag.RagbagError) as error:
                faults += 1
                print(f"{name:28} {road}: FAULT: {' '.join(str(error).split())}", flush=True)
    return faults


def _perturb(module: nn.Module) -> None:
    """Libraries start with zeros, ones and tiny weights, behind which a wrong step would hide."""
    with torch.no_grad():
        for weight in module.parameters():
            # A wide layer gets less, or it would saturate what follows.
            width = weight[0].numel() if weight.ndim > 1 else 1
            weight += min(0.2, width**-0.5) * torch.randn_like(weight)
        for name, buffer in module.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                buffer += 0.5 * torch.rand_like(buffer)


def _barely_varies(values: np.ndarray) -> bool:
    return bool(np.quantile(np.abs(values - np.median(values)), 0.8) < 1e-3)


def _spread(case: Case) -> None:
    """Tries larger and then smaller tables, if the answers are flat or saturated."""
    for factor in (4, 4, 1 / 64):
        if not _barely_varies(case.expected(case.arguments(37, LENGTH))[0]):
            return
        for module in case.module.modules():
            if isinstance(module, nn.Embedding):
                module.weight.detach().mul_(factor)


def _export(case: Case, example: tuple[Any, ...], path: Path) -> Path:
    """As a user would: with Dim.AUTO for the first axis of everything, and for the length of a history."""
    module, example = case.module, copy.deepcopy(example)
    if case.method != "forward":
        inner, module = module, nn.ModuleDict({"model": module})
        module.forward = getattr(inner, case.method)
    shapes = torch.export.ShapesCollection()
    for x in pytree.tree_leaves(example):
        if isinstance(x, torch.Tensor):
            free = [axis for axis, size in enumerate(x.shape) if axis == 0 or size == LENGTH]
            shapes[x] = dict.fromkeys(free, torch.export.Dim.AUTO)
    try:
        torch.export.save(torch.export.export(module, example, dynamic_shapes=shapes), path)
    except Exception as error:
        raise NotExported(f"by torch, with {type(error).__name__}: {str(error).splitlines()[0]}") from None
    return path


def _compare(case: Case, model: ragbag.Model) -> list[str]:
    notes = {}
    for rows, length in _SIZES:
        try:
            arguments = case.arguments(rows, length)
            expected = case.expected(arguments)
        except Exception:  # the module itself has no answer at this size
            continue
        try:
            answers = model.score(case.request(arguments))
        except ragbag.InvalidRequest as error:
            is_free = all(info.shape[:1] == ("batch",) for info in model.inputs.values())
            if is_free and length == LENGTH:
                raise AssertionError(f"with {rows} rows: {error}") from None
            notes["frozen length" if is_free else "frozen batch"] = None
            continue
        _require_close(answers, expected, f"{rows} rows of length {length}")
        if rows > _EXAMPLE_ROWS and _barely_varies(expected[0]):
            notes["answers barely vary, so this shows little"] = None
    alone = model.describe().graph.runs_alone
    return [f"runs alone ({alone})" if alone else "merges", *notes]


def _require_close(answers: Any, expected: list[np.ndarray], occasion: str) -> None:
    for answer, wanted in zip(answers.values(), expected, strict=True):
        slack = 1e-5 * max(float(np.nanmedian(np.abs(wanted))), 1)
        np.testing.assert_allclose(answer.squeeze(), wanted.squeeze(), 1e-4, slack, err_msg=occasion)


def _try_options(case: Case, model: ragbag.Model, archive: Path) -> list[str]:
    """Tries int8, `check`, a saved bundle and `shared`."""
    if not all(info.shape[:1] == ("batch",) for info in model.inputs.values()):
        return []
    request = case.request(case.arguments(37, LENGTH))
    small = ragbag.load(archive, dense="int8")
    small.save(archive.with_suffix(".ragbag"))
    reloaded = ragbag.load(archive.with_suffix(".ragbag")).score(request)
    for name, answer in small.score(request).items():
        np.testing.assert_array_equal(reloaded[name], answer, "after a save")

    arrays = [name for name, value in request.items() if isinstance(value, np.ndarray)]
    shared = {name: request[name][0] for name in arrays[: len(request) // 2]}
    repeated = request | {name: request[name][[0] * 37] for name in shared}
    rest = {name: value for name, value in request.items() if name not in shared}
    _require_close(model.score(rest, shared=shared), list(model.score(repeated).values()), "with shared")

    exact = ragbag.check(archive, model, requests=[{"inputs": request}])
    assert exact.max_error < 1e-3, f"check finds an error of {exact.max_error} at fp32"
    report = ragbag.check(archive, small, requests=[{"inputs": request}])
    return [f"int8 error {report.max_error:.3f} against {report.reference}"]


def _race(case: Case, model: ragbag.Model) -> str:
    arguments = case.arguments(_TIMED_ROWS, LENGTH)
    request, call = case.request(arguments), getattr(case.module, case.method)

    def fastest(run: Callable[[], Any]) -> float:
        times = []
        for _ in range(15):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return min(times)

    with torch.no_grad():
        return (
            f"{fastest(lambda: call(*arguments)) / fastest(lambda: model.score(request)):.1f}x torch's speed"
        )
