"""One rule for what is in doubt: a layer has companions, or code of its own, or could not be loaded whole."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from ragbag.core.errors import listed
from ragbag.formats.checkpoint import fused
from ragbag.formats.checkpoint.biases import bias_key
from ragbag.formats.checkpoint.companions import Companions
from ragbag.formats.checkpoint.doubts import Doubt
from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.naming import WEIGHT, Namer

_STORED = "Its stored weights are loaded, so answers may differ from the model's."
_SAVE_FINAL = "Save the weights that the model computes with, alone and under torch's names"


class Judge:
    def __init__(
        self,
        companions: Companions,
        entries: Sequence[Entry],
        tables: Mapping[str, Entry],
        *,
        has_graph: bool,
    ) -> None:
        self._companions, self._entries, self._tables, self._has_graph = (
            companions,
            entries,
            tables,
            has_graph,
        )
        self._loaded = {entry.path for entry in tables.values()}

    def tables(self, dense: Collection[str]) -> Iterator[Doubt]:
        biases = {(e.root, e.key): e for e in self._entries if e.key.endswith("bias") and e.shape is not None}
        for name, entry in self._tables.items():
            # The class of a whole model, or of a dense layer, says nothing about a matrix that it holds.
            is_layer = WEIGHT.search(entry.key) and entry.path not in self._companions.in_models
            has_own_module = entry.layer is not None or (bool(is_layer) and name not in dense)
            bias = biases.get((entry.root, bias_key(entry.key) or ""))
            if text := self._fault(entry, bias, has_own_module):
                yield Doubt("table", name, text)

    def layers(self, noun: str, layers: Mapping[str, Entry]) -> Iterator[Doubt]:
        for name, layer in layers.items():
            if text := self._fault(layer, None, has_own_module=True):
                yield Doubt(noun, name, text)

    def _fault(self, entry: Entry, bias: Entry | None, has_own_module: bool) -> str | None:
        others = [*self._companions.of.get(entry.path, ()), *filter(None, [bias])]
        # What the user asked for as a table is explained by that.
        if others := [each for each in others if each.path not in self._loaded]:
            effect = "Only score does, as it follows the graph." if self._has_graph else _STORED
            return (
                f"has {_named(others, entry)} beside its weights, which ragbag does not apply. {effect} "
                f"{_SAVE_FINAL}: merge any adapter, scale or raw copy into them first."
            )
        if has_own_module and entry.owner and entry.owner.own_code:
            return (
                f"has {entry.owner.own_code}, which ragbag does not run. {_STORED} Fold any change into the "
                "weights, and load the state dict. To score, export the module instead."
            )
        return None

    def left_out_layer(self, name: str, layer: Entry, fault: str) -> Doubt:
        others = self._companions.of.get(layer.path)
        beside = f", with {_named(others, layer)} beside it" if others else ""
        return Doubt("recurrent layer", name, f"is left out: it is {fault}{beside}. {_SAVE_FINAL}.")

    def left_out_tables(self, namer: Namer) -> Iterator[Doubt]:
        """Those whose weight had to be skipped."""
        faults: dict[str, tuple[Entry, str]] = {}
        for entry in self._companions.codes:
            if entry.layer is None or entry.layer.kind == "embedding":
                faults.setdefault(namer.name(_as_weight(entry)), (entry, f"{entry.value.dtype}, not floats"))
        for entry in self._entries:
            if WEIGHT.search(entry.key) and not entry.skip_reason and (fault := _unreadable(entry)):
                faults.setdefault(namer.name(entry), (entry, fault))
        for name, (entry, fault) in faults.items():
            others = self._companions.of.get(entry.path)
            beside = f", with {_named(others, entry)} beside it" if others else ""
            layout = ", or describe its bytes with layout= (--layout)" if fused.is_byte_matrix(entry) else ""
            yield Doubt(
                "table",
                name,
                f"is left out: its weight is {fault}{beside}. Save it as a matrix of floats"
                f"{'' if others else layout}. If it is not needed, name the others with tables= (--tables).",
            )


def _unreadable(weight: Entry) -> str | None:
    if weight.layer is not None and weight.layer.kind == "embedding":
        if weight.shape is None or len(weight.shape) != 2:
            return "no matrix"
        return None if weight.value.is_float or 0 in weight.shape else f"{weight.value.dtype}, not floats"
    # Only the name of a class has a dot.
    is_object = isinstance(weight.value, str) and "." in weight.value and "." in weight.key
    return f"an object of class {weight.value}" if is_object and weight.layer is None else None


def _as_weight(codes: Entry) -> Entry:
    return (
        Entry(codes.root, f"{codes.key.rpartition('.')[0]}.weight", codes.value)
        if "." in codes.key
        else codes
    )


def _named(others: Sequence[Entry], own: Entry) -> str:
    """Without the prefix that they share with the layer, so that layers of one class get one message."""
    prefix = f"{own.key}."
    while not all(each.key.startswith(prefix) for each in others):
        prefix = prefix[: prefix.rfind(".", 0, -1) + 1]
    return listed([each.key.removeprefix(prefix) for each in others], 4)
