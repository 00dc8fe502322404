"""Graphs for the tests of serving: the rankers as models, and one that takes every kind of input."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ragbag
from support.rankers import RANKERS, export_archive

ROWS = 40


class Mixed(nn.Module):
    """Its inputs are named like its tables. It reads `item` three times, once through a tie."""

    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(ROWS, 8, padding_idx=0)
        self.tags = nn.EmbeddingBag(ROWS, 8, mode="sum")
        self.best = nn.EmbeddingBag(ROWS, 8, mode="max", padding_idx=0)
        self.best.weight = self.item.weight
        self.head = nn.Linear(8, 3)
        with torch.no_grad():
            self.item.weight[0] = 0.5  # torch reads an Embedding's padding row as it is stored

    def forward(self, item, seen, tags, offsets, weights, price, fresh):
        pooled = self.tags(tags, offsets, per_sample_weights=weights) + self.best(seen)
        logits = self.head(self.item(item) * pooled + self.item(seen).mean(1))
        logits = torch.where(fresh.unsqueeze(1), logits + price.log().unsqueeze(1), logits)
        return {"logits": logits, "choice": logits.argmax(1), "good": logits[:, 0] > 0}


def mixed_request(rows=4, seed=0):
    rng = np.random.default_rng(seed)
    lengths = (np.arange(rows) + 2) % 4
    tags, weights = rng.integers(ROWS, size=lengths.sum()), rng.random(lengths.sum(), np.float32)
    return {
        "item": np.arange(rows) * 13 % ROWS,
        "seen": rng.integers(ROWS, size=(rows, 3)) * [1, 1, 0],
        "tags": ragbag.Ragged(tags, lengths=lengths, weights=weights),
        "price": rng.integers(1, 9, size=rows).astype(np.float32),
        "fresh": np.arange(rows) % 2 == 0,
    }


@cache
def mixed_model():
    item, seen, tags, price, fresh = mixed_request(5).values()
    arrays = item, seen, tags.values, np.cumsum(tags.lengths) - tags.lengths, tags.weights, price, fresh
    with torch.random.fork_rng(), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        archive = export_archive(Mixed(), tuple(map(torch.as_tensor, arrays)), Path(folder, "mixed.pt2"))
        return ragbag.load(archive)


@cache
def ranker_model(name):
    return ragbag.load(RANKERS[name].archive)


def as_json(request):
    """A request as a file holds it."""

    def plain(value):
        if not isinstance(value, ragbag.Ragged):
            return np.asarray(value).tolist() if isinstance(value, np.ndarray) else value
        borders = np.cumsum(value.lengths)[:-1]
        parts = {"ids": value.values, "weights": value.weights}
        return {key: [bag.tolist() for bag in np.split(flat, borders)] for key, flat in parts.items()}

    return {name: plain(value) for name, value in request.items()}
