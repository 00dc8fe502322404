"""The server's end of a unary call: one message in, any calls that it asks for, and one message out."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ragbag.core.errors import InvalidRequest, RagbagError, Unavailable
from ragbag.core.hurry import TakesLong, in_a_hurry
from ragbag.runtime.batcher import as_ragbag_error
from ragbag.server.catalog import Catalog
from ragbag.server.service import SHUTTING_DOWN, Call, Service
from ragbag.server.traffic import Handler, Traffic
from ragbag.server.transport.base import Rpc

# Checking a larger message takes milliseconds, however plain it is.
_LARGEST_ON_THE_LOOP = 2 << 20

# The calls to run, and what makes the reply once all of them have a result.
Work: TypeAlias = tuple[Sequence[Call], Callable[[Sequence[Call]], bytes]]


class UnaryMethod(NamedTuple):
    # Takes the message and the deadline. It may run on any thread, and again if it raises `TakesLong`.
    prepare: Callable[[bytes, float], Work]
    # As in `counters.METHOD_LABELS`. None for a method that runs no model: it is neither counted nor shed.
    label: str | None = None
    # The number of the message's field that names the model.
    model_field: int = 0


def simple_method(answer: Callable[[bytes], bytes]) -> UnaryMethod:
    def prepare(data: bytes, _: float) -> Work:
        reply = answer(data)
        return (), lambda calls: reply

    return UnaryMethod(prepare)


class UnaryHandler(Handler):
    __slots__ = ("_calls", "_catalog", "_method", "_reply", "_unanswered")

    is_unary = True

    def __init__(self, method: UnaryMethod, catalog: Catalog, traffic: Traffic, rpc: Rpc) -> None:
        Handler.__init__(self, rpc, traffic)
        self._method, self._catalog = method, catalog
        self._calls: Sequence[Call] = ()
        refusal = catalog.overload() if method.label else None
        if refusal is None:
            self.read()
        else:
            self._refuse(refusal)

    def on_message(self, data: bytes | None) -> None:
        if not self.awaits_message:
            return
        self.awaits_message = False
        if data is None:
            self.finish(error=InvalidRequest("the call holds no message."))
            return
        if len(data) <= _LARGEST_ON_THE_LOOP:
            try:
                work = in_a_hurry(self._method.prepare, data, self.rpc.deadline)
            except TakesLong:
                pass
            except Exception as error:
                self._refuse(as_ragbag_error(error))
                return
            else:
                self._start(work)
                return
        # Large messages for one model must not fill the room, or the decoders, of another.
        service = self._catalog.named_in(data, self._method.model_field)
        if service:
            self.move_to(service.traffic)
        if not self.traffic.make_room(len(data)):
            self._refuse(self.traffic.full, service)
            return
        self.rpc.watch()
        # Not held by this handler, since the bytes stay in use even if the caller goes.
        self.traffic.nbytes += (size := len(data))
        self.traffic.aside(lambda work: self._prepared(work, size), self._prepare_if_wanted, data)

    def on_drain(self) -> None:
        if self.awaits_message and self._method.label:
            self._refuse(Unavailable(SHUTTING_DOWN))

    def on_close(self) -> None:
        Handler.on_close(self)
        if self._calls:
            self._cancel()

    def _prepare_if_wanted(self, data: bytes) -> Work | None:
        return None if self.is_closed else self._method.prepare(data, self.rpc.deadline)

    def _prepared(self, work: Work | RagbagError | None, size: int) -> None:
        self.traffic.nbytes -= size
        if isinstance(work, RagbagError):
            self._refuse(work)
        elif work and not self.is_closed:
            self._start(work)

    def _start(self, work: Work) -> None:
        calls, self._reply = work
        self._calls, self._unanswered = calls, len(calls)
        if not calls:
            self.finish(self._reply(calls))
            return
        for call in calls:
            if call.service.traffic is not self.traffic:
                self.move_to(call.service.traffic)
            if refusal := call.service.admit(call, self._on_done):
                call.service.count_refusal(call.method, refusal)
                self._fail(refusal)
                return
        # Watching costs an event, which a call that is answered at once does not need.
        self.traffic.deferred[self] = self.rpc.watch
        call.service.flush_if_enough()

    def _on_done(self, call: Call) -> None:
        if call.cancelled:
            return
        if isinstance(call.outcome, RagbagError):
            self._fail(call.outcome)
            return
        self._unanswered -= 1
        if not self._unanswered:
            calls, self._calls = self._calls, ()
            try:
                data = self._reply(calls)
            except Exception as error:
                self._fail(as_ragbag_error(error))
            else:
                self.finish(data)
            del self._reply  # it may hold the request

    def _refuse(self, error: RagbagError, service: Service | None = None) -> None:
        if self._method.label:
            (service or self._catalog).count_refusal(self._method.label, error)
        self.finish(error=error)

    def _fail(self, error: RagbagError) -> None:
        self._cancel()
        self.finish(error=error)

    def _cancel(self) -> None:
        for call in self._calls:
            call.cancelled = True
        self._calls = ()
