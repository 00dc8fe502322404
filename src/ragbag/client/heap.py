"""Keeps the memory that one large reply took for the next.

gRPC, protobuf and the result each hold a copy of a reply. glibc gives that much back to the kernel after
every call, and faulting it in again costs several times the rest of the call. But glibc keeps up to twice the
largest block that has been freed, so freeing one untouched block is enough. Unlike `mallopt`, that leaves
alone whatever the program has set for itself.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

# Twice this holds all copies of a reply.
_BLOCK_IN_REPLIES = 4
# glibc learns only from blocks between these sizes.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 128 << 10, 31 << 20

_freed = _SMALLEST_BLOCK


def reply_parser(kind: Any) -> Callable[[bytes], Any]:
    """`kind.FromString`, which also has the heap keep room for replies of that size."""

    def parse(data: bytes) -> Any:
        global _freed
        if _freed < _BLOCK_IN_REPLIES * len(data) and _freed < _LARGEST_BLOCK:
            _freed = min(max(_BLOCK_IN_REPLIES * len(data), 2 * _freed), _LARGEST_BLOCK)
            np.empty(_freed, np.uint8)
        return kind.FromString(data)

    return parse
