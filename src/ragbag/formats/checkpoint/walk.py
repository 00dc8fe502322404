"""Flattens what was saved, whether unpickled or live, into entries."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ragbag.formats.checkpoint import live, rebuild
from ragbag.formats.checkpoint.entries import (
    PACKING,
    Entry,
    Layer,
    Owner,
    TableConfig,
    foreign_class,
    layer_of,
)
from ragbag.formats.checkpoint.modules import module_items
from ragbag.formats.checkpoint.pickles import OpaqueKey, Placeholder, as_dict
from ragbag.formats.checkpoint.tensors import Tensor
from ragbag.formats.checkpoint.torchrec_features import table_configs
from ragbag.formats.limits import (
    MAX_DEPTH,
    MAX_KEY_LENGTH,
    MAX_SEARCHED,
    PastLimit,
    allowance,
    require_few_tensors,
    too_deep,
)

OPTIMIZER = "optimizer state"

_IN_OBJECT = "part of an object of class "
# Nothing deeper is a model's weight, but a config object may well reach further.
_SEARCHED_DEPTH = 150
# One container can have many parents, so the size of a source does not bound the walk.
_MAX_REPEATS = 100_000
# A dict with more items is data, such as a map of ids, and its plain values are not listed one by one.
_LISTED_ITEMS = 1000
_SCALARS = (str, bytes, int, float, complex, type(None), np.generic)
_OPTIMIZER_KEY = re.compile(
    r"(opt|(.*[._])?(optim|optimi[sz]ers?))([._]?\d+|[._]states?([._].*)?)?", re.IGNORECASE
)


class _Place(NamedTuple):
    root: tuple[str, ...]
    key: str
    skip_reason: str | None = None
    layer: Layer | None = None
    owner: Owner | None = None

    def child(self, key: str) -> "_Place":
        """The place of an item in the dict that is here."""
        skip_reason = OPTIMIZER if is_optimizer_key(self.key) else self.skip_reason
        return _Place((*self.root, self.key) if self.key else self.root, key, skip_reason)

    def as_model(self) -> "_Place":
        """A module or a state dict counts even inside an unknown object."""
        return (
            self._replace(skip_reason=None)
            if self.skip_reason and self.skip_reason.startswith(_IN_OBJECT)
            else self
        )

    def entry(self, value: Any) -> Entry:
        return Entry(self.root, self.key, value, self.layer, self.skip_reason, self.owner)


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
        self._repeats = self._tensors = self._vectors = 0
        self._measured: set[int] = set()
        self._configs: dict[tuple[tuple[str, ...], str], TableConfig] = {}
        self._allowance = allowance()
        # Keeps made-up values alive, so that no id is used twice.
        self._held: list[Any] = []

    def visit(self, value: Any, place: _Place) -> None:
        self._allowance.visit()
        count, tensors = len(self.entries), self._tensors
        if id(value) not in self._plain and not _is_scalar(value):
            if not self._enter(value):
                return
            leaf = _as_leaf(value)
            if leaf is not None:
                self._add_tensor(place.entry(leaf))
            elif len(self._ancestors) <= _SEARCHED_DEPTH:
                self._visit_inside(value, place)
            else:
                self._require_shallow(value)
            self._ancestors.remove(id(value))
            if self._tensors > tensors:
                return
            if not self._ancestors and isinstance(value, Mapping) and len(self.entries) > count:
                return  # the outermost keys are listed even so, to name what was found
            self._plain.add(id(value))
        # Whatever holds no tensor is listed once, not piece by piece.
        self.entries[count:] = [place.entry(_describe(value))]

    def _add_tensor(self, entry: Entry) -> None:
        self._tensors += 1
        # A pickle may also hold data, such as a vector of ids for each user.
        self._vectors += len(entry.shape or ()) == 1
        require_few_tensors(self._tensors - self._vectors)
        if sum(map(len, (*entry.root, entry.key))) > MAX_KEY_LENGTH:
            raise PastLimit(f"has a tensor whose key is over {MAX_KEY_LENGTH:,} characters long")
        self.entries.append(entry)

    def _require_shallow(self, value: Any) -> None:
        level = [value]
        for _ in range(MAX_DEPTH - len(self._ancestors)):
            fresh = {id(each): each for each in level if id(each) not in self._measured}
            self._measured.update(fresh)
            level = [part for each in fresh.values() for part in _parts(each)]
            self._allowance.visit(len(level))
            if not level:
                return
        raise too_deep()

    def _unless_plain(self, items: Iterable[tuple[Any, Any]], count: int) -> Iterator[tuple[Any, Any]]:
        self._allowance.visit(count)
        is_plain = self._is_flat if count > _LISTED_ITEMS else _is_plain
        return (pair for pair in items if not is_plain(pair[1]))

    def _is_flat(self, value: Any) -> bool:
        if not isinstance(value, list | tuple | dict):
            return _is_scalar(value)
        if id(value) in self._plain:
            return True
        self._allowance.visit(len(value))
        is_flat = all(map(_is_scalar, value.values() if isinstance(value, dict) else value))
        if is_flat and len(value) > 8:  # so that one which many share is searched once
            self._plain.add(id(value))
            self._held.append(value)
        return is_flat

    def _enter(self, value: Any) -> bool:
        """False for a reference back to a container that is being walked."""
        if id(value) in self._ancestors:
            return False
        self._repeats += id(value) in self._seen
        if self._repeats > _MAX_REPEATS:
            raise PastLimit(f"repeats its shared values over {_MAX_REPEATS:,} times")
        self._seen.add(id(value))
        if len(self._seen) > MAX_SEARCHED:
            raise PastLimit(f"has over {MAX_SEARCHED:,} arrays, objects and nested containers")
        self._held.append(value)
        self._ancestors.add(id(value))
        return True

    def _visit_inside(self, value: Any, place: _Place) -> None:
        if live.is_module(value):
            for key, item, layer, owner in module_items(value):
                self.visit(item, place.child(key)._replace(layer=layer, owner=owner))
        elif isinstance(value, Placeholder) and "_modules" in value.attributes:
            self._visit_module(value, place.as_model().child(""))
        elif items := (value if isinstance(value, Mapping) else as_dict(value)):
            self._visit_dict(items, place)
        elif isinstance(value, list | tuple):
            for index, item in self._unless_plain(enumerate(value), len(value)):
                self.visit(
                    item, place._replace(key=_cut(f"{place.key}.{index}" if place.key else str(index)))
                )
        elif isinstance(value, Placeholder):
            self._visit_object(value, place)

    def _visit_dict(self, items: Mapping[Any, Any], place: _Place) -> None:
        if "param_groups" in items and "state" in items:
            place = place._replace(skip_reason=OPTIMIZER)
        elif place.skip_reason and any(isinstance(key, str) and key.endswith(".weight") for key in items):
            place = place.as_model()
        inside, is_data = place.child(""), len(items) > _LISTED_ITEMS
        for key, item in self._unless_plain(items.items(), len(items)) if is_data else items.items():
            self.visit(item, inside._replace(key=_key_text(key)))

    def _visit_object(self, value: Placeholder, place: _Place) -> None:
        attributes = value.attributes
        skip_reason = (
            OPTIMIZER if "param_groups" in attributes else place.skip_reason or _IN_OBJECT + value.name
        )
        inside = place._replace(skip_reason=skip_reason).child("")
        items = [*enumerate((*(value.args or ()), *value.elements)), *attributes.items()]
        for key, item in self._unless_plain(items, len(items)):
            self.visit(item, inside._replace(key=_key_text(key)))

    def _visit_module(self, module: Placeholder, place: _Place) -> None:
        """Lists the module's state dict. `place.key` is its prefix there."""
        attributes = module.attributes
        parameters, buffers, children = (
            as_dict(attributes.get(part)) for part in ("_parameters", "_buffers", "_modules")
        )
        self._allowance.visit(sum(map(len, (attributes, parameters, buffers, children))))
        if len(self._ancestors) > _SEARCHED_DEPTH:
            raise PastLimit(f"nests its modules over {_SEARCHED_DEPTH} deep")
        for path, config in table_configs(attributes).items():
            self._configs[place.root, _cut(f"{place.key}{path}.")] = config
        place = place._replace(
            layer=place.layer or attributes.get(Layer) or layer_of(attributes),
            owner=place.owner or Owner(_own_code(module), self._configs.get((place.root, place.key))),
        )
        hidden = rebuild.set_members(attributes.get("_non_persistent_buffers_set"))
        packed = {
            k: v
            for k, v in attributes.items()
            if isinstance(v, Placeholder) and v.short_name == "ScriptObject"
        }
        for name, item in (parameters | buffers | packed).items():
            skip_reason = place.skip_reason or ("a buffer outside the state dict" if name in hidden else None)
            if item is not None:
                self.visit(item, place._replace(key=_cut(f"{place.key}{name}"), skip_reason=skip_reason))
        for name, child in children.items():
            if isinstance(child, Placeholder) and self._enter(child):
                inner = (
                    place if PACKING.search(f"{place.key}{name}") else place._replace(layer=None, owner=None)
                )
                self._visit_module(child, inner._replace(key=_cut(f"{place.key}{name}.")))
                self._ancestors.remove(id(child))


