"""Flattens what was saved, whether unpickled or live, into entries."""

import re
from collections.abc import Mapping
from typing import Any

from ragbag.core.errors import CheckpointError
from ragbag.runtime.checkpoint import live, rebuild
from ragbag.runtime.checkpoint.entries import Entry, Layer, layer_of
from ragbag.runtime.checkpoint.pickles import Placeholder, as_dict
from ragbag.runtime.checkpoint.tensors import Tensor

OPTIMIZER = "optimizer state"

_MAX_DEPTH = 100
# A pickle can share one container among many parents, so its size does not bound the walk.
_MAX_STEPS = 2_000_000
_SCALARS = (str, bytes, int, float, complex, type(None))
_OPTIMIZER_KEY = re.compile(
    r"(.*[._])?(opt|optim|optimi[sz]ers?)([._]?\d+|[._]states?([._].*)?)?", re.IGNORECASE
)

Root = tuple[str, ...]


def walk(saved: Any, root: Root = (), key: str = "") -> list[Entry]:
    walker = _Walker()
    walker.visit(saved, root, key, OPTIMIZER if any(map(is_optimizer_key, root)) else None)
    return walker.entries


def is_optimizer_key(key: str) -> bool:
    return len(key) < 200 and _OPTIMIZER_KEY.fullmatch(key) is not None


class _Walker:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._ancestors: set[int] = set()
        self._steps = 0

    def visit(self, value: Any, root: Root, key: str, aside: str | None, layer: Layer | None = None) -> None:
        if self._enter(value):
            self._visit(value, root, key, aside, layer)
            self._ancestors.remove(id(value))

    def _enter(self, value: Any) -> bool:
        """False for a reference back to a container that is being walked."""
        self._steps += 1
        if self._steps > _MAX_STEPS or len(self._ancestors) > _MAX_DEPTH:
            raise CheckpointError(
                f"the checkpoint has over {_MAX_STEPS} entries, or nests over {_MAX_DEPTH} deep. "
                "Save the model's state dict alone."
            )
        is_new = id(value) not in self._ancestors
        self._ancestors.add(id(value))
        return is_new

    def _visit(self, value: Any, root: Root, key: str, aside: str | None, layer: Layer | None) -> None:
        leaf = as_leaf(value)
        if isinstance(leaf, Tensor | rebuild.PackedParameters):
            self.entries.append(Entry(root, key, leaf, layer, aside))
            return
        below = (*root, key) if key else root
        if key and is_optimizer_key(key):
            aside = OPTIMIZER
        count = len(self.entries)
        if live.is_module(value):
            for name, item, owner in live.module_items(value):
                self.visit(item, below, name, aside, owner)
        elif _is_pickled_module(value):
            self._visit_module(value, below, "", aside, None)
        elif items := (value if isinstance(value, Mapping) else as_dict(value)):
            self._visit_items(items, below, aside)
        elif isinstance(value, list | tuple):
            self._visit_sequence(value, root, key, aside, layer)
        elif isinstance(value, Placeholder):
            self._visit_object(value, root, key, aside)
        # Whatever holds no tensor is listed once, not piece by piece.
        if all(isinstance(entry.value, str) for entry in self.entries[count:]):
            self.entries[count:] = [Entry(root, key, _describe(value), None, aside)]

    def _visit_items(self, items: Mapping[Any, Any], root: Root, aside: str | None) -> None:
        if "param_groups" in items and "state" in items:
            aside = OPTIMIZER
        is_large = len(items) > 1000  # such as a map of ids
        for key, item in items.items():
            if not (is_large and _is_scalar(item)):
                self.visit(item, root, _key_text(key), aside)

    def _visit_sequence(
        self, items: Any, root: Root, key: str, aside: str | None, layer: Layer | None
    ) -> None:
        for index, item in enumerate(items):
            if not _is_scalar(item) and not (isinstance(item, list | tuple) and all(map(_is_scalar, item))):
                self.visit(item, root, f"{key}.{index}" if key else str(index), aside, layer)

    def _visit_object(self, value: Placeholder, root: Root, key: str, aside: str | None) -> None:
        """State dicts and modules inside an unknown object count; its own arrays count only if asked for."""
        below = (*root, key) if key else root
        attributes = value.attributes
        if "param_groups" in attributes:
            aside = OPTIMIZER
        parts = {**dict(enumerate((*(value.args or ()), *value.elements))), **attributes}
        for name, item in parts.items():
            if not _is_scalar(item):
                is_own = isinstance(as_leaf(item), Tensor)
                reason = aside or (f"part of a {value.name} object" if is_own else None)
                self.visit(item, below, _key_text(name), reason)

    def _visit_module(
        self, module: Placeholder, root: Root, prefix: str, aside: str | None, outer: Layer | None
    ) -> None:
        attributes = module.attributes
        layer = outer or attributes.get(Layer) or layer_of(attributes)
        hidden = rebuild.set_members(attributes.get("_non_persistent_buffers_set"))
        for group in ("_parameters", "_buffers"):
            for name, item in as_dict(attributes.get(group)).items():
                if item is not None:
                    reason = aside or (
                        "a buffer that is not part of the state dict" if name in hidden else None
                    )
                    self.visit(item, root, f"{prefix}{name}", reason, layer)
        for name, item in attributes.items():
            if isinstance(item, Placeholder) and item.short_name == "ScriptObject":
                self.visit(item, root, f"{prefix}{name}", aside, layer)
        for name, child in as_dict(attributes.get("_modules")).items():
            if isinstance(child, Placeholder) and self._enter(child):
                self._visit_module(
                    child, root, f"{prefix}{name}.", aside, layer if name == "_packed_params" else None
                )
                self._ancestors.remove(id(child))


def as_leaf(value: Any) -> Any:
    """A Tensor or PackedParameters, if `value` stands for one; otherwise None."""
    if isinstance(value, Tensor | rebuild.PackedParameters):
        return value
    return rebuild.rebuild(value) if isinstance(value, Placeholder) else live.wrap(value)


def _is_pickled_module(value: Any) -> bool:
    return isinstance(value, Placeholder) and "_modules" in value.attributes


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (isinstance(value, Placeholder) and value.short_name == "scalar")


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):
        return ".".join(_key_text(part) for part in key[:8] if not isinstance(part, tuple))
    if isinstance(key, Placeholder):
        return next((str(arg) for arg in key.args or () if isinstance(arg, str | int)), key.short_name)
    return key.decode(errors="replace") if isinstance(key, bytes) else str(key)


def _describe(value: Any) -> str:
    if not isinstance(value, Placeholder):
        return type(value).__name__
    return "numpy scalar" if value.short_name == "scalar" else value.name
