"""The blocking client."""

import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic, sleep
from typing import Self, TypeVar

import grpc

from ragbag.client.base import BaseClient, seconds_left, was_forked
from ragbag.client.connection import Connection
from ragbag.client.pool import Pool
from ragbag.client.sync_stream import PendingReply, SyncStream
from ragbag.core.description import Description
from ragbag.core.errors import RagbagError
from ragbag.core.protocol import Recommender
from ragbag.core.requests import Request
from ragbag.core.results import Result
from ragbag.wire.description import decode_description
from ragbag.wire.errors import from_rpc_error, too_late
from ragbag.wire.generated import ragbag_pb2 as pb
from ragbag.wire.requests import SerializedRequest
from ragbag.wire.responses import Reply, decode_reply

_Value = TypeVar("_Value")


class Client(BaseClient[SyncStream], Recommender):
    """A served model. One client may be shared by any number of threads."""

    _grpc = grpc
    _finalizer: object = None
    # Streams open seldom, so all clients can share it.
    _stream_lock = threading.Lock()

    def describe(self) -> Description:
        return decode_description(self._describe())

    def close(self) -> None:
        _close(self._take_pool(), self._pool.closed_error())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self) -> pb.DescribeResponse:
        request = self._describe_request()

        def send(connection: Connection[SyncStream], deadline: float) -> pb.DescribeResponse:
            message: pb.DescribeResponse = connection.describe(request, timeout=seconds_left(deadline))
            connection.workers = message.execution.workers
            return message

        return self._with_retries(send)

    def _execute(self, request: Request) -> Result:
        return self._call(self._serialize(request)).result

    def _call(self, request: SerializedRequest) -> Reply:
        def send(connection: Connection[SyncStream], deadline: float) -> Reply:
            if self._streaming:
                reply = self._wait(self._stream_of(connection).submit([request], [deadline])[0], deadline)
            else:
                message = connection.unary[request.method](request.payload, timeout=seconds_left(deadline))
                reply = decode_reply(message, request)
            connection.workers = reply.workers
            return reply

        return self._with_retries(send)

    def _submit(
        self, requests: Sequence[Request], *, revision: str = "", deadlines: Sequence[float] = ()
    ) -> list[PendingReply]:
        """Sends the requests together on a stream, without waiting and without retries.

        The server enforces the timeout, but one that hangs never answers, so wait with a timeout too.
        """
        serialized = [self._serialize(request, revision) for request in requests]
        deadlines = deadlines or [monotonic() + self._timeout] * len(requests)
        return self._stream_of(self._next_connection()).submit(serialized, deadlines)

    def _wait(self, pending: PendingReply, deadline: float) -> Reply:
        try:
            return pending.result(seconds_left(deadline))
        except TimeoutError:
            raise too_late(self._address) from None
        finally:
            if not pending.done():
                pending.cancel()

    def _with_retries(self, send: Callable[[Connection[SyncStream], float], _Value]) -> _Value:
        attempts, pool = self._attempts(), self._pool
        while True:
            step = attempts.next()
            if not isinstance(step, Connection):
                self._close_spent()
                sleep(step)
                continue
            try:
                return send(step, attempts.deadline)
            except grpc.RpcError as error:
                attempts.failed(step, from_rpc_error(error, self._address))
            except RagbagError as error:
                attempts.failed(step, error)
            except ValueError:  # gRPC's word for a channel that another thread has just closed
                if not self._closed:
                    raise
            finally:
                pool.release(step)
                self._close_spent()

    def _close_spent(self) -> None:
        if self._pool.spent:
            _close(self._pool.take_spent(), None)

    def _stream_of(self, connection: Connection[SyncStream]) -> SyncStream:
        stream = connection.stream
        if stream and not stream.ended:
            return stream
        with self._stream_lock:
            if self._closed:
                raise self._pool.closed_error()
            # A stream's threads would otherwise outlive a client that nobody closed.
            self._finalizer = self._finalizer or weakref.finalize(self, _close_streams, self._pool)
            if connection.stream is None or connection.stream.ended:
                connection.stream = SyncStream(connection.open_stream, self._address, self._max_message_size)
            return connection.stream


def _close(connections: list[Connection[SyncStream]], error: RagbagError | None) -> None:
    for connection in connections:
        if connection.stream:
            connection.stream.close(error)
        connection.channel.close()


def _close_streams(pool: Pool[SyncStream]) -> None:
    for connection in [] if was_forked() else pool.close():
        if connection.stream:
            connection.stream.close(None)
