"""The names of a program's inputs and outputs, from the trees that torch flattened them with."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ragbag.core.errors import quoted
from ragbag.formats.checkpoint.program import Program, Value
from ragbag.graph.exported.context import Refused
from ragbag.graph.operators import expect

_JAGGED = "KeyedJaggedTensor"

_Path = tuple[str | int, ...]


class Jagged(NamedTuple):
    """A KeyedJaggedTensor argument."""

    name: str
    keys: Sequence[str]
    values: Value
    weights: Value | None
    lengths: Value | None
    offsets: Value | None


def input_names(program: Program) -> tuple[dict[Value, str], list[Jagged]]:
    if not program.signature:
        raise Refused("the archive does not record forward's arguments", "Export it with a newer torch.")
    positional, keywords = json.loads(program.signature["in_spec"])[1]["children_spec"]
    count, given = len(positional["children_spec"]), program.signature.get("forward_arg_names") or ()
    names = [*given[:count], *(f"input{index}" for index in range(len(given), count))]
    trees = zip(
        [*names, *_keys(program, keywords)],
        [*positional["children_spec"], *keywords["children_spec"]],
        strict=True,
    )
    leaves = iter(program.inputs)
    found = [each for name, tree in trees for each in _flatten(program, tree, (str(name),), leaves)]
    expect(next(leaves, leaves) is leaves, "it has more inputs than forward has arguments")
    kept = [(path, leaf) for path, leaf in found if leaf is not None]
    plain, jagged = {}, []
    for name, (_, leaf) in zip(_shortest_names([path for path, _ in kept]), kept, strict=True):
        if isinstance(leaf, Jagged):
            jagged.append(leaf._replace(name=name))
        else:
            plain[leaf] = name
    return plain, jagged


def output_names(program: Program) -> dict[str, Any]:
    """Results that are None are left out."""
    tree = json.loads(program.signature["out_spec"])[1]
    found = _flatten(program, tree, ("output",), iter(program.outputs))
    kept = [(path, leaf) for path, leaf in found if leaf is not None]
    if any(isinstance(leaf, Jagged) for _, leaf in kept) or not kept:
        raise Refused("forward returns no tensor, or a ragged one", "Return tensors from forward.")
    if len(kept) == 1 and not any(isinstance(key, str) for key in kept[0][0][1:]):
        return {"output": kept[0][1]}
    return dict(zip(_shortest_names([path for path, _ in kept]), (leaf for _, leaf in kept), strict=True))


def _flatten(program: Program, tree: Any, path: _Path, leaves: Iterator[Any]) -> list[tuple[_Path, Any]]:
    if tree["type"] is None:
        leaf = next(leaves, leaves)
        expect(leaf is not leaves, "its signature has too few entries")
        return [(path, leaf)]
    expect(len(path) < 32, "its signature is nested too deeply")
    children = zip(_keys(program, tree), tree["children_spec"], strict=True)
    found = [each for key, child in children for each in _flatten(program, child, (*path, key), leaves)]
    if not tree["type"].endswith(f".{_JAGGED}"):
        return found
    values, weights, lengths, offsets, *others = (leaf for _, leaf in found)
    if any(others):
        raise Refused(f"the keys of a {_JAGGED} differ in batch size", "Give every key one bag a row.")
    keys = _context(tree)
    keys = keys[0] if keys and isinstance(keys[0], list) else keys
    expect(keys and all(isinstance(key, str) for key in keys), f"a {_JAGGED} has no keys")
    expect(values and (lengths or offsets), f"a {_JAGGED} lacks its values or its lengths")
    return [(path, Jagged("", list(keys), values, weights, lengths, offsets))]


def _context(tree: Any) -> Any:
    try:
        return json.loads(tree["context"]) if isinstance(tree["context"], str) else tree["context"]
    except ValueError:
        return tree["context"]


def _keys(program: Program, tree: Any) -> list[str | int]:
    """The name, or else the position, of each child."""
    kind, context, count = tree["type"], _context(tree), len(tree["children_spec"])
    if kind == "collections.namedtuple":
        context = program.fields.get(context, {}).get("field_names")
    elif kind == "collections.defaultdict":
        context = context["dict_context"]
    elif isinstance(context, list) and context and isinstance(context[0], list):
        # A dataclass lists the fields that are set, and then those that are None.
        context = None if kind.endswith("KeyedTensor") else context[0]
    is_named = isinstance(context, list) and len(context) == count
    if is_named and all(isinstance(key, str | int) for key in context):
        return [str(key) for key in context]
    return list(range(count))


def _shortest_names(paths: Sequence[_Path]) -> list[str]:
    """A name starts at the innermost key, as in "item" or "output0". Names that clash are written in full."""

    def written(path: _Path) -> str:
        parts = [str(path[0])]
        for before, key in itertools.pairwise(path):
            parts.append(
                f".{key}" if isinstance(key, str) else f"_{key}" if isinstance(before, int) else str(key)
            )
        return "".join(parts).encode(errors="backslashreplace").decode()

    starts = [max(index for index, key in enumerate(path) if isinstance(key, str)) for path in paths]
    short = [written(path[start:]) for path, start in zip(paths, starts, strict=True)]
    counts = Counter(short)
    names = [name if counts[name] == 1 else written(path) for name, path in zip(short, paths, strict=True)]
    for name, count in Counter(names).items():
        if count > 1:
            raise Refused(f"two tensors would both be named {quoted(name)}", "Rename one.")
    return names
