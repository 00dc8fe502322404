"""Chooses what runs each operator: our kernels, FBGEMM, or plain numpy."""

from collections.abc import Mapping
from importlib import import_module

from ragbag.core.errors import InvalidRequest, one_of
from ragbag.core.requests import OperatorTable, ScoreRequest, TopKRequest
from ragbag.runtime.operators import OPERATORS
from ragbag.runtime.operators.base import Operator, OperatorContext
from ragbag.runtime.operators.graph_queries import GraphQueries

_NAMES = [spec.name for spec in OPERATORS.values()]

# Each backend's operators, as classes of its module, which is imported when chosen: FBGEMM brings torch.
# The native ones come from OPERATORS.
_BACKENDS: dict[str, Mapping[str, str]] = {
    "native": dict.fromkeys(_NAMES, ""),
    "fbgemm": {"lookup": "FbgemmLookup"},
    "reference": {"lookup": "ReferenceLookup", "encode": "ReferenceEncode", "top_k": "ReferenceTopK"},
}


def _resolve_backends(backend: str | Mapping[str, str]) -> dict[str, str]:
    """A lone name stands for every operator that the backend has. The rest stay native."""
    if not isinstance(backend, Mapping):
        backend = dict.fromkeys(_BACKENDS[one_of("backend", backend, _BACKENDS)], backend)
    for operator, name in backend.items():
        one_of("a backend's operator", operator, _NAMES)
        if operator not in _BACKENDS[one_of("backend", name, _BACKENDS)]:
            raise InvalidRequest(
                f'backend "{name}" cannot run {operator}. Use "native" or "reference" for it.'
            )
    return {operator: backend.get(operator, "native") for operator in _NAMES}


def build_operators(backend: str | Mapping[str, str], context: OperatorContext) -> OperatorTable[Operator]:
    chosen, operators = _resolve_backends(backend), OperatorTable[Operator]()
    for kind, spec in OPERATORS.items():
        name, build = chosen[spec.name], spec.native
        if name != "native":
            build = getattr(import_module(f"{__name__}.{name}"), _BACKENDS[name][spec.name])
        operators[kind] = build(context)
    operators[TopKRequest] = GraphQueries(
        operators[TopKRequest], operators[ScoreRequest], context.description, context.costs
    )
    return operators
