"""What a live module, whether eager, traced or exported, tells about the layer that owns each weight."""

import ast
import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator
from typing import Any

from ragbag.runtime.checkpoint.calls import Call, graph_layers, traced_layer, weight_of_layer
from ragbag.runtime.checkpoint.entries import PACKING, Layer, layer_of

_PARAMETRIZATIONS = re.compile(r"(^|\.)parametrizations\..*", re.DOTALL)
_LAYER_FIELDS = (
    *("num_embeddings", "embedding_dim", "mode", "padding_idx", "max_norm", "norm_type"),
    *("in_features", "out_features", "normalized_shape", "num_heads", "kdim"),
    *("hidden_size", "bidirectional", "batch_first"),
)


def module_items(module: Any) -> Iterator[tuple[str, Any, Layer | None]]:
    torch = sys.modules["torch"]
    by_owner: dict[str, Layer | None] = {}
    by_key: dict[str, Layer] = {}
    for path, child in module.named_modules(remove_duplicate=False):
        by_owner[path] = _layer(torch, child)
        if not isinstance(child, torch.jit.ScriptModule):
            for key, layer in graph_layers(_graph_calls(torch, child)).items():
                by_key[f"{path}.{key}".removeprefix(".")] = layer
    for key, value in module.state_dict().items():
        owner = _PARAMETRIZATIONS.sub("", PACKING.sub("", key.rpartition(".")[0]))
        yield key, value, by_owner.get(owner) or by_key.get(key)


def _layer(torch: Any, module: Any) -> Layer | None:
    layer = layer_of({name: getattr(module, name) for name in _LAYER_FIELDS if hasattr(module, name)})
    if layer is not None:
        return dataclasses.replace(layer, own_code=_own_code(torch.nn, module))
    if not isinstance(module, torch.jit.ScriptModule) or any(module.children()):
        return None
    definition = None
    # Printing fails for a call into Python, and TorchScript allows a few names that Python does not.
    with contextlib.suppress(RuntimeError, SyntaxError):
        definition = ast.parse(module._c.code)
    return traced_layer(module._c.qualified_name, definition)


def _own_code(nn: Any, module: Any) -> str | None:
    for base in (nn.Embedding, nn.EmbeddingBag, nn.LSTM, nn.LSTMCell):
        if isinstance(module, base):
            if getattr(module.forward, "__func__", None) is not base.forward:
                return f"a forward of its own ({type(module).__name__})"
            if module._forward_hooks or module._forward_pre_hooks:
                return "forward hooks"
    return None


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
