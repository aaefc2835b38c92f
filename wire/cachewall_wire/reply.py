"""Writing one reply over ASGI, whole or as server-sent events."""

import msgspec
from starlette.types import Send

DONE = b"data: [DONE]\n\n"

_Headers = list[tuple[bytes, bytes]]

_EVERY_REPLY: _Headers = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_EVENT_STREAM: _Headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


def event(value: object) -> bytes:
    """Encode a value as the JSON data of one server-sent event."""
    return b"data: %b\n\n" % msgspec.json.encode(value)


class Reply:
    """The reply to one request.

    The status and `headers` go out with the first bytes of the body, so until then an error can have its own.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self.writes = 0  # of events

    @property
    def started(self) -> bool:
        return self.status is not None

    def set_or_clear(self, header: str, value: str) -> None:
        """Set a header, or remove it if the value is empty."""
        if value:
            self.headers[header] = value
        else:
            self.headers.pop(header, None)

    async def json(self, value: object, status: int = 200) -> None:
        await self.whole(msgspec.json.encode(value), "application/json", status)

    async def whole(self, body: bytes, content_type: str, status: int = 200) -> None:
        """Send the complete reply."""
        await self._start(status, [(b"content-type", content_type.encode()), (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    async def events(self, data: bytes, *, last: bool = False) -> None:
        """Send encoded events, starting the stream if these are its first."""
        self.writes += 1
        if self.status is None:
            await self._start(200, _EVENT_STREAM)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def _start(self, status: int, content_headers: _Headers) -> None:
        headers = _EVERY_REPLY + content_headers
        for name, value in self.headers.items():
            if not value.isprintable():  # Refused here, so that an error reply can still be sent.
                self.headers.clear()
                raise ValueError("a header has a control character")
            headers.append((name.encode(), value.encode()))
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
