"""What each format costs two real models on held-out MovieLens, beside torch.ao. Times nothing.

Intervals come from 2,000 resamples of the users. All rows share the resamples, so a change has a narrower
interval than its figure. The ranker's overlap is among the 1,000 most rated films, and the LSTM's among all.
"""

import copy
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from harness import print_markdown, run_benchmark, verdict
from torch import nn

import ragbag

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import dlrm
import movielens
import next_item

RESAMPLES = 2000
CANDIDATES = 1000  # the DLRM ranks the most rated films


class MeanOfSums(nn.Module):
    """torch.ao's quantized EmbeddingBag returns the sum in mean mode. This divides by the length for it."""

    def __init__(self, bag: nn.Module) -> None:
        super().__init__()
        self.bag = bag

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        lengths = offsets.diff(append=torch.tensor([len(ids)]))
        return self.bag(ids, offsets) / lengths.clamp(min=1)[:, None]


def with_torch_ao(model: nn.Module, dtype: str, *, repair_mean: bool) -> nn.Module:
    from torch.ao import quantization as ao
    from torch.ao.nn import quantized

    tables = {"int8": ao.float_qparams_weight_only_qconfig, "int4": ao.float_qparams_weight_only_qconfig_4bit}
    result = ao.quantize_dynamic(copy.deepcopy(model), {nn.LSTM}, dtype=torch.qint8)
    for name, child in list(result.named_children()):
        if isinstance(child, nn.Embedding | nn.EmbeddingBag):
            child.qconfig = tables[dtype]
            swapped = getattr(quantized, type(child).__name__).from_float(child)
            # Embedding.from_float leaves these at 8 bits, and 4-bit rows are then misread.
            swapped.dtype = swapped._packed_params.dtype = child.qconfig.weight().dtype
            is_mean = getattr(child, "mode", None) == "mean"
            setattr(result, name, MeanOfSums(swapped) if repair_mean and is_mean else swapped)
    return result


def variants(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield "PyTorch fp32", model
    for dtype in ("fp32", "fp16", "int8", "int4"):
        yield f"ragbag {dtype}", ragbag.torch.quantize(model, dtype=dtype)
    for dtype in ("int8", "int4"):
        yield f"torch.ao {dtype}", with_torch_ao(model, dtype, repair_mean=False)
        yield f"torch.ao {dtype}, mean repaired", with_torch_ao(model, dtype, repair_mean=True)


def overlap(first: np.ndarray, second: np.ndarray) -> float:
    return float((first[:, :, None] == second[:, None, :]).any(2).mean())


def with_interval(values: np.ndarray, form: str) -> str:
    """The first value is of the data itself, and the rest are of the resamples."""
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"


def tabulate(
    metric: str, model: nn.Module, measure: Callable[[nn.Module], tuple[np.ndarray, np.ndarray]]
) -> dict[str, np.ndarray]:
    results = {name: measure(variant) for name, variant in variants(model)}
    exact, exact_best = results["PyTorch fp32"]
    rows = [
        (
            name,
            with_interval(values, ".4f"),
            with_interval(values - exact, "+.4f"),
            f"{overlap(exact_best, best):.1%}",
        )
        for name, (values, best) in results.items()
    ]
    print()
    print_markdown(("model", f"{metric} (95% interval)", "change from fp32", "top-10 overlap"), rows)
    return {name: values for name, (values, _) in results.items()}


@torch.no_grad()
def measure_dlrm(model: dlrm.Dlrm, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    data = movielens.load()
    (inputs, liked), training = dlrm.held_out(data), data.without_last()
    scores = model(**dlrm.as_tensors(inputs)).numpy()
    candidates = movielens.most_rated(training)[:CANDIDATES]
    films = model.film_side(**dlrm.as_tensors(dlrm.film_inputs(data, candidates)))
    everyone = dlrm.user_inputs(range(len(training.histories)), training.histories)
    users = model.user_side(**dlrm.as_tensors(everyone))
    best = [model.score(user.expand(CANDIDATES, -1, -1), films).topk(10).indices for user in users]
    return movielens.auc(scores, liked, weights), torch.stack(best).numpy()


def main() -> None:
    warnings.filterwarnings("ignore", message=".*deprecated")  # torch.ao says so at every step
    data = movielens.load()
    cases, users = movielens.held_out_cases(data), len(data.histories)
    # Whole users are resampled, as one user's events are alike. All variants share the resamples.
    draws = np.random.default_rng(0).multinomial(users, np.full(users, 1 / users), RESAMPLES)
    weights = np.vstack([np.ones(users), draws])[:, cases.users]

    def hit_rates(recommended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return weights @ cases.hits(recommended) / len(cases.users), recommended

    print(f"{len(cases.users):,} held-out events of {users} users. torch {torch.__version__}.")
    first, second = dlrm.trained_model(), next_item.trained_model()
    areas = tabulate("AUC", first, lambda model: measure_dlrm(model, weights))
    tabulate("hit rate at 10", second, lambda model: hit_rates(next_item.recommend(model, cases.histories)))
    popular, _ = hit_rates(movielens.most_popular(data.without_last(), cases))
    print(f"\nmost popular films: hit rate {with_interval(popular, '.4f')}")
    kept = 100 * areas["ragbag int8"] / areas["PyTorch fp32"]
    print(f"int8 keeps {with_interval(kept, '.3f')} percent of the fp32 AUC")
    verdict("percent of the fp32 AUC that int8 keeps", kept[0], at_least=99.9)
    print(f"\n{movielens.CREDIT}")


if __name__ == "__main__":
    run_benchmark(main)
