"""Chooses what runs each operator: our kernels, FBGEMM, or plain numpy."""

from collections.abc import Mapping
from importlib import import_module

from ragbag.core.errors import InvalidRequest, one_of
from ragbag.core.requests import EncodeRequest, LookupRequest, TopKRequest
from ragbag.runtime.operator import Operator, OperatorContext

_REQUESTS = {"lookup": LookupRequest, "encode": EncodeRequest, "top_k": TopKRequest}

# Imported when chosen, since FBGEMM brings torch.
_OPERATORS = {
    "native": {
        "lookup": "backends.native:lookup_operator",
        "encode": "encode:EncodeOperator",
        "top_k": "top_k:TopKOperator",
    },
    "fbgemm": {"lookup": "backends.fbgemm:FbgemmLookup"},
    "reference": {
        "lookup": "backends.reference:ReferenceLookup",
        "encode": "backends.reference:ReferenceEncode",
        "top_k": "backends.reference:ReferenceTopK",
    },
}


def resolve_backends(backend: str | Mapping[str, str]) -> dict[str, str]:
    """A lone name stands for every operator that the backend has. The rest stay native."""
    if not isinstance(backend, Mapping):
        backend = dict.fromkeys(_OPERATORS[one_of("backend", backend, _OPERATORS)], backend)
    for operator, name in backend.items():
        if (
            one_of("a backend's operator", operator, _REQUESTS)
            not in _OPERATORS[one_of("backend", name, _OPERATORS)]
        ):
            raise InvalidRequest(
                f'backend "{name}" cannot run {operator}. Use "native" or "reference" for it.'
            )
    return {operator: backend.get(operator, "native") for operator in _REQUESTS}


def build_operators(backend: str | Mapping[str, str], context: OperatorContext) -> dict[type, Operator]:
    operators = {}
    for operator, name in resolve_backends(backend).items():
        module, _, factory = _OPERATORS[name][operator].partition(":")
        build = getattr(import_module(f"ragbag.runtime.{module}"), factory)
        operators[_REQUESTS[operator]] = build(context)
    return operators
