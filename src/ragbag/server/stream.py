"""The server's end of the bidirectional stream."""

import math
from time import monotonic, thread_time
from typing import Any, TypeAlias

from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable
from ragbag.core.hurry import TakesLong, in_a_hurry
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.catalog import Catalog
from ragbag.server.service import SHUTTING_DOWN, Call
from ragbag.server.traffic import StreamingHandler, Traffic, outcome_of
from ragbag.server.transport.base import Rpc
from ragbag.wire.errors import as_message
from ragbag.wire.framing import Parts
from ragbag.wire.methods import MAX_MESSAGE_KEY
from ragbag.wire.operators import METHOD_OF_FIELD
from ragbag.wire.outbox import Outbox
from ragbag.wire.parsing import refuse_unknown_fields, shared_by_pieces
from ragbag.wire.responses import response_head, serialize_result
from ragbag.wire.stream_request import decode_call, decode_stream_message

_ERROR_FIELD = 3
# Past this many bytes of answers that the client has not taken, its further calls are left unread.
_MAX_UNSENT = 8 << 20
# A message's calls are checked and queued together, up to this much time. The rest follow in further shares.
_SECONDS_A_SHARE = 0.01

# A call's id, its method, and what came of checking it.
_Checked: TypeAlias = tuple[int, str, Call | RagbagError]


def serialize_outcome(call: Call) -> Parts:
    model, workers = call.engine.description, call.service.settings.workers
    head = response_head(model.revision, model.isa, model.reduce_range, call.batched_requests, workers)
    return serialize_result(call.outcome, head)  # type: ignore[arg-type]


class _Message:
    """One message of a stream, which any thread may check, a share at a time."""

    def __init__(self, data: bytes, catalog: Catalog) -> None:
        self.size, self._data, self._catalog = len(data), data, catalog
        self._arrived_at = monotonic()
        self._limits = shared_by_pieces(catalog.limits, len(data))
        self._position = 0
        self.parsed: Any = None
        # Counting a piece leaves a trace, so such a message could not be started again elsewhere.
        self.is_slow = self._limits.counted is not None

    @property
    def is_done(self) -> bool:
        return self.parsed is not None and self._position == len(self.parsed.calls)

    def check_share(self, refusal: RagbagError | None) -> list[_Checked]:
        """Raises only if the whole message is unreadable."""
        checked: list[_Checked] = []
        try:
            if self.parsed is None:
                self.parsed, self._data = decode_stream_message(self._data), b""
            calls, until = self.parsed.calls, thread_time() + _SECONDS_A_SHARE
            for position in range(self._position, len(calls)):
                if position % 8 == 7 and checked and thread_time() > until:
                    break
                item = calls[position]
                field = item.WhichOneof("request")
                checked.append((item.id, field or "unknown", refusal or outcome_of(self._check, item, field)))
        except TakesLong:
            pass
        self._position += len(checked)
        self.is_slow = True
        return checked

    def _check(self, item: Any, field: str | None) -> Call:
        refuse_unknown_fields(item)
        if field is None:
            *others, last = METHOD_OF_FIELD
            raise InvalidRequest(f"the call holds no request. Set {', '.join(others)} or {last}.")
        deadline = self._arrived_at + (item.timeout_micros / 1e6 or math.inf)
        return self._catalog.check(decode_call(item, field, self._limits), deadline, item.max_reply_bytes)


