"""`Model.score` on whole recommenders, beside torch and ONNX Runtime (ORT), on one thread.

A peer counts with its fastest form in each case, and gets its inputs in its own form outside the timing:

- torch at fp32: eager, frozen TorchScript, or AOTInductor compiled for each batch size.
- torch at int8: the first two, with per-channel dynamic layers and int8 bags.
- ORT at fp32: all graph optimisations, and bags as Gather and ReduceSum, with or without I/O binding.
- ORT at int8: the same, with dynamic layers, per-channel or per-tensor, and fp32 or int8 tables. It uses
  `reduce_range` wherever ragbag does.

All tables are on huge pages, and all contenders with fp32 tables read the same copy. Each timed turn follows
an untimed one by the same contender, on other ids.

GMAC/s counts the matrix products of the model as it is written, over the time of the whole call. SASRec can
pass the core's peak, because ragbag leaves out the positions that nothing reads.

For `shared`, DeepFM's user is 13 of its 26 fields and the dense features, and DIN's an id and the history.
"""

import argparse
import gc
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from harness import cpu_name, interleave, run_benchmark
from multiply_peak import multiply_peaks
from scoring_cases import CASES, Case, Request
from scoring_peers import Contender, full_tables, peers, ragbag_contender, ragbag_model, torch_eager
from scoring_report import DTYPES, ByForm, Results, Sharing, Timing, judge, print_results

from ragbag.kernels import cpu
from ragbag.runtime.model import Model

CANDIDATES = 256
ERROR_BATCH, ERROR_REQUESTS = 256, 2
# An answer may be off by this share of the standard deviation of torch's answers.
TOLERANCE = {"fp32": 1e-3, "int8": 0.3}
# One fp32 copy of a model's tables, which is enough for RMC1. The int8 copies come on top.
MAX_TABLE_BYTES = 4 << 30
# It is timed only against itself.
ONLY_SHARED = "two-tower"


def fitted(case: Case, max_rows: int | None) -> Case:
    """Shortens the longest tables until all fit."""
    dims = {name: table.embedding_dim for name, table in case.short_model.tables.items()}
    longest = max(case.rows.values())
    cap = min(longest, max_rows or longest)
    while sum(4 * dims[name] * min(rows, cap) for name, rows in case.rows.items()) > MAX_TABLE_BYTES:
        cap = cap * 49 // 50
    print(f"{case.name}: {f'at most {cap:,} rows a table' if cap < longest else 'full tables'}", flush=True)
    return case.capped(cap)


class Reference:
    """torch's fp32 answers, which every contender must give before it is timed."""

    def __init__(self, case: Case, eager: Contender, rng: np.random.Generator) -> None:
        self._model, self._eager = case.name, eager
        self._sample = [case.request(rng, ERROR_BATCH) for _ in range(ERROR_REQUESTS)]
        self._exact = eager.answers(self._sample)

    def error(self, contender: Contender) -> float:
        return np.linalg.norm(contender.answers(self._sample) - self._exact) / np.linalg.norm(self._exact)

    def require_same_answers(self, contenders: Sequence[Contender], requests: Sequence[Request]) -> None:
        wanted = self._eager.answers(requests)
        for contender in contenders:
            what, got = f"{self._model}: {contender.name}", contender.answers(requests)
            if got.shape != wanted.shape:
                raise SystemExit(f"{what} gives shape {got.shape}, not {wanted.shape}.")
            error = np.sqrt(np.mean((got - wanted) ** 2)) / self._exact.std()
            if not error < TOLERANCE[contender.dtype]:
                raise SystemExit(f"{what} differs from torch fp32 by {error:.2g} of its answers' deviation.")


def by_form(contenders: Sequence[Contender], figures: Iterable[float]) -> ByForm:
    grouped: dict[str, dict[str, float]] = {}
    for contender, figure in zip(contenders, figures, strict=True):
        grouped.setdefault(contender.group, {})[contender.form] = figure
    return grouped


