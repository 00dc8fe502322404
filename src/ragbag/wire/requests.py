"""Requests as bytes."""

from typing import NamedTuple

from ragbag.core.errors import InvalidRequest
from ragbag.core.requests import Request
from ragbag.wire.methods import Method
from ragbag.wire.operators import METHOD_OF_REQUEST


class SerializedRequest(NamedTuple):
    """A request as it travels. It holds none of the caller's arrays, and can be sent any number of times."""

    method: Method
    payload: bytes
    # A lookup's features, which its response does not repeat.
    keys: tuple[str, ...]


def serialize_request(request: Request, model: str = "", revision: str = "") -> SerializedRequest:
    method = METHOD_OF_REQUEST[type(request)]
    try:
        parts = method.serialize_request(request, model, revision)
    except UnicodeError as error:
        raise InvalidRequest(f"a name in the request is not valid Unicode ({error}).") from None
    return SerializedRequest(method, b"".join(parts), method.result_keys(request))
