"""Writing one reply over ASGI, whole or as server-sent events."""

import asyncio

from starlette.types import Send

from cachewall_wire.large_json.encode import encode_json

DONE = b"data: [DONE]\n\n"
PIECE_BYTES = 64 * 1024  # The server takes any write whole, and makes only the next one wait for the client.

_Headers = list[tuple[bytes, bytes]]

_EVERY_REPLY: _Headers = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_EVENT_STREAM: _Headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]


def event(value: object) -> bytes:
    """Encode a value as the JSON data of one server-sent event."""
    return b"data: %b\n\n" % encode_json(value)


class Reply:
    """The reply to one request.

    The status and `headers` go out with the first bytes of the body, so until then an error can have its own.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.headers: dict[str, str] = {}
        self.status: int | None = None
        self.writes = 0  # of events
        self.open_writes = 0  # They wait for the client, perhaps in the middle of an event.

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
        await self.whole(encode_json(value), "application/json", status)

    async def whole(self, body: bytes, content_type: str, status: int = 200) -> None:
        """Send the complete reply."""
        await self.start_whole(len(body), content_type, status)
        await self.write(body, last=True)

    async def start_whole(self, size_bytes: int | None, content_type: str, status: int = 200) -> None:
        """Send the head of a reply that is not a stream, with its size if that is known. `write` sends its body."""
        headers = [(b"content-type", content_type.encode())]
        if size_bytes is not None:
            headers.append((b"content-length", b"%d" % size_bytes))
        await self._start(status, headers)

    async def events(self, data: bytes, *, last: bool = False) -> None:
        """Send encoded events, starting the stream if these are its first."""
        self.writes += 1
        if self.status is None:
            await self.start_events()
        await self.write(data, last=last)

    async def start_events(self) -> None:
        """Send the head of a stream."""
        await self._start(200, _EVENT_STREAM)

    async def write(self, data: bytes, *, start: int = 0, end: int | None = None, last: bool = False) -> None:
        """Send `data[start:end]` as fast as the client reads it. On return, about one piece may be unsent."""
        if end is None:
            end = len(data)
        self.open_writes += 1
        try:
            while end - start > PIECE_BYTES:
                piece = data[start : start + PIECE_BYTES]
                await self._send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)  # A client that reads at once would never make this wait.
                start += PIECE_BYTES
            await self._send({"type": "http.response.body", "body": data[start:end], "more_body": not last})
        finally:
            self.open_writes -= 1

    async def _start(self, status: int, content_headers: _Headers) -> None:
        if not "".join(self.headers.values()).isprintable():  # Refused here, so that an error reply can still be sent.
            self.headers.clear()
            raise ValueError("a header has a control character")
        names = map(str.encode, self.headers)
        values = map(str.encode, self.headers.values())
        headers = [*_EVERY_REPLY, *content_headers, *zip(names, values, strict=True)]
        self.status = status
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
