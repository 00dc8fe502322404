"""The asyncio client."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Self, TypeVar, cast

import grpc

from ragbag.client.async_stream import AsyncStream
from ragbag.client.base import BaseClient, seconds_left
from ragbag.client.connection import Connection
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.core.protocol import warn_of_stale_state
from ragbag.core.requests import (
    Pooling,
    Request,
    encode_request,
    lookup_request,
    score_request,
    top_k_request,
)
from ragbag.core.results import LookupResult, Result, Scores, State, TopK
from ragbag.wire.description import decode_description
from ragbag.wire.errors import from_rpc_error
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.requests import SerializedRequest
from ragbag.wire.responses import Reply, decode_reply

_Value = TypeVar("_Value")


class AsyncClient(BaseClient[AsyncStream]):
    """`Client` for asyncio. One client may be shared by any number of tasks on one event loop."""

    _grpc = grpc.aio
    _closing: frozenset[asyncio.Task[None]] = frozenset()
    _loop: asyncio.AbstractEventLoop | None = None

    async def describe(self) -> Description:
        """As `Model.describe`. What `score` takes and gives is in its `graph`."""
        request = self._describe_request()

        async def send(connection: Connection[AsyncStream], deadline: float) -> pb.DescribeResponse:
            message: pb.DescribeResponse = await connection.describe(request, timeout=seconds_left(deadline))
            connection.workers = message.execution.workers
            return message

        return decode_description(await self._with_retries(send))

    async def score(self, inputs: Any, *, shared: Any = None, out_of_range: str = "error") -> Scores:
        """As `Model.score`."""
        return cast(Scores, await self._execute(score_request(inputs, shared, out_of_range)))

    async def lookup(
        self, features: Any, *, pooling: Pooling = None, out_of_range: str = "error"
    ) -> LookupResult:
        """As `Model.lookup`."""
        return cast(LookupResult, await self._execute(lookup_request(features, pooling, out_of_range)))

    async def encode(
        self,
        lstm: str,
        sequences: Any,
        *,
        table: str | None = None,
        initial: Any = None,
        return_sequences: bool = False,
        out_of_range: str = "error",
    ) -> State:
        """As `Model.encode`."""
        request = encode_request(lstm, sequences, table, initial, return_sequences, out_of_range)
        state = cast(State, await self._execute(request))
        warn_of_stale_state(initial, state)
        return state

    async def top_k(
        self,
        table: str,
        queries: Any,
        *,
        k: int = 10,
        metric: str = "dot",
        exclude: Any = None,
        allow: Any = None,
        bias: str | None = None,
        out_of_range: str = "error",
    ) -> TopK:
        """As `Model.top_k`."""
        request = top_k_request(table, queries, k, metric, exclude, allow, bias, out_of_range)
        return cast(TopK, await self._execute(request))

    async def close(self) -> None:
        await asyncio.gather(*map(self._close_connection, self._take_pool()))
        if closing := [task for task in self._closing if not task.done()]:
            await asyncio.wait(closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _execute(self, request: Request) -> Result:
        return (await self._call(self._serialize(request))).result

    async def _call(self, request: SerializedRequest) -> Reply:
        async def send(connection: Connection[AsyncStream], deadline: float) -> Reply:
            if self._streaming:
                reply = await self._stream_of(connection).call(request, deadline)
            else:
                unary = connection.unary[request.method]
                reply = decode_reply(await unary(request.payload, timeout=seconds_left(deadline)), request)
            connection.workers = reply.workers
            return reply

        return await self._with_retries(send)

    async def _with_retries(
        self, send: Callable[[Connection[AsyncStream], float], Awaitable[_Value]]
    ) -> _Value:
        self._stay_on_one_loop()
        attempts, pool = self._attempts(), self._pool
        while True:
            step = attempts.next()
            if not isinstance(step, Connection):
                self._close_spent()
                await asyncio.sleep(step)
                continue
            try:
                return await send(step, attempts.deadline)
            except grpc.RpcError as error:
                attempts.failed(step, from_rpc_error(error, self._address))
            except RagbagError as error:
                attempts.failed(step, error)
            except asyncio.CancelledError:  # also gRPC's word for a call whose channel was closed
                task = asyncio.current_task()
                if not self._closed or (task and task.cancelling()):
                    raise
            finally:
                pool.release(step)
                self._close_spent()

    def _stream_of(self, connection: Connection[AsyncStream]) -> AsyncStream:
        if connection.stream is None or connection.stream.ended:
            connection.stream = AsyncStream(connection.open_stream, self._address, self._max_message_size)
        return connection.stream

    def _close_spent(self) -> None:
        if self._pool.spent:
            started = map(asyncio.create_task, map(self._close_connection, self._pool.take_spent()))
            self._closing = frozenset([*started, *(task for task in self._closing if not task.done())])

    async def _close_connection(self, connection: Connection[AsyncStream]) -> None:
        if connection.stream:
            await connection.stream.close(self._pool.closed_error())
        await connection.channel.close()

    def _stay_on_one_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if self._loop is not loop:
            raise InvalidRequest(
                "this AsyncClient was first used on another event loop. Make one for each loop."
            )
