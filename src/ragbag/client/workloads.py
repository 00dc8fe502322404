"""Requests that fit a served model, for the load generator."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ragbag.accuracy.request_file import read_score_requests
from ragbag.core.description import BATCH, Description, GraphInfo, TensorInfo, bias_name
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.keys import Ids, flat_ids, join_ids
from ragbag.core.ragged import KeyedRagged, Ragged
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, ScoreInput, ScoreRequest, TopKRequest
from ragbag.core.requests.score import shaped_ids
from ragbag.formats.names import find_all, select
from ragbag.wire.limits import DEFAULT_MESSAGE_SIZE

Maker = Callable[[np.random.Generator], Request]
# For each table with keys, those to draw from.
Samples = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Scores if the model can, else lookups, unless a field asks for others.

    Ids are uniform, which is the worst case for caches.
    """

    features: Sequence[str] = ()
    lstm: str | None = None
    top_k: int | None = None
    batch: int = 1
    length: int = 8
    shared: Sequence[str] = ()
    requests: Path | None = None

    def __post_init__(self) -> None:
        if self.lstm is not None and self.top_k is not None:
            raise InvalidRequest("--lstm and --top-k ask for different requests. Give one.")
        if self._asks_for_scores and self._asks_for_others:
            raise InvalidRequest(
                "--requests and --shared are for score, so leave out --feature, --lstm and --top-k."
            )

    @property
    def _asks_for_scores(self) -> bool:
        return bool(self.shared) or self.requests is not None

    @property
    def _asks_for_others(self) -> bool:
        return bool(self.features) or self.lstm is not None or self.top_k is not None

    @property
    def draws_ids(self) -> bool:
        return self.requests is None and self.top_k is None

    def fit(self, model: Description, samples: Samples) -> tuple[Maker, str]:
        """What makes each request, and a line that describes it."""
        if self._asks_for_scores or (model.graph and not model.graph.fault and not self._asks_for_others):
            graph = model.runnable_graph()
            return self._scores(graph, samples) if self.requests is None else _recorded(self.requests, graph)
        chosen = [name for glob in self.features for name in find_all(glob, model.features, "--feature")]
        keys = list(dict.fromkeys(chosen or model.features))
        if self.lstm is not None:
            found = select(self.lstm, model.rnns, "--lstm", model.grus)
            name = _only([name for name in found if name in model.lstms] or found, "--lstm")
            return self._encodes(model, name, _only(keys, "--feature") if chosen else None, samples)
        if not keys:
            raise InvalidRequest("the model has no table. Name its LSTM or GRU with --lstm.")
        if self.top_k is not None:
            searchable = keys if chosen else sorted({*keys} - {*map(bias_name, keys)})
            return self._searches(model, _only(searchable, "--feature"), self.top_k)
        return self._lookups(model, keys, samples)

    def _scores(self, graph: GraphInfo, samples: Samples) -> tuple[Maker, str]:
        shared = {name for glob in self.shared for name in find_all(glob, graph.inputs, "--shared")}
        shapes: dict[str, tuple[int, ...]] = {}
        for name, info in graph.inputs.items():
            rows = 1 if name in shared else self.batch
            shape = [
                rows if size == BATCH else self.length if isinstance(size, str) else size
                for size in info.shape
            ]
            shapes[name] = (rows, self.length) if info.ragged else tuple(shape[name in shared :])
        _check_size(sum(map(math.prod, shapes.values())) + self.batch)
        keys = {name: _keys_of(name, info, samples) for name, info in graph.inputs.items() if info.keys}

        def make(random: np.random.Generator) -> Request:
            request = ScoreRequest({}, {})
            for name, info in graph.inputs.items():
                part = request.shared if name in shared else request.inputs
                part[name] = _made_up(info, shapes[name], graph.id_limits.get(name), keys.get(name), random)
            return request

        sharing = f", {len(shared)} shared" if shared else ""
        sizes = f"batch {self.batch}, free lengths of {self.length}"
        return make, f"score of {len(shapes)} inputs{sharing}, {sizes}{_drawn_from(keys.values())}"

    def _lookups(self, model: Description, keys: list[str], samples: Samples) -> tuple[Maker, str]:
        _check_size(len(keys) * self.batch * (self.length + 1))
        draw, source = _id_drawer(model, keys, self.batch * self.length, samples)
        lengths = np.full(len(keys) * self.batch, self.length, np.int32)
        what = quoted(keys[0]) if len(keys) == 1 else f"{len(keys)} features"
        return (
            lambda random: LookupRequest(KeyedRagged(keys, draw(random), lengths=lengths)),
            f"lookup of {what}, batch {self.batch}, {self.length} ids a bag{source}",
        )

    def _encodes(
        self, model: Description, lstm: str, table: str | None, samples: Samples
    ) -> tuple[Maker, str]:
        steps, width = self.batch * self.length, model.rnn(lstm).input_size
        _check_size(self.batch + steps * (width if table is None else 1))
        lengths = np.full(self.batch, self.length, np.int32)
        draw, drawn_from = _id_drawer(model, [] if table is None else [table], steps, samples)

        def make(random: np.random.Generator) -> Request:
            if table is None:
                return EncodeRequest(
                    lstm, lengths, vectors=random.standard_normal((steps, width), np.float32)
                )
            return EncodeRequest(lstm, lengths, table, draw(random))

        source = "vectors" if table is None else f"ids of {quoted(table)}"
        sizes = f"batch {self.batch}, {self.length} {source} a sequence"
        return make, f"encode with {quoted(lstm)}, {sizes}{drawn_from}"

    def _searches(self, model: Description, key: str, k: int) -> tuple[Maker, str]:
        shape = self.batch, model.tables[model.features[key].table].dim
        _check_size(shape[0] * shape[1])
        return (
            lambda random: TopKRequest(key, random.standard_normal(shape, np.float32), k),
            f"top {k} of {quoted(key)}, batch {self.batch}",
        )


