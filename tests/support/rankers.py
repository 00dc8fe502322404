"""Small torch rankers, seeded requests for them, and their archives, each exported once a session.

ranker = RANKERS["din"]
request = ranker.request(5, seed=1)                # as `score` takes it
ragbag.load(ranker.archive).score(request)         # should be close to ranker.expected(request)
"""

import atexit
import contextlib
import shutil
import tempfile
import warnings
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.export import Dim

from ragbag.loading.example.exporting import free_steps

USERS, ITEMS, TAGS = 50, 120, 30
FREE = Dim.AUTO


def mlp(*widths):
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


class Net(nn.Module):
    """`request` makes what `score` takes, and `arguments` turns that into what `forward` takes."""

    @staticmethod
    def request(rng, rows, length):
        return {"user": rng.integers(USERS, size=rows), "item": rng.integers(ITEMS, size=rows)}

    @staticmethod
    def arguments(request):
        return tuple(map(torch.as_tensor, request.values()))


class Dlrm(Net):
    """Takes ids and offsets. Its inner layers are wide enough for int8."""

    def __init__(self):
        super().__init__()
        self.item = nn.EmbeddingBag(ITEMS, 32, mode="sum")
        self.tag = nn.EmbeddingBag(TAGS, 32, mode="mean")
        self.bottom = mlp(13, 128, 32)
        self.top = mlp(32 + 3, 128, 64, 1)

    def forward(self, dense, items, item_offsets, tags, tag_offsets):
        x = self.bottom(dense)
        vectors = torch.stack([x, self.item(items, item_offsets), self.tag(tags, tag_offsets)], 1)
        first, second = torch.triu_indices(3, 3, 1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2))[:, first, second]
        return torch.sigmoid(self.top(torch.cat([x, dots], 1))).squeeze(1)

    @staticmethod
    def request(rng, rows, length):
        def bags(count):
            return [rng.integers(count, size=rng.integers(length + 1)).tolist() for _ in range(rows)]

        return {"dense": floats(rng, rows, 13), "items": bags(ITEMS), "tags": bags(TAGS)}

    @staticmethod
    def arguments(request):
        def flat(bags):
            offsets = np.cumsum([0, *map(len, bags)])[:-1]
            return torch.tensor([i for bag in bags for i in bag], dtype=torch.int64), torch.tensor(offsets)

        return torch.as_tensor(request["dense"]), *flat(request["items"]), *flat(request["tags"])


class DeepFm(Net):
    """Takes a dict, and has batch norm and dropout."""

    def __init__(self):
        super().__init__()
        fields = {"user": USERS, "item": ITEMS, "tag": TAGS}
        self.vectors = nn.ModuleDict({name: nn.Embedding(rows, 32) for name, rows in fields.items()})
        self.weights = nn.ModuleDict({name: nn.Embedding(rows, 1) for name, rows in fields.items()})
        self.deep = nn.Sequential(
            nn.Linear(3 * 32 + 1, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), *mlp(64, 64, 1)
        )
        self.deep[1].running_mean.normal_(std=0.1)
        self.deep[1].running_var.uniform_(0.5, 2)

    def forward(self, x):
        vectors = torch.stack([table(x[name]) for name, table in self.vectors.items()], 1)
        linear = sum(table(x[name]) for name, table in self.weights.items())
        pairs = (vectors.sum(1) ** 2 - (vectors**2).sum(1)).mean(1, keepdim=True)
        deep = self.deep(torch.cat([vectors.flatten(1), x["price"].unsqueeze(1)], 1))
        return torch.sigmoid(0.3 * linear + pairs + deep).squeeze(1)

    @staticmethod
    def request(rng, rows, length):
        more = {"tag": rng.integers(TAGS, size=rows), "price": floats(rng, rows)}
        return Net.request(rng, rows, length) | more

    @staticmethod
    def arguments(request):
        return ({name: torch.as_tensor(value) for name, value in request.items()},)


class WithHistory(Net):
    """`history` has a free length, and 0 pads it."""

    @staticmethod
    def request(rng, rows, length):
        history = rng.integers(1, ITEMS, size=(rows, length))
        history[np.arange(length) >= rng.integers(1, length + 1, size=(rows, 1))] = 0
        return Net.request(rng, rows, length) | {"history": history}


