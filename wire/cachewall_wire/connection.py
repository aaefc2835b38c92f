"""uvicorn's HTTP connection, with the few things that an ASGI app cannot do for itself.

It bounds clients that are slow to send a request's head or to read a reply, and what one can send ahead of its turn.
It tells every pipelined request that its client has left, and keeps the body of one that asks for a protocol upgrade.
"""

import asyncio
from collections import deque
from typing import Any
from weakref import WeakKeyDictionary

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from cachewall_wire.spare_connections import SpareConnections

HEAD_TIMEOUT_S = 15.0
SEND_TIMEOUT_S = 60.0
MAX_HEAD_BYTES = 128 * 1024
MAX_HEADERS = 1000
MAX_PIPELINED_BYTES = 64 * 1024  # of the requests that are parsed ahead, with what each takes beside its bytes

_MAX_UNSENT_BYTES = 16 * 1024  # Past this, the next write waits for the client.
_REQUEST_BYTES = 4096  # what a parsed request takes
_HEADER_BYTES = 128  # and each of its headers
_SHORTEST_SLICE_BYTES = 512
_LONGEST_SLICE_BYTES = 16 * 1024
_BODY_SLICE_BYTES = 64 * 1024
_SMALL_CHUNK_BYTES = 256  # After a body's piece of less than this, only the shortest slice is parsed.
_TURN_BYTES = 512 * 1024  # After parsing this much of one request, a connection waits for the others.
_BODY_PIECE_BYTES = 2048  # A piece of a body takes as long to parse as this many bytes.
_CHECKS_PER_SEND_TIMEOUT = 10
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"

_SPARE_BY_SERVER: WeakKeyDictionary[ServerState, SpareConnections] = WeakKeyDictionary()


