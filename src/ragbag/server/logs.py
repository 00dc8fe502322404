"""Log lines on standard error, one an event."""

import logging
import time

LEVELS = ("debug", "info", "warning", "error")


def start_logging(level: str | int) -> None:
    formatter = logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logger = logging.getLogger("ragbag")
    logger.handlers = [handler]
    logger.setLevel(level.upper() if isinstance(level, str) else level)
