"""The numpy reference of `check`, against torch."""

import numpy as np
import pytest
import torch
from torch import nn

from ragbag import Feature, Ragged
from ragbag.accuracy.reference import KeptRows, run_rnn


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding_id", [None, 3])
@pytest.mark.parametrize("dim", [1, 20])
def test_bags_have_torchs_bits(pooling, padding_id, dim):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((9, dim), np.float32)
    lengths = np.array([2, 0, 300, 1, 17, 0])
    ids = np.concatenate([[3, 3], rng.integers(1, 9, lengths.sum() - 2)])
    kept = KeptRows([ids], dim)
    kept.keep(0, table)
    found = kept.pool(Ragged(ids, lengths=lengths), Feature("t", pooling=pooling, padding_id=padding_id))
    arguments = map(torch.from_numpy, (ids, table, np.cumsum(lengths) - lengths))
    expected = nn.functional.embedding_bag(*arguments, mode=pooling, padding_idx=padding_id).numpy()
    np.testing.assert_array_max_ulp(found, expected, 1 if pooling == "mean" else 0)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        *((cell, {"bias": bias}) for cell in (nn.LSTM, nn.GRU) for bias in (True, False)),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layers_match_torch(cell, settings):
    torch.manual_seed(0)
    layer, lengths, vectors = cell(5, 7, **settings), [4, 1, 9], torch.randn(14, 5)
    arrays = {name: value.numpy() for name, value in layer.state_dict().items()}
    expected = torch.cat([layer(sequence)[0] for sequence in vectors.split(lengths)]).detach()
    np.testing.assert_allclose(run_rnn(arrays, vectors.numpy(), np.array(lengths)), expected, atol=1e-6)