def _own_code(module: Placeholder) -> str | None:
    attributes = module.attributes
    if "forward" in attributes:
        return f"a forward of its own ({module.short_name})"
    has_hooks = any(as_dict(attributes.get(name)) for name in ("_forward_hooks", "_forward_pre_hooks"))
    return "forward hooks" if has_hooks else foreign_class(module.name)


def _as_leaf(value: Any) -> Tensor | rebuild.PackedParameters | None:
    if isinstance(value, Tensor | rebuild.PackedParameters):
        return value
    return rebuild.rebuild(value) if isinstance(value, Placeholder) else live.wrap(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (
        isinstance(value, Placeholder) and value.name.endswith("array.scalar")
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) < 100 and all(map(_is_scalar, value))
    return _is_scalar(value)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, Placeholder):
        return value.args, value.state, value.entries or None, value.elements or None
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def _key_text(key: Any) -> str:
    key = key.value if isinstance(key, OpaqueKey) else key
    if isinstance(key, tuple):
        return _cut(".".join(_key_text(part) for part in key[:8] if not isinstance(part, tuple)))
    if isinstance(key, Placeholder):
        return next(
            (_key_text(arg) for arg in (key.args or ())[:8] if isinstance(arg, str | int)), key.short_name
        )
    if isinstance(key, str | bytes):
        return _cut(key) if isinstance(key, str) else key[: MAX_KEY_LENGTH + 1].decode(errors="replace")
    is_huge = isinstance(key, list | dict | frozenset) or (isinstance(key, int) and key.bit_length() > 4096)
    return type(key).__name__ if is_huge else str(key)


def _cut(key: str) -> str:
    """Still too long for a tensor. The keys of other values may be of any length."""
    return key[: MAX_KEY_LENGTH + 1]


def _describe(value: Any) -> str:
    if isinstance(value, Placeholder):
        return "numpy scalar" if _is_scalar(value) else value.name
    return type(value).__name__
