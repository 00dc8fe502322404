"""Finds the tensors that stand beside a layer's weights, and that nothing explains.

torch's own layers hold their weights and nothing else. Anything more, be it an adapter, a scale or a raw
copy, shows that some code computes with it. They are known by place and shape, not by name.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ragbag.formats.checkpoint.entries import Entry
from ragbag.formats.checkpoint.naming import WEIGHT, WRAPPERS
from ragbag.formats.limits import allowance

_RECURRENT_WEIGHT = re.compile(r"(?:weight|bias)_(?:ih|hh|hr)(_l\d+)?(_reverse)?")
_DERIVED_NAME = re.compile(r"weight_\D.*", re.DOTALL)
# Where adapter libraries keep the layer that they wrap. All that is beside it belongs to it.
_WRAPPED = "base_layer"
# A module that is deeper or fuller than this is a model, not a layer with a few additions.
_MAX_LEVELS, _MAX_TENSORS = 4, 32

# The dict keys above the state dict, and a module's path in it.
_Module = tuple[tuple[str, ...], tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class _Tensor:
    entry: Entry
    # Its module's path, and then its own name.
    parts: tuple[str, ...]
    shape: tuple[int, ...]

    @property
    def module(self) -> _Module:
        return self.entry.root, self.parts[:-1]

    @property
    def is_weight(self) -> bool:
        return self.parts[-1] == "weight"

    @property
    def is_float_matrix(self) -> bool:
        return len(self.shape) == 2 and self.entry.value.is_float


@dataclass
class Companions:
    """All by path: that of a table's weight, of a matrix of codes, or of a recurrent layer."""

    of: dict[str, list[Entry]] = field(default_factory=dict)
    # The companions that must not become tables, each with the path of what it belongs to.
    withheld: dict[str, str] = field(default_factory=dict)
    # Weights whose module holds other tables too, so that it is a model and no layer.
    in_models: set[str] = field(default_factory=set)
    # Matrices of integers that stand in a weight's place, of layers that may be tables.
    codes: list[Entry] = field(default_factory=list)
    # One entry for each recurrent layer of which only companions are left.
    orphans: list[Entry] = field(default_factory=list)

    def add(self, path: str, found: Iterable[_Tensor], withheld: Iterable[_Tensor]) -> None:
        self.of.setdefault(path, []).extend(each.entry for each in found)
        self.withheld |= {each.entry.path: path for each in withheld}


def find_companions(entries: Sequence[Entry], layers: Sequence[Entry]) -> Companions:
    """`layers` are the recurrent ones, whose members are not among `entries`."""
    tensors = [
        _Tensor(entry, _parts(WEIGHT.sub(r"\1weight", entry.key)) or ("",), entry.shape)
        for entry in entries
        if entry.shape is not None and 0 not in entry.shape and not entry.skip_reason
    ]
    # A tensor has no children, so what is named as if it were one is an optimizer's state for it.
    taken = {(each.entry.root, each.parts) for each in tensors}
    taken |= {(member.root, _parts(member.key)) for layer in layers for member in layer.value}
    finder = _Finder([each for each in tensors if each.module not in taken], layers)
    finder.search_recurrent_layers()
    for tensor in finder.tensors:
        if len(tensor.shape) == 2 and tensor.shape[0] > 1:
            finder.search_around(tensor)
    return finder.found


