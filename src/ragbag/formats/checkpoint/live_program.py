"""A live torch.export.ExportedProgram, read as its archive would be, but with its weights where they are."""

import json
import sys
from typing import Any

from ragbag.core.errors import CheckpointError, quoted
from ragbag.formats.checkpoint.exported import read_model
from ragbag.formats.checkpoint.forms import Saved
from ragbag.formats.extents import reading


def is_program(value: Any) -> bool:
    return "torch.export" in sys.modules and isinstance(value, sys.modules["torch.export"].ExportedProgram)


def read_live_program(program: Any) -> Saved:
    torch = sys.modules["torch"]
    weights, constants = (
        {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
        for named in (program.state_dict, program.constants)
    )
    text = _graph_json(program)
    # As much as an archive would hold, which bounds the constants that the graph may make.
    nbytes = len(text) + sum(t.numel() * t.element_size() for t in (*weights.values(), *constants.values()))
    with reading("the exported program"):
        entries, read = read_model(json.loads(text), nbytes, (), weights, constants)
    return Saved("torch.export", entries, program=read)


def _graph_json(program: Any) -> str:
    """torch.export.save would also copy every weight, so this calls the part of it that writes the graph."""
    try:
        from torch._export.serde import serialize

        writer = serialize.GraphModuleSerializer(program.graph_signature, program.module_call_graph)
        ranges = serialize.serialize_range_constraints(program.range_constraints)
        document = {"graph_module": writer.serialize(program.graph_module), "range_constraints": ranges}
        return json.dumps(serialize._dataclass_to_dict(document), cls=serialize.EnumEncoder)  # type: ignore[no-untyped-call]
    except Exception as error:
        remedy = (
            "Take and return plain tuples and dicts, not named tuples or other classes."
            if "serializ" in str(error) and "name" in str(error)
            else "Change the module until torch.export.save accepts it, and load that archive."
        )
        raise CheckpointError(
            f"torch cannot write out the program's graph ({type(error).__name__}: {quoted(error)}). {remedy}"
        ) from error
