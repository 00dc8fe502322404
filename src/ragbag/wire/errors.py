"""Errors on the wire: a status, a reason and a message."""

from typing import Any

import grpc

from ragbag.core import errors
from ragbag.core.errors import RagbagError
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.methods import REASON_KEY

# gRPC drops a call whose trailers pass 8 KiB, and spends three bytes on each byte outside ASCII.
_MAX_DETAILS = 7000


class RevisionMismatch(errors.Unavailable):
    """The request was pinned to a revision that the server does not hold."""

    status = "FAILED_PRECONDITION"
    reason = "REVISION_MISMATCH"


class Unreachable(errors.Unavailable):
    """The connection failed or was lost, so no server said why, and one may have run the request."""


_KINDS = (
    RagbagError,
    errors.InvalidRequest,
    errors.NotFound,
    errors.CheckpointError,
    errors.Overloaded,
    errors.Unavailable,
    errors.DeadlineExceeded,
)
_BY_STATUS = {kind.status: kind for kind in _KINDS}
_BY_REASON = {kind.reason: kind for kind in (*_KINDS, RevisionMismatch)}
_STATUS_OF_CODE = {code.value[0]: code.name for code in grpc.StatusCode}


def as_status(error: RagbagError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str]]]:
    """The code, details and trailing metadata of a failed call."""
    text = _text(error).encode()
    limit = _MAX_DETAILS if text.isascii() and b"%" not in text else _MAX_DETAILS // 3
    details = text[:limit].decode(errors="ignore") + ("..." if len(text) > limit else "")
    return grpc.StatusCode[error.status], details, ((REASON_KEY, error.reason),)


def as_message(error: RagbagError) -> pb.Error:
    return pb.Error(code=grpc.StatusCode[error.status].value[0], reason=error.reason, message=_text(error))


def from_message(message: pb.Error) -> RagbagError:
    kind = _BY_REASON.get(message.reason) or _BY_STATUS.get(
        _STATUS_OF_CODE.get(message.code, ""), RagbagError
    )
    return kind(message.message)


def from_rpc_error(error: Any, address: str) -> RagbagError:
    """What a failed call means, whether the server or gRPC itself ended it."""
    status, details = error.code().name, error.details() or ""
    for key, reason in error.trailing_metadata() or ():
        if key == REASON_KEY:
            return (_BY_REASON.get(reason) or _BY_STATUS.get(status, RagbagError))(details)
    if status == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return errors.InvalidRequest(
            f"a message is too large ({details}). Send less at a time, or raise --max-message-size on the "
            "server and max_message_size= on the client."
        )
    if status in ("RESOURCE_EXHAUSTED", "CANCELLED"):  # gRPC sheds a backlog as CANCELLED
        return errors.Overloaded(f"the server at {address} dropped the request unread. Send fewer at a time.")
    if status == "DEADLINE_EXCEEDED":
        return too_late(address)
    if status == "UNAVAILABLE":
        return unreachable(address, details)
    if status == "UNIMPLEMENTED":
        return RagbagError(f"the server at {address} does not speak ragbag's protocol ({details}).")
    return RagbagError(f"the call to {address} failed with {status}: {details}")


def from_stream_error(error: Any, address: str) -> RagbagError:
    """As `from_rpc_error`, but the calls on a stream that was cut off may be retried."""
    if error.code() is grpc.StatusCode.CANCELLED:  # as when its server stops
        return Unreachable(f"the server at {address} closed the stream.")
    # grpc.aio puts this in the place of the true status if a write was under way.
    if error.code() is grpc.StatusCode.INTERNAL and not error.trailing_metadata():
        return Unreachable(f"the stream to {address} broke ({error.details()}).")
    return from_rpc_error(error, address)


def unreachable(address: str, cause: str) -> Unreachable:
    return Unreachable(
        f"cannot reach a server at {address}. Check that it runs, and that both ends agree on TLS. ({cause})"
    )


def too_late(address: str) -> errors.DeadlineExceeded:
    return errors.DeadlineExceeded(f"no answer came from {address} in time. Raise the timeout, or send less.")


def _text(error: RagbagError) -> str:
    return str(error).encode(errors="backslashreplace").decode()
