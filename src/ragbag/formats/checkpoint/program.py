"""The graph of a torch.export archive, as a flat list of calls. Nothing in it is evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ragbag.core.errors import quoted
from ragbag.formats.extents import Damaged

# torch._export.serde.schema.ScalarType
TYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), 1)),
    **{10: "complex64", 11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16"},
    **dict(
        enumerate(
            ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 29
        )
    ),
}
# These call their graph once, and change only gradients or precision.
_WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")
_WEIGHT_KINDS = ("parameter", "buffer", "tensor_constant")
_LITERALS = {
    **dict.fromkeys(("as_int", "as_scalar_type", "as_memory_format", "as_layout"), int),
    **{"as_bool": bool, "as_string": str},
}
_LISTS = {
    **{"as_ints": "as_int", "as_floats": "as_float", "as_bools": "as_bool", "as_strings": "as_string"},
    **{"as_tensors": "as_tensor", "as_optional_tensors": "as_optional_tensor"},
    **dict.fromkeys(("as_sym_ints", "as_sym_floats", "as_sym_bools"), "as_sym_int"),
}


class ExportedSize(NamedTuple):
    # A number, or a sympy expression.
    formula: int | str
    # What it was in the example, unless values decided it.
    example: int | None


@dataclass(frozen=True, eq=False)
class Value:
    """An input of the graph, or a result of a call."""

    name: str
    # None unless it is a tensor.
    dtype: str | None = None
    sizes: tuple[ExportedSize, ...] = ()
    strides: tuple[ExportedSize, ...] = ()


class Opaque(NamedTuple):
    """An argument that ragbag does not read, such as a device or a graph."""

    kind: str


@dataclass(frozen=True, eq=False)
class Call:
    # Such as "aten.add.Tensor".
    target: str
    # By name, in order. Each is a literal, a Value, an Opaque, or a list of these.
    arguments: Sequence[tuple[str, Any]]
    results: Sequence[Value | None]
    # The path and the class of the module that made the call.
    module: str = ""
    module_class: str = ""

    @property
    def operator(self) -> str:
        """The target without "aten." and without its overload."""
        if self.target.startswith("aten."):
            return self.target.split(".")[1]
        return self.target.removesuffix(".default")

    @property
    def operands(self) -> list[Value]:
        every = (v for _, given in self.arguments for v in (given if isinstance(given, list) else [given]))
        return [value for value in every if isinstance(value, Value)]

    def argument(self, name: str, default: Any = None) -> Any:
        return next((value for key, value in self.arguments if key == name and value is not None), default)


@dataclass(frozen=True, eq=False)
class Program:
    calls: Sequence[Call]
    # The leaves of forward's arguments and of its result. A leaf that export froze is no Value.
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # The key of each parameter, buffer and constant.
    keys: Mapping[Value, str]
    # What else the graph takes or changes, as the archive's kind for it and a name.
    effects: Sequence[tuple[str, str]]
    # As the archive has them: in_spec, out_spec and forward_arg_names; the ranges; the namedtuples' fields.
    signature: Any
    ranges: Any
    fields: Any
    # By key: a Tensor, or else a description.
    tensors: Mapping[str, Any] = field(default_factory=dict)
    # What comes before a key in the checkpoint's full keys.
    prefix: str = ""
    # The size of the archive's records.
    nbytes: int = 0


def read_program(document: Mapping[str, Any]) -> Program:
    """Without its tensors. A malformed document may provoke any exception."""
    module = document["graph_module"]
    calls: list[Call] = []
    scope = _Scope(module["graph"], calls)
    inputs, keys, effects = [], {}, []
    for kind, spec in map(_only_item, module["signature"]["input_specs"]):
        if kind in _WEIGHT_KINDS:
            keys[scope.tensor(spec["arg"]["name"])] = _typed(spec[f"{kind}_name"], str)
        elif kind == "user_input":
            inputs.append(next(iter(scope.define(spec["arg"])), None))
        elif kind == "constant_input":
            inputs.append(None)
        else:
            effects.append((kind, _typed(spec["arg"]["name"], str)))
    scope.read_calls()
    outputs = []
    for kind, spec in map(_only_item, module["signature"].get("output_specs", ())):
        if kind == "user_output":
            outputs.append(scope.argument(spec["arg"]))
        else:
            effects.append((kind, next((_typed(v, str) for k, v in spec.items() if k.endswith("_name")), "")))
    root: Any = next(iter(module.get("module_call_graph") or ()), {})
    ranges, fields = document.get("range_constraints", {}), module.get("treespec_namedtuple_fields", {})
    return Program(calls, inputs, outputs, keys, effects, root.get("signature"), ranges, fields)


class _Scope:
    """The names in one graph. A name is defined before it is used, so no cycle can be written."""

    def __init__(self, graph: Mapping[str, Any], calls: list[Call]) -> None:
        self._graph, self._calls = graph, calls
        self._values: dict[str, Any] = {}

    def read_calls(self) -> None:
        for node in self._graph["nodes"]:
            target = _typed(node["target"], str).removeprefix("torch.ops.")
            if target in _WRAPPERS:
                self._inline(node)
                continue
            arguments = [(_typed(each["name"], str), self.argument(each["arg"])) for each in node["inputs"]]
            results = [value for output in node["outputs"] for value in self.define(output)]
            # The stack is written as "id,path,class" for each module, outermost first.
            frame = node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(",")
            self._calls.append(Call(target, arguments, results, *(frame[1:] if len(frame) == 3 else ())))

    def tensor(self, name: str) -> Value:
        meta = self._graph["tensor_values"][name]
        sizes, strides = (tuple(map(_size, meta[part])) for part in ("sizes", "strides"))
        value = self._values[name] = Value(name, TYPES.get(meta["dtype"], "unknown"), sizes, strides)
        return value

    def define(self, argument: Mapping[str, Any]) -> list[Value | None]:
        if not (names := _names(argument)):
            return [] if "as_tensors" in argument else [None]
        if "as_tensor" in argument or "as_tensors" in argument:
            return [self.tensor(name) for name in names]
        self._values.update((name, Value(name)) for name in names)
        return [self._values[name] for name in names]

    def argument(self, argument: Mapping[str, Any]) -> Any:
        return self._read(*_only_item(argument))

    def _read(self, kind: str, content: Any) -> Any:
        if kind in _LITERALS:
            return _typed(content, _LITERALS[kind])
        if kind in _LISTS:
            return [self._read(_LISTS[kind], item) for item in _typed(content, list)]
        if kind in ("as_sym_int", "as_sym_float", "as_sym_bool", "as_optional_tensor"):
            return self.argument(content)
        if kind in ("as_tensor", "as_name"):
            name = content if isinstance(content, str) else content["name"]
            if name not in self._values:
                raise Damaged(f"its graph uses {quoted(name)} before anything computes it")
            return self._values[name]
        if kind == "as_float":
            return float(content)  # infinities may be written as strings
        return None if kind == "as_none" else Opaque(kind)

    def _inline(self, node: Mapping[str, Any]) -> None:
        given = [each["arg"] for each in node["inputs"]]
        position = ["as_graph" in each for each in given].index(True)
        graph = given[position]["as_graph"]["graph"]
        inner = _Scope(graph, self._calls)
        for parameter, argument in zip(graph["inputs"], given[position + 1 :], strict=True):
            inner._values.update(dict.fromkeys(_names(parameter), self.argument(argument)))
        inner.read_calls()
        names = [name for output in node["outputs"] for name in _names(output) or [""]]
        self._values.update(zip(names, map(inner.argument, graph["outputs"]), strict=False))


def _names(argument: Mapping[str, Any]) -> list[str]:
    kind, content = _only_item(argument)
    if kind in ("as_tensor", "as_tensors"):
        return [_typed(each["name"], str) for each in (content if kind == "as_tensors" else [content])]
    if kind in ("as_sym_int", "as_sym_float", "as_sym_bool") and "as_name" in content:
        return [_typed(content["as_name"], str)]
    return []


def _size(size: Mapping[str, Any]) -> ExportedSize:
    if "as_int" in size:
        return ExportedSize(_typed(size["as_int"], int), size["as_int"])
    hint = size["as_expr"].get("hint")
    return ExportedSize(
        _typed(size["as_expr"]["expr_str"], str), _typed(hint["as_int"], int) if hint else None
    )


def _only_item(union: Mapping[str, Any]) -> tuple[str, Any]:
    (item,) = union.items()
    return item


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise Damaged(f"its graph has a {type(value).__name__} in place of a {kind.__name__}")
    return value
