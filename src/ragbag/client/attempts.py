"""Where one call goes, and when it is tried again. It does no input or output, so both clients share it."""

import random
from time import monotonic
from typing import Generic, TypeVar

from ragbag.client.connection import Connection
from ragbag.client.pool import Pool
from ragbag.client.proxy import proxy_remark
from ragbag.client.target import Address
from ragbag.core.errors import DeadlineExceeded, RagbagError, Unavailable
from ragbag.wire.errors import Unreachable, too_late

_Stream = TypeVar("_Stream")

_FIRST_PAUSE = 0.05
_SHORTEST_POLL, _LONGEST_POLL = 0.0005, 0.05


class Attempts(Generic[_Stream]):
    """No call changes a server, so one that is `Unavailable` can be repeated.

    A replica that refuses a call has not run it, so the next is asked without using a retry. A lost
    connection uses one: a request that kills its server must not go on to kill them all. An overloaded server
    ends the call, since another attempt would add to the load.
    """

    __slots__ = ("_error", "_failures", "_pool", "_retries", "_since", "_tried", "_was_lost", "deadline")

    def __init__(self, pool: Pool[_Stream], retries: int, timeout: float) -> None:
        self._pool, self._retries = pool, retries
        # When the round began, and the addresses that have failed in it.
        self._since = monotonic()
        self._tried: tuple[Address, ...] = ()
        self._failures = 0
        self._was_lost = False
        self._error: RagbagError | None = None
        self.deadline = self._since + timeout

    def next(self) -> Connection[_Stream] | float:
        """A connection to release after the attempt, or the seconds to wait. It raises when all is tried."""
        try:
            connection = self._pool.acquire(self._tried, self._since)
        except Unreachable as error:
            self._error = self._error or _naming_proxy(error, self._pool.proxy)
            return self._end_round()
        if connection:
            return connection
        now = monotonic()
        if now >= self.deadline:
            raise self._last_error() if self._error else self._too_late()
        return min(max((now - self._since) / 4, _SHORTEST_POLL), _LONGEST_POLL, self.deadline - now)

    def failed(self, connection: Connection[_Stream], error: RagbagError) -> None:
        """Raises, unless the call may go on."""
        if self._pool.is_closed:
            raise self._pool.closed_error() from None
        if not isinstance(error, Unavailable):
            raise _naming_proxy(error, connection.address.proxy) from None
        self._pool.avoid(connection.address)
        self._tried += (connection.address,)
        self._since = monotonic()
        self._error = _naming_proxy(error, connection.address.proxy).with_traceback(None)
        if isinstance(error, Unreachable):
            self._was_lost = True
            self._use_retry()

    def _end_round(self) -> float:
        if not self._was_lost:
            self._use_retry()
        pause = min(_FIRST_PAUSE * 3.0 ** (self._failures - 1), 1.0) * random.uniform(0.8, 1.2)
        self._since, self._tried, self._was_lost = monotonic() + pause, (), False
        if self._since >= self.deadline:
            raise self._last_error() from None
        return pause

    def _use_retry(self) -> None:
        self._failures += 1
        if self._failures > self._retries:
            raise self._last_error() from None

    def _last_error(self) -> RagbagError:
        error, self._error = self._error, None
        assert error is not None
        return Unavailable(*error.args) if isinstance(error, Unreachable) else error

    def _too_late(self) -> RagbagError:
        return _naming_proxy(too_late(self._pool.name), self._pool.proxy)


def _naming_proxy(error: RagbagError, proxy: str | None) -> RagbagError:
    if proxy and isinstance(error, Unreachable | DeadlineExceeded):
        return type(error)(f"{error} {proxy_remark(proxy)}")
    return error