class StreamHandler(StreamingHandler):
    def __init__(self, catalog: Catalog, traffic: Traffic, rpc: Rpc) -> None:
        super().__init__(rpc, traffic)
        self._catalog = catalog
        self._calls: dict[int, Call] = {}
        self._outbox = Outbox()
        self._writing_bytes = 0
        self._message: _Message | None = None
        # Whether a read, or a check on another thread, is under way.
        self._is_receiving = False
        self._is_ending = self._is_finished = False
        self._failure: RagbagError | None = None
        rpc.watch()
        rpc.send_headers(((MAX_MESSAGE_KEY, str(catalog.limits.max_message_size)),))
        self._advance()

    def on_message(self, data: bytes | None) -> None:
        if not self.awaits_message:
            return
        self.awaits_message = False
        if data is None:
            self._end(None)  # and `_is_receiving` stays set, so that nothing more is read
            return
        self._is_receiving = False
        message = self._message = _Message(data, self._catalog)
        if message.is_slow:
            self._advance()
            return
        try:
            self._queue(in_a_hurry(message.check_share, self._catalog.overload()))
        except Exception as error:
            self._queue(as_ragbag_error(error))

    def on_written(self) -> None:
        super().on_written()
        self._writing_bytes = 0
        self._advance()

    def on_drain(self) -> None:
        self._end(Unavailable(SHUTTING_DOWN))

    def on_close(self) -> None:
        super().on_close()
        for call in self._calls.values():
            call.cancelled = True
        self._outbox, self._message = Outbox(), None

    def _end(self, failure: RagbagError | None) -> None:
        """The stream ends once the calls that it has queued are answered."""
        if not self._is_ending:
            self._is_ending, self._failure = True, failure
        self._advance()

    def _advance(self) -> None:
        """Starts whatever can start: a write, a read or a check, or the end."""
        outbox, message = self._outbox, self._message
        if self.is_closed or self._is_finished:
            return
        if outbox and not self._writing_bytes:
            data = outbox.take()
            self._writing_bytes = len(data)
            self.write(data)
        self.hold(outbox.nbytes + self._writing_bytes + (message.size if message else 0))
        if self._is_ending and not self._calls and not self._writing_bytes:
            self._is_finished, self._message = True, None
            self.finish(error=self._failure)
        elif not self._is_receiving and outbox.nbytes <= _MAX_UNSENT:
            self._is_receiving = True
            if message is None:
                self.read()
            else:
                self._check_aside(message)

    def _check_aside(self, message: _Message) -> None:
        refusal = self._catalog.overload()
        self.hold(self.held - message.size)
        if not self.traffic.make_room(message.size):
            refusal = self.traffic.full
        self.hold(self.held + message.size)
        self.traffic.aside(self._queue, message.check_share, refusal)

    def _queue(self, checked: list[_Checked] | RagbagError) -> None:
        message = self._message
        if message is None:
            return
        # Nothing is read after a message that is unreadable.
        self._is_receiving = isinstance(checked, RagbagError)
        if isinstance(checked, RagbagError):
            self._catalog.count_refusal("unknown", checked)
            self._message = None
            self._end(checked)
            return
        # The calls count for themselves from here on.
        self.hold(self._outbox.nbytes + self._writing_bytes)
        for call_id, method, call in checked:
            if isinstance(call, RagbagError):
                self._catalog.count_refusal(method, call)
                self._add_error(call_id, call)
            elif refusal := self._admit(call_id, call):
                call.service.count_refusal(method, refusal)
                self._add_error(call_id, refusal)
        if message.is_done:
            self._message = None
            for call_id in self._calls.keys() & message.parsed.cancel[:]:
                self._calls[call_id].cancelled = True
        self._advance()

    def _admit(self, call_id: int, call: Call) -> RagbagError | None:
        if call_id in self._calls:
            return InvalidRequest(f"call {call_id} is still unanswered. Give each call an id of its own.")
        if call.service.traffic is not self.traffic:
            self.note_call_to(call.service.traffic)
            if self.is_mixed and not self.traffic.make_room(call.nbytes):
                return self.traffic.full
        refusal = call.service.admit(call, self._answer)
        if refusal is None:
            call.id, self._calls[call_id] = call_id, call
        return refusal

    def _answer(self, call: Call) -> None:
        del self._calls[call.id]
        if not call.cancelled:
            failed = isinstance(call.outcome, RagbagError)
            answer: Any = call.outcome if failed else outcome_of(serialize_outcome, call)
            if isinstance(answer, RagbagError):
                self._add_error(call.id, answer)
            else:
                self._outbox.add(call.id, METHOD_OF_FIELD[call.method].number, answer)
                self.hold(self.held + call.job.reply_bytes)
        # Answers of one batch share a message.
        self.traffic.deferred[self] = self._advance

    def _add_error(self, call_id: int, error: RagbagError) -> None:
        self._outbox.add(call_id, _ERROR_FIELD, [as_message(error).SerializeToString()])