def race(contenders: Sequence[Contender], draw: Callable[[], Request], rounds: int) -> list[float]:
    """Seconds a call, in the contenders' order. No call sees ids that were used before."""
    by_name = {each.name: each for each in contenders}
    ready: list[Callable[[], Any]] = []
    waiting = iter(ready)

    def refill(name: str, calls: int) -> None:
        nonlocal waiting
        # The calls stay in the list, so that freeing their inputs is not timed.
        ready[:] = [by_name[name].prepare(draw()) for _ in range(calls)]
        waiting = iter(ready)

    def warm_up(name: str, calls: int) -> None:
        # A turn is up to a fifth slower after one on other tables, so the order would favour some forms.
        refill(name, calls)
        for call in waiting:
            call()
        refill(name, calls)

    gc.disable()  # a collection would bill one contender for the requests that `refill` made
    try:
        timed = dict.fromkeys(by_name, lambda: next(waiting)())
        return list(interleave(timed, rounds=rounds, turn_seconds=0.015, before_turn=warm_up).values())
    finally:
        gc.enable()


def user_contenders(case: Case, model: Model, dtype: str) -> list[Contender]:
    """Both score every row's item for the first row's user."""

    def shared(request: Request) -> Callable[[], Any]:
        items = {name: value for name, value in request.items() if name not in case.user}
        return partial(model.score, items, shared={name: request[name][0, ...] for name in case.user})

    return [
        Contender("ragbag", dtype, "shared", shared),
        Contender("ragbag", dtype, "repeated", lambda request: partial(model.score, one_user(case, request))),
    ]


def one_user(case: Case, request: Request) -> Request:
    return {
        name: value[:1].repeat(len(value), axis=0) if name in case.user else value
        for name, value in request.items()
    }


def measure(name: str, arguments: argparse.Namespace, results: Results) -> Results:
    """Adds one model's figures to `results`."""
    warnings.simplefilter("ignore")  # torch.ao, TorchScript and the tracing exporter are all deprecated
    torch.set_num_threads(1)
    case = fitted(CASES[name], arguments.max_rows)
    rng, tables = np.random.default_rng(0), full_tables(case)
    models = {dtype: ragbag_model(case, tables, dtype, dtype) for dtype in DTYPES}
    eager, multiplies = torch_eager(case, tables), case.multiplies_a_row
    batches = () if case.name == ONLY_SHARED else arguments.batches
    contenders = [ragbag_contender(model, dtype) for dtype, model in models.items()]
    if batches and results.with_peers:
        contenders += [eager, *peers(case, tables, aot=not arguments.no_aot)]

    with torch.inference_mode():
        reference = Reference(case, eager, rng)
        for batch in batches:
            draw = partial(case.request, rng, batch)
            # At least three calls, which TorchScript takes to settle on its plan for a shape.
            reference.require_same_answers(contenders, [draw() for _ in range(max(3, 32 // batch))])
            seconds = by_form(contenders, race(contenders, draw, arguments.rounds))
            results.timings.append(Timing(case.name, batch, batch * multiplies, seconds))
        if batches:
            int8 = [each for each in contenders if each.dtype == "int8" and not each.repeats_answers]
            # As in the peers' usual forms, only the layers are quantized.
            int8.append(ragbag_contender(ragbag_model(case, tables, "fp32", "int8"), "int8", "fp32 tables"))
            results.errors[case.name] = by_form(int8, map(reference.error, int8))
        for dtype, model in models.items() if case.user else ():
            pair, draw = user_contenders(case, model, dtype), partial(case.request, rng, CANDIDATES)
            reference.require_same_answers(pair, [one_user(case, draw())])
            results.sharing.append(Sharing(case.name, dtype, *race(pair, draw, arguments.rounds)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--max-rows", type=int, help="shortens the tables")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only-ragbag", action="store_true", help="times no peer")
    parser.add_argument("--no-aot", action="store_true", help="skips AOTInductor, which is slow to compile")
    parser.add_argument("--forms", action="store_true", help="prints the time of each form of each peer")
    arguments = parser.parse_args()
    versions = f"torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}"
    print(
        f"{cpu_name()}, {cpu.active_isa()}, reduce_range={cpu.default_reduce_range()}; {versions}", flush=True
    )
    peaks = dict(zip(DTYPES, multiply_peaks(), strict=True))
    results = Results(with_peers=not arguments.only_ragbag)
    # A process for each model, because TorchScript never frees the tables of a frozen module.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        for name in arguments.models:
            results = processes.submit(measure, name, arguments, results).result()
    print_results(results, peaks, forms=arguments.forms)
    judge(results)


if __name__ == "__main__":
    run_benchmark(main)
