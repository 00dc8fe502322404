"""Every error that ragbag raises. Each carries its gRPC status and a stable reason for the wire."""

import difflib
import json
from collections.abc import Collection
from typing import ClassVar, TypeVar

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
    """No model, feature, table or LSTM has that name."""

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
    return json.dumps(text, ensure_ascii=not text.isprintable())


def listed(names: Collection[str], limit: int = 12) -> str:
    shown = ", ".join(quoted(name) for name in list(names)[:limit]) or "none"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def not_found(kind: str, name: object, known: Collection[str]) -> NotFound:
    text = str(name)[:200]
    close = [k for k in known if k.endswith(f".{text}")] or difflib.get_close_matches(text, list(known), 1)
    hint = f" Did you mean {quoted(close[0])}?" if close else ""
    return NotFound(f"there is no {kind} {quoted(name)}.{hint} The model has: {listed(known)}.")


def one_of(option: str, value: object, choices: Collection[_Choice]) -> _Choice:
    if isinstance(value, str):
        for choice in choices:
            if value == choice:
                return choice
    raise InvalidRequest(f"{option} is {quoted(value)}, but must be one of {', '.join(choices)}.")
