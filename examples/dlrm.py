"""A small DLRM-style ranker in plain PyTorch: will this user give this film four stars or more?

It knows nothing of ragbag. Its `forward` takes only tensors, which is all that `torch.export` asks.
"""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import movielens
import numpy as np
import torch
from torch import nn
from torch.nn import functional

LIKED = 4.0
DIM = 32
WINDOW = 20  # how many recent films the model reads

EPOCHS = 3
BATCH = 512
LEARNING_RATE = 0.005


class Dlrm(nn.Module):
    """With `raw_count`, the number of a user's ratings (up to 2,390) reaches the layers unnormalised."""

    def __init__(self, data: movielens.MovieLens, raw_count: bool = False) -> None:
        super().__init__()
        self.raw_count = raw_count
        self.user = nn.Embedding(len(data.histories), DIM)
        self.film = nn.Embedding(len(data.titles), DIM)
        self.history = nn.EmbeddingBag(len(data.titles), DIM, mode="mean")
        self.genres = nn.EmbeddingBag(max(map(max, data.genres)) + 1, DIM, mode="sum")
        self.bottom = nn.Sequential(nn.Linear(1, DIM), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(5 * DIM + 10, 64), nn.ReLU(), nn.Linear(64, 1))
        for table in (self.user, self.film, self.history, self.genres):
            nn.init.normal_(table.weight, std=0.05)

    def forward(
        self,
        user: torch.Tensor,
        count: torch.Tensor,
        history: torch.Tensor,
        history_offsets: torch.Tensor,
        film: torch.Tensor,
        genres: torch.Tensor,
        genres_offsets: torch.Tensor,
    ) -> torch.Tensor:
        """One logit a row."""
        return self.score(
            self.user_side(user, count, history, history_offsets),
            self.film_side(film, genres, genres_offsets),
        )

    def user_side(
        self, user: torch.Tensor, count: torch.Tensor, history: torch.Tensor, history_offsets: torch.Tensor
    ) -> torch.Tensor:
        activity = self.bottom((count if self.raw_count else count.log1p() / 5)[:, None])
        return torch.stack([activity, self.user(user), self.history(history, history_offsets)], 1)

    def film_side(
        self, film: torch.Tensor, genres: torch.Tensor, genres_offsets: torch.Tensor
    ) -> torch.Tensor:
        return torch.stack([self.film(film), self.genres(genres, genres_offsets)], 1)

    def score(self, user_side: torch.Tensor, film_side: torch.Tensor) -> torch.Tensor:
        """A logit from the five vectors and the dot product of each pair."""
        vectors = torch.cat([user_side, film_side], 1)
        first, second = torch.triu_indices(5, 5, offset=1)
        products = (vectors @ vectors.transpose(1, 2))[:, first, second]
        return self.top(torch.cat([vectors.flatten(1), products], 1))[:, 0]


def user_inputs(users: Sequence[int], histories: Sequence[np.ndarray]) -> dict[str, Any]:
    """One entry a row under each name. Bags are lists of arrays."""
    return {
        "user": np.asarray(users),
        "count": np.array([len(history) for history in histories], np.float32),
        "history": [history[-WINDOW:] for history in histories],
    }


def film_inputs(data: movielens.MovieLens, films: Sequence[int]) -> dict[str, Any]:
    return {"film": np.asarray(films), "genres": [data.genres[film] for film in films]}


def held_out(data: movielens.MovieLens) -> tuple[dict[str, Any], np.ndarray]:
    """The inputs of every held-out event, and whether the user liked the film."""
    cases = movielens.held_out_cases(data)
    liked = np.concatenate([ratings[-movielens.HELD_OUT :] for ratings in data.ratings]) >= LIKED
    return user_inputs(cases.users, cases.histories) | film_inputs(data, cases.answers), liked


def as_tensors(inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The arguments of `forward`, in its order: each list of bags becomes ids and offsets."""
    tensors = {}
    for name, value in inputs.items():
        if isinstance(value, list):
            lengths = torch.tensor([len(bag) for bag in value])
            tensors[name] = torch.from_numpy(np.concatenate(value))
            tensors[f"{name}_offsets"] = lengths.cumsum(0) - lengths
        else:
            tensors[name] = torch.from_numpy(value)
    return tensors


def train(data: movielens.MovieLens, seed: int = 0, raw_count: bool = False) -> Dlrm:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    model = Dlrm(data, raw_count)
    events = np.array([(user, place) for user, h in enumerate(data.histories) for place in range(1, len(h))])
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in np.array_split(random.permutation(events), len(events) // BATCH)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    for batch in batches:
        pairs = batch.tolist()
        inputs = user_inputs(batch[:, 0], [data.histories[user][:place] for user, place in pairs])
        inputs |= film_inputs(data, [data.histories[user][place] for user, place in pairs])
        liked = torch.tensor([float(data.ratings[user][place] >= LIKED) for user, place in pairs])
        loss = functional.binary_cross_entropy_with_logits(model(**as_tensors(inputs)), liked)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def export(model: Dlrm, inputs: Mapping[str, Any], path: Path) -> None:
    """The first axis of every argument is left free: the batch, or the number of ids in its bags."""
    example = tuple(as_tensors(inputs).values())
    free = [{0: torch.export.Dim.AUTO} for _ in example]
    torch.export.save(torch.export.export(model.eval(), example, dynamic_shapes=free), path)


def trained_model(raw_count: bool = False) -> Dlrm:
    """Trains only if the checkpoint is missing."""
    checkpoint = movielens.trained_once(_path(".pt", raw_count), partial(train, raw_count=raw_count))
    model = Dlrm(movielens.load(), raw_count)
    model.load_state_dict(torch.load(checkpoint))
    return model.eval()


def trained_archive(raw_count: bool = False) -> Path:
    """The path of the exported model. Trains and exports only if the file is missing."""
    path = _path(".pt2", raw_count)
    if not path.exists():
        unfinished = path.with_suffix(f".{os.getpid()}.pt2")
        export(trained_model(raw_count), held_out(movielens.load())[0], unfinished)
        unfinished.replace(path)
    return path


def _path(suffix: str, raw_count: bool) -> Path:
    return movielens.BUILD / f"{'ranker_raw_count' if raw_count else 'ranker'}{suffix}"
