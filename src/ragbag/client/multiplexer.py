"""The bookkeeping of a client's stream, without its input and output. It is for one thread at a time."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from time import monotonic
from typing import Any, Generic, TypeVar

from ragbag.core.errors import RagbagError, Unavailable
from ragbag.wire.errors import from_message, too_late
from ragbag.wire.framing import Parts, number_field
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.limits import ENVELOPE_SIZE, LARGEST_MESSAGE_SIZE, MAX_CALLS_A_MESSAGE, past_limit
from ragbag.wire.methods import MAX_MESSAGE_KEY
from ragbag.wire.outbox import frame_item
from ragbag.wire.requests import SerializedRequest
from ragbag.wire.responses import Reply, decode_reply

_Future = TypeVar("_Future")


class Multiplexer(Generic[_Future]):
    def __init__(self, address: str, max_reply_size: int) -> None:
        self._address = address
        self._reply_limit = number_field(3, max_reply_size)
        self._message_limit = LARGEST_MESSAGE_SIZE
        self._ids = itertools.count(1)
        self._waiting: dict[int, tuple[SerializedRequest, float, _Future]] = {}
        self._unsent: deque[int] = deque()
        self._cancelled: list[int] = []
        # Why the stream ended, once it has.
        self.failure: RagbagError | None = None

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._cancelled)

    def read_metadata(self, metadata: Any) -> None:
        """Learns the server's limit, so that one oversized request does not end the stream for all."""
        for key, value in metadata or ():
            if key == MAX_MESSAGE_KEY:
                self._message_limit = int(value)

    def add(self, request: SerializedRequest, deadline: float, future: _Future) -> int:
        call_id = next(self._ids)
        self._waiting[call_id] = request, deadline, future
        self._unsent.append(call_id)
        return call_id

    def cancel(self, call_id: int) -> None:
        if self._waiting.pop(call_id, None) and not (self._unsent and call_id >= self._unsent[0]):
            self._cancelled.append(call_id)

    def next_message(self) -> tuple[bytes, list[tuple[_Future, RagbagError]]]:
        """What to write next, which may be empty, and the calls that cannot be sent."""
        if self._cancelled:
            room = min(self._message_limit // 12, MAX_CALLS_A_MESSAGE)
            cancel, self._cancelled = self._cancelled[:room], self._cancelled[room:]
            return pb.StreamRequest(cancel=cancel).SerializeToString(), []
        parts, refused, total, now = Parts(), [], 0, monotonic()
        room = min(ENVELOPE_SIZE, self._message_limit)
        while self._unsent and len(parts) < MAX_CALLS_A_MESSAGE:
            call_id = self._unsent[0]
            if call_id in self._waiting:
                request, deadline, future = self._waiting[call_id]
                frame = self._frame(call_id, request, deadline - now)
                size = len(frame) + len(request.payload)
                error = self._refusal(size, deadline - now)
                if error:
                    del self._waiting[call_id]
                    refused.append((future, error))
                elif total and total + size > room:
                    break
                else:
                    parts += frame, request.payload
                    total += size
            self._unsent.popleft()
        return b"".join(parts), refused

    def answers(self, message: pb.StreamResponse) -> Iterator[tuple[_Future, Reply | RagbagError]]:
        for answer in message.answers:
            if waiting := self._waiting.pop(answer.id, None):
                yield waiting[2], _outcome(answer, waiting[0])

    def fail(self, error: RagbagError | None) -> list[tuple[_Future, RagbagError]]:
        """Ends the stream. Returns the calls that were still waiting, each with an error of its own."""
        error = self.failure or error or Unavailable(f"the server at {self._address} closed the stream.")
        self.failure = error
        waiting, self._waiting = self._waiting, {}
        return [(future, type(error)(*error.args)) for _, _, future in waiting.values()]

    def _frame(self, call_id: int, request: SerializedRequest, left: float) -> bytes:
        options = self._reply_limit
        if left != math.inf:
            options += number_field(2, max(int(left * 1e6), 1))
        return frame_item(call_id, request.method.number, len(request.payload), options)

    def _refusal(self, size: int, left: float) -> RagbagError | None:
        if size > self._message_limit:
            return past_limit(f"the request takes {size} bytes", self._message_limit, "--max-message-size")
        return too_late(self._address) if left <= 0 else None


def _outcome(answer: pb.Answer, request: SerializedRequest) -> Reply | RagbagError:
    if not answer.HasField(request.method.field):
        return from_message(answer.error)
    try:
        return decode_reply(getattr(answer, request.method.field), request)
    except RagbagError as error:
        return error
