"""ModelStreamInfer. Each message is served as a unary call of its own, and answered in its turn."""

from collections import deque
from collections.abc import Callable

from ragbag.core.errors import RagbagError, Unavailable
from ragbag.server.catalog import Catalog
from ragbag.server.open_inference.inference import serialize_stream_error
from ragbag.server.service import SHUTTING_DOWN
from ragbag.server.traffic import StreamingHandler, Traffic
from ragbag.server.transport.base import Metadata, Rpc, RpcEvents
from ragbag.server.unary import UnaryHandler, UnaryMethod

# Past this many unanswered requests, or bytes of responses not yet taken, further ones are left unread.
_MAX_REQUESTS, _MAX_UNSENT = 256, 8 << 20
# The tags of model_name, model_version and id, which protobuf's writers put first.
_LEADING_TAGS, _ID_TAG = (0x0A, 0x12, 0x1A), 0x1A
_HEAD_BYTES = 1024


class _Request:
    """The `Rpc` that a unary handler sees."""

    events: RpcEvents

    def __init__(self, data: bytes, deadline: float, on_response: Callable[[int], None]) -> None:
        self.deadline = deadline
        self.response: bytes | None = None
        self._head, self._on_response = data[:_HEAD_BYTES], on_response

    def finish(self, data: bytes | None = None, error: RagbagError | None = None) -> None:
        self.response = serialize_stream_error(error, _id_in(self._head)) if error else data or b""
        self.close()
        self._on_response(len(self.response))

    def close(self) -> None:
        self.events.on_close()
        del self.events  # a cycle would hold the response until the next collection

    def read(self) -> None:
        """The stream hands the message over."""

    def watch(self) -> None:
        """The stream is always watched."""

    def send_headers(self, headers: Metadata) -> None:
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        raise NotImplementedError

    def drop(self, error: RagbagError) -> bool:
        return False


class InferStreamHandler(StreamingHandler):
    def __init__(self, method: UnaryMethod, catalog: Catalog, traffic: Traffic, rpc: Rpc) -> None:
        super().__init__(rpc, traffic)
        self._method, self._catalog = method, catalog
        self._requests: deque[_Request] = deque()
        self._writing_bytes = 0
        self._is_ending = self._is_finished = False
        self._failure: RagbagError | None = None
        rpc.watch()
        self._advance()

    def on_message(self, data: bytes | None) -> None:
        if not self.awaits_message:
            return
        if data is None:
            self._is_ending = True
        elif not self._is_ending and not self.is_closed:
            self._requests.append(request := _Request(data, self.rpc.deadline, self._on_response))
            handler = UnaryHandler(self._method, self._catalog, self.common, request)
            if service := self._catalog.named_in(data, self._method.model_field):
                self.note_call_to(service.traffic)
            if self.is_mixed and not self.traffic.make_room(len(data)):
                (service or self._catalog).count_refusal("unknown", self.traffic.full)
                handler.finish(error=self.traffic.full)
            handler.on_message(data)
        self.awaits_message = False
        self._advance()

    def on_written(self) -> None:
        super().on_written()
        self.hold(self.held - self._writing_bytes)
        self._writing_bytes = 0
        self._advance()

    def on_drain(self) -> None:
        if not self._is_ending:
            self._is_ending, self._failure = True, Unavailable(SHUTTING_DOWN)
        self._advance()

    def on_close(self) -> None:
        super().on_close()
        while self._requests:
            if (request := self._requests.pop()).response is None:
                request.close()

    def _on_response(self, nbytes: int) -> None:
        self.hold(self.held + nbytes)
        self._advance()

    def _advance(self) -> None:
        """Starts whatever can start: a write, a read, or the end."""
        requests = self._requests
        if self.is_closed or self._is_finished:
            return
        if requests and not self._writing_bytes and (response := requests[0].response):
            requests.popleft()
            self._writing_bytes = len(response)
            self.write(response)
        if self._is_ending:
            if not requests and not self._writing_bytes:
                self._is_finished = True
                self.finish(error=self._failure)
        elif not self.awaits_message and len(requests) < _MAX_REQUESTS and self.held <= _MAX_UNSENT:
            self.read()


def _id_in(head: bytes) -> str:
    """A refusal names its request, though that may never have been parsed."""
    position = 0
    while position < len(head) and (tag := head[position]) in _LEADING_TAGS:
        size = shift = 0
        for byte in head[position + 1 : position + 6]:
            size, shift, position = size | (byte & 0x7F) << shift, shift + 7, position + 1
            if byte < 0x80:
                break
        start, position = position + 1, position + 1 + size
        if tag == _ID_TAG:
            return head[start:position].decode(errors="replace")
    return ""
