"""The model in its revisions, and random requests for it in both protocols."""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import ragbag

NAME = "model"
ITEMS, DIM, WIDE = 5000, 16, 256
USERS = [f"user-{row}" for row in range(40)]


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(len(USERS), DIM), nn.Embedding(ITEMS, DIM)
        self.wide, self.rnn = nn.Embedding(ITEMS, WIDE), nn.LSTM(DIM, DIM, batch_first=True)
        self.top = nn.Sequential(nn.Linear(2 * DIM + WIDE, 32), nn.ReLU(), nn.Linear(32, DIM))

    def forward(self, user, item, seen):
        taste = self.rnn(self.item(seen))[0][:, -1]
        return self.top(torch.cat([self.user(user), self.wide(item), taste], 1))


def make_revisions(folder, seed, count=3):
    """For each revision, its bundle and the local model that the server must agree with."""
    example = torch.tensor([1, 2]), torch.tensor([3, 4]), torch.tensor([[5, 6, 7], [8, 9, 10]])
    torch.manual_seed(seed)
    revisions = {}
    for number in range(count):
        path = folder / f"revision{number}.ragbag"
        ragbag.load(Tower().eval(), example=example, keys={"user": USERS}, dtype={"wide": "int4"}).save(path)
        model = ragbag.load(path, threads=1)
        revisions[model.revision] = path, model
    return revisions


class Case(NamedTuple):
    operator: str
    # For the method of a model or a client.
    arguments: tuple
    options: dict
    # The same request in the Open Inference Protocol.
    tensors: dict
    parameters: dict

    def on(self, target):
        return getattr(target, self.operator)(*self.arguments, **self.options)

    def bits(self, result):
        """Of a result's arrays, under their names in the Open Inference Protocol."""
        if self.operator == "encode":
            return bits_of({"rnn.h": result.h, "rnn.c": result.c})
        if self.operator == "top_k":
            return bits_of({f"item.{name}": getattr(result, name) for name in ("ids", "scores", "lengths")})
        return bits_of(result)


def bits_of(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def _size(rng, usual, costly):
    """A costly request leaves the server's loop, and is cut into slices."""
    return int(rng.integers(1, costly if rng.random() < 0.03 else usual))


def _ids(rng, shape):
    """Now and then, one is out of range."""
    ids = rng.integers(ITEMS, size=shape)
    if ids.size and rng.random() < 0.03:
        ids.flat[rng.integers(ids.size)] = ITEMS + rng.integers(9)
    return ids


def _users(rng, count):
    return np.array(USERS, object)[rng.integers(len(USERS), size=count)]


def _tensors_of(name, ids, lengths):
    return {f"{name}.ids": ids, f"{name}.lengths": lengths}


def lookup_of(bags, **options):
    """`bags` has the ids and the lengths of each feature."""
    features = {name: ragbag.Ragged(ids, lengths=lengths) for name, (ids, lengths) in bags.items()}
    tensors = {key: array for name, pair in bags.items() for key, array in _tensors_of(name, *pair).items()}
    return Case("lookup", (features,), options, tensors, options)


def lookup(rng):
    batch, bags = _size(rng, 9, 100), {}
    for name in rng.permutation(["item", "wide", "user"])[: rng.integers(1, 4)].tolist():
        lengths = rng.integers(6, size=batch) + (name == "user")
        bags[name] = (_users if name == "user" else _ids)(rng, lengths.sum()), lengths
    pooling, out_of_range = rng.choice(["sum", "mean", "max", "none"]), rng.choice(["error", "skip"])
    return lookup_of(bags, pooling=str(pooling), out_of_range=str(out_of_range))


def encode(rng):
    lengths = rng.integers(_size(rng, 20, 2000), size=rng.integers(1, 6))
    ids, options = _ids(rng, lengths.sum()), {"table": "item"}
    sequences = ragbag.Ragged(ids, lengths=lengths)
    return Case("encode", ("rnn", sequences), options, _tensors_of("rnn", ids, lengths), options)


def top_k(rng):
    queries = rng.standard_normal((_size(rng, 4, 200), DIM), np.float32)
    lengths = rng.integers(4, size=len(queries))
    ids = _ids(rng, lengths.sum())
    parameters = {"k": int(rng.integers(1, 30)), "metric": str(rng.choice(["dot", "cosine"]))}
    options = parameters | {"exclude": ragbag.Ragged(ids, lengths=lengths)}
    tensors = {"item.queries": queries} | _tensors_of("item.exclude", ids, lengths)
    return Case("top_k", ("item", queries), options, tensors, parameters)


def score(rng):
    rows, steps = _size(rng, 20, 1000), rng.integers(1, 4)
    inputs, shared = {"user": _users(rng, rows), "item": _ids(rng, rows)}, {}
    if rng.random() < 0.5:
        shared["seen"] = _ids(rng, steps)
    else:
        inputs["seen"] = _ids(rng, (rows, steps))
    parameters = {f"{name}.shared": True for name in shared}
    return Case("score", (inputs,), {"shared": shared}, inputs | shared, parameters)


OPERATORS = lookup, encode, top_k, score


def any_case(rng):
    return OPERATORS[rng.integers(len(OPERATORS))](rng)


def large_request(rng):
    """Too large for the server to decode on its loop."""
    return lookup_of({"item": (_ids(rng, 600_000), np.full(60, 10_000))})


def large_reply(rng, nbytes):
    rows = nbytes // (4 * WIDE)
    return lookup_of({"wide": (rng.integers(ITEMS, size=rows), np.ones(rows, np.int64))})
