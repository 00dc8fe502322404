"""Published recommenders in plain PyTorch, with random weights that keep every layer's values in range.

Each takes one dict of tensors, and keeps the tables that ids index in `tables`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

Inputs = dict[str, Tensor]


def table(rows: int, dim: int, bag_size: int = 1, std: float = 0.25) -> nn.Module:
    """A sum of `bag_size` rows has the deviation `std`."""
    weight = torch.randn(rows, dim) * std / math.sqrt(bag_size)
    if bag_size == 1:
        return nn.Embedding.from_pretrained(weight)
    return nn.EmbeddingBag.from_pretrained(weight, mode="sum")


def look_up(tables: nn.ModuleDict, inputs: Inputs, name: str) -> Tensor:
    offsets = inputs.get(f"{name}_offsets")
    return tables[name](inputs[name]) if offsets is None else tables[name](inputs[name], offsets)


def linear(inputs: int, outputs: int, gain: float = 1, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    return layer


def mlp(*widths: int, activation: Callable[[int], nn.Module] = lambda width: nn.ReLU()) -> nn.Sequential:
    """An activation follows each layer."""
    pairs = ((linear(a, b, math.sqrt(2)), activation(b)) for a, b in pairwise(widths))
    return nn.Sequential(*(module for pair in pairs for module in pair))


def head(*widths: int, **options: Callable[[int], nn.Module]) -> nn.Sequential:
    """No activation follows the last layer."""
    return mlp(*widths[:-1], **options).append(linear(*widths[-2:]))


class Concatenation(nn.Module):
    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.width = count * dim

    def forward(self, vectors: list[Tensor]) -> Tensor:
        return torch.cat(vectors, 1)


class PairwiseDots(nn.Module):
    """The first vector, and the dot product of each pair."""

    def __init__(self, count: int, dim: int) -> None:
        super().__init__()
        self.count, self.dim, self.width = count, dim, dim + count * (count - 1) // 2
        first, second = torch.tril_indices(count, count, offset=-1)
        self.register_buffer("pairs", first * count + second)

    def forward(self, vectors: list[Tensor]) -> Tensor:
        stacked = torch.cat(vectors, 1).view(-1, self.count, self.dim)
        dots = torch.bmm(stacked, stacked.transpose(1, 2))
        return torch.cat([vectors[0], dots.flatten(1).index_select(1, self.pairs)], 1)


class LowRankCrosses(Concatenation):
    """DCN V2's cross network (Wang et al., 2021)."""

    def __init__(self, count: int, dim: int, layers: int = 3, rank: int = 512) -> None:
        super().__init__(count, dim)
        self.down = nn.ModuleList(linear(self.width, rank, bias=False) for _ in range(layers))
        self.up = nn.ModuleList(linear(rank, self.width) for _ in range(layers))

    def forward(self, vectors: list[Tensor]) -> Tensor:
        first = crossed = torch.cat(vectors, 1)
        for down, up in zip(self.down, self.up, strict=True):
            crossed = first * up(down(crossed)) + crossed
        return crossed


class Dlrm(nn.Module):
    """Naumov et al., 2019. DeepRecSys's RMC models concatenate, and MLPerf's crosses."""

    def __init__(
        self,
        rows: Mapping[str, int],
        bag_sizes: Sequence[int],
        bottom: Sequence[int],
        interaction: Callable[[int, int], nn.Module],
        top: Sequence[int],
    ) -> None:
        super().__init__()
        dim = bottom[-1]
        self.tables = nn.ModuleDict(
            {name: table(rows[name], dim, size) for name, size in zip(rows, bag_sizes, strict=True)}
        )
        self.bottom = mlp(*bottom)
        self.interaction = interaction(len(rows) + 1, dim)
        self.top = head(self.interaction.width, *top)

    def forward(self, inputs: Inputs) -> Tensor:
        pooled = [look_up(self.tables, inputs, name) for name in self.tables]
        return torch.sigmoid(self.top(self.interaction([self.bottom(inputs["dense"]), *pooled])))


class DeepFm(nn.Module):
    """Guo et al., 2017. Each field has a table of vectors, and one of first-order weights."""

    def __init__(self, rows: Mapping[str, int], dim: int = 16, dense: int = 13) -> None:
        super().__init__()
        self.fields, self.dim = [name for name in rows if f"{name}_linear" in rows], dim
        self.tables = nn.ModuleDict(
            {name: table(count, dim if name in self.fields else 1, std=0.1) for name, count in rows.items()}
        )
        self.dense_linear = linear(dense, 1)
        self.deep = head(len(self.fields) * dim + dense, 256, 128, 1)

    def forward(self, inputs: Inputs) -> Tensor:
        weights = torch.cat([self.tables[f"{name}_linear"](inputs[name]) for name in self.fields], 1)
        first_order = weights.sum(1, keepdim=True) + self.dense_linear(inputs["dense"])
        flat = torch.cat([self.tables[name](inputs[name]) for name in self.fields], 1)
        vectors = flat.view(-1, len(self.fields), self.dim)
        total = vectors.sum(1)
        second_order = 0.5 * (total * total - (vectors * vectors).sum(1)).sum(1, keepdim=True)
        return torch.sigmoid(first_order + second_order + self.deep(torch.cat([flat, inputs["dense"]], 1)))


