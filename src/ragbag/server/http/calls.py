"""Carries one request from its body to its reply. Whatever may take long leaves the HTTP thread."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web

from ragbag.core.errors import DeadlineExceeded, RagbagError, Unavailable
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.catalog import Catalog
from ragbag.server.http import uploads
from ragbag.server.http.errors import error_body, http_status
from ragbag.server.http.exchange import Bridge, Exchange
from ragbag.server.http.reading import Body, measured
from ragbag.server.http.translator import Translator
from ragbag.server.http.writing import JSON, Reply
from ragbag.server.service import SHUTTING_DOWN

# Messages up to this size are translated on the HTTP thread, in a millisecond or two at most.
_SMALL = 16 << 10
# JSON up to these holds the interpreter's lock for a few milliseconds at a time. More goes to the translator.
_MOST_VALUES_IN_A_THREAD, _MOST_TEXT_IN_A_THREAD = 50_000, 1 << 20
_THREADS = 2


class Translation(NamedTuple):
    """How a route maps onto a unary gRPC method."""

    path: bytes
    # As in `counters.METHOD_LABELS`.
    label: str
    # Takes the body and the context. Returns the message, and notes for `to_reply`.
    to_message: Callable[[Body, Any], tuple[bytes, Any]]
    to_reply: Callable[[bytes, Any, Any], Reply]


def json_response(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, headers=JSON)


def error_response(error: RagbagError) -> web.Response:
    return json_response(error_body(error), http_status(error))


class Calls:
    def __init__(self, bridge: Bridge, catalog: Catalog) -> None:
        self._bridge, self._catalog = bridge, catalog
        self._threads = ThreadPoolExecutor(_THREADS, "ragbag-json")
        self._translator, self._translating = Translator(), ThreadPoolExecutor(1, "ragbag-translate")
        self._open: set[Exchange] = set()

    async def run(
        self,
        request: web.BaseRequest,
        translation: Translation,
        context: Any,
        timeout: float | None = None,
        text_size: int | None = None,
    ) -> web.StreamResponse:
        loop, limits, size = self._bridge.loop, self._catalog.limits, request.content_length
        deadline = math.inf if timeout is None else loop.time() + timeout
        exchange = self._begin(request, translation.path, deadline)
        timer = None if timeout is None else loop.call_at(deadline, exchange.end, _too_late(timeout))
        try:
            notes = None
            try:
                uploads.check_size(size or 0, limits.max_message_size)
                if not uploads.is_compressed(request) and size is not None and size <= _SMALL:
                    body = measured(await uploads.read_small(request), text_size, limits)
                    translated = translation.to_message(body, context)
                else:
                    work = self._take_large(request, exchange, translation, context, text_size)
                    exchange.open()  # so that a full queue refuses it unread
                    translated = await _unless_ended(exchange, work)
            except Exception as error:
                return self.refuse(translation.label, as_ragbag_error(error), context.name)
            if translated and not exchange.outcome.done():
                exchange.send(translated[0])
                notes = translated[1]
            del translated
            outcome = await exchange.outcome
            if isinstance(outcome, RagbagError):
                if not exchange.was_counted:
                    self._count(translation.label, outcome, context.name)
                return error_response(outcome)
            if len(outcome) <= _SMALL:
                reply = translation.to_reply(outcome, context, notes)
                return web.Response(body=b"".join(reply.pieces), headers=reply.headers)
            reply = await loop.run_in_executor(self._threads, translation.to_reply, outcome, context, notes)
            return await self._stream(request, reply, exchange)
        finally:
            if timer:
                timer.cancel()
            self._finish(exchange)

    async def ask(
        self, request: web.BaseRequest, path: bytes, message: Any, render: Callable[[bytes], bytes]
    ) -> web.Response:
        """For a method that runs no model."""
        exchange = self._begin(request, path, math.inf)
        try:
            exchange.send(message.SerializeToString())
            outcome = await exchange.outcome
        finally:
            self._finish(exchange)
        return error_response(outcome) if isinstance(outcome, RagbagError) else json_response(render(outcome))

    def refuse(self, label: str, error: RagbagError, model: str) -> web.Response:
        self._count(label, error, model)
        return error_response(error)

    def end_all(self) -> None:
        for exchange in self._open:
            exchange.end(Unavailable(SHUTTING_DOWN))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._translator.interrupt()
        self._translating.shutdown(cancel_futures=True)
        self._translator.close()

    def _count(self, label: str, error: RagbagError, model: str) -> None:
        service = self._catalog.services.get(model)
        self._bridge.to_transport((service or self._catalog).count_refusal, label, error)

    def _begin(self, request: web.BaseRequest, path: bytes, deadline: float) -> Exchange:
        self._open.add(exchange := Exchange(self._bridge, path, deadline, partial(_abort, request)))
        return exchange

    def _finish(self, exchange: Exchange) -> None:
        self._open.remove(exchange)
        exchange.close()

    async def _take_large(
        self,
        request: web.BaseRequest,
        exchange: Exchange,
        translation: Translation,
        context: Any,
        text_size: int | None,
    ) -> Any:
        limits, aside = self._catalog.limits, self._bridge.loop.run_in_executor
        pieces = await uploads.read_large(request, limits.max_message_size, exchange.report_upload)
        exchange.report_progress(waits_for_caller=False)
        body = await aside(self._threads, lambda: measured(b"".join(pieces), text_size, limits))
        pieces.clear()
        if body.values <= _MOST_VALUES_IN_A_THREAD and body.text_size <= _MOST_TEXT_IN_A_THREAD:
            return await aside(self._threads, translation.to_message, body, context)
        return await aside(self._translating, self._translator.run, translation.to_message, body, context)

    async def _stream(self, request: web.BaseRequest, reply: Reply, exchange: Exchange) -> web.StreamResponse:
        """JSON takes several times the bytes of its arrays, so it is written as the caller reads it."""
        response, text = web.StreamResponse(headers=reply.headers), bytearray()
        if self._catalog.is_stopping:
            response.force_close()
        await response.prepare(request)
        for piece in reply.pieces:
            text += piece
            if len(text) >= uploads.STEP // 4:
                await response.write(bytes(text))
                text.clear()
                exchange.report_progress(waits_for_caller=True)
                await asyncio.sleep(0)
        await response.write_eof(bytes(text))
        return response


async def _unless_ended(exchange: Exchange, work: Awaitable[Any]) -> Any:
    """None if the exchange ends first."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait((task, exchange.outcome), return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio would log it


def _abort(request: web.BaseRequest) -> None:
    if transport := request.transport:
        transport.abort()


def _too_late(timeout: float) -> DeadlineExceeded:
    return DeadlineExceeded(f"no answer was ready within {timeout:g} s. Raise the timeout, or send less.")
