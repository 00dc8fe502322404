"""Log lines on standard error, one an event."""

import logging
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ragbag.core.errors import RagbagError, quoted

LEVELS = ("debug", "info", "warning", "error")

_subject: ContextVar[str] = ContextVar("subject", default="")


def start_logging(level: str | int) -> None:
    formatter = logging.Formatter(
        "%(asctime)s %(levelname)s [%(process)d] %(subject)s%(message)s", "%Y-%m-%dT%H:%M:%SZ"
    )
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    handler.addFilter(_add_subject)
    logger = logging.getLogger("ragbag")
    logger.handlers = [handler]
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    warnings.showwarning = lambda message, *_: logger.warning("%s", message)


@contextmanager
def about_model(name: str | None) -> Iterator[None]:
    """Puts the name, if any, before what this thread logs in the block, and before the error that ends it."""
    subject = "" if name is None else f"model {quoted(name)}: "
    token = _subject.set(subject)
    try:
        yield
    except (RagbagError, OSError) as error:
        if not subject:
            raise
        raise (type(error) if isinstance(error, RagbagError) else RagbagError)(f"{subject}{error}") from None
    finally:
        _subject.reset(token)


def _add_subject(record: logging.LogRecord) -> bool:
    record.subject = _subject.get()
    return True
