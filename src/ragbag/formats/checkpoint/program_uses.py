"""What an exported program does with each of its weights, which settles what is a table."""

from collections.abc import Iterator
from typing import Any

from ragbag.formats.checkpoint.calls import graph_layers, weight_of_layer
from ragbag.formats.checkpoint.entries import NOT_LOOKED_UP, Layer
from ragbag.formats.checkpoint.program import Call, Program, Value
from ragbag.formats.checkpoint.tensors import Tensor

# These hand on their operand's values, as long as its type stays a float.
PASSING = ("detach", "detach_", "alias", "contiguous", "to", "embedding_renorm_", "embedding_renorm")
EMBEDDINGS = ("embedding", "embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")


def weight_keys(program: Program) -> dict[Value, str]:
    """The key of each value that is a stored weight, unchanged."""
    keys = dict(program.keys)
    for call in program.calls:
        if call.operator in PASSING and (source := _first(call)) in keys:
            keys |= {r: keys[source] for r in call.results if r and _is_float(r) and _is_float(source)}
    return keys


def lookups(program: Program) -> dict[Call, str]:
    """The calls that look up rows of a stored matrix of floats, each with that matrix's key."""
    keys, found = weight_keys(program), {}
    varying = {value for value in program.inputs if value}
    for call in program.calls:
        weight, others = _first(call), call.operands[1:]
        if not varying.isdisjoint(call.operands):
            varying.update(filter(None, call.results))
        if weight is None or weight not in keys or len(weight.sizes) != 2 or not _is_float(weight):
            continue
        if call.operator in EMBEDDINGS:
            found[call] = _callers_key(program, call, keys[weight])
        elif _picks_rows(call) and others[0] in varying and "int" in (others[0].dtype or ""):
            found[call] = keys[weight]
    return found


def layers(program: Program) -> dict[str, Layer]:
    """What the graph tells about each weight. It tells nothing of one that it never reads, such as
    the other tower's table, or that goes to code that the archive lacks.
    """
    keys = weight_keys(program)
    found = graph_layers(_settings(program, keys))
    hidden = (call.operands for call in program.calls if not call.target.startswith("aten."))
    unknown = {keys[value] for values in hidden for value in values if value in keys}
    read = {keys[value] for call in program.calls for value in call.operands if value in keys}
    for key in read - found.keys() - unknown:
        found[key] = Layer(NOT_LOOKED_UP)
    return found


def _settings(program: Program, keys: dict[Value, str]) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    looked_up = lookups(program)
    for call in program.calls:
        values = {name: value for name, value in call.arguments if value is not None}
        if call in looked_up:
            yield call.target if call.operator in EMBEDDINGS else "embedding", looked_up[call], values
        elif call.operator not in EMBEDDINGS:
            weight = _first(call) if "renorm" in call.operator else values.get("weight")
            if isinstance(weight, Value) and weight in keys:
                yield call.target, _callers_key(program, call, keys[weight]), values


def _callers_key(program: Program, call: Call, key: str) -> str:
    """Tied weights share one input of the graph, so the calling module tells more."""
    own = weight_of_layer(call.module, call.module_class) or key
    tensor, other = program.tensors.get(key), program.tensors.get(own)
    is_tied = isinstance(tensor, Tensor) and isinstance(other, Tensor) and tensor.identity == other.identity
    return own if is_tied else key


def _picks_rows(call: Call) -> bool:
    if len(call.operands) != 2:
        return False
    if call.operator == "index_select":
        return call.argument("dim") in (0, -2)
    return call.operator == "index" and call.argument("indices") == call.operands[1:]


def _first(call: Call) -> Any:
    return call.arguments[0][1] if call.arguments and isinstance(call.arguments[0][1], Value) else None


def _is_float(value: Value) -> bool:
    return "float" in (value.dtype or "")
