"""uvicorn's HTTP connection, with the few things that an ASGI app cannot do for itself.

It bounds clients that are slow to send a request's head or to read a reply, tells every pipelined request that its
client has left, and keeps the body of a request that asks for a protocol upgrade.
"""

import asyncio
from collections import deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

HEAD_TIMEOUT_S = 15.0
SEND_TIMEOUT_S = 60.0
MAX_HEAD_BYTES = 128 * 1024

_CHECKS_PER_SEND_TIMEOUT = 10
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class _Parser(httptools.HttpRequestParser):
    """A request parser that remembers where an upgrade stopped it, which uvicorn does not."""

    stopped_at = 0

    def __init__(self, connection: "Connection") -> None:
        super().__init__(connection)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets up its own

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.stopped_at = upgrade.args[0]


class Connection(HttpToolsProtocol):
    """One client's connection."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser = self._parser = _Parser(self)
        self._open_requests: deque[RequestResponseCycle] = deque()
        self._head_without_upgrade = b""
        self._head_bytes = 0  # received since the last complete head or piece of a body
        self._head_timer: asyncio.TimerHandle | None = self.loop.call_later(HEAD_TIMEOUT_S, transport.abort)
        self._unsent_bytes = 0
        self._check_sending()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._send_timer.cancel()
        for request in self._open_requests:  # uvicorn tells only the newest.
            request.disconnected = True
            request.message_event.set()
        self._open_requests.clear()
        del self._parser  # They refer to each other, and a cycle would wait for the collector.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse what has arrived, within the limits on a head. Its timeout also bounds the rest of a refused body."""
        self._head_bytes += len(data)
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            if not self._open_requests:
                self.transport.write(_TOO_LARGE)
            self.transport.close()
        elif self._head_timer is None and not self._open_requests:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._head_without_upgrade = self._rebuild_head()
            return
        super().on_headers_complete()
        self._open_requests.append(self.cycle)
        self._head_bytes = 0
        self._stop_head_timer()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._head_without_upgrade:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self._open_requests:
            self._open_requests.popleft()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._last_progress = self.loop.time()
        super().resume_writing()

    def _parse(self, data: bytes) -> None:
        """Parse `data`, declining any upgrade.

        llhttp takes all that follows an upgrade's head for the new protocol, the request's body included. Java's HTTP
        client asks for `h2c` on every request. So such a head is parsed again without the upgrade, and then the rest.
        """
        super().data_received(data)
        rest: Any = data
        while self._head_without_upgrade and not self.transport.is_closing():
            rest = memoryview(rest)[self._parser.stopped_at :]
            head, self._head_without_upgrade = self._head_without_upgrade, b""
            self.parser = self._parser = _Parser(self)
            super().data_received(head)
            super().data_received(rest)

    def _rebuild_head(self) -> bytes:
        """Return the current request's head, less the `connection` header that asks for an upgrade."""
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())]
        for name, value in self.headers:
            if name not in (b"connection", b"proxy-connection"):
                lines.append(name + b": " + value)
        if not self.parser.should_keep_alive():
            lines.append(b"connection: close")
        return b"\r\n".join(lines) + b"\r\n\r\n"

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def _check_sending(self) -> None:
        """Abort the connection if its client has read nothing of a waiting reply for `SEND_TIMEOUT_S`."""
        unsent_bytes = self.transport.get_write_buffer_size()
        if self._unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
            self._last_progress = self.loop.time()
        self._unsent_bytes = unsent_bytes
        if self.loop.time() - self._last_progress >= SEND_TIMEOUT_S:
            self.transport.abort()
        self._send_timer = self.loop.call_later(SEND_TIMEOUT_S / _CHECKS_PER_SEND_TIMEOUT, self._check_sending)
