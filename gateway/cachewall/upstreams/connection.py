"""One HTTP/1.1 connection to an upstream, parsed by llhttp. It carries one request at a time."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from cachewall_wire.errors import ApiError

KEEP_ALIVE_S = 4  # vLLM and SGLang close an idle connection after 5

_MAX_HEAD_BYTES = 128 * 1024
_MAX_UNREAD_BYTES = 256 * 1024


class TimedOutError(ApiError):
    pass


def timed_out() -> ApiError:
    return TimedOutError("upstream_error", "The upstream did not answer in time.").because("it did not answer in time")


def broke(cause: str) -> ApiError:
    return ApiError("upstream_error", "The connection to the upstream broke.").because(cause)


class Connection(asyncio.Protocol):
    """A byte that comes while no reply is due closes it, so that no caller can be given another's."""

    def __init__(self, on_closed: Callable[["Connection"], object]) -> None:
        self.loop = asyncio.get_running_loop()
        self.deadline = 0.0  # of a wait; or, with no reply due, of the connection
        self.status = 0
        self.fields: list[tuple[bytes, bytes]] = []
        self.is_open = True
        self.heard = False  # anything of this reply
        self.complete = True  # The reply has all arrived.
        self._on_closed = on_closed
        self._unread: list[bytes] = []
        self.on_body = self._unread.append
        self._parser = httptools.HttpResponseParser(self)
        self._reusable = self._asked_to_close = False
        self._fault = "it closed or reset the connection before its reply was complete"
        self._unread_bytes = self._stray_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0
        self._resting = False

    @property
    def is_drained(self) -> bool:
        return self.complete and not self._unread

    def send(self, head: bytes, body: bytes, *, close: bool = False) -> None:
        """Write a request. With `close`, its head says `connection: close`, which a server need not repeat."""
        self._asked_to_close = close
        self.status, self.fields, self._stray_bytes = 0, [], 0
        self.heard = self.complete = self._resting = self._reusable = False
        if self.is_open:
            self._transport.writelines((head, body))

    def take(self) -> bytes:
        """What has arrived of the body."""
        data = b"".join(self._unread)
        self._unread.clear()
        if self._unread_bytes > _MAX_UNREAD_BYTES and self.is_open:
            self._transport.resume_reading()
        self._unread_bytes = 0
        return data

    def change(self) -> "asyncio.Future[None]":
        """Until more has arrived. Raises if nothing more can, or once the deadline has passed."""
        if not self.is_open:
            raise broke(self._fault)
        self._waiter = self.loop.create_future()
        if self._timer is None or self.deadline < self._timer_at:
            self._set_timer()
        return self._waiter

    def rest(self) -> bool:
        """Whether it may carry another request. If not, it is closed, which cancels the one that it has."""
        self._resting = (
            self.is_open and self._reusable and not self._unread and not self._transport.get_write_buffer_size()
        )
        if not self._resting:
            self.close()
        self.deadline = self.loop.time() + KEEP_ALIVE_S
        return self._resting

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()
            self._wake()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        unframed = not any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.fields)
        self.complete = self.complete or (self.is_open and exc is None and self.status >= 200 and unframed)
        self.is_open = False
        if isinstance(exc, ConnectionError):
            self._fault = "it reset the connection"
        if self._timer:
            self._timer.cancel()
        del self._parser  # They refer to each other.
        self._on_closed(self)
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self.complete:
            self.close()
            return
        self.heard, pieces = True, len(self._unread)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fault = "its reply is not HTTP; check the URL's scheme and port"
            self.close()
        if len(self._unread) > pieces:
            self._stray_bytes, self._unread_bytes = 0, self._unread_bytes + len(data)
        else:
            self._stray_bytes += len(data)
        if self._stray_bytes > _MAX_HEAD_BYTES:
            self.close()
        elif self._unread_bytes > _MAX_UNREAD_BYTES and self.is_open:
            self._transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # and so not a trailer
            self.fields.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.fields = []

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self._reusable = self._parser.should_keep_alive() and not self._asked_to_close

    def _wake(self, error: ApiError | None = None) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_exception(error) if error else waiter.set_result(None)

    def _set_timer(self) -> None:
        """One timer serves all its waits, since setting one for each would cost more than the wait."""
        if self._timer:
            self._timer.cancel()
        soonest = self.loop.time() + KEEP_ALIVE_S
        self._timer_at = min(self.deadline, soonest) if self._waiter or self._resting else soonest
        self._timer = self.loop.call_at(self._timer_at, self._check_deadline)

    def _check_deadline(self) -> None:
        if self.loop.time() >= self.deadline:
            self.close() if self._resting else self._wake(timed_out())
        if self.is_open:
            self._set_timer()