class Dice(nn.Module):
    """DIN's activation, with the running statistics that inference uses."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(0.25 * torch.rand(width))
        self.register_buffer("mean", 0.1 * torch.randn(width))
        self.register_buffer("variance", 0.1 + 0.4 * torch.rand(width))

    def forward(self, x: Tensor) -> Tensor:
        p = torch.sigmoid((x - self.mean) / torch.sqrt(self.variance + 1e-8))
        return p * x + (1 - p) * self.alpha * x


class Din(nn.Module):
    """Zhou et al., 2018. As there, no softmax normalises the attention. Id 0 pads the history."""

    def __init__(self, rows: Mapping[str, int], dim: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({name: table(count, dim) for name, count in rows.items()})
        self.attention = head(4 * dim, 80, 40, 1, activation=Dice)
        self.top = head(3 * dim, 200, 80, 1, activation=Dice)

    def forward(self, inputs: Inputs) -> Tensor:
        candidate, keys = self.tables["item"](inputs["item"]), self.tables["item"](inputs["history"])
        queries = candidate.unsqueeze(1).expand_as(keys)
        weights = self.attention(torch.cat([queries, keys, queries - keys, queries * keys], 2))
        weights = weights.transpose(1, 2).masked_fill(inputs["history"].unsqueeze(1) == 0, 0)
        interest = torch.bmm(weights, keys).squeeze(1)
        user = self.tables["user"](inputs["user"])
        return torch.sigmoid(self.top(torch.cat([user, interest, candidate], 1)))


class TransformerBlock(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, dim // heads
        self.query, self.key, self.value, self.output = (linear(dim, dim) for _ in range(4))
        self.widen, self.narrow = linear(dim, 4 * dim), linear(4 * dim, dim)
        self.attention_norm, self.feed_forward_norm = (nn.LayerNorm(dim, eps=1e-12) for _ in range(2))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            layer(x).view(-1, x.shape[1], self.heads, self.head_dim)
            for layer in (self.query, self.key, self.value)
        )
        scores = query.permute(0, 2, 1, 3) @ key.permute(0, 2, 3, 1) / math.sqrt(self.head_dim)
        context = torch.softmax(scores + mask, -1) @ value.permute(0, 2, 1, 3)
        x = self.attention_norm(x + self.output(context.permute(0, 2, 1, 3).flatten(2)))
        return self.feed_forward_norm(x + self.narrow(functional.gelu(self.widen(x))))


class SasRec(nn.Module):
    """Kang and McAuley, 2018, in RecBole's arrangement: a candidate meets the state of the last real step."""

    def __init__(self, rows: Mapping[str, int], steps: int, dim: int = 64, blocks: int = 2) -> None:
        super().__init__()
        self.tables = nn.ModuleDict({"item": table(rows["item"], dim, std=dim**-0.5)})
        self.position = table(steps, dim, std=dim**-0.5)
        self.norm = nn.LayerNorm(dim, eps=1e-12)
        self.blocks = nn.ModuleList(TransformerBlock(dim, heads=2) for _ in range(blocks))
        self.register_buffer("causal", torch.ones(steps, steps, dtype=torch.bool).tril())

    def forward(self, inputs: Inputs) -> Tensor:
        history = inputs["history"]
        x = self.norm(self.tables["item"](history) + self.position(torch.arange(history.shape[1])))
        mask = torch.where((history != 0)[:, None, None, :] & self.causal, 0.0, -10_000.0)
        for block in self.blocks:
            x = block(x, mask)
        last = (inputs["length"] - 1).view(-1, 1, 1).expand(-1, 1, x.shape[2])
        return (x.gather(1, last).squeeze(1) * self.tables["item"](inputs["item"])).sum(1)


class TwoTowers(nn.Module):
    """DSSM's form (Huang et al., 2013): the cosine of two towers. Half of the tables feed each."""

    def __init__(self, rows: Mapping[str, int], bag_sizes: Sequence[int], dim: int = 32) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {name: table(rows[name], dim, size) for name, size in zip(rows, bag_sizes, strict=True)}
        )
        self.user_tower, self.item_tower = (head(len(rows) // 2 * dim, 256, 128, 64) for _ in range(2))

    def forward(self, inputs: Inputs) -> Tensor:
        vectors = [look_up(self.tables, inputs, name) for name in self.tables]
        user = functional.normalize(self.user_tower(torch.cat(vectors[: len(vectors) // 2], 1)))
        item = functional.normalize(self.item_tower(torch.cat(vectors[len(vectors) // 2 :], 1)))
        return (user * item).sum(1)
