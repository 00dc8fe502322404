"""A next-item recommender in plain PyTorch. It knows nothing of ragbag.

A user's query is the last state of an LSTM over their recent films, plus the mean of those films in a second
table. Films are ranked by their dot product with it.
"""

from pathlib import Path

import movielens
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

CHECKPOINT = movielens.BUILD / "movielens.pt"
DIM = 64
WINDOW = 50  # how many recent films the model reads

# Tried on a split of the training events, never on the held-out ones.
STEPS = 1200
BATCH = 32
NEGATIVES = 512
DROPOUT = 0.3
LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.1


class NextItem(nn.Module):
    def __init__(self, films: int) -> None:
        super().__init__()
        self.item = nn.Embedding(films, DIM)
        self.taste = nn.EmbeddingBag(films, DIM, mode="mean")
        self.rnn = nn.LSTM(DIM, DIM, batch_first=True)
        for table in (self.item, self.taste):
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        """One query vector a row of films."""
        _, (h, _) = self.rnn(self.item(history))
        return h[-1] + self.taste(history)

    def queries(self, histories: list[np.ndarray]) -> torch.Tensor:
        """`forward` for histories of unequal lengths. torch cannot export packed sequences."""
        windows = [torch.from_numpy(window) for window in recent(histories)]
        lengths = torch.tensor([len(window) for window in windows])
        steps = self.item(pad_sequence(windows, batch_first=True))
        _, (h, _) = self.rnn(pack_padded_sequence(steps, lengths, batch_first=True, enforce_sorted=False))
        return h[-1] + self.taste(torch.cat(windows), lengths.cumsum(0) - lengths)


def recent(histories: list[np.ndarray]) -> list[np.ndarray]:
    return [history[-WINDOW:] for history in histories]


@torch.no_grad()
def recommend(model: NextItem, histories: list[np.ndarray], k: int = 10) -> np.ndarray:
    """Each user's best k films among those that they have not rated."""
    films = model.item(torch.arange(model.item.num_embeddings))
    scores = model.queries(histories) @ films.T
    for row, seen in zip(scores, histories, strict=True):
        row[seen] = -torch.inf
    return scores.topk(k).indices.numpy()


def train(data: movielens.MovieLens, seed: int = 0) -> NextItem:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    model = NextItem(len(data.titles))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEPS, pct_start=0.1)
    # The square root keeps the few users with thousands of ratings from filling the batches.
    chances = np.sqrt([len(history) for history in data.histories])
    for _ in range(STEPS):
        users = random.choice(len(chances), BATCH, p=chances / chances.sum())
        windows = [_random_window(data.histories[user], random) for user in users]
        loss = _loss(model, pad_sequence(windows, batch_first=True, padding_value=-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def trained_checkpoint() -> Path:
    """The path of the trained state dict. Trains only if the file is missing."""
    return movielens.trained_once(CHECKPOINT, train)


def trained_model() -> NextItem:
    state = torch.load(trained_checkpoint())
    model = NextItem(len(state["item.weight"]))
    model.load_state_dict(state)
    return model.eval()


def _random_window(history: np.ndarray, random: np.random.Generator) -> torch.Tensor:
    start = random.integers(max(len(history) - WINDOW, 1))
    return torch.from_numpy(history[start : start + WINDOW + 1])


def _loss(model: NextItem, windows: torch.Tensor) -> torch.Tensor:
    """Sampled softmax of the next film, after every prefix of every window. Padding is -1."""
    seen, following = windows[:, :-1].clamp(min=0), windows[:, 1:]
    states, _ = model.rnn(functional.dropout(model.item(seen), DROPOUT))
    sums = functional.dropout(functional.embedding(seen, model.taste.weight), DROPOUT).cumsum(1)
    queries = functional.dropout(states + sums / torch.arange(1, seen.shape[1] + 1)[:, None], DROPOUT)
    real = following >= 0
    queries, following = queries[real], following[real]
    others = model.item(torch.randint(model.item.num_embeddings, (NEGATIVES,)))
    right = (queries * model.item(following)).sum(1)
    return functional.softplus((queries @ others.T).logsumexp(1) - right).mean()
