"""Errors over HTTP: a status, and JSON with the message and the reason."""

import orjson

from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable
from ragbag.wire.errors import as_message


class WrongMethod(InvalidRequest):
    pass


class TooLarge(InvalidRequest):
    pass


class UnknownEncoding(InvalidRequest):
    pass


class SlowUpload(Unavailable):
    pass


SLOW_UPLOAD = "the body did not arrive in time. Send it without pauses."
STATUS_OF_REASON = {
    "INVALID_REQUEST": 400,
    "NOT_FOUND": 404,
    "REVISION_MISMATCH": 412,
    "OVERLOADED": 429,
    "INTERNAL": 500,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_STATUS_OF_KIND: dict[type, int] = {WrongMethod: 405, SlowUpload: 408, TooLarge: 413, UnknownEncoding: 415}


def http_status(error: RagbagError) -> int:
    return _STATUS_OF_KIND.get(type(error)) or STATUS_OF_REASON.get(error.reason, 500)


def error_body(error: RagbagError) -> bytes:
    """Open Inference clients expect the message under "error"."""
    return orjson.dumps({"error": as_message(error).message, "reason": error.reason})
