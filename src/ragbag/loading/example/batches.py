"""An example's arguments as rows, from which batches of other sizes are made."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_BAG_ARGUMENTS = ("input", "weight", "offsets")


@dataclass(frozen=True)
class Bags:
    """One call of an EmbeddingBag on flat ids. Each part is the position of a leaf, if it is one."""

    ids: int
    offsets: int | None
    weights: int | None
    # One more than there are bags.
    boundaries: list[int]


def is_jagged(value: Any) -> bool:
    return hasattr(value, "weights_or_none")


class Batch:
    """The arguments of one call. It holds copies, so no call changes the caller's example."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.leaves, self._structure = pytree.tree_flatten(arguments, is_jagged)
        self.bags: list[Bags] = []

    def arguments(self) -> tuple[Any, ...]:
        """New copies each time, since a call may work in place."""
        return self._rebuilt([_copied(leaf) for leaf in self.leaves])

    def run(self, call: Callable[..., Any]) -> Any:
        """Calls the module, and notes which arguments it used as ids and offsets."""
        leaves = [_copied(leaf) for leaf in self.leaves]
        with torch.no_grad(), _BagFinder(leaves) as finder:
            result = call(*self._rebuilt(leaves))
        self.bags = finder.found
        return result

    @property
    def rows(self) -> int:
        """Valid after `run`. Where first axes differ, the commonest size is the batch."""
        if self.bags:
            return len(self.bags[0].boundaries) - 1
        for leaf in filter(is_jagged, self.leaves):
            return len(leaf.lengths()) // _key_count(leaf)
        sizes = Counter(len(leaf) for leaf in self.leaves if isinstance(leaf, Tensor) and leaf.ndim)
        return max(sizes, key=lambda size: (size != 1, sizes[size], size), default=0)

    @property
    def fewest_ids(self) -> float:
        """In any flat input. Valid after `run`."""
        counts = [len(self.leaves[bags.ids]) for bags in self.bags]
        return min(
            [*counts, *(len(leaf.values()) for leaf in filter(is_jagged, self.leaves))], default=math.inf
        )

    def resized(self, rows: int) -> "Batch":
        """Takes its own rows in turn, as often as is needed."""
        count = self.rows
        chosen = [row % count for row in range(rows)]
        leaves = [_rows_of(leaf, chosen, count) for leaf in self.leaves]
        for bags in self.bags:
            positions, boundaries = _spans(
                bags.boundaries, [row % (len(bags.boundaries) - 1) for row in chosen]
            )
            for index in (bags.ids, bags.weights):
                if index is not None:
                    leaves[index] = self.leaves[index][positions]
            if bags.offsets is not None:
                old = self.leaves[bags.offsets]
                leaves[bags.offsets] = old.new_tensor(
                    boundaries[: rows + len(old) - len(bags.boundaries) + 1]
                )
        return Batch(self._rebuilt(leaves))

    def replaced(self, leaves: Mapping[int, Tensor]) -> "Batch":
        return Batch(self._rebuilt([leaves.get(index, leaf) for index, leaf in enumerate(self.leaves)]))

    def _rebuilt(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(pytree.tree_unflatten(leaves, self._structure))


class _BagFinder(TorchFunctionMode):
    """Follows each flat argument through the steps that keep its shape, such as a cast or a hash."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.found: list[Bags] = []
        self._leaves = leaves
        # By id. Each tensor is kept, so that its id is not used again.
        self._origins = {
            id(leaf): (index, leaf)
            for index, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor) and leaf.ndim == 1
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.embedding_bag:
            self._note(dict(zip(_BAG_ARGUMENTS, args, strict=False)) | dict(kwargs or {}))
        elif isinstance(result, Tensor) and id(result) not in self._origins:
            sources = (self._origins[id(each)] for each in args if id(each) in self._origins)
            alike = [index for index, source in sources if source.shape == result.shape]
            if alike:
                self._origins[id(result)] = alike[0], result
        return result

    def _origin(self, value: Any) -> int | None:
        return self._origins[id(value)][0] if id(value) in self._origins else None

    def _note(self, given: Mapping[str, Any]) -> None:
        ids, offsets, weights = (
            self._origin(given.get(n)) for n in ("input", "offsets", "per_sample_weights")
        )
        if ids is None or given.get("offsets") is None:
            return
        starts = given["offsets"].tolist()
        if offsets is not None and self._leaves[offsets].tolist() != starts:
            offsets = None  # they were worked out from lengths
        end = [] if given.get("include_last_offset") else [len(given["input"])]
        self.found.append(Bags(ids, offsets, None if weights == ids else weights, starts + end))


def _spans(boundaries: Sequence[int], bags: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The positions of these bags' ids, and their boundaries once they are put together."""
    positions: list[int] = []
    ends = [0]
    for bag in bags:
        positions += range(boundaries[bag], boundaries[bag + 1])
        ends.append(len(positions))
    return torch.tensor(positions, dtype=torch.int64), ends


def _key_count(jagged: Any) -> int:
    return len(jagged.keys()) if hasattr(jagged, "keys") else 1


def _rows_of(leaf: Any, chosen: list[int], count: int) -> Any:
    if is_jagged(leaf):
        lengths, keys = leaf.lengths(), _key_count(leaf)
        bags = [key * (len(lengths) // keys) + row for key in range(keys) for row in chosen]
        positions, _ = _spans([0, *lengths.cumsum(0).tolist()], bags)
        return _jagged(leaf, lambda flat: flat[positions], lengths[bags])
    return leaf[chosen] if isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == count else leaf


def _copied(leaf: Any) -> Any:
    if is_jagged(leaf):
        return _jagged(leaf, _copied, leaf.lengths().clone())
    if isinstance(leaf, Tensor):
        return leaf.detach().clone(memory_format=torch.contiguous_format)
    return leaf


def _jagged(old: Any, change: Callable[[Tensor], Tensor], lengths: Tensor) -> Any:
    """It has none of the old one's cached sizes, which an export would take for constants."""
    weights = old.weights_or_none()
    return type(old)(
        **({"keys": list(old.keys())} if hasattr(old, "keys") else {}),
        values=change(old.values()),
        lengths=lengths,
        weights=None if weights is None else change(weights),
    )