def _recorded(path: Path, graph: GraphInfo) -> tuple[Maker, str]:
    requests = read_score_requests(path, graph)
    turns = itertools.cycle(requests)
    return lambda _: next(turns), f"score of the {len(requests):,} requests in {quoted(path)}"


def _made_up(
    info: TensorInfo,
    shape: tuple[int, ...],
    limit: int | None,
    keys: NDArray[Any] | None,
    random: np.random.Generator,
) -> ScoreInput:
    """Integers that are not known to be ids may be lengths or counts, for which 1 is valid."""
    if info.dtype == "bool":
        return np.ones(shape, np.bool_)
    if info.dtype == "float32" and limit is None:
        return np.asarray(random.random(shape, np.float32))
    count = math.prod(shape)
    if keys is not None:
        ids = flat_ids(random.choice(keys, count), "keys")
    else:
        ids = (np.ones(count) if limit is None else random.integers(limit, size=count)).astype(info.dtype)
    if not info.ragged:
        return shaped_ids(ids, shape)
    weights = random.random(count, np.float32) if info.weighted else None
    return Ragged(ids, lengths=np.full(shape[0], shape[1], np.int32), weights=weights)


def _id_drawer(
    model: Description, features: Sequence[str], count: int, samples: Samples
) -> tuple[Callable[[np.random.Generator], Ids], str]:
    """What draws `count` ids for each feature, and the words for any keys among them."""
    tables = [model.features[name].table for name in features]
    keys = {table: _sample(table, samples) for table in tables if table in samples}
    bounds = np.repeat([len(keys[t]) if t in keys else model.tables[t].rows for t in tables], count)

    def draw(random: np.random.Generator) -> Ids:
        picks = random.integers(bounds)
        if not keys:
            return picks
        parts = zip(tables, picks.reshape(len(tables), count), strict=True)
        return join_ids([flat_ids(keys[t][own], "keys") if t in keys else own for t, own in parts])

    return draw, _drawn_from(keys.values())


def _sample(table: str, samples: Samples) -> NDArray[Any]:
    if not len(samples[table]):
        raise InvalidRequest(f"no row of table {quoted(table)} has a key, so there is none to send.")
    return samples[table]


def _keys_of(name: str, info: TensorInfo, samples: Samples) -> NDArray[Any]:
    """Only an input with several columns can feed tables whose keys differ."""
    first, *others = (_sample(table, samples) for table in info.keys)
    has_columns = any(isinstance(size, int) and size > 1 for size in info.shape[1:])
    if has_columns and others:
        common = list(set(first.tolist()).intersection(*(keys.tolist() for keys in others)))
        first = np.array(sorted(common), first.dtype)
    if not len(first):
        raise InvalidRequest(
            f"input {quoted(name)} takes the keys of {listed(info.keys, 4)}, and the server does not say "
            "which column takes which. Send real requests with --requests."
        )
    return first


def _drawn_from(samples: Iterable[NDArray[Any]]) -> str:
    most = max(map(len, samples), default=0)
    return f", from up to {most:,} keys a table" if most else ""


def _only(names: list[str], flag: str) -> str:
    if len(names) != 1:
        raise InvalidRequest(f"{flag} must choose one of {listed(names)} here.")
    return names[0]


def _check_size(numbers: int) -> None:
    if 4 * numbers > DEFAULT_MESSAGE_SIZE:
        raise InvalidRequest(
            f"a request of {numbers} numbers does not fit a message. Lower --batch or --length."
        )
