"""One HTTP/1.1 connection to an upstream, parsed by llhttp. It carries one request at a time."""

import asyncio
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import httptools

from cachewall.upstreams.transport import (
    CLOSED_EARLY,
    KEEP_ALIVE_S,
    NOT_HTTP,
    RESET,
    WANTS_CERTIFICATE,
    Origin,
    RareWarning,
    connection_broke,
    join_host,
    timed_out,
    wants_certificate,
)
from cachewall_wire.errors import ApiError, detached

MAX_REQUESTS = 100  # on one connection

_TLS_KEEP_ALIVE_S = 30  # A handshake is costly, and what ends TLS as a rule keeps a connection for a minute.
_MAX_HEAD_BYTES = 128 * 1024
_MAX_UNREAD_BYTES = 256 * 1024
_BACKLOG_BYTES = 16 * 1024  # More than this, unread, is reported.
_COMPARED_REQUEST_BYTES = 2048  # at each end
_COMPARED_REPLY_BYTES = 512  # at its start, where it has its id
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)

_STRAY_REPLY = RareWarning("an upstream sent a reply that no request was waiting for")


class Connection(asyncio.Protocol):
    """Writes a request and buffers its reply until the caller takes it.

    A stray reply cannot be told from a true one, and would leave every later reply one behind. So it carries no further
    request after a status that is not 2xx, a reply that began before the request was sent, a byte while no reply was
    due, or a reply that starts like the one before although the requests differ; and never more than `MAX_REQUESTS`.
    """

    def __init__(self, origin: Origin, on_closed: Callable[["Connection"], object]) -> None:
        self.loop = asyncio.get_running_loop()
        self.deadline = 0.0  # of the present wait; or, while the connection is idle, of the connection itself
        self.is_open = True
        self._origin = origin
        self._on_closed = on_closed
        self._requests_sent = 0
        self._is_idle = False
        self._failure_cause = CLOSED_EARLY

        # The present reply.
        self.status = 0  # until the head has arrived
        self.headers: list[tuple[bytes, bytes]] = []
        self.reply_started = False  # Some of it has arrived.
        self.complete = True  # All of it has arrived.
        self.on_backlog: Callable[[int], object] | None = None
        self.refusal: ApiError | None = None  # what `on_backlog` raised
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._bytes_since_body = 0  # of a head or a trailer
        self._is_last = False  # Whatever the reply says, no request follows it.
        self._is_reusable = False
        self._request_digest = 0
        self._body_start = b""

        # The exchange before it.
        self._previous_request_digest = 0
        self._previous_body_start = b""

        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

        self.on_body = self._unread.append  # The parser looks up its callbacks when it is made.
        self._parser = httptools.HttpResponseParser(self)
        self._transport = asyncio.Transport()  # until there is one

    @property
    def is_drained(self) -> bool:
        """Whether the whole reply has arrived and been taken."""
        return self.complete and not self._unread

    def send(self, head: bytes, body: bytes, *, is_last: bool = False) -> None:
        """Write a request. With `is_last`, the connection is closed after its reply."""
        self._requests_sent += 1
        self._previous_request_digest = self._request_digest
        self._previous_body_start = self._body_start
        self._request_digest = hash((head, body[:_COMPARED_REQUEST_BYTES], body[-_COMPARED_REQUEST_BYTES:]))
        self._body_start = b""
        self.status = 0
        self.headers = []
        self.reply_started = False
        self.complete = False
        self._bytes_since_body = 0
        self._is_last = is_last or self._requests_sent >= MAX_REQUESTS
        self._is_reusable = False
        self._is_idle = False
        if self.is_open:
            self._transport.writelines((head, body))

    def take_body(self) -> bytes:
        """Return the part of the body that has arrived since the last call."""
        data = b"".join(self._unread)
        self._unread.clear()
        if self._unread_bytes > _MAX_UNREAD_BYTES and self.is_open:
            self._transport.resume_reading()
        self._unread_bytes = 0
        if len(self._body_start) < _COMPARED_REPLY_BYTES:
            self._body_start += data[: _COMPARED_REPLY_BYTES - len(self._body_start)]
        return data

    def wait_for_data(self) -> "asyncio.Future[None]":
        """Wait until more has arrived. Raises if nothing more can, or once the deadline has passed."""
        if not self.is_open:
            raise self.refusal or connection_broke(self._failure_cause)
        self._waiter = self.loop.create_future()
        if self._timer is None or self.deadline < self._timer_at:
            self._set_timer()
        return self._waiter

    def finish_request(self) -> bool:
        """End the present request, and return whether the connection may carry another.

        If it may not, it is closed, which cancels the request upstream.
        """
        self._is_idle = self.is_open and self._is_reusable and not self._unread and not self._may_be_a_repeat()
        if not self._is_idle:
            self.close()
        self.headers = []
        self.on_backlog = self.refusal = None
        self.deadline = self.loop.time() + (_TLS_KEEP_ALIVE_S if self._origin.tls_name else KEEP_ALIVE_S)
        return self._is_idle

    def is_quiet(self) -> bool:
        """Return whether it is open, with nothing in its socket that the event loop has yet to read."""
        return self.is_open and not self._transport.is_closing() and not self._poller.poll(0)

    def close(self) -> None:
        """Drop the connection at once, and wake the caller that waits on it.

        It is reset. After an orderly close its port would be kept for a minute, and a busy gateway would run out.
        """
        if self.is_open:
            self.is_open = False
            if not self._transport.is_closing():
                with suppress(OSError):
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._transport.abort()
            self._wake()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket: socket.socket = transport.get_extra_info("socket")
        self._poller = select.poll()
        self._poller.register(self._socket.fileno(), select.POLLIN)

    def connection_lost(self, exc: Exception | None) -> None:
        if not hasattr(self, "_parser"):  # It has been called before.
            return
        closed_by_server = self.is_open and exc is None
        if closed_by_server and self._body_ends_at_close():
            self.complete = True
        self.is_open = False
        if isinstance(exc, ConnectionError):
            self._failure_cause = RESET
        elif wants_certificate(exc):  # With TLS 1.3, that shows only after the handshake.
            self._failure_cause = WANTS_CERTIFICATE
        if self._timer:
            self._timer.cancel()
        del self._parser, self._transport  # Each refers back to this, and would wait for the garbage collector.
        self._on_closed(self)
        self._wake()

    def data_received(self, data: bytes) -> None:
        if self.complete:
            if data.startswith(b"HTTP/") and not data.startswith(b" 408", len(b"HTTP/1.1")):  # that it is idle
                _STRAY_REPLY.log(address=join_host(self._origin.address, self._origin.port))
            self.close()
            return
        if not self.reply_started and self._transport.get_write_buffer_size():
            self._is_last = True
        self.reply_started = True
        chunks_before = len(self._unread)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._failure_cause = NOT_HTTP
            self.close()

        if len(self._unread) > chunks_before:
            self._unread_bytes += len(data)
            self._report_backlog()
            self._bytes_since_body = 0
        else:
            self._bytes_since_body += len(data)
        if self._bytes_since_body > _MAX_HEAD_BYTES:
            self.close()
        elif self._unread_bytes > _MAX_UNREAD_BYTES and self.is_open:
            self._transport.pause_reading()
        self._wake()

    # Called by the parser.

    def on_message_begin(self) -> None:
        """Refuse a second reply to one request."""
        if self.complete:
            raise ValueError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        """Keep a header. One that comes after the head is a trailer, and is dropped."""
        if not self.status:
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        """Take the status, unless this was only an interim (1xx) reply."""
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
        else:
            self.headers = []

    def on_message_complete(self) -> None:
        """Note the end of the final reply."""
        if self.status:
            self.complete = True
            self._is_reusable = self.status < 300 and self._parser.should_keep_alive() and not self._is_last

    def _may_be_a_repeat(self) -> bool:
        is_new_request = self._request_digest != self._previous_request_digest
        return is_new_request and self._requests_sent > 1 and self._body_start == self._previous_body_start

    def _report_backlog(self) -> None:
        if self.on_backlog and self._unread_bytes > _BACKLOG_BYTES:
            try:
                self.on_backlog(self._unread_bytes)
            except ApiError as error:
                self.refusal = detached(error)
                self._unread.clear()
                self.complete = False
                self.close()

    def _body_ends_at_close(self) -> bool:
        """Return whether the head has arrived, and names no other way to tell where the body ends."""
        names = {name.lower() for name, _ in self.headers}
        return self.status >= 200 and names.isdisjoint((b"content-length", b"transfer-encoding"))

    def _wake(self, error: ApiError | None = None) -> None:
        waiter = self._waiter
        self._waiter = None
        if waiter is None or waiter.done():
            return
        if error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)

    def _set_timer(self) -> None:
        """Set the one timer that serves all waits. Setting one for each would cost more than the wait."""
        if self._timer:
            self._timer.cancel()
        self._timer_at = self.loop.time() + KEEP_ALIVE_S
        if self._waiter or self._is_idle:
            self._timer_at = min(self.deadline, self._timer_at)
        self._timer = self.loop.call_at(self._timer_at, self._check_deadline)

    def _check_deadline(self) -> None:
        if self.loop.time() >= self.deadline:
            if self._is_idle:
                self.close()
            else:
                self._wake(timed_out())
        if self.is_open:
            self._set_timer()
