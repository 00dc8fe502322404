"""The kinds of component that a model has beside its tables. Each is stored as arrays and JSON settings.

Tables stand apart, because they alone are streamed in blocks and cut among shards.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray

from ragbag.kernels.keys import KeyMap
from ragbag.kernels.rnn_weights import RnnWeights


class Component(Protocol):
    @property
    def arrays(self) -> Mapping[str, NDArray[Any]]: ...

    @property
    def settings(self) -> Any:
        """A JSON value, or None if the arrays say everything. The order of keys must not matter."""


# By kind, and then by name. A kind that the model lacks may be left out.
Components = Mapping[str, Mapping[str, Component]]


@dataclass(frozen=True, eq=False)
class PlainComponent:
    """What a bundle gives back for a kind whose class lives in a higher layer."""

    arrays: Mapping[str, NDArray[Any]]
    settings: Any = None


@dataclass(frozen=True)
class Kind:
    noun: str  # in messages
    tensor_prefix: str
    # The first bundle format that has this kind. A bundle takes the lowest version that can hold it.
    version: int
    # From the arrays and the settings. It returns None if they do not fit together.
    restore: Callable[[Mapping[str, NDArray[Any]], Any], Component | None] = PlainComponent
    # A note decides no answer, so it is no part of the revision, and a reader that lacks it may ignore it.
    is_note: bool = False
    # Its arrays may be as large as a table, so they lie where the tables do, and components may share them.
    is_large: bool = False

    @property
    def is_always_listed(self) -> bool:
        return self.version == 1 and not self.is_note


# A kind's key is also its field in the manifest, in a Description and in JSON reports.
KINDS = {
    "lstms": Kind("LSTM", "lstm", version=1, restore=partial(RnnWeights.restore, cell="lstm")),
    "grus": Kind("GRU", "gru", version=2, restore=partial(RnnWeights.restore, cell="gru")),
    "graphs": Kind("graph", "graph", version=2),
    "keys": Kind("the keys of table", "keys", version=2, restore=KeyMap.restore, is_large=True),
    "graph_faults": Kind("note", "note", version=1, is_note=True),
    "doubts": Kind("warning", "warning", version=1, is_note=True),
}
# The kind that holds the recurrent layers of each cell.
RNN_KINDS = {"lstm": "lstms", "gru": "grus"}


def rnns_in(components: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {name: rnn for kind in RNN_KINDS.values() for name, rnn in components.get(kind, {}).items()}


def array_owners(kind: str, named: Mapping[str, Component]) -> list[int]:
    """For each component, the index of the first that has the very same arrays."""
    if not KINDS[kind].is_large:
        return list(range(len(named)))
    first: dict[tuple[int, ...], int] = {}
    return [
        first.setdefault(tuple(map(id, each.arrays.values())), at) for at, each in enumerate(named.values())
    ]


def stored_kinds(components: Components) -> dict[str, Mapping[str, Component]]:
    """What a manifest and a revision list. A later kind counts only if present, so it changes no old one."""
    return {
        kind: components.get(kind, {})
        for kind in KINDS
        if KINDS[kind].is_always_listed or components.get(kind)
    }
