"""What a worker counts, as one flat array of doubles, with a block of slots for each model.

An update is one indexed addition. The array may lie in memory that the supervisor shares, so that it can
sum the workers, and a count outlives the worker that made it.
"""

import os
import tempfile
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count
from typing import IO, Any

from ragbag.wire.operators import METHODS

STATUSES = (
    "OK",
    "CANCELLED",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "DEADLINE_EXCEEDED",
    "INTERNAL",
)
# A message too malformed to tell what it asks is counted as "unknown".
METHOD_LABELS = (*(method.field for method in METHODS), "unknown")

_SECONDS = (*(step * 10.0**power for power in range(-4, 1) for step in (1, 2.5, 5)), 10.0)
_slots = count()


class Histogram:
    """A slot for each bucket, one for what lies beyond the last, and one for the sum."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = tuple(float(f"{bound:.3g}") for bound in bounds)
        self.first, *_, self.sum = (next(_slots) for _ in range(len(bounds) + 2))

    def observe(self, values: Any, value: float) -> None:
        values[self.first + bisect_left(self.bounds, value)] += 1
        values[self.sum] += value


REQUESTS = {method: {status: next(_slots) for status in STATUSES} for method in METHOD_LABELS}
LATENCY = {method.field: Histogram(_SECONDS) for method in METHODS}
QUEUE_TIME = Histogram(_SECONDS)
BATCH_SIZE = Histogram(tuple(2**power for power in range(11)))
SKIPPED_IDS = next(_slots)
UNKNOWN_KEYS = next(_slots)
QUEUED = next(_slots)
# In the first block, it rises while the worker runs at all.
PULSE = next(_slots)
SLOTS = next(_slots)


def block_labels(models: Sequence[str]) -> tuple[str, ...]:
    """With several models, a last block counts the requests that name none of them."""
    return (*models, "") if len(models) > 1 else tuple(models)


def nbytes_for(models: Sequence[str]) -> int:
    return 8 * SLOTS * len(block_labels(models))


def blocks_of(counts: Any) -> list[Any]:
    return [counts[start : start + SLOTS] for start in range(0, len(counts), SLOTS)]


def counters_in(buffer: Any) -> "memoryview[float]":
    return memoryview(buffer).cast("d")


def counters_file(nbytes: int) -> IO[bytes]:
    """Zeroed counters for several processes to map. They need no folder, where the system allows."""
    in_memory = hasattr(os, "memfd_create")
    file = open(os.memfd_create("ragbag-counters"), "rb+") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    # Written, not truncated: on a full disk, the first store into a hole would raise SIGBUS.
    file.write(bytes(nbytes))
    file.flush()
    return file
