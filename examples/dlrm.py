"""A small DLRM-style model in plain PyTorch: will this user give this film four stars or more?"""

import movielens
import numpy as np
import torch
from torch import nn
from torch.nn import functional

CHECKPOINT = movielens.BUILD / "dlrm.pt"
LIKED = 4.0
DIM = 32
WINDOW = 20

EPOCHS = 3
BATCH = 512
LEARNING_RATE = 0.005


class Dlrm(nn.Module):
    def __init__(self, data: movielens.MovieLens) -> None:
        super().__init__()
        self.genres_of = [np.array(genres) for genres in data.genres]
        self.user = nn.Embedding(len(data.histories), DIM)
        self.film = nn.Embedding(len(data.titles), DIM)
        self.history = nn.EmbeddingBag(len(data.titles), DIM, mode="mean")
        self.genres = nn.EmbeddingBag(max(map(max, data.genres)) + 1, DIM, mode="sum")
        self.bottom = nn.Sequential(nn.Linear(1, DIM), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(5 * DIM + 10, 64), nn.ReLU(), nn.Linear(64, 1))
        for table in (self.user, self.film, self.history, self.genres):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, users: np.ndarray, histories: list[np.ndarray], films: np.ndarray) -> torch.Tensor:
        return self.score(self.user_side(users, histories), self.film_side(films))

    def user_side(self, users: np.ndarray, histories: list[np.ndarray]) -> torch.Tensor:
        activity = torch.tensor([[len(history)] for history in histories]).log1p() / 5
        recent = self.history(*_bags([history[-WINDOW:] for history in histories]))
        return torch.stack([self.bottom(activity), self.user(torch.from_numpy(users)), recent], 1)

    def film_side(self, films: np.ndarray) -> torch.Tensor:
        genres = self.genres(*_bags([self.genres_of[film] for film in films]))
        return torch.stack([self.film(torch.from_numpy(films)), genres], 1)

    def score(self, user_side: torch.Tensor, film_side: torch.Tensor) -> torch.Tensor:
        """A logit from the five vectors and the dot product of each pair."""
        vectors = torch.cat([user_side, film_side], 1)
        first, second = torch.triu_indices(5, 5, offset=1)
        products = (vectors @ vectors.transpose(1, 2))[:, first, second]
        return self.top(torch.cat([vectors.flatten(1), products], 1))[:, 0]


def train(data: movielens.MovieLens, seed: int = 0) -> Dlrm:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    model = Dlrm(data)
    events = np.array([(user, place) for user, h in enumerate(data.histories) for place in range(1, len(h))])
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in np.array_split(random.permutation(events), len(events) // BATCH)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    for batch in batches:
        histories = [data.histories[user][:place] for user, place in batch]
        films = np.array([data.histories[user][place] for user, place in batch])
        liked = torch.tensor([float(data.ratings[user][place] >= LIKED) for user, place in batch])
        loss = functional.binary_cross_entropy_with_logits(model(batch[:, 0], histories, films), liked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def trained_model() -> Dlrm:
    """Trains only if the checkpoint is missing."""
    model = Dlrm(movielens.load())
    model.load_state_dict(torch.load(movielens.trained_once(CHECKPOINT, train)))
    return model.eval()


def _bags(bags: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = torch.tensor([len(bag) for bag in bags])
    return torch.from_numpy(np.concatenate(bags)), lengths.cumsum(0) - lengths