class _Flow(FlowControl):
    """Flow control that can keep reading paused. uvicorn resumes it whenever a request listens for its client."""

    is_blocked = False

    def resume_reading(self) -> None:
        if not self.is_blocked:
            super().resume_reading()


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
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)
        self.flow = self._flow = _Flow(transport)
        self._open_requests: deque[RequestResponseCycle] = deque()
        self._head_without_upgrade = b""
        self._head_bytes = 0  # received since the last complete head or piece of a body
        self._last_head_bytes = 0  # uvicorn keeps a head until the next.
        self._head_timer: asyncio.TimerHandle | None = self.loop.call_later(HEAD_TIMEOUT_S, transport.abort)
        self._began_behind_unread_reply = False  # Then even a health check has to wait, and no tenant pays for it.
        self._unparsed = b""
        self._pipelined_bytes = 0
        self._turn_bytes = 0
        self._has_small_chunks = False
        self._unsent_bytes = 0
        self._check_sending()
        if self.server_state not in _SPARE_BY_SERVER:
            _SPARE_BY_SERVER[self.server_state] = SpareConnections()
        self._spare = _SPARE_BY_SERVER[self.server_state]
        self._spare.put(transport, 0, is_idle=False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._send_timer.cancel()
        self._spare.remove(self.transport)
        for request in self._open_requests:  # uvicorn tells only the newest.
            request.disconnected = True
            request.message_event.set()
        self._open_requests.clear()
        self.pipeline.clear()
        del self._parser  # They refer to each other, and a cycle would wait for the collector.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """Parse what has arrived, as far as the limits allow. The rest waits, and no more is read until it is done."""
        data = self._unparsed + data
        start = 0
        while start < len(data) and not self._must_wait() and not self.transport.is_closing():
            end = start + _SHORTEST_SLICE_BYTES if self._has_small_chunks else _end_of_slice(data, start)
            self._parse_slice(data[start:end])
            start = end
        self._unparsed = data[start:]
        if self._must_wait():
            self._flow.is_blocked = True
            self._flow.pause_reading()
            if self._turn_bytes > _TURN_BYTES:
                self.loop.call_later(self._spare.book_turn(self.loop.time()), self._take_next_turn)
        if self._head_timer is None and not self._open_requests:  # It also bounds the rest of a refused body.
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)
        self._report_spare_memory()

    def on_headers_complete(self) -> None:
        if len(self.headers) > MAX_HEADERS:
            self._refuse_head()
        if self.transport.is_closing():
            return
        if self.parser.should_upgrade() and self.parser.get_method() != b"CONNECT":
            self._head_without_upgrade = self._rebuild_head()
            return
        super().on_headers_complete()
        if self._open_requests:
            self._pipelined_bytes += _REQUEST_BYTES + _HEADER_BYTES * len(self.headers) + self._head_bytes
        else:
            self._began_behind_unread_reply = self.flow.write_paused
        self._open_requests.append(self.cycle)
        self._last_head_bytes = self._head_bytes
        self._turn_bytes = 0
        self._head_bytes = 0
        self._stop_head_timer()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._turn_bytes += _BODY_PIECE_BYTES
        self._has_small_chunks = len(body) < _SMALL_CHUNK_BYTES
        if len(self._open_requests) > 1:
            self._pipelined_bytes += len(body)
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._has_small_chunks = False
        if not self._head_without_upgrade and not self.transport.is_closing():
            super().on_message_complete()
            if not self._open_requests:  # A refused body has ended, so the connection is idle as after any request.
                self._stop_head_timer()
                self._head_timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def on_response_complete(self) -> None:
        if not self._open_requests:  # The connection is lost.
            return
        self._open_requests.popleft().body = bytearray()  # what the request left unread
        self._began_behind_unread_reply = self.flow.write_paused
        super().on_response_complete()
        if len(self._open_requests) <= 1 and self._pipelined_bytes:
            self._pipelined_bytes = 0
            self.loop.call_soon(self._take_next_turn)
        self._report_spare_memory()

    def resume_writing(self) -> None:
        self._last_progress = self.loop.time()
        super().resume_writing()
        if self._began_behind_unread_reply and not self.transport.is_closing():
            self._began_behind_unread_reply = False
            self._report_spare_memory()

    def _must_wait(self) -> bool:
        return self._pipelined_bytes > MAX_PIPELINED_BYTES or self._turn_bytes > _TURN_BYTES

    def _take_next_turn(self) -> None:
        """Go on with what was left unparsed, and then read again."""
        self._turn_bytes = 0
        if self.transport.is_closing() or not self._flow.is_blocked:
            return
        self._flow.is_blocked = False
        self.data_received(b"")
        body_is_unread = bool(self._open_requests) and len(self.cycle.body) > HIGH_WATER_LIMIT
        if not body_is_unread and not self.transport.is_closing():
            self._flow.resume_reading()

    def _report_spare_memory(self) -> None:
        """Tell the server what this connection holds beyond the one request that is being served."""
        waiting_bytes = self._head_bytes + len(self._unparsed) + self._pipelined_bytes
        has_nothing_ahead = len(self._open_requests) == 1 and (
            self.cycle.more_body or waiting_bytes < _SHORTEST_SLICE_BYTES
        )
        if has_nothing_ahead and not self._began_behind_unread_reply:
            self._spare.remove(self.transport)
            return
        kept_bytes = self._last_head_bytes + _HEADER_BYTES * len(self.headers or ())
        if self._open_requests:
            kept_bytes += len(self._open_requests[0].body)
        held_bytes = waiting_bytes + kept_bytes + self.transport.get_write_buffer_size()
        self._spare.put(self.transport, held_bytes, is_idle=not self._open_requests and not self._head_timer)

    def _parse_slice(self, data: bytes) -> None:
        self._head_bytes += len(data)
        self._turn_bytes += len(data)
        self._parse(data)
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self._refuse_head()

    def _refuse_head(self) -> None:
        if not self._open_requests and not self.transport.is_closing():
            self.transport.write(_TOO_LARGE)
        self.transport.close()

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


def _end_of_slice(data: bytes, start: int) -> int:
    """Return how far to parse in one call: to the end of a head, so that few requests are parsed past a limit."""
    if data.find(b"\r", start, start + _BODY_SLICE_BYTES) < 0:  # No line ends there, as in most of a large body.
        return start + _BODY_SLICE_BYTES
    limit = start + _LONGEST_SLICE_BYTES
    head_end = data.find(b"\r\n\r\n", start + _SHORTEST_SLICE_BYTES, limit)
    if head_end < 0:
        return limit
    return head_end + 4
