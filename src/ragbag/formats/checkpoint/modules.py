"""What a live module, whether eager, traced or exported, tells about the layer that owns each weight."""

import ast
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from ragbag.formats.checkpoint.calls import Call, graph_layers, traced_layer, weight_of_layer
from ragbag.formats.checkpoint.entries import (
    PACKING,
    Layer,
    Owner,
    TableConfig,
    foreign_class,
    is_known_class,
    layer_of,
)
from ragbag.formats.checkpoint.torchrec_features import table_configs

_PARAMETRIZATIONS = re.compile(r"(^|\.)parametrizations\..*", re.DOTALL)
_LAYER_FIELDS = (
    *("num_embeddings", "embedding_dim", "mode", "padding_idx", "max_norm", "norm_type"),
    *("in_features", "out_features", "normalized_shape", "num_heads", "kdim"),
    *("hidden_size", "bidirectional", "batch_first"),
    "_input_hash_func",
)


def module_items(module: Any) -> Iterator[tuple[str, Any, Layer | None, Owner | None]]:
    torch = sys.modules["torch"]
    by_owner: dict[str, Layer | None] = {}
    by_key: dict[str, Layer] = {}
    owners: dict[str, Owner] = {}
    configs: dict[str, TableConfig] = {}
    for path, child in module.named_modules(remove_duplicate=False):
        configs |= {
            f"{path}.{key}".removeprefix("."): each for key, each in table_configs(vars(child)).items()
        }
        owners[path] = Owner(_own_code(torch, child), configs.get(path))
        by_owner[path] = _layer(torch, child)
        if not isinstance(child, torch.jit.ScriptModule):
            for key, layer in graph_layers(_graph_calls(torch, child)).items():
                by_key[f"{path}.{key}".removeprefix(".")] = layer
    for key, value in module.state_dict().items():
        owner = _PARAMETRIZATIONS.sub("", PACKING.sub("", key.rpartition(".")[0]))
        yield key, value, by_owner.get(owner) or by_key.get(key), owners.get(owner)


def _layer(torch: Any, module: Any) -> Layer | None:
    layer = layer_of({name: getattr(module, name) for name in _LAYER_FIELDS if hasattr(module, name)})
    if layer is not None:
        return layer
    if not isinstance(module, torch.jit.ScriptModule) or any(module.children()):
        return None
    definition = None
    # Printing fails for a call into Python, and TorchScript allows a few names that Python does not.
    with contextlib.suppress(RuntimeError, SyntaxError):
        definition = ast.parse(module._c.code)
    return traced_layer(module._c.qualified_name, definition)


def _own_code(torch: Any, module: Any) -> str | None:
    """Unlike a saved module, a live one shows whether its class changes what a call does."""
    if isinstance(module, torch.jit.ScriptModule):
        return foreign_class(module._c.qualified_name)
    if isinstance(module, torch.fx.GraphModule):
        return None
    callers = (
        next(cls for cls in type(module).__mro__ if name in vars(cls)) for name in ("forward", "__call__")
    )
    if "forward" in vars(module) or not all(is_known_class(f"{cls.__module__}.") for cls in callers):
        return f"a forward of its own ({type(module).__name__})"
    return "forward hooks" if module._forward_hooks or module._forward_pre_hooks else None


def _graph_calls(torch: Any, module: Any) -> Iterator[Call]:
    graph = getattr(module, "graph", None)
    for node in graph.nodes if isinstance(graph, torch.fx.Graph) else ():
        if (schema := getattr(node.target, "_schema", None)) is None:
            continue
        given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False))
        values = {name: value for name, value in (given | node.kwargs).items() if value is not None}
        key = _key_of(node if "embedding_renorm" in str(node.target) else values.get("weight"))
        # Tied weights share one node, so the calling module tells more. Its path is from the exported root.
        if isinstance(module, torch.fx.GraphModule) and (stack := node.meta.get("nn_module_stack")):
            path, class_name = list(stack.values())[-1]
            key = weight_of_layer(path, str(class_name)) or key
        yield str(node.target), key, values


def _key_of(node: Any) -> str | None:
    """Looks through the calls that max_norm puts between a weight and its use."""
    while str(getattr(node, "target", "")).startswith(("aten.detach", "aten.embedding_renorm")):
        node = node.args[0]
    return str(node.target) if getattr(node, "op", None) == "get_attr" else None
