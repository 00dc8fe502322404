"""The names by which both ends know the service, and what each of its methods supplies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.wire.framing import Parts
from ragbag.wire.limits import Limits

SERVICE = "ragbag.v1.Recommender"
REASON_KEY = "ragbag-reason"
MAX_MESSAGE_KEY = "ragbag-max-message-bytes"


# A request, with the model and the revision that it names.
Decoded: TypeAlias = tuple[Request, str, str]


@dataclass(frozen=True, eq=False, slots=True)
class Method:
    """How one operator travels."""

    rpc: str
    # Its field in a stream's Call and Answer.
    field: str
    number: int
    request_type: type
    result_type: type
    response_type: type[Any]
    # Takes the request, the model and the revision.
    serialize_request: Callable[[Any, str, str], Parts]
    # Takes bytes from anyone. Whatever is wrong with them is an InvalidRequest.
    decode_request: Callable[[bytes, Limits], Decoded]
    # Refuses a request that is too large. Returns roughly the bytes that it holds.
    check_limits: Callable[[Any, Limits], int]
    # Takes the result and its `response_head`.
    serialize_result: Callable[[Any, bytes], Parts]
    # Takes the response and the request's `result_keys`: names that the response does not repeat.
    decode_result: Callable[[Any, tuple[str, ...]], Result]
    result_keys: Callable[[Any], tuple[str, ...]] = lambda request: ()
