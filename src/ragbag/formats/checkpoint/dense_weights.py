"""A state dict cannot tell an embedding from a dense layer without a bias, but the shapes give a hint."""

from collections.abc import Mapping, Sequence

from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.packed import Packed

# A layer with more outputs than this scores a vocabulary, and may well be wanted as a table.
_MAX_OUTPUTS = 8192


def likely_dense(tables: Mapping[str, Entry], entries: Sequence[Entry]) -> set[str]:
    """The tables that may as well be the weights of dense layers without a bias.

    A dense layer's rows are its outputs, which another layer takes in. So their number is the width of some
    matrix, or is 1, where a vocabulary's size is that only by chance.
    """
    shapes = {name: entry.value.shape for name, entry in tables.items()}
    every = [entry.shape for entry in entries if entry.shape]
    # A width that a layer with a bias feeds needs no other source.
    unfed = {shape[1] for shape in every if len(shape) == 2} - {
        shape[0] for shape in every if len(shape) == 1
    }
    widths = {1, *unfed, *(dim for _, dim in shapes.values())}
    unknown = [
        name
        for name, entry in tables.items()
        if not (entry.layer or "emb" in name.rpartition(".")[2].lower() or shapes[name][0] > _MAX_OUTPUTS)
        and not isinstance(entry.value, Packed)
    ]
    dense = {name for name in unknown if shapes[name][0] in widths}
    # The last layer's outputs go nowhere, but it takes several tables' rows side by side.
    widest = max((dim for name, (rows, dim) in shapes.items() if name not in dense and rows > dim), default=0)
    dense |= {name for name in unknown if widest and shapes[name][1] > max(shapes[name][0], widest)}
    # The tables of one collection vouch for each other.
    families = {_family(name, shapes) for name in tables if name not in dense and "." in name}
    dense = {name for name in dense if _family(name, shapes) not in families}
    return dense if len(dense) < len(tables) else set()


def _family(name: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, int]:
    return name.rpartition(".")[0], shapes[name][1]
