"""Writing one reply, whole or as server-sent events."""

from collections.abc import Awaitable

import msgspec
from starlette.types import Scope, Send

from cachewall_wire.connection import ReplyTransport

DONE = b"data: [DONE]\n\n"

_EVENTS = "content-type: text/event-stream; charset=utf-8\r\nx-accel-buffering: no"
_ALWAYS = "cache-control: no-store\r\nx-content-type-options: nosniff"


def event(value: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


class Reply:
    """The status line goes out with the first bytes, so that until then an error can still have its own."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._transport: ReplyTransport = scope["state"]["transport"]
        self._send = send
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self.writes = 0

    @property
    def started(self) -> bool:
        return self.status is not None

    def set_or_clear(self, header: str, value: str) -> None:
        if value:
            self.headers[header] = value
        else:
            self.headers.pop(header, None)

    async def json(self, value: object, status: int = 200) -> None:
        await self.whole(msgspec.json.encode(value), "application/json", status)

    async def whole(self, body: bytes, content_type: str, status: int = 200) -> None:
        await self._start(status, f"content-type: {content_type}", [(b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    async def events(self, data: bytes, *, last: bool = False) -> None:
        self.writes += 1
        if self.status is None:
            await self._start(200, _EVENTS, [])
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    def _start(self, status: int, content: str, framing: list[tuple[bytes, bytes]]) -> Awaitable[None]:
        """uvicorn is shown only the headers that it acts on."""
        if "connection" in self.headers:
            framing.append((b"connection", self.headers.pop("connection").encode()))
        lines = list(map(": ".join, self.headers.items()))
        if not "".join(lines).isprintable():
            self.headers.clear()
            raise ValueError("a header has a control character")
        self.status = status
        self._transport.last_lines = "\r\n".join([_ALWAYS, content, *lines, "\r\n"]).encode()
        return self._send({"type": "http.response.start", "status": status, "headers": framing})
