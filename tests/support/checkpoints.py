"""A small recommender to save in every form, and checks on what is read back."""

import numpy as np
import torch
from torch import nn

from ragbag.formats.checkpoint import read_checkpoint

T = np.array([[1, 10], [2, 20], [3, 30], [4, 40]], np.float32)
TABLES = ("user", "item", "history")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.user = nn.Embedding(7, 4)
        self.item = nn.Embedding(11, 6, padding_idx=0)
        self.history = nn.EmbeddingBag(11, 8, mode="mean", padding_idx=2)
        self.rnn = nn.LSTM(6, 5, batch_first=True)
        self.head = nn.Linear(17, 3)

    def forward(self, user, items):
        encoded = self.rnn(self.item(items))[0][:, -1]
        bags = self.history(items.flatten(), torch.arange(items.shape[0]) * items.shape[1])
        return self.head(torch.cat([self.user(user), bags, encoded], 1))


EXAMPLE = (torch.tensor([1, 2]), torch.tensor([[3, 1, 4], [1, 5, 9]]))


def assert_holds(source, net, **options):
    """That `source` gives exactly the tables and the LSTM of `net`."""
    checkpoint = read_checkpoint(source, **options)
    assert set(checkpoint.tables) == set(TABLES)
    for name in TABLES:
        np.testing.assert_array_equal(
            checkpoint.tables[name].read(), getattr(net, name).weight.detach().float()
        )
    assert list(checkpoint.lstms) == ["rnn"]
    assert checkpoint.lstms["rnn"].arrays.keys() == net.rnn.state_dict().keys()
    for key, weight in net.rnn.state_dict().items():
        np.testing.assert_array_equal(checkpoint.lstms["rnn"].arrays[key], weight.float())
    return checkpoint


def saved(value, path, **options):
    torch.save(value, path, **options)
    return path


def reasons(checkpoint):
    return {entry.key: entry.reason for entry in checkpoint.skipped}


def rows_of(model, feature):
    rows = model.tables[model.features[feature].table].rows
    return model.lookup({feature: np.arange(rows)}, pooling="sum")[feature]