class _Finder:
    def __init__(self, tensors: Sequence[_Tensor], layers: Sequence[Entry]) -> None:
        self.tensors, self.found = tensors, Companions()
        self._layers = {(layer.root, _parts(layer.key)): layer for layer in layers}
        self._with_layers = {above for module in self._layers for above in _ancestors(module)}
        self._biases = {each.module: each for each in tensors if each.parts[-1] == "bias"}
        self._weights = {each.module for each in tensors if each.is_weight}
        self._under: dict[_Module, list[_Tensor]] = {}
        for tensor in tensors:
            for module in _ancestors(tensor.module):
                self._under.setdefault(module, []).append(tensor)

    def search_recurrent_layers(self) -> None:
        # A wrapper may hold the raw weights of the layer inside it.
        by_wrapper = {(root, parts[:-1]): layer for (root, parts), layer in self._layers.items()}
        orphans: dict[_Module, Entry] = {}
        for tensor in self.tensors:
            for depth, part in enumerate(tensor.parts):
                if match := _RECURRENT_WEIGHT.search(part):
                    module = tensor.entry.root, tensor.parts[:depth]
                    layer = self._layers.get(module) or by_wrapper.get(module)
                    if layer is None and match[1]:
                        layer = orphans.setdefault(module, Entry(module[0], ".".join(module[1]), []))
                    if layer is not None:
                        self.found.add(layer.path, [tensor], [tensor])
                    break
        self.found.orphans += orphans.values()
        for module, layer in self._layers.items():
            gates = max((member.shape or (0,))[0] for member in layer.value)
            inside = self._under.get(module, ()) if module[1] else ()
            others = [each for each in inside if each.entry.path not in self.found.withheld]
            fitting = [each for each in others if not each.is_weight and max(each.shape, default=0) <= gates]
            self.found.add(layer.path, others, fitting)

    def search_around(self, matrix: _Tensor) -> None:
        if matrix.is_weight and matrix.is_float_matrix:
            self._search_weight(matrix)
        elif "int" in matrix.entry.value.dtype and not matrix.is_float_matrix:
            self._search_codes(matrix)

    def _search_weight(self, weight: _Tensor) -> None:
        module, depth, bias = weight.module, len(weight.parts) - 1, self._biases.get(weight.module)
        allowance().visit(len(self._under[module]))  # any number of keys can stand for one module
        inside = [each for each in self._under[module] if each.parts != weight.parts and each is not bias]
        sure = [
            each
            for each in inside
            if _DERIVED_NAME.fullmatch(each.parts[depth]) and not _has_other_rows(each, weight)
        ]
        sure += [each for pair in self._adapters(weight, inside) for each in pair] + self._in_wrapper(weight)
        is_sure = set(sure)
        rest = [each for each in inside if each not in is_sure]
        if module in self._with_layers or any(self._is_table(each, weight) for each in rest):
            self.found.in_models.add(weight.entry.path)
            rest = []
        elif not module[1]:  # beside a lone array, a file may hold anything
            rest = [each for each in rest if each.module == module and each.entry.value.is_float]
        self.found.add(weight.entry.path, dict.fromkeys(sure + rest), sure if bias else sure + rest)

    def _is_table(self, tensor: _Tensor, weight: _Tensor) -> bool:
        """Whether it is one in its own right, by having a module to itself or a shape that fits no row."""
        if not tensor.is_float_matrix or tensor.is_weight:
            return tensor.is_float_matrix and tensor.module not in self._biases
        (rows, dim), (height, width) = weight.shape, tensor.shape
        is_wider = height == rows and width > dim
        return _has_other_rows(tensor, weight) or is_wider or not {height, width} & {rows, dim, 1}

    def _adapters(self, weight: _Tensor, near: Sequence[_Tensor]) -> Iterator[tuple[_Tensor, _Tensor]]:
        """Pairs of thin matrices whose product has the weight's shape. The first has an axis of its rows."""
        rows, dim = weight.shape
        if dim == 1 or len(near) > _MAX_TENSORS:
            return
        # A small table may have an adapter of a usual rank. Any two matrices of one shape fit a square.
        ranks = range(1, min(rows, dim) if rows == dim else max(min(rows, dim), 16) + 1)
        factors = [e for e in near if e.is_float_matrix and not (e.is_weight and e.module in self._biases)]
        for first in factors:
            if rows in first.shape and (rank := sum(first.shape) - rows) in ranks:
                shapes = (rank, dim), (dim, rank)
                yield from ((first, each) for each in factors if each is not first and each.shape in shapes)

    def _in_wrapper(self, weight: _Tensor) -> list[_Tensor]:
        """What a module that wraps the weight's layer adds to it. Most neighbours are other layers."""
        root, path = weight.module
        near = self._under[root, path[:-1]] if path else []
        if len(near) > _MAX_TENSORS:
            return []
        near = [each for each in near if each.parts[: len(path)] != path]
        if path[-1:] == (_WRAPPED,):
            return near
        (rows, dim), matrices, found = weight.shape, sum(each.is_float_matrix for each in near), []
        for first, second in self._adapters(weight, near):
            names = [each.parts[len(path) - 1] for each in (first, second)]
            if any(name[-1:].isdigit() for name in names) or (second.is_weight and second.shape[0] != dim):
                continue  # numbered layers, or a table that only happens to fit
            is_pair = names[0][:3] == names[1][:3] or max(map(len, names)) == 1
            is_bare = not first.is_weight and not second.is_weight and first.shape[1] == rows
            is_alone = matrices == 2 and (is_pair or (len(path) > 1 and rows != dim))
            found += [first, second] if (is_bare and is_pair) or is_alone else []
        return found

    def _search_codes(self, codes: _Tensor) -> None:
        module, inside = codes.module, self._under[codes.module]
        if len(inside) > _MAX_TENSORS or (module in self._weights and not codes.is_weight):
            return
        beside = [each for each in inside if each.module == module and each is not codes]
        floats = [each for each in beside if each.entry.value.is_float]
        scales = [each for each in floats if _may_scale(each, codes)]
        if module[1] and "weight" in codes.parts[-1] and (codes.is_weight or floats):
            companions = beside
        elif (codes.is_weight and scales) or (
            codes.entry.value.dtype in ("int8", "uint8")
            and any(each.shape[:1] == codes.shape[:1] or len(each.shape) != 1 for each in scales)
            and not any(each.is_weight or (each.is_float_matrix and each not in scales) for each in inside)
            and module not in self._with_layers
        ):
            companions = scales
        else:
            return
        self.found.add(codes.entry.path, companions, companions)
        if module not in self._biases or len(self._biases[module].shape) != 1:
            self.found.codes.append(codes.entry)


def _may_scale(tensor: _Tensor, codes: _Tensor) -> bool:
    """A matrix of scales has one for each row, or for each group of columns."""
    if len(tensor.shape) != 2:
        return True
    return tensor.shape[0] in (1, codes.shape[0]) and tensor.shape[1] <= max(1, codes.shape[1] // 16)


def _has_other_rows(tensor: _Tensor, weight: _Tensor) -> bool:
    rows, dim = weight.shape
    return tensor.is_float_matrix and tensor.shape[1] == dim and tensor.shape[0] not in (1, rows, dim)


def _parts(key: str) -> tuple[str, ...]:
    return tuple(part for part in key.split(".") if part and part not in WRAPPERS)


def _ancestors(module: _Module) -> Iterator[_Module]:
    """From itself upward."""
    root, path = module
    return ((root, path[:depth]) for depth in range(len(path), max(len(path) - _MAX_LEVELS, 0) - 1, -1))
