"""Flattens what was saved, whether unpickled or live, into entries."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ragbag.core.errors import CheckpointError
from ragbag.runtime.checkpoint import live, rebuild
from ragbag.runtime.checkpoint.entries import PACKING, Entry, Layer, layer_of
from ragbag.runtime.checkpoint.modules import module_items
from ragbag.runtime.checkpoint.pickles import Placeholder, as_dict
from ragbag.runtime.checkpoint.tensors import Tensor

OPTIMIZER = "optimizer state"

_IN_OBJECT = "part of an object of class "
_MAX_DEPTH = 150
# A pickle can share one container among many parents, so its size does not bound the walk.
_MAX_REPEATS = 500_000
# A dict with more items is data, such as a map of ids, and its plain values are not listed one by one.
_LISTED_ITEMS = 1000
_SCALARS = (str, bytes, int, float, complex, type(None), np.generic)
_OPTIMIZER_KEY = re.compile(
    r"(opt|(.*[._])?(optim|optimi[sz]ers?))([._]?\d+|[._]states?([._].*)?)?", re.IGNORECASE
)


class _Place(NamedTuple):
    root: tuple[str, ...]
    key: str
    aside: str | None = None
    layer: Layer | None = None

    def child(self, key: str) -> "_Place":
        """The place of an item in the dict that is here."""
        aside = OPTIMIZER if is_optimizer_key(self.key) else self.aside
        return _Place((*self.root, self.key) if self.key else self.root, key, aside)

    def as_model(self) -> "_Place":
        """A module or a state dict counts even inside an unknown object."""
        return self._replace(aside=None) if self.aside and self.aside.startswith(_IN_OBJECT) else self

    def entry(self, value: Any) -> Entry:
        return Entry(self.root, self.key, value, self.layer, self.aside)


def walk(saved: Any, root: tuple[str, ...] = (), key: str = "") -> list[Entry]:
    walker = _Walker()
    walker.visit(saved, _Place(root, key))
    return walker.entries


def is_optimizer_key(key: str) -> bool:
    return len(key) < 200 and _OPTIMIZER_KEY.fullmatch(key) is not None


class _Walker:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._ancestors: set[int] = set()
        self._seen: set[int] = set()
        self._plain: set[int] = set()
        self._repeats = 0
        # Keeps made-up values alive, so that no id is used twice.
        self._held: list[Any] = []

    def visit(self, value: Any, place: _Place) -> None:
        count = len(self.entries)
        if id(value) not in self._plain and not _is_scalar(value):
            if not self._enter(value):
                return
            leaf = _as_leaf(value)
            if leaf is not None:
                self.entries.append(place.entry(leaf))
            elif len(self._ancestors) <= _MAX_DEPTH:
                self._visit_inside(value, place)
            self._ancestors.remove(id(value))
            if not all(isinstance(entry.value, str) for entry in self.entries[count:]):
                return
            if not self._ancestors and isinstance(value, Mapping) and len(self.entries) > count:
                return  # the outermost keys are listed even so, to name what was found
            self._plain.add(id(value))
        # Whatever holds no tensor is listed once, not piece by piece.
        self.entries[count:] = [place.entry(_describe(value))]

    def _enter(self, value: Any) -> bool:
        """False for a reference back to a container that is being walked."""
        if id(value) in self._ancestors:
            return False
        self._repeats += id(value) in self._seen
        if self._repeats > _MAX_REPEATS:
            raise CheckpointError(
                f"the checkpoint repeats its entries over {_MAX_REPEATS} times. Save the state dict alone."
            )
        self._seen.add(id(value))
        self._held.append(value)
        self._ancestors.add(id(value))
        return True

    def _visit_inside(self, value: Any, place: _Place) -> None:
        if live.is_module(value):
            for key, item, layer in module_items(value):
                self.visit(item, place.child(key)._replace(layer=layer))
        elif isinstance(value, Placeholder) and "_modules" in value.attributes:
            self._visit_module(value, place.as_model().child(""))
        elif items := (value if isinstance(value, Mapping) else as_dict(value)):
            self._visit_dict(items, place)
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                if not _is_plain(item):
                    self.visit(item, place._replace(key=f"{place.key}.{index}" if place.key else str(index)))
        elif isinstance(value, Placeholder):
            self._visit_object(value, place)

    def _visit_dict(self, items: Mapping[Any, Any], place: _Place) -> None:
        if "param_groups" in items and "state" in items:
            place = place._replace(aside=OPTIMIZER)
        elif place.aside and any(isinstance(key, str) and key.endswith(".weight") for key in items):
            place = place.as_model()
        inside, is_data = place.child(""), len(items) > _LISTED_ITEMS
        for key, item in items.items():
            if not (is_data and _is_plain(item)):
                self.visit(item, inside._replace(key=_key_text(key)))

    def _visit_object(self, value: Placeholder, place: _Place) -> None:
        attributes = value.attributes
        aside = OPTIMIZER if "param_groups" in attributes else place.aside or _IN_OBJECT + value.name
        inside = place._replace(aside=aside).child("")
        for key, item in [*enumerate((*(value.args or ()), *value.elements)), *attributes.items()]:
            if not _is_plain(item):
                self.visit(item, inside._replace(key=_key_text(key)))

    def _visit_module(self, module: Placeholder, place: _Place) -> None:
        """Lists the module's state dict. `place.key` is its prefix there."""
        attributes = module.attributes
        place = place._replace(layer=place.layer or attributes.get(Layer) or layer_of(attributes))
        hidden = rebuild.set_members(attributes.get("_non_persistent_buffers_set"))
        packed = {
            k: v
            for k, v in attributes.items()
            if isinstance(v, Placeholder) and v.short_name == "ScriptObject"
        }
        for name, item in (
            as_dict(attributes.get("_parameters")) | as_dict(attributes.get("_buffers")) | packed
        ).items():
            aside = place.aside or ("a buffer outside the state dict" if name in hidden else None)
            if item is not None:
                self.visit(item, place._replace(key=f"{place.key}{name}", aside=aside))
        for name, child in as_dict(attributes.get("_modules")).items():
            if isinstance(child, Placeholder) and self._enter(child):
                owner = place.layer if PACKING.search(f"{place.key}{name}") else None
                self._visit_module(child, place._replace(key=f"{place.key}{name}.", layer=owner))
                self._ancestors.remove(id(child))


def _as_leaf(value: Any) -> Tensor | rebuild.PackedParameters | None:
    if isinstance(value, Tensor | rebuild.PackedParameters):
        return value
    return rebuild.rebuild(value) if isinstance(value, Placeholder) else live.wrap(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (
        isinstance(value, Placeholder) and value.name.endswith("array.scalar")
    )


def _is_plain(value: Any) -> bool:
    return _is_scalar(value) or (
        isinstance(value, list | tuple) and len(value) < 100 and all(map(_is_scalar, value))
    )


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return ".".join(_key_text(part) for part in key[:8] if not isinstance(part, tuple))
    if isinstance(key, Placeholder):
        return next((str(arg) for arg in key.args or () if isinstance(arg, str | int)), key.short_name)
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def _describe(value: Any) -> str:
    if isinstance(value, Placeholder):
        return "numpy scalar" if _is_scalar(value) else value.name
    return type(value).__name__
