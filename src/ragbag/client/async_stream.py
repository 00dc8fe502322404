"""A stream that any number of tasks share."""

import asyncio
import contextlib
import math
from collections.abc import Iterable
from time import monotonic
from typing import Any

import grpc

from ragbag.client.multiplexer import Multiplexer
from ragbag.core.errors import RagbagError
from ragbag.wire.errors import from_stream_error, too_late
from ragbag.wire.requests import SerializedRequest
from ragbag.wire.responses import Reply

_Pending = asyncio.Future[Reply | RagbagError]
_CLOSE_SECONDS = 1.0


class AsyncStream:
    def __init__(self, open_stream: Any, address: str, max_reply_size: int) -> None:
        self._address = address
        self._calls: Multiplexer[_Pending] = Multiplexer(address, max_reply_size)
        self._has_unsent = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._rpc = open_stream()
        self._reader = self._loop.create_task(self._read())
        self._writer = self._loop.create_task(self._write())

    @property
    def ended(self) -> bool:
        return self._calls.failure is not None

    async def call(self, request: SerializedRequest, deadline: float) -> Reply:
        pending: _Pending = self._loop.create_future()
        call_id = self._calls.add(request, deadline, pending)
        self._has_unsent.set()
        timer = (
            None
            if deadline == math.inf
            else self._loop.call_later(deadline - monotonic(), self._expire, pending)
        )
        outcome = None
        try:
            outcome = await pending
        finally:
            if timer:
                timer.cancel()
            if not isinstance(outcome, Reply):
                self._calls.cancel(call_id)
                self._has_unsent.set()
        if isinstance(outcome, RagbagError):
            raise outcome
        return outcome

    async def close(self, error: RagbagError) -> None:
        """Ends in good order if it can: gRPC reports a cancellation later, perhaps to a closed loop."""
        abandoned = self._calls.fail(error)
        _settle(abandoned)
        self._has_unsent.set()
        try:
            if not abandoned:
                await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)
        finally:
            self._abort(error)

    def _abort(self, error: RagbagError | None) -> None:
        _settle(self._calls.fail(error))
        self._rpc.cancel()
        self._reader.cancel()
        self._writer.cancel()

    def _expire(self, pending: _Pending) -> None:
        _settle([(pending, too_late(self._address))])

    async def _write(self) -> None:
        # The reader learns why the stream broke, and tells the callers.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError, grpc.aio.BaseError):
            self._calls.read_metadata(await self._rpc.initial_metadata())
            while not self.ended:
                await self._has_unsent.wait()
                self._has_unsent.clear()
                while self._calls.has_unsent:
                    message, refused = self._calls.next_message()
                    _settle(refused)
                    if message:
                        await self._rpc.write(message)
            await self._rpc.done_writing()

    async def _read(self) -> None:
        failure = None
        try:
            async for message in self._rpc:
                _settle(self._calls.answers(message))
            if self.ended:
                # The server's end can be seen before our own half-close is reported as done.
                await asyncio.wait([self._writer])
        except grpc.RpcError as error:
            failure = from_stream_error(error, self._address)
        finally:
            self._abort(failure)


def _settle(outcomes: Iterable[tuple[_Pending, Reply | RagbagError]]) -> None:
    for pending, outcome in outcomes:
        if not pending.done():
            pending.set_result(outcome)
