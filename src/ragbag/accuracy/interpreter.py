"""Runs an archive's program in fp32, call by call, on torch's own operators. It uses none of our IR.

Nothing in the file is evaluated: a call only picks one of the operators that ragbag lowers.
"""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ragbag.core.arrays import Floats, Ints
from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint import Checkpoint
from ragbag.formats.checkpoint.program import TYPES, Call, Opaque, Program, Value
from ragbag.formats.checkpoint.program_uses import EMBEDDINGS, lookups
from ragbag.graph.exported.registry import find_rule
from ragbag.graph.exported.signature import output_names


def _permute_keys(
    order: torch.Tensor, lengths: torch.Tensor, values: torch.Tensor, weights: Any = None, total: Any = None
) -> list[torch.Tensor | None]:
    """KeyedJaggedTensor.permute, so that the reference needs no FBGEMM."""
    keys, counts = order.tolist(), lengths.sum(1).tolist()
    runs = [flat if flat is None else flat.split(counts) for flat in (values, weights)]
    return [lengths[keys], *(each and torch.cat([each[key] for key in keys]) for each in runs)]


# The calls that are not torch.ops.aten's. Comparisons of sizes are absent, as only assertions use them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"_operator.{name}": getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
    },
    "_operator.pow": lambda x, y: x**y if abs(y) <= 64 else math.pow(x, y),
    **{"torch.sym_min": min, "torch.sym_max": max, "torch.sym_float": float},
    **dict.fromkeys(("torch._sym_sqrt", "torch.sym_sqrt"), math.sqrt),
    "fbgemm.permute_2D_sparse_data": _permute_keys,
    "fbgemm.asynchronous_complete_cumsum": lambda x: torch.cat([x.new_zeros(1), x.cumsum(0, dtype=x.dtype)]),
}
# By the archive's numbers for them.
_MEMORY_FORMATS = dict(
    enumerate(
        (torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format), 1
    )
)


