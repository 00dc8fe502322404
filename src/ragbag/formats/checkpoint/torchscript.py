"""TorchScript archives. Their code is read as text, for each embedding's settings, and never run."""

import ast
from functools import cache
from typing import Any

from ragbag.formats.checkpoint import torch_save
from ragbag.formats.checkpoint.calls import literal, traced_layer
from ragbag.formats.checkpoint.entries import Entry, Layer, layer_of
from ragbag.formats.checkpoint.pickles import Placeholder
from ragbag.formats.checkpoint.walk import walk
from ragbag.formats.checkpoint.zips import Archive
from ragbag.formats.limits import allowance

_MAX_CODE_BYTES = 1 << 24


def read_archive(archive: Archive, folder: str) -> list[Entry]:
    classes_in = cache(lambda module: _read_classes(archive, f"{folder}code/{module.replace('.', '/')}.py"))
    traced = cache(traced_layer)
    converted: dict[int, Placeholder] = {}

    def as_module(scripted: Placeholder) -> Placeholder:
        """The same module, laid out as pickle stores an eager one."""
        if id(scripted) in converted:
            return converted[id(scripted)]
        converted[id(scripted)] = module = Placeholder(scripted.name, ())
        home, _, name = scripted.name.rpartition(".")
        definition = classes_in(home).get(name)
        allowance().visit(len(scripted.attributes) + len(definition.body if definition else ()))
        children, values = {}, {}
        for key, value in scripted.attributes.items():
            if _is_scripted(value) and isinstance(value.state, dict):
                children[key] = as_module(value)
            elif _is_scripted(value):
                values[key] = _as_script_object(value)
            elif isinstance(value, Placeholder) and key != "_flat_weights":
                values[key] = value
        settings = scripted.attributes | _constants(definition)
        layer = layer_of(settings) or traced(scripted.name, definition)
        module.state = {"_modules": children, "_parameters": values, Layer: layer}
        return module

    entries = walk(as_module(torch_save.read_zipped(archive, folder)))
    frozen = "a constant of a frozen or traced module, which has no name"
    constants = walk({"constants": torch_save.read_zipped(archive, folder, "constants")})
    return entries + [
        Entry(e.root, e.key, e.value, skip_reason=frozen) for e in constants if e.shape is not None
    ]


def _is_scripted(value: Any) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith("__torch__.")


def _as_script_object(value: Any) -> Any:
    """One of torch's C++ classes, laid out as torch.save stores it."""
    allowance().visit()
    if _is_scripted(value):
        wrapped = Placeholder("torch.ScriptObject", ())
        wrapped.state = _as_script_object(value.state), value.name
        return wrapped
    if isinstance(value, Placeholder) and value.name.startswith("torch.jit._pickle.") and value.args:
        return _as_script_object(value.args[0])
    return [_as_script_object(item) for item in value] if isinstance(value, list | tuple) else value


def _read_classes(archive: Archive, name: str) -> dict[str, ast.ClassDef]:
    if name not in archive.names or archive.names[name].file_size > _MAX_CODE_BYTES:
        return {}
    allowance().parse(2 * archive.names[name].file_size)  # a syntax tree is far larger than its text
    try:
        tree = ast.parse(archive.read(name))
    # TorchScript allows a few names that Python does not. Deep nesting overflows the parser's own stack.
    except (SyntaxError, MemoryError):
        return {}
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _constants(definition: ast.ClassDef | None) -> dict[str, Any]:
    return {
        node.target.id: literal(node.value)
        for node in (definition.body if definition else ())
        if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name) and node.value
    }
