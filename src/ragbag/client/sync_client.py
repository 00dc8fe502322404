"""The blocking client."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Any, Self, TypeVar

import grpc

from ragbag.client.base import BaseClient, Connection, seconds_left, was_forked
from ragbag.client.sync_stream import PendingReply, SyncStream
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Recommender
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.wire.description import decode_description
from ragbag.wire.errors import from_rpc_error, too_late
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.requests import Encoded
from ragbag.wire.responses import Reply, decode_reply

_Value = TypeVar("_Value")


class Client(BaseClient[SyncStream], Recommender):
    """A served model. One client may be shared by any number of threads."""

    def describe(self) -> Description:
        return decode_description(self._describe())

    def close(self) -> None:
        for connection in self._take_pool():
            if connection.stream:
                connection.stream.close(self._closed_error())
            connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> pb.DescribeResponse:
        request = pb.DescribeRequest(model=self._model)
        message: pb.DescribeResponse = self._with_retries(
            lambda connection, deadline: connection.describe(request, timeout=seconds_left(deadline))
        )
        self._spread_over(message.execution.workers)
        return message

    def _execute(self, request: Request) -> Result:
        return self._call(self._encode(request)).result

    def _call(self, request: Encoded) -> Reply:
        def send(connection: Connection[SyncStream], deadline: float) -> Reply:
            if self._streaming:
                return self._wait(self._stream_of(connection).submit([request], deadline)[0], deadline)
            message = connection.unary[request.method](request.payload, timeout=seconds_left(deadline))
            return decode_reply(message, request)

        reply = self._with_retries(send)
        self._spread_over(reply.workers)
        return reply

    def _submit(self, requests: Sequence[Request], *, revision: str = "") -> list[PendingReply]:
        """Sends the requests together on a stream, without waiting and without retries.

        The server enforces the timeout, but one that hangs never answers, so wait with a timeout too.
        """
        encoded = [self._encode(request, revision) for request in requests]
        return self._stream_of(self._next_connection()).submit(encoded, monotonic() + self._timeout)

    def _wait(self, pending: PendingReply, deadline: float) -> Reply:
        try:
            return pending.result(seconds_left(deadline))
        except TimeoutError:
            raise too_late(self._address) from None
        finally:
            if not pending.done():
                pending.cancel()

    def _with_retries(self, send: Callable[[Connection[SyncStream], float], _Value]) -> _Value:
        deadline = monotonic() + self._timeout
        for attempt in itertools.count():
            connection = self._next_connection()
            try:
                return send(connection, deadline)
            except grpc.RpcError as error:
                pause = self._pause_before_retry(from_rpc_error(error, self._address), attempt, deadline)
            except RagbagError as error:
                pause = self._pause_before_retry(error, attempt, deadline)
            except ValueError:  # gRPC's word for a channel that another thread has just closed
                if not self._closed:
                    raise
                pause = 0
            sleep(pause)
        raise AssertionError("the attempts never run out")

    def _stream_of(self, connection: Connection[SyncStream]) -> SyncStream:
        with self._lock:
            if self._closed:
                raise self._closed_error()
            if connection.stream is None:
                # A stream's threads would otherwise outlive a client that nobody closed.
                weakref.finalize(self, _close_stream, connection)
            if connection.stream is None or connection.stream.ended:
                connection.stream = SyncStream(connection.open_stream, self._address, self._max_message_size)
            return connection.stream

    def _open_channel(
        self, credentials: grpc.ChannelCredentials | None, options: list[tuple[str, int]]
    ) -> Any:
        if credentials is None:
            return grpc.insecure_channel(self._address, options)
        return grpc.secure_channel(self._address, credentials, options)


def _close_stream(connection: Connection[SyncStream]) -> None:
    if connection.stream and not was_forked():
        connection.stream.close(None)
