"""uvicorn's HTTP connection, with what it lacks: bounds on slow clients, and a cheap way to learn that one has left."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_TIMEOUT_S = 15.0
SEND_TIMEOUT_S = 60.0
MAX_HEAD_BYTES = 128 * 1024

_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


def connection_of(scope: Scope) -> "Connection":
    connection: Connection = scope["state"]["connection"]
    return connection


class ReplyTransport:
    """For one reply. Its head goes out in the same packet as the start of its body."""

    def __init__(self, transport: asyncio.Transport, *, has_body: bool) -> None:
        self.is_closing = transport.is_closing
        self.last_lines = b"\r\n"  # of the head, which uvicorn would check and join one by one
        self._transport = transport
        self._has_body = has_body
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None and not data.startswith(b"HTTP/1.1 100"):
            self._head = data[:-2] + self.last_lines
            if not self._has_body:
                self.write(b"")
        elif self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._transport.write(self._head or b"")
        self._transport.close()


class Connection(HttpToolsProtocol):
    on_lost: Callable[[], None] | None = None

    _stray_bytes = 0  # since the last that made a request or a piece of a body
    _head_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None

    def watch(self, on_lost: Callable[[], None]) -> None:
        """Once the body has been read: call `on_lost` when the client leaves, or now if it has."""
        if self.transport.is_closing():
            on_lost()
            return
        self.on_lost = on_lost
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()  # A large body pauses it, and only a read shows a close.

    def take_body(self, scope: Scope) -> bytes | None:
        """If all of it has arrived, and none has been read."""
        cycle: Any = self.cycle
        if cycle is None or cycle.scope is not scope or cycle.more_body:
            return None
        body, cycle.body = bytes(cycle.body), bytearray()
        return body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        transport.set_write_buffer_limits(0)  # so that every unsent byte is watched, even after a close
        self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._head_timer, self._send_timer):
            if timer:
                timer.cancel()
        self._head_timer = self._send_timer = None
        super().connection_lost(exc)
        self.app_state = {}
        self.scope = self.cycle = cast(Any, None)  # Each refers back to this, which would wait for the collector.
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        """The head's time also bounds the rest of a body that was refused."""
        before = self.cycle
        self._stray_bytes += len(data)
        super().data_received(data)
        if self.cycle is not before:
            self._stray_bytes = 0
            if self._head_timer:
                self._head_timer.cancel()
                self._head_timer = None
        elif self._stray_bytes > MAX_HEAD_BYTES:
            if before is None or before.response_complete:
                self.transport.write(_TOO_LARGE)
            self.transport.close()
        elif self._head_timer is None and before.response_complete:
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, self.transport.close)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        transport: Any = ReplyTransport(self.transport, has_body=self.scope["method"] != "HEAD")
        self.cycle.transport = self.scope["state"]["transport"] = transport

    def on_body(self, body: bytes) -> None:
        self._stray_bytes = 0
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_sending(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._send_timer:
            self._send_timer.cancel()

    def _watch_sending(self, unsent_before: int | None) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent_before is not None and unsent >= unsent_before:
            self.transport.abort()
        else:
            self._send_timer = self.loop.call_later(SEND_TIMEOUT_S, self._watch_sending, unsent)
