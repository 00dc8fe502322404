"""What one request may hold."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ragbag.core.errors import InvalidRequest

DEFAULT_MESSAGE_SIZE = 64 << 20
# Room for the fields around a reply's arrays, and the size up to which a stream's items share a message.
ENVELOPE_SIZE = 1 << 20
# gRPC and protobuf count bytes in a signed 32-bit integer.
LARGEST_MESSAGE_SIZE = 2**31 - 1 - ENVELOPE_SIZE
MAX_FEATURES = 65_536
MAX_CALLS_A_MESSAGE = 65_536
# How often one field of a .proto may occur in a message, at all depths together. Open Inference takes three
# inputs a feature.
MAX_REPEATS = 4 * MAX_FEATURES


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_message_size: int = DEFAULT_MESSAGE_SIZE
    max_reply_size: int = DEFAULT_MESSAGE_SIZE
    # Bounds the bags too, since empty ones also cost time.
    max_ids: int = 8_000_000
    # Bounds the sequences too.
    max_steps: int = 1_000_000
    # Set only in a copy for one message, by `parsing.shared_by_pieces`: the fields that it has held so far.
    counted: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def max_keys(self) -> int:
        """The string keys that are parsed. Past a slight excess, a refusal cannot give their number."""
        return min(max(self.max_ids, self.max_steps), LARGEST_MESSAGE_SIZE) + MAX_REPEATS

    @cached_property
    def max_numbers(self) -> int:
        """The same for numbers: the ids, and a length for each."""
        return 2 * self.max_keys

    def check_ids(self, count: int, what: str) -> None:
        if count > self.max_ids:
            raise past_limit(f"the request has {count} {what}", self.max_ids, "--max-ids")

    def check_steps(self, count: int, what: str) -> None:
        if count > self.max_steps:
            raise past_limit(f"the request has {count} {what}", self.max_steps, "--max-steps")


def past_limit(fact: str, limit: int, setting: str) -> InvalidRequest:
    return InvalidRequest(f"{fact}, but the limit is {limit}. Split the request, or raise {setting}.")
