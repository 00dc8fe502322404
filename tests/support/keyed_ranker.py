"""One graph with every kind of input that can take keys, loaded with them and without."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

import ragbag
from support.rankers import export_archive

ROWS = 12
ITEMS = ["<pad>", "007", "größe", *(f"tt{row}" for row in range(3, ROWS))]
USERS = [2**64 - 1 - row for row in range(ROWS)]
# Each is another row's number, so a key that is not mapped gives a wrong answer.
SHOPS = [(row + 5) % ROWS for row in range(ROWS)]
TAGS = [2**53 + 1 + row for row in range(ROWS)]
KEYS = {"item": ITEMS, "first_order": ITEMS, "user": USERS, "shop": SHOPS, "tag": TAGS}


class KeyedRanker(nn.Module):
    """The columns of `fields` are a shop, an item, a count, and a row of a table without keys."""

    def __init__(self):
        super().__init__()
        self.item, self.first_order = (nn.Embedding(ROWS, dim, padding_idx=0) for dim in (4, 1))
        self.user, self.shop, self.hour = (nn.Embedding(ROWS, 4) for _ in range(3))
        self.tag = nn.EmbeddingBag(ROWS, 4, mode="sum")
        self.position = nn.Embedding(ROWS, 4)

    def forward(self, user, item, seen, fields, tags, offsets, weights):
        mask = (seen != 0).unsqueeze(2)
        history = self.item(seen) + self.position(torch.arange(seen.shape[1]))
        taste = (history * mask).sum(1) / mask.sum(1).clamp(min=1)
        context = self.shop(fields[:, 0]) + self.item(fields[:, 1]) * fields[:, 2:3] + self.hour(fields[:, 3])
        pooled = self.tag(tags, offsets, per_sample_weights=weights)
        return (taste + context + pooled + self.user(user)) * self.item(item) + self.first_order(item)


def in_rows(rows=3, seed=0):
    rng = np.random.default_rng(seed)
    lengths = (np.arange(rows) + 2) % 3
    return {
        "user": rng.integers(ROWS, size=rows),
        "item": rng.integers(ROWS, size=rows),
        "seen": rng.integers(1, ROWS, size=(rows, 3)) * [1, 1, 0],
        "fields": rng.integers(ROWS, size=(rows, 4)),
        "tags": ragbag.Ragged(
            rng.integers(ROWS, size=lengths.sum()), lengths=lengths, weights=rng.random(lengths.sum())
        ),
    }


def in_keys(request):
    """As lists."""
    tags = request["tags"]
    return {
        "user": [USERS[row] for row in request["user"]],
        "item": [ITEMS[row] for row in request["item"]],
        "seen": [[ITEMS[row] for row in rows] for rows in request["seen"]],
        "fields": [[SHOPS[shop], ITEMS[item], *rest] for shop, item, *rest in request["fields"].tolist()],
        "tags": ragbag.Ragged([TAGS[row] for row in tags.values], lengths=tags.lengths, weights=tags.weights),
    }


def arguments(request):
    *plain, tags = request.values()
    arrays = *plain, tags.values, np.cumsum(tags.lengths) - tags.lengths, tags.weights
    return tuple(map(torch.as_tensor, arrays))


@cache
def exported():
    """The module, its archive, and the folder, which lasts as long as the process."""
    folder = tempfile.TemporaryDirectory()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        net = KeyedRanker()
    free = torch.export.Dim.AUTO
    shapes = [{0: free}] * 2 + [{0: free, 1: free}] + [{0: free}] * 4
    path = export_archive(net, arguments(in_rows(7)), Path(folder.name, "keyed.pt2"), tuple(shapes))
    return net, path, folder


@cache
def ranker(*, keyed):
    return ragbag.load(exported()[1], dtype="fp32", keys=KEYS if keyed else None)
