"""The requests in their flat form, and how a caller's arguments become them.

Building a request checks what can be checked without a model; its operator checks the rest.
"""

from typing import NoReturn, TypeAlias, TypeVar

from ragbag.core.errors import InvalidRequest
from ragbag.core.requests.encode import EncodeRequest, encode_request, step_matrix
from ragbag.core.requests.lookup import LookupRequest, Pooling, lookup_request
from ragbag.core.requests.score import ScoreInput, ScoreRequest, as_numbers_or_keys, score_request
from ragbag.core.requests.top_k import TopKRequest, query_matrix, top_k_request

__all__ = [
    "EncodeRequest",
    "LookupRequest",
    "OperatorTable",
    "Pooling",
    "Request",
    "ScoreInput",
    "ScoreRequest",
    "TopKRequest",
    "as_numbers_or_keys",
    "encode_request",
    "lookup_request",
    "query_matrix",
    "score_request",
    "step_matrix",
    "top_k_request",
]

_Entry = TypeVar("_Entry")

Request: TypeAlias = LookupRequest | EncodeRequest | TopKRequest | ScoreRequest


class OperatorTable(dict[type, _Entry]):
    """What one layer has for each operator, by the type of its request or result."""

    def __missing__(self, kind: type) -> NoReturn:
        known = ", ".join(known.__name__ for known in self)
        raise InvalidRequest(f"no operator here takes a {kind.__name__}. Use one of: {known}.")
