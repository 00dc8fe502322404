"""The ranker of docs/scoring.md, and the request that the examples send it."""

from contextlib import chdir

import numpy as np
import torch
from support.pages import steps

import ragbag

CANDIDATES, USER = {"item": [12, 7, 99], "price": [0.1, 2, 1.5]}, {"user": 7, "history": [3, 1, 4, 1]}
# In protobuf's JSON.
SCORE = {
    "inputs": [
        {"name": "item", "shape": [3], "ints": CANDIDATES["item"]},
        {"name": "price", "shape": [3], "floats": CANDIDATES["price"]},
    ],
    "shared": [{"name": "user", "ints": [7]}, {"name": "history", "shape": [4], "ints": USER["history"]}],
}


def save_ranker(folder, seed=0):
    torch.manual_seed(seed)
    with chdir(folder):
        exec(next(steps("scoring.md"))[1], {})
    ragbag.load(folder / "ranker.pt2").save(folder / "ranker.ragbag")
    return folder / "ranker.ragbag"


def lookup_message(*ids, feature="item"):
    return {"features": [feature], "ids": {"values": ids}, "lengths": {"values": [len(ids)]}}


def scores_of(target):
    return target.score(CANDIDATES, shared=USER)["output"].tobytes()


def bits(numbers):
    return np.float32(numbers).tobytes()
