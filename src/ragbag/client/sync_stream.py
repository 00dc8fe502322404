"""A stream that any number of threads share."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import grpc

from ragbag.client.multiplexer import Multiplexer
from ragbag.core.errors import RagbagError
from ragbag.wire.errors import from_stream_error
from ragbag.wire.requests import SerializedRequest
from ragbag.wire.responses import Reply


class PendingReply(Future[Reply]):
    """A call on a stream. `cancel()` also tells the server."""

    stream: "SyncStream"
    call_id: int

    def cancel(self) -> bool:
        self.stream.forget(self.call_id)
        return super().cancel()


class SyncStream:
    def __init__(self, open_stream: Any, address: str, max_reply_size: int) -> None:
        self._address = address
        self._calls: Multiplexer[PendingReply] = Multiplexer(address, max_reply_size)
        self._changed = threading.Condition()
        self._may_write = False
        self._rpc = open_stream(self._messages())
        threading.Thread(target=self._read, name="ragbag-stream", daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._calls.failure is not None

    def submit(self, requests: Sequence[SerializedRequest], deadlines: Sequence[float]) -> list[PendingReply]:
        """Sends the requests in one message, or in several if they pass 1 MiB."""
        replies = [PendingReply() for _ in requests]
        with self._changed:
            for request, deadline, reply in zip(requests, deadlines, replies, strict=True):
                reply.stream, reply.call_id = self, self._calls.add(request, deadline, reply)
            failed = self._calls.fail(None) if self.ended else []
            self._changed.notify()
        _settle(failed)
        return replies

    def forget(self, call_id: int) -> None:
        with self._changed:
            self._calls.cancel(call_id)
            self._changed.notify()

    def close(self, error: RagbagError | None) -> None:
        with self._changed:
            failed = self._calls.fail(error)
            self._changed.notify()
        self._rpc.cancel()
        _settle(failed)

    def _messages(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self.ended or (self._may_write and self._calls.has_unsent))
                if self.ended:
                    return
                message, refused = self._calls.next_message()
            _settle(refused)
            if message:
                yield message

    def _read(self) -> None:
        failure = None
        try:
            metadata = self._rpc.initial_metadata()
            with self._changed:
                self._calls.read_metadata(metadata)
                self._may_write = True
                self._changed.notify()
            for message in self._rpc:
                with self._changed:
                    answers = list(self._calls.answers(message))
                _settle(answers)
                del message, answers
        except grpc.RpcError as error:
            failure = from_stream_error(error, self._address)
        finally:
            self.close(failure)


def _settle(outcomes: Iterable[tuple[PendingReply, Reply | RagbagError]]) -> None:
    for reply, outcome in outcomes:
        if not reply.set_running_or_notify_cancel():
            continue
        if isinstance(outcome, RagbagError):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)
