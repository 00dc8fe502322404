"""The server's end of the bidirectional stream."""

import asyncio
from typing import Any

from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable
from ragbag.core.results import Result
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.service import Call, Service
from ragbag.wire.decoding import DECODERS, decode_stream_message
from ragbag.wire.errors import as_message, as_status
from ragbag.wire.framing import Parts
from ragbag.wire.methods import MAX_MESSAGE_KEY, METHOD_OF_FIELD
from ragbag.wire.outbox import Outbox
from ragbag.wire.requests import refuse_unknown_fields
from ragbag.wire.responses import encode_result, response_head

_ERROR_FIELD = 3
# Past this many bytes of answers that the client has not taken, its next message is left unread.
_MAX_UNSENT = 8 << 20


def encode_outcome(call: Call, result: Result, workers: int) -> Parts:
    model = call.engine.description
    head = response_head(model.revision, model.isa, model.reduce_range, call.batched_requests, workers)
    return encode_result(result, head)


class Streams:
    """All open streams of a server."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._open: set[_Stream] = set()

    async def serve(self, _: Any, context: Any) -> None:
        stream = _Stream(self._service, context)
        self._open.add(stream)
        if self._service.draining:
            self.drain()
        try:
            await stream.serve()
        finally:
            self._open.remove(stream)

    def drain(self) -> None:
        """Ends each stream once the calls that it has accepted are answered."""
        for stream in self._open:
            stream.end(Unavailable("the server is shutting down. Try again shortly."))


class _Stream:
    def __init__(self, service: Service, context: Any) -> None:
        self._service = service
        self._context = context
        self._calls: dict[int, Call] = {}
        self._outbox = Outbox()
        self._has_news = asyncio.Event()
        self._has_room = asyncio.Event()
        self._ending = False
        self._failure: RagbagError | None = None

    async def serve(self) -> None:
        limit = self._service.limits.max_message_size
        await self._context.send_initial_metadata(((MAX_MESSAGE_KEY, str(limit)),))
        reader = asyncio.create_task(self._read())
        try:
            await self._write()
        finally:
            reader.cancel()
            for call in self._calls.values():
                call.cancelled = True
        if self._failure:
            await self._context.abort(*as_status(self._failure))

    def end(self, failure: RagbagError | None) -> None:
        if not self._ending:
            self._ending, self._failure = True, failure
            self._has_news.set()

    async def _write(self) -> None:
        outbox = self._outbox
        while True:
            while outbox:
                await self._context.write(outbox.take())
                self._has_room.set()
            if self._ending and not self._calls:
                return
            self._has_news.clear()
            await self._has_news.wait()

    async def _read(self) -> None:
        try:
            while isinstance(data := await self._context.read(), bytes):
                self._receive(data)
                del data  # it may be large, and the next may be long in coming
                while self._outbox.nbytes > _MAX_UNSENT:
                    self._has_room.clear()
                    await self._has_room.wait()
            self.end(None)
        except Exception as error:
            self.end(as_ragbag_error(error))

    def _receive(self, data: bytes) -> None:
        service = self._service
        try:
            message = decode_stream_message(data)
        except RagbagError as error:
            service.count_refusal("unknown", error)
            raise
        accepted = []
        for item in message.calls:
            field = item.WhichOneof("request")
            refusal: RagbagError | None = service.overload()
            if refusal is None:
                try:
                    accepted.append(self._accept(item, field))
                    continue
                except Exception as error:
                    refusal = as_ragbag_error(error)
            service.count_refusal(field or "unknown", refusal)
            self._send_error(item.id, refusal)
        for call_id in message.cancel:
            if call_id in self._calls:
                self._calls[call_id].cancelled = True
        if accepted:
            service.submit(accepted)

    def _accept(self, item: Any, field: str | None) -> Call:
        refuse_unknown_fields(item)
        call_id, service = item.id, self._service
        if field is None:
            raise InvalidRequest("the call holds no request. Set lookup, encode or top_k.")
        if call_id in self._calls:
            raise InvalidRequest(f"call {call_id} is still unanswered. Give each call an id of its own.")
        request, model, revision = DECODERS[METHOD_OF_FIELD[field]](getattr(item, field), service.limits)
        timeout = item.timeout_micros / 1e6 or None
        call = service.accept(request, timeout, model, revision, item.max_reply_bytes)
        call.id, call.on_done = call_id, self._answer
        self._calls[call_id] = call
        return call

    def _answer(self, call: Call) -> None:
        del self._calls[call.id]
        outcome = None if call.cancelled else call.outcome
        if isinstance(outcome, RagbagError):
            self._send_error(call.id, outcome)
        elif outcome is not None:
            parts = encode_outcome(call, outcome, self._service.settings.workers)
            self._outbox.add(call.id, METHOD_OF_FIELD[call.method].number, parts)
        self._has_news.set()

    def _send_error(self, call_id: int, error: RagbagError) -> None:
        self._outbox.add(call_id, _ERROR_FIELD, [as_message(error).SerializeToString()])
        self._has_news.set()
