"""A small recommender's state dict, for the accuracy tests."""

import torch
from torch import nn


def small_state(seed=0, *, rows=300, **lstm_shape):
    """`item` is 16 wide and feeds the LSTM `rnn`. `user` is 24 wide."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        parts = {
            "item": nn.Embedding(rows, 16),
            "user": nn.Embedding(40, 24),
            "rnn": nn.LSTM(16, 12, **lstm_shape),
        }
    return nn.ModuleDict(parts).state_dict()