class Din(WithHistory):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(USERS, 16)
        self.item = nn.Embedding(ITEMS, 16, padding_idx=0)
        self.attention = mlp(64, 32, 1)
        self.head = mlp(48, 64, 1)

    def forward(self, user, item, history):
        target, seen = self.item(item), self.item(history)
        query = target.unsqueeze(1).expand_as(seen)
        logits = self.attention(torch.cat([query, seen, query - seen, query * seen], -1)).squeeze(-1)
        weights = torch.softmax(logits.masked_fill(history == 0, -1e9), 1)
        interest = (weights.unsqueeze(-1) * seen).sum(1)
        return torch.sigmoid(self.head(torch.cat([self.user(user), target, interest], 1))).squeeze(1)


class Recurrent(WithHistory):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(USERS, 16)
        self.item = nn.Embedding(ITEMS, 16, padding_idx=0)
        self.rnn = nn.LSTM(16, 24, batch_first=True)
        self.head = nn.Linear(24, 16)

    def forward(self, user, item, history):
        state = self.rnn(self.item(history))[0][:, -1]
        return ((self.head(state) + self.user(user)) * self.item(item)).sum(1)


class TwoTower(Net):
    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, 64), nn.Embedding(ITEMS, 64)
        self.user_tower, self.item_tower = mlp(64, 128, 32), mlp(64, 128, 32)

    def forward(self, user, item):
        users = nn.functional.normalize(self.user_tower(self.user(user)), dim=1)
        items = nn.functional.normalize(self.item_tower(self.item(item)), dim=1)
        return (users * items).sum(1)


class MultiTask(Net):
    """Returns a dict."""

    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)
        self.trunk = mlp(32, 64, 64)
        self.click, self.rating = nn.Linear(64, 1), nn.Linear(64, 5)

    def forward(self, user, item):
        x = self.trunk(torch.cat([self.user(user), self.item(item)], 1)).tanh()
        return {"click": self.click(x).sigmoid().squeeze(1), "rating": self.rating(x).softmax(1)}


class Listwise(Net):
    """Takes a softmax over the batch, so its rows are not independent."""

    def __init__(self):
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, 8), nn.Embedding(ITEMS, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, user, item):
        return self.head(self.user(user) * self.item(item)).squeeze(1).softmax(0)


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real


class Unsupported(Listwise):
    """Its module `mixer` calls fft_fft, and its own forward calls lgamma."""

    def __init__(self):
        super().__init__()
        self.mixer = Spectrum()

    def forward(self, user, item):
        return self.head(self.mixer(self.user(user)) * self.item(item).lgamma()).squeeze(1)


def free_sizes(value):
    """The first axis of each tensor, and the second of a matrix of ids."""
    if isinstance(value, dict):
        return {name: free_sizes(each) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(free_sizes, value))
    return {0: FREE, 1: FREE} if value.ndim == 2 and not value.is_floating_point() else {0: FREE}


def export_archive(net, example, path, dynamic_shapes="free"):
    """Exports in eval mode. `dynamic_shapes` is torch's, so None freezes every size."""
    shapes = free_sizes(example) if dynamic_shapes == "free" else dynamic_shapes
    has_lstm = shapes is not None and any(isinstance(module, nn.LSTM) for module in net.modules())
    with warnings.catch_warnings(action="ignore"):
        with free_steps() if has_lstm else contextlib.nullcontext():
            program = torch.export.export(net.eval(), example, dynamic_shapes=shapes)
        torch.export.save(program, path)
    return path


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="ragbag-rankers-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class Ranker:
    def __init__(self, name, kind):
        self.name, self.kind = name, kind

    def build(self, seed=0):
        """A new module, in eval mode."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.kind().eval()

    @cached_property
    def net(self):
        """Shared by all tests: do not change it."""
        return self.build()

    def request(self, rows=5, *, seed=0, length=6):
        return self.kind.request(np.random.default_rng(seed), rows, length)

    def arguments(self, request):
        return self.kind.arguments(request)

    @property
    def example(self):
        return self.arguments(self.request())

    def expected(self, request, net=None):
        """torch's answers, by the names that `score` gives them."""
        with torch.no_grad():
            result = (net or self.net)(*self.arguments(request))
        named = result if isinstance(result, dict) else {"output": result}
        return {name: value.numpy() for name, value in named.items()}

    @cached_property
    def archive(self):
        """Of `net`, with its batch and lengths free. Shared by all tests: copy it before changing it."""
        return export_archive(self.net, self.example, _folder() / f"{self.name}.pt2")


_KINDS = {
    "dlrm": Dlrm,
    "deepfm": DeepFm,
    "din": Din,
    "two_tower": TwoTower,
    "multi_task": MultiTask,
    "lstm": Recurrent,
    "listwise": Listwise,
    "unsupported": Unsupported,
}
RANKERS = {name: Ranker(name, kind) for name, kind in _KINDS.items()}
RUNNABLE = [name for name in RANKERS if name != "unsupported"]