class Interpreter:
    """`read` gives the fp32 rows of a table at some ids, so no table that is only looked up is held whole."""

    def __init__(self, source: Checkpoint, program: Program, read: Callable[[str, Ints], Floats]) -> None:
        self._program, self._read = program, read
        names = {table.key: name for name, table in source.tables.items()}
        self._tables = {call: names[program.prefix + key] for call, key in lookups(program).items()}
        self._rows = {name: table.rows for name, table in source.tables.items()}
        self._outputs = output_names(program)
        self._calls = [(call, _function(call)) for call in self._needed_calls()]
        self._weights: dict[Value, torch.Tensor] = {}

    def run(self, placeholders: Mapping[Value, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        values: dict[Value, Any] = {
            value: torch.tensor(np.array(array, order="C"), dtype=_dtype(value.dtype))
            for value, array in placeholders.items()
        }
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for call, function in self._calls:
                try:
                    returned = self._call(call, function, values)
                except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                    reason = quoted(str(error).partition("\n")[0])
                    raise CheckpointError(
                        f"torch {torch.__version__} cannot run {quoted(call.target)} in "
                        f"{quoted(call.module or 'forward')} for the reference: {reason}"
                    ) from None
                results = returned if isinstance(returned, list | tuple) else [returned]
                values |= {value: each for value, each in zip(call.results, results, strict=False) if value}
            return {name: np.asarray(self._resolved(value, values)) for name, value in self._outputs.items()}

    def _needed_calls(self) -> list[Call]:
        """Those that the outputs need. That leaves out assertions, and steps on a whole table."""
        owners: dict[Value, Value] = {}  # of the memory that a value may share
        writes: dict[Call, Value] = {}
        for call in self._program.calls:
            rule, in_place = find_rule(call.operator)
            if rule and call.operands and call not in self._tables and (in_place or rule.view or rule.lazy):
                owner = owners.get(call.operands[0], call.operands[0])
                owners |= dict.fromkeys(filter(None, call.results), owner)
                writes |= {call: owner} if in_place else {}
        needed = {value for value in self._outputs.values() if isinstance(value, Value)}
        needed |= {owners.get(value, value) for value in needed}
        calls = []
        for call in reversed(self._program.calls):
            if not needed.isdisjoint([*call.results, writes.get(call)]):
                calls.append(call)
                operands = call.operands[call in self._tables :]
                needed.update(operands, [owners.get(value, value) for value in operands])
        return calls[::-1]

    def _call(self, call: Call, function: Callable[..., Any], values: Mapping[Value, Any]) -> Any:
        if not call.target.startswith("aten."):
            return function(*(self._resolved(given, values) for _, given in call.arguments))
        first = call.arguments[0][0] if call.arguments else ""
        arguments = {
            name: _setting(name, self._resolved(given, values))
            for name, given in call.arguments[call in self._tables :]
        }
        if call in self._tables:
            arguments[first] = self._narrow_to_rows(call, arguments)
        if call.operator in ("squeeze", "squeeze_", "squeeze_copy"):
            # A free axis stays, as it did in the example, even where a request makes it 1.
            sizes, dim = call.operands[0].sizes, arguments.get("dim")
            axes = range(len(sizes)) if dim is None else dim if isinstance(dim, list) else [dim]
            return arguments[first].squeeze([axis for axis in axes if sizes and sizes[axis].formula == 1])
        result = function(**arguments)
        # A cast between floats changes nothing here, but the program counts on its being a copy.
        dtypes = {value.dtype for value in (*call.operands[:1], *call.results) if value}
        return result.clone() if call.operator in ("to", "type_as") and len(dtypes) > 1 else result

    def _narrow_to_rows(self, call: Call, arguments: dict[str, Any]) -> torch.Tensor:
        """The rows that a lookup reads, as a small table. Renumbers the ids in `arguments` to match."""
        table = self._tables[call]
        name = "index" if call.operator == "index_select" else "indices"
        is_listed = isinstance(arguments[name], list)
        ids = arguments[name][0] if is_listed else arguments[name]
        rows = self._rows[table]
        numbers = ids.numpy().astype(np.int64)
        numbers = np.where(numbers < 0, numbers + rows, numbers) if is_listed else numbers
        if numbers.size and not 0 <= numbers.min() <= numbers.max() < rows:
            raise IndexError(f"an id is no row of table {quoted(table)}")
        padding = arguments.get("padding_idx")
        # Only the public embedding_bag counts from the end. For the others, -1 is no padding.
        has_padding = padding is not None and (padding >= 0 or call.operator == "embedding_bag")
        padding_row = (padding or 0) % rows if has_padding else 0
        kept = np.unique(np.append(numbers, padding_row))
        if has_padding and call.operator in EMBEDDINGS:
            arguments["padding_idx"] = int(np.searchsorted(kept, padding_row))
        renumbered = torch.tensor(np.searchsorted(kept, numbers), dtype=ids.dtype)
        arguments[name] = [renumbered] if is_listed else renumbered
        return torch.tensor(self._read(table, kept))

    def _resolved(self, given: Any, values: Mapping[Value, Any]) -> Any:
        if isinstance(given, list):
            return [self._resolved(item, values) for item in given]
        if not isinstance(given, Value):
            return given
        if given in values:
            return values[given]
        if given not in self._weights:
            tensor = self._program.tensors[self._program.keys[given]]
            array = tensor.all_floats() if tensor.is_float else tensor.all_raw()
            # The program's views count on the strides that it was exported with.
            order = sorted(range(len(tensor.shape)), key=lambda axis: -(given.strides[axis].example or 0))
            dense = torch.tensor(np.array(array.reshape(tensor.shape).transpose(order), order="C"))
            self._weights[given] = dense.to(_dtype(given.dtype)).permute(np.argsort(order).tolist())
        return self._weights[given]


def _function(call: Call) -> Callable[..., Any]:
    if find_rule(call.operator)[0] is not None:
        if call.operator in _FUNCTIONS:
            return _FUNCTIONS[call.operator]
        overload = call.target.removeprefix(f"aten.{call.operator}.")
        packet = getattr(torch.ops.aten, call.operator, None) if call.target.startswith("aten.") else None
        if isinstance(packet, torch._ops.OpOverloadPacket) and overload in packet.overloads():  # type: ignore[no-untyped-call]
            function: Callable[..., Any] = getattr(packet, overload)
            return function
    raise CheckpointError(
        f"the reference cannot call {quoted(call.target)} with torch {torch.__version__}. Install the torch "
        "that exported the archive."
    )


def _setting(name: str, given: Any) -> Any:
    """The archive writes torch's enumerations as numbers."""
    if isinstance(given, Opaque):
        return torch.device("cpu") if given.kind == "as_device" else None
    if type(given) is int and name.endswith("dtype"):
        return _dtype(TYPES[given])
    if type(given) is int and name in ("layout", "memory_format"):
        return torch.strided if name == "layout" else _MEMORY_FORMATS.get(given)
    return False if name == "pin_memory" else given


def _dtype(name: str | None) -> torch.dtype:
    """Every float is fp32, whatever the model was exported at."""
    dtype: torch.dtype = torch.float32 if "float" in (name or "float") else getattr(torch, name or "")
    return dtype
