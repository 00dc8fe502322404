"""A traced or exported module keeps no settings, only its calls. These tell what each weight is."""

import ast
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from ragbag.formats.checkpoint.entries import BAG_MODES, Layer

# An aten operator's full name, the key of its weight, and its arguments that are not None.
Call = tuple[str, str | None, Mapping[str, Any]]


def literal(node: ast.expr | None) -> Any:
    with contextlib.suppress(ValueError):
        return node and ast.literal_eval(node)
    return None


def traced_layer(class_name: str, definition: ast.AST | None) -> Layer | None:
    kind = class_name.rpartition(".")[2]
    if not class_name.startswith("__torch__.torch.nn.modules."):
        return None
    if kind in ("Linear", "LayerNorm", "MultiheadAttention"):
        return Layer(kind)
    if kind not in ("Embedding", "EmbeddingBag"):
        return None
    calls = {
        node.func.attr: [*map(literal, node.args), *[None] * 9]
        for node in (ast.walk(definition) if definition else ())
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    }
    pooling, padding = None, calls["embedding"][2] if "embedding" in calls else None
    if bag := calls.get("embedding_bag"):
        pooling, padding = BAG_MODES.get(bag[4] or 0), bag[8]
    max_norm, norm_type = calls.get("embedding_renorm_", [None] * 4)[2:4]
    return Layer(
        "embedding",
        pooling,
        padding if type(padding) is int and padding >= 0 else None,
        max_norm,
        norm_type or 2.0,
    )


def graph_layers(calls: Iterable[Call]) -> dict[str, Layer]:
    uses: dict[str, list[Layer]] = {}
    norms: dict[str | None, tuple[float | None, float]] = {}
    for target, key, values in calls:
        operator = target.removeprefix("aten.").partition(".")[0].lstrip("_")
        if operator.startswith("embedding_renorm"):
            norms[key] = float(values["max_norm"]), float(values["norm_type"])
        elif key and operator in ("linear", "mm", "addmm"):
            uses.setdefault(key, []).append(Layer("Linear"))
        elif key and operator.startswith("embedding"):
            pooling = BAG_MODES.get(values.get("mode", 0)) if "bag" in operator else None
            padding = values.get("padding_idx", -1)
            layer = Layer(
                "embedding", pooling, padding if padding >= 0 else None, *norms.get(key, (None, 2.0))
            )
            uses.setdefault(key, []).append(layer)
    layers = {}
    for key, found in uses.items():
        lookups = {layer for layer in found if layer.kind == "embedding"}
        # A weight that is looked up in several ways has no one setting.
        layers[key] = (
            Layer("embedding", records_padding=False) if len(lookups) > 1 else next(iter(lookups), found[0])
        )
    return layers


def weight_of_layer(path: str, class_name: str) -> str | None:
    """The key of the weight that a call uses, where the module that made it has only one."""
    is_layer = class_name.startswith(("torch.nn.modules.sparse.", "torch.nn.modules.linear."))
    return f"{path}.weight".removeprefix(".") if is_layer else None
