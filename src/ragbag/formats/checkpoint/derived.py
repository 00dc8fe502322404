"""Pruned, normalized and parametrized weights, of which only the parts are saved."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.tensors import Tensor, Unreadable

INTERNAL = "an internal of a pruned or parametrized weight"

_PARAMETRIZED = re.compile(r"(.*?\.)??parametrizations\.([^.]+)\..+", re.DOTALL)
_SUFFIXED = re.compile(r"(.+)_(orig|mask|u|v|g)", re.DOTALL)
_ORIGINAL = re.compile(r"(\.original\d*|_orig|_v)$")
_REMOVERS = {
    "pruned": "prune.remove",
    "parametrized": "parametrize.remove_parametrizations",
    "under weight_norm": "remove_weight_norm",
    "under spectral_norm": "remove_spectral_norm",
}

_Shapes = Mapping[tuple[tuple[str, ...], str], tuple[int, ...]]


class Derived(Unreadable):
    def __init__(self, like: Tensor, how: str) -> None:
        super().__init__(
            like.shape,
            like.dtype,
            f"is {how}, so the source holds only the parts that its weight is computed from",
            f"Call torch.nn.utils.{_REMOVERS[how]} on the layer first, or load without it by naming "
            "the other tables with tables= (--tables).",
        )


def gather(entries: Sequence[Entry]) -> list[Entry]:
    """Skips the parts, and adds an unreadable entry for each weight, to be judged like any other."""
    shapes = {(e.root, e.key): e.shape for e in entries if e.shape is not None and not e.skip_reason}
    others = []
    groups: dict[tuple[tuple[str, ...], str], tuple[str, list[Entry]]] = {}
    for entry in entries:
        if (entry.root, entry.key) in shapes and (found := _weight_of(entry.root, entry.key, shapes)):
            groups.setdefault((entry.root, found[0]), (found[1], []))[1].append(entry)
        else:
            others.append(entry)
    # TorchScript also keeps the weight as it was last computed, which may be stale.
    others = [entry for entry in others if (entry.root, entry.key) not in groups]
    for (_, key), (how, parts) in groups.items():
        main = max(parts, key=lambda part: (bool(_ORIGINAL.search(part.key)), math.prod(part.value.shape)))
        others.append(dataclasses.replace(main, key=key, value=Derived(main.value, how)))
        others += [dataclasses.replace(part, skip_reason=INTERNAL) for part in parts]
    return others


def _weight_of(root: tuple[str, ...], key: str, shapes: _Shapes) -> tuple[str, str] | None:
    """The key of the weight that `key` is a part of, and how that is computed."""
    if match := _PARAMETRIZED.fullmatch(key):
        return (match[1] or "") + match[2], "parametrized"
    if not (match := _SUFFIXED.fullmatch(key)):
        return None
    weight, suffix = match.groups()
    orig, mask, u, g = (shapes.get((root, f"{weight}_{end}")) for end in ("orig", "mask", "u", "g"))
    v = shapes.get((root, f"{weight}_v")) or shapes.get((root, f"{weight}_v_orig"))
    if suffix in ("orig", "mask") and orig is not None and orig == mask:
        how = "pruned"
    elif suffix in ("orig", "u", "v") and orig is not None and u is not None and len(u) == 1:
        how = "under spectral_norm"
    elif suffix in ("g", "v") and g is not None and v is not None and sum(size > 1 for size in g) <= 1:
        how = "under weight_norm"
    else:
        return None
    # One may be stacked on another, as in weight_v_orig.
    return _weight_of(root, weight, shapes) or (weight, how)
