"""Every error that ragbag raises. Each carries its gRPC status and a stable reason for the wire."""

from collections.abc import Collection
from itertools import islice
from json.encoder import encode_basestring, encode_basestring_ascii
from typing import ClassVar, TypeVar

from ragbag.core.near_names import NearNames

_Choice = TypeVar("_Choice", bound=str)


class RagbagError(Exception):
    """Base class of all ragbag errors."""

    status: ClassVar[str] = "INTERNAL"
    reason: ClassVar[str] = "INTERNAL"


class InvalidRequest(RagbagError, ValueError):
    """A request, option or setting is malformed or past a limit."""

    status = "INVALID_ARGUMENT"
    reason = "INVALID_REQUEST"


class NotFound(RagbagError):
    """No model, feature, table or recurrent layer has that name."""

    status = "NOT_FOUND"
    reason = "NOT_FOUND"


class CheckpointError(RagbagError):
    """A checkpoint or bundle cannot be read, stored or written."""

    status = "FAILED_PRECONDITION"
    reason = "CHECKPOINT_ERROR"


class Overloaded(RagbagError):
    """The server refused the request without running it."""

    status = "RESOURCE_EXHAUSTED"
    reason = "OVERLOADED"


class Unavailable(RagbagError):
    """The server, or a shard that the request needs, cannot be reached."""

    status = "UNAVAILABLE"
    reason = "UNAVAILABLE"


class DeadlineExceeded(RagbagError):
    """No answer came within the timeout."""

    status = "DEADLINE_EXCEEDED"
    reason = "DEADLINE_EXCEEDED"


def quoted(name: object) -> str:
    """A user's name for a message: short, on one line, with control characters escaped."""
    text = str(name)
    if len(text) > 200:
        text = text[:200] + "..."
    return encode_basestring(text) if text.isprintable() else encode_basestring_ascii(text)


def listed(names: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(quoted(name) for name in islice(names, limit)) or "none"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


class KnownNames:
    """Keep one wherever requests give names: each refusal then costs the same, however many there are."""

    def __init__(self, names: Collection[str]) -> None:
        self._near, self._listed = NearNames(names), listed(names)

    def not_found(self, kind: str, name: object) -> NotFound:
        near = self._near.nearest(str(name))
        hint = "" if near is None else f" Did you mean {quoted(near)}?"
        return NotFound(f"there is no {kind} {quoted(name)}.{hint} The model has: {self._listed}.")


def not_found(kind: str, name: object, known: Collection[str]) -> NotFound:
    return KnownNames(known).not_found(kind, name)


def one_of(option: str, value: object, choices: Collection[_Choice]) -> _Choice:
    if isinstance(value, str):
        for choice in choices:
            if value == choice:
                return choice
    raise InvalidRequest(f"{option} is {quoted(value)}, but must be one of {', '.join(choices)}.")
