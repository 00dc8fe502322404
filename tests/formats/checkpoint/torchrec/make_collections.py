"""Writes collections.pt. Needs TorchRec, which the tests do not."""

from pathlib import Path

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)

SHAPE = {"num_embeddings": 4, "embedding_dim": 2}

bags = EmbeddingBagCollection(
    [
        EmbeddingBagConfig(name="user", feature_names=["user", "seen"], **SHAPE),
        EmbeddingBagConfig(name="t_item", feature_names=["item", "seen"], pooling=PoolingType.MEAN, **SHAPE),
    ]
)
bags.embedding_bags["t_item"].weight.data = torch.tensor([[1.0, 10], [2, 20], [3, 30], [4, 40]])
sequences = EmbeddingCollection([EmbeddingConfig(name="t_item", feature_names=["history"], **SHAPE)])
torch.save({"bags": bags, "sequences": sequences}, Path(__file__).with_name("collections.pt"))
