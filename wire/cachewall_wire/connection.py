"""uvicorn's HTTP connection, with the bounds that it lacks: on a request's head, and on a client that does not read."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

HEAD_TIMEOUT_S = 15.0
SEND_TIMEOUT_S = 60.0
MAX_HEAD_BYTES = 128 * 1024

_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Connection(HttpToolsProtocol):
    _stray_bytes = 0  # since the last that made a request or a piece of a body
    _head_timer: asyncio.TimerHandle | None = None
    _send_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that every unsent byte is watched, even after a close
        self._head_timer = self.loop.call_later(HEAD_TIMEOUT_S, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._head_timer, self._send_timer):
            if timer:
                timer.cancel()
        self._head_timer = self._send_timer = None
        super().connection_lost(exc)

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
