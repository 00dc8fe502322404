"""What each format costs the scores of a whole ranker on held-out MovieLens, and what a budget picks.

It times nothing.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import print_markdown, run_benchmark, verdict
from served import RAGBAG

import ragbag
from ragbag.core.sizes import format_size

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import dlrm
import movielens

CANDIDATES = 100  # each request ranks this many of the 1,000 most rated films
LIMIT = 0.01


def ranking_requests(users: range) -> Iterator[dict[str, Any]]:
    data, random = movielens.load(), np.random.default_rng(users.start)
    training = data.without_last()
    popular = movielens.most_rated(training)[:1000]
    for user in users:
        alone = dlrm.user_inputs([user], [training.histories[user]])
        yield {
            "inputs": dlrm.film_inputs(data, random.choice(popular, CANDIDATES, replace=False)),
            "shared": {name: values[0] for name, values in alone.items()},
        }


def write_lines(path: Path, requests: Iterable[dict[str, Any]]) -> Path:
    path.write_text(
        "".join(json.dumps(each, default=lambda value: value.tolist()) + "\n" for each in requests)
    )
    return path


def ragbag_command(*words: object) -> str:
    return subprocess.run([*RAGBAG, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def tabulate(raw_count: bool, seen: Path, unseen: Path, bundle: Path) -> None:
    """A budget sees the requests of half the users. Every error is measured on the other half."""
    archive = dlrm.trained_archive(raw_count)
    inputs, liked = dlrm.held_out(movielens.load())
    with torch.no_grad():
        exact = movielens.auc(dlrm.trained_model(raw_count)(**dlrm.as_tensors(inputs)).numpy(), liked)
    rows = []

    def add_row(tables: str, dense: str) -> float:
        model = ragbag.load(bundle)
        output = ragbag.check(archive, model, requests=unseen).outputs["output"]
        area = movielens.auc(model.score(inputs)["output"], liked)
        errors = f"{output.error:.2g}", f"{output.largest_difference:.2g}", f"{output.top_overlap:.1%}"
        rows.append((tables, dense, format_size(bundle.stat().st_size), *errors, f"{area:.4f}"))
        return output.error

    for tables, dense in product(("fp32", "int8", "int4"), ("fp32", "int8")):
        ragbag.load(archive, dtype=tables, dense=dense).save(bundle)
        add_row(tables, dense)
    plan = ragbag_command("convert", archive, "-o", bundle, "--max-error", LIMIT, "--requests", seen)
    error = add_row(f"`--max-error {LIMIT}`", "")
    print(f"\n{archive.name}: torch's AUC is {exact:.4f}")
    print_markdown(("tables", "dense", "file", "error", "largest difference", "top-10 overlap", "AUC"), rows)
    print(f"\n$ ragbag convert {archive.name} --max-error {LIMIT} --requests FILE\n{plan}")
    verdict(f"{archive.name}: error on other users, as a share of {LIMIT}", error / LIMIT, at_most=1.2)


def main() -> None:
    users = len(movielens.load().histories)
    print(f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        seen, unseen = (
            write_lines(folder / f"{i}.jsonl", ranking_requests(range(i, users, 2))) for i in (0, 1)
        )
        for raw_count in (False, True):
            tabulate(raw_count, seen, unseen, folder / "ranker.ragbag")
    print(movielens.CREDIT)


if __name__ == "__main__":
    run_benchmark(main)
