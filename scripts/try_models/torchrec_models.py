"""TorchRec's models, its cross networks, and its kinds of collection."""

import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models import deepfm, dlrm
from torchrec.modules import crossnet
from trial import Case

KEYS, IDS, DIM, DENSE = ["user", "item", "tags"], 50, 16, 13


def collection(pooling=PoolingType.SUM, weighted=False):
    features = {"people": KEYS[:1], "things": KEYS[1:]}
    tables = [
        EmbeddingBagConfig(
            name=name, embedding_dim=DIM, num_embeddings=IDS, feature_names=keys, pooling=pooling
        )
        for name, keys in features.items()
    ]
    return EmbeddingBagCollection(tables, is_weighted=weighted)


def case(module, weighted=False):
    def arguments(rows, length):
        lengths = torch.randint(length, (len(KEYS) * rows,))
        ids = torch.randint(IDS, (int(lengths.sum()),))
        weights = torch.rand(len(ids)) if weighted else None
        return torch.randn(rows, DENSE), KeyedJaggedTensor(KEYS, ids, weights, lengths)

    return Case(module, arguments)


class Crossed(nn.Module):
    def __init__(self, kind, *options):
        super().__init__()
        width = DENSE + len(KEYS) * DIM
        self.bags, self.cross, self.out = collection(), kind(width, 2, *options), nn.Linear(width, 1)

    def forward(self, dense, sparse):
        return self.out(self.cross(torch.cat([dense, self.bags(sparse).values()], 1)))


def plain_dlrm(bags):
    return dlrm.DLRM(bags, DENSE, [32, DIM], [32, 1])


MODELS = {
    "DLRM": lambda: case(plain_dlrm(collection())),
    "DLRM-mean": lambda: case(plain_dlrm(collection(PoolingType.MEAN))),
    "DLRM-weighted": lambda: case(plain_dlrm(collection(weighted=True)), weighted=True),
    "DLRM_DCN": lambda: case(dlrm.DLRM_DCN(collection(), DENSE, [32, DIM], [32, 1], 2, 8)),
    "DLRM_Projection": lambda: case(
        dlrm.DLRM_Projection(collection(), DENSE, [32, DIM], [32, 1], [32, 2 * DIM], [32, 3 * DIM])
    ),
    "SimpleDeepFMNN": lambda: case(deepfm.SimpleDeepFMNN(DENSE, collection(), 32, 8)),
    "CrossNet": lambda: case(Crossed(crossnet.CrossNet)),
    "LowRankCrossNet": lambda: case(Crossed(crossnet.LowRankCrossNet, 8)),
    "VectorCrossNet": lambda: case(Crossed(crossnet.VectorCrossNet)),
    "LowRankMixtureCrossNet": lambda: case(Crossed(crossnet.LowRankMixtureCrossNet, 2, 8)),
}
