"""The asyncio client."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Self, TypeVar, cast

import grpc

from ragbag.client.async_stream import AsyncStream
from ragbag.client.base import BaseClient, Connection, seconds_left
from ragbag.core.description import Description
from ragbag.core.errors import InvalidRequest, RagbagError
from ragbag.core.requests import Pooling, Request, encode_request, lookup_request, top_k_request
from ragbag.core.results import LookupResult, Result, State, TopK
from ragbag.wire.description import decode_description
from ragbag.wire.errors import from_rpc_error
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.requests import Encoded
from ragbag.wire.responses import Reply, decode_reply

_Value = TypeVar("_Value")


class AsyncClient(BaseClient[AsyncStream]):
    """`Client` for asyncio. One client may be shared by any number of tasks on one event loop."""

    _loop: asyncio.AbstractEventLoop | None = None

    async def describe(self) -> Description:
        """The tables, features and LSTMs, with the revision, ISA and `reduce_range` in use."""
        request = pb.DescribeRequest(model=self._model)
        message: pb.DescribeResponse = await self._with_retries(
            lambda connection, deadline: connection.describe(request, timeout=seconds_left(deadline))
        )
        self._spread_over(message.execution.workers)
        return decode_description(message)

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
    ) -> State:
        """As `Model.encode`."""
        return cast(
            State, await self._execute(encode_request(lstm, sequences, table, initial, return_sequences))
        )

    async def top_k(
        self, table: str, queries: Any, *, k: int = 10, metric: str = "dot", exclude: Any = None
    ) -> TopK:
        """As `Model.top_k`."""
        return cast(TopK, await self._execute(top_k_request(table, queries, k, metric, exclude)))

    async def close(self) -> None:
        async def close_one(connection: Connection[AsyncStream]) -> None:
            if connection.stream:
                await connection.stream.close(self._closed_error())
            await connection.channel.close()

        await asyncio.gather(*map(close_one, self._take_pool()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _execute(self, request: Request) -> Result:
        return (await self._call(self._encode(request))).result

    async def _call(self, request: Encoded) -> Reply:
        async def send(connection: Connection[AsyncStream], deadline: float) -> Reply:
            if not self._streaming:
                message = await connection.unary[request.method](
                    request.payload, timeout=seconds_left(deadline)
                )
                return decode_reply(message, request)
            if connection.stream is None or connection.stream.ended:
                connection.stream = AsyncStream(connection.open_stream, self._address, self._max_message_size)
            return await connection.stream.call(request, deadline)

        reply = await self._with_retries(send)
        self._spread_over(reply.workers)
        return reply

    async def _with_retries(
        self, send: Callable[[Connection[AsyncStream], float], Awaitable[_Value]]
    ) -> _Value:
        self._stay_on_one_loop()
        deadline = monotonic() + self._timeout
        for attempt in itertools.count():
            connection = self._next_connection()
            try:
                return await send(connection, deadline)
            except grpc.RpcError as error:
                pause = self._pause_before_retry(from_rpc_error(error, self._address), attempt, deadline)
            except RagbagError as error:
                pause = self._pause_before_retry(error, attempt, deadline)
            except asyncio.CancelledError:  # also gRPC's word for a call whose channel was closed
                task = asyncio.current_task()
                if not self._closed or (task and task.cancelling()):
                    raise
                pause = 0
            await asyncio.sleep(pause)
        raise AssertionError("the attempts never run out")

    def _stay_on_one_loop(self) -> None:
        loop = asyncio.get_running_loop()
        self._loop = self._loop or loop
        if self._loop is not loop:
            raise InvalidRequest(
                "this AsyncClient was first used on another event loop. Make one for each loop."
            )

    def _open_channel(
        self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]
    ) -> Any:
        if credentials is None:
            return grpc.aio.insecure_channel(self._address, options)
        return grpc.aio.secure_channel(self._address, credentials, options)
