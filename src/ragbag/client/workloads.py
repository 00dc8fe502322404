"""Random requests that fit a served model, for the load generator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, listed, quoted
from ragbag.core.ragged import KeyedRagged
from ragbag.core.requests import EncodeRequest, LookupRequest, Request, TopKRequest
from ragbag.runtime.names import find_all
from ragbag.wire.limits import DEFAULT_MESSAGE_SIZE

Maker = Callable[[np.random.Generator], Request]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Lookups, unless `lstm` or `top_k` is set. Ids are uniform, which is the worst case for caches."""

    features: Sequence[str] = ()
    lstm: str | None = None
    top_k: int | None = None
    batch: int = 1
    length: int = 8

    def __post_init__(self) -> None:
        if self.lstm is not None and self.top_k is not None:
            raise InvalidRequest("--lstm and --top-k ask for different requests. Give one.")

    def fit(self, model: Description) -> tuple[Maker, str]:
        """What makes each request, and a line that describes it."""
        chosen = [name for glob in self.features for name in find_all(glob, model.features, "--feature")]
        keys = list(dict.fromkeys(chosen or model.features))
        if self.lstm is not None:
            name = _only(find_all(self.lstm, model.lstms, "--lstm"), "--lstm")
            return self._encodes(model, name, _only(keys, "--feature") if chosen else None)
        if not keys:
            raise InvalidRequest("the model has no table. Name its LSTM with --lstm.")
        if self.top_k is not None:
            return self._searches(model, _only(keys, "--feature"), self.top_k)
        return self._lookups(model, keys)

    def _lookups(self, model: Description, keys: list[str]) -> tuple[Maker, str]:
        _check_size(len(keys) * self.batch * (self.length + 1))
        rows = np.repeat([_rows(model, key) for key in keys], self.batch * self.length)
        lengths = np.full(len(keys) * self.batch, self.length, np.int32)
        what = quoted(keys[0]) if len(keys) == 1 else f"{len(keys)} features"
        return (
            lambda random: LookupRequest(KeyedRagged(keys, random.integers(rows), lengths=lengths)),
            f"lookup of {what}, batch {self.batch}, {self.length} ids a bag",
        )

    def _encodes(self, model: Description, lstm: str, table: str | None) -> tuple[Maker, str]:
        steps, width = self.batch * self.length, model.lstms[lstm].input_size
        _check_size(self.batch + steps * (width if table is None else 1))
        lengths = np.full(self.batch, self.length, np.int32)

        def make(random: np.random.Generator) -> Request:
            if table is None:
                return EncodeRequest(
                    lstm, lengths, vectors=random.standard_normal((steps, width), np.float32)
                )
            return EncodeRequest(lstm, lengths, table, random.integers(_rows(model, table), size=steps))

        source = "vectors" if table is None else f"ids of {quoted(table)}"
        return make, f"encode with {quoted(lstm)}, batch {self.batch}, {self.length} {source} a sequence"

    def _searches(self, model: Description, key: str, k: int) -> tuple[Maker, str]:
        shape = self.batch, model.tables[model.features[key].table].dim
        _check_size(shape[0] * shape[1])
        return (
            lambda random: TopKRequest(key, random.standard_normal(shape, np.float32), k),
            f"top {k} of {quoted(key)}, batch {self.batch}",
        )


def _rows(model: Description, feature: str) -> int:
    return model.tables[model.features[feature].table].rows


def _only(names: list[str], flag: str) -> str:
    if len(names) != 1:
        raise InvalidRequest(f"{flag} must choose one of {listed(names)} here.")
    return names[0]


def _check_size(numbers: int) -> None:
    if 4 * numbers > DEFAULT_MESSAGE_SIZE:
        raise InvalidRequest(
            f"a request of {numbers} numbers does not fit a message. Lower --batch or --length."
        )
