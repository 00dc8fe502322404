"""A model whose graph makes a query, and whose Linear scores every item for it."""

import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

from support.exported import FREE, save

ITEMS, DIM = 3001, 8
TABLES = ["user", "seen", "head"]


class NextItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.seen = nn.Embedding(20, DIM), nn.EmbeddingBag(50, DIM, mode="max")
        self.mix, self.head = nn.Linear(DIM, DIM), nn.Linear(DIM, ITEMS)

    def forward(self, user, hist, offsets):
        return self.mix(self.user(user) + self.seen(hist, offsets)).tanh()


EXAMPLE = torch.tensor([7, 2]), torch.tensor([3, 1, 4, 5]), torch.tensor([0, 3])
INPUTS = {"user": [7, 2], "hist": [[3, 1, 4], [5]]}
_FOLDER = tempfile.TemporaryDirectory()


@cache
def net():
    torch.manual_seed(0)
    return NextItem().eval().requires_grad_(False)


@cache
def archive():
    return save(Path(_FOLDER.name, "next_item.pt2"), net(), EXAMPLE, ({0: FREE},) * 3)
