"""What one request may hold."""

from dataclasses import dataclass

from ragbag.core.errors import InvalidRequest
from ragbag.core.requests import EncodeRequest, LookupRequest, Request

DEFAULT_MESSAGE_SIZE = 64 << 20
# Room for the fields around a reply's arrays, and the size up to which a stream's items share a message.
ENVELOPE_SIZE = 1 << 20
# gRPC and protobuf count bytes in a signed 32-bit integer.
LARGEST_MESSAGE_SIZE = 2**31 - 1 - ENVELOPE_SIZE
MAX_FEATURES = 65_536
MAX_CALLS_A_MESSAGE = 65_536


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_message_size: int = DEFAULT_MESSAGE_SIZE
    max_reply_size: int = DEFAULT_MESSAGE_SIZE
    # Bounds the bags too, since empty ones also cost time.
    max_ids: int = 8_000_000
    # Bounds the sequences too.
    max_steps: int = 1_000_000

    def check_ids(self, count: int, what: str) -> None:
        if count > self.max_ids:
            raise past_limit(f"the request has {count} {what}", self.max_ids, "--max-ids")

    def check_steps(self, count: int, what: str) -> None:
        if count > self.max_steps:
            raise past_limit(f"the request has {count} {what}", self.max_steps, "--max-steps")

    def check(self, request: Request) -> int:
        """Refuses a request that is too large. Returns roughly the bytes that it holds."""
        if isinstance(request, LookupRequest):
            ids, bags = len(request.bags.values), len(request.bags.lengths)
            self.check_ids(ids, "ids")
            self.check_ids(bags, "bags")
            return 8 * (ids + bags)
        if isinstance(request, EncodeRequest):
            arrays = [array for array in (request.ids, request.vectors) if array is not None]
            self.check_steps(sum(map(len, arrays)), "steps")
            self.check_steps(len(request.lengths), "sequences")
            return sum(array.nbytes for array in (*arrays, request.lengths, *(request.initial or ())))
        excluded = 0 if request.exclude is None else len(request.exclude.values)
        self.check_ids(excluded, "ids to exclude")
        return request.queries.nbytes + 8 * excluded


def past_limit(fact: str, limit: int, setting: str) -> InvalidRequest:
    return InvalidRequest(f"{fact}, but the limit is {limit}. Split the request, or raise {setting}.")
