"""Decides which GRUs load. A faulty LSTM fails the whole source, but a faulty GRU is only left out.

Release 1 skipped every GRU, and what it loaded must still load.
"""

from collections.abc import Collection, Sequence

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.contents import SourceRnn
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.naming import unique
from ragbag.formats.checkpoint.tensors import Unreadable
from ragbag.formats.extents import Damaged
from ragbag.kernels.rnn_weights import MAX_WIDTH
from ragbag.quant.rnn import checked_arrays


def sort_grus(
    found: Sequence[tuple[str, Entry]], lstms: Collection[str]
) -> tuple[dict[str, Entry], dict[str, str]]:
    """By name, those that load, and the fault and remedy of each of the others."""
    namesakes: dict[str, list[Entry]] = {}
    for name, layer in found:
        namesakes.setdefault(name, []).append(layer)
    usable, faults = {}, {}
    for name, layers in namesakes.items():
        try:
            if name in lstms:
                raise CheckpointError('an LSTM has that name too. Keep both with root="." (--root).')
            for layer in layers:
                _require_readable(layer.value)
            only = unique((name, layer, layer.value.identity) for layer in layers)[name]
            checked_arrays(only.value.arrays, name=name)
            usable[name] = only
        except (CheckpointError, Damaged) as error:
            faults[name] = str(error).removeprefix(f"GRU {quoted(name)}: ")
    return usable, faults


def _require_readable(gru: SourceRnn) -> None:
    for tensor in gru.tensors.values():
        if isinstance(tensor, Unreadable):
            raise CheckpointError(f"it {tensor.fault}. {tensor.remedy}")
        if len(tensor.shape) == 2 and tensor.shape[1] > MAX_WIDTH:
            raise CheckpointError(f"it is over {MAX_WIDTH} wide. Use a narrower layer.")
